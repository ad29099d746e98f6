"""What a hooked ``torch.nn.Module`` needs so that torch's tools notice its hooks. Nothing here imports torch.

While a module is hooked, its type is a *stand-in*: a subclass of its real class that holds our wrappers.

Dynamo, the tracer behind torch.compile and strict torch.export, imitates Python's attribute lookup and does not get all
of it right. Where it departs from Python, it would skip a hook without an error. Every private torch name that this
package uses is in this file. A workaround names its entry in upstream-issues.toml, the registry of torch's bugs.
"""

import contextlib
import copy
import functools
import sys
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable
from types import FrameType, FunctionType, MethodType
from typing import Any, ParamSpec

from ._lookup import class_attribute, own_attributes

_P = ParamSpec("_P")

CALL_IMPL = "_call_impl"
"""The method that ``Module.__call__`` hands over to. It runs torch's own hooks and ``forward``."""

STORE = "_forward_hooks_always_called"
"""The dict in a module that holds its table of hooks, under `STORE_KEY`.

Dynamo can reuse a graph for another module only if it reaches the hooks through the module's own attributes. A new
attribute would show in ``vars(module)``, so the table goes into this dict of torch's. torch only ever asks that dict
whether it contains the id of one of torch's hooks, and those ids are never negative.
"""
STORE_KEY = -1

# TransformerEncoderLayer runs its fused kernel only if this attribute is not 0.
_FUSABLE = "activation_relu_or_gelu"
_QUANTIZATION_TABLES = (
    "DEFAULT_DYNAMIC_QUANT_MODULE_MAPPINGS",
    "DEFAULT_STATIC_QUANT_MODULE_MAPPINGS",
    "DEFAULT_QAT_MODULE_MAPPINGS",
)


def _module_class() -> Any:
    return getattr(sys.modules.get("torch.nn.modules.module"), "Module", None)


def _is_torch(*prefixes: str) -> bool:
    return str(sys.modules["torch"].__version__).startswith(prefixes)


def is_module(cls: type) -> bool:
    """Tell whether this is a subclass of ``torch.nn.Module``.

    Modules are treated differently in two ways, both for Dynamo. ``module.__class__`` is the stand-in, because Dynamo
    looks methods up there. And hooks around an instance's own ``forward`` sit in the instance's ``__dict__``.
    """
    return _module_class() in cls.__mro__


def is_looked_up_by_type(cls: type) -> bool:
    """Tell whether this is one of torch.nn's layers, whose stand-in should equal the class itself.

    Many tools find such a layer by ``type(module) == nn.Linear`` or ``table[type(module)]``. The stand-ins of other
    classes must not equal them, because their methods may call ``super()``. Dynamo resolves that call with
    ``__mro__.index(cls)``, which would find the stand-in instead of the class. torch.nn's layers do not call
    ``super()`` in a forward pass, but ``Module`` itself does.
    """
    return is_module(cls) and cls is not _module_class() and str(cls.__module__).startswith("torch.nn.modules.")


def class_attributes(base: type) -> dict[str, object]:
    """Return the attributes that the stand-in for a module class needs besides its wrappers."""
    attributes: dict[str, object] = {"__prepare_scriptable__": _refuse_script}
    attributes[STORE] = {}  # for a copy that has no attributes yet
    if not hasattr(base, "torchdynamo_force_dynamic"):
        attributes["torchdynamo_force_dynamic"] = property(_force_dynamic)
    if not hasattr(base, "qconfig"):
        attributes["qconfig"] = property(_get_qconfig, _set_qconfig, _delete_qconfig)
    # GraphModule.recompile() looks for this in vars(type(self)), and without it wraps __call__ around itself.
    if "_wrapped_call" in vars(base):
        attributes["_wrapped_call"] = vars(base)["_wrapped_call"]
    if fuses_submodules(base):
        attributes[_FUSABLE] = property(lambda self: 0, lambda self, x: own_attributes(self).update({_FUSABLE: x}))
    return attributes


def fuses_submodules(cls: type) -> bool:
    """Tell whether this layer can run inference as one fused kernel, which calls none of its submodules.

    The layer avoids that kernel while it has one of torch's hooks, and `class_attributes` makes it do so for ours.
    """
    return getattr(sys.modules.get("torch.nn.modules.transformer"), "TransformerEncoderLayer", None) in cls.__mro__


# Where a module keeps its table


def can_store_table(obj: object, base: type, hooked_names: Collection[str]) -> bool:
    """Tell whether this is a module that can keep its table in `STORE`.

    It cannot before ``Module.__init__`` has run, or if reading `STORE` would itself run hooks. Up to 2.4 it must not:
    Dynamo compiles each module separately there, and would count all of them against the limit of one shared wrapper.
    """
    if not is_module(base) or _is_torch("2.3.", "2.4."):
        return False
    return STORE in own_attributes(obj) and "__getattribute__" not in hooked_names


def graph_key(hook: object) -> Hashable:
    """Return a hook's code and the integers that it holds. If either differs, Dynamo needs another graph.

    Modules whose hooks differ in these gain nothing from a shared stand-in, and would lose by it. Dynamo allows only a
    few graphs for one function, and the function that it compiles for a hooked module is the stand-in's wrapper.
    """
    held: list[object] = []
    if isinstance(hook, functools.partial):
        held += [*hook.args, *hook.keywords.values()]
        hook = hook.func
    if isinstance(hook, MethodType):
        hook = hook.__func__
    if not isinstance(hook, FunctionType):
        return id(type(hook))
    defaults = [*(hook.__defaults__ or ()), *(hook.__kwdefaults__ or {}).values()]
    for cell in hook.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            held.append(cell.cell_contents)
    integers = tuple(value for value in held + defaults if type(value) is int)
    if _is_torch("2.6.", "2.7.", "2.8.", "2.9.", "2.10.", "2.11.", "2.12."):
        # Here Dynamo may not check constant defaults, and would run one hook's graph for another. A different stand-in
        # makes it compile again (upstream:dynamo-unguarded-defaults). Unlike a tensor, a constant has no __dict__.
        return hook.__code__, integers, tuple(repr(value) for value in defaults if not hasattr(value, "__dict__"))
    return hook.__code__, integers


def stored_table(module: Any) -> Any:
    """Return the table in a module, or None. Dynamo traces this."""
    return module._forward_hooks_always_called.get(STORE_KEY)


def store_table(module: object, table: object, separate: bool) -> None:
    """Put a table into a module. `separate` first copies `STORE`, which a shallow copy shares with its original."""
    own = own_attributes(module)
    if separate:
        own[STORE] = copy.copy(own[STORE])
    own[STORE][STORE_KEY] = table


def discard_table(module: object) -> None:
    """Take the table out of a module."""
    own_attributes(module).get(STORE, {}).pop(STORE_KEY, None)


# Hooks on __call__


def can_hook_call_impl(obj: object, base: type) -> bool:
    """Tell whether ``obj(...)`` does nothing but call ``obj._call_impl(...)``, so that hooks can wrap that instead.

    It is the better place for two reasons. Dynamo skips ``__call__`` and goes straight there, for a GraphModule and up
    to 2.5 for every module (pytorch/pytorch#138619). And torch.fx replaces ``Module.__call__`` to record a call of a
    leaf module, so a hook around ``__call__`` would be traced into the graph and then run again by the leaf.
    """
    own = own_attributes(obj)
    if CALL_IMPL in own or own.get("_compiled_call_impl") is not None:  # Module.compile() sets _compiled_call_impl
        return False
    return not _overrides_call(base)


def _overrides_call(cls: type) -> bool:
    is_graph_module = "_wrapped_call" in vars(cls)
    return not is_graph_module and class_attribute(cls, "__call__") is not vars(_module_class())["__call__"]


def compiler_skips_call(base: type) -> bool:
    """Tell whether Dynamo ignores this class's own ``__call__``, as it does up to 2.5 (pytorch/pytorch#138619)."""
    return is_module(base) and _is_torch("2.3.", "2.4.", "2.5.") and _overrides_call(base)


def lookup_that_leads_to_call(metaclass: type) -> Callable[[type, str], object]:
    """Return a ``__getattribute__`` for the metaclass, for use where `compiler_skips_call` holds.

    Dynamo asks the *class* for ``_call_impl``, and this gives it our wrapper of ``__call__`` instead. Real calls are
    not affected, because they ask the *instance*, and a metaclass takes no part in that lookup.
    """
    lookup: Any = metaclass.__getattribute__

    def __getattribute__(cls: type, name: str) -> object:
        return lookup(cls, "__call__" if name == CALL_IMPL and "__call__" in vars(cls) else name)

    return __getattribute__


# torch.compile and torch.export


def note_change(obj: object) -> None:
    """Make compiled code check a module again after its hooks have changed.

    From 2.9 to 2.11, compiled code skips its checks of a module unless the module's ``__dict__`` has been written to,
    and so would miss a new stand-in class (pytorch/pytorch#117758). This writes an entry and then restores it.
    """
    own = own_attributes(obj)
    if STORE in own and is_module(type(obj)):
        value = own[STORE]
        own[STORE] = copy.copy(value)
        own[STORE] = value


def is_tracing_proxy(bases: tuple[type, ...]) -> bool:
    """Tell whether these are the bases of the class that torch.export makes to run in a module's place."""
    return any(base.__name__ == "AttrProxy" and base.__module__.startswith("torch.") for base in bases)


def constant_while_tracing(function: Callable[_P, bool]) -> Callable[_P, bool]:
    """Make Dynamo call the function instead of tracing it, as ``torch.compiler.assume_constant_result`` does.

    One use is a comparison: up to 2.4, Dynamo finds ``cls.method is method`` false for an inherited method
    (upstream:dynamo-inherited-method-identity).
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def call_without_dynamo(function: Callable[[], None]) -> None:
    """Keep Dynamo out of the function and all that it calls. For finalizers, which can fire within compiled code.

    Dynamo would try to compile them too. Under ``fullgraph=True`` or strict export, its error would end the finalizer
    halfway and leave Dynamo switched off for the rest of the call.
    """
    if "torch._dynamo" not in sys.modules:
        return function()
    set_eval_frame = sys.modules["torch"]._C._dynamo.eval_frame.set_eval_frame
    callback = set_eval_frame(None)
    try:
        return function()
    finally:
        set_eval_frame(callback)


def expected_globals() -> dict[str, object]:
    """Return the globals that Dynamo's rewritten code takes for granted (upstream:dynamo-needs-torch-global)."""
    return {"torch": sys.modules.get("torch")}


def traceable_ref(module: object) -> Callable[[], object]:
    """Return a weak reference to the module, or a strong one up to 2.4 (upstream:dynamo-weakref-call)."""
    return (lambda: module) if _is_torch("2.3.", "2.4.") else weakref.ref(module)


def _force_dynamic(module: object) -> bool:
    """Tell Dynamo to trace a hooked module's code. Dynamo reads this as ``module.torchdynamo_force_dynamic``.

    Without it, torch.compile up to 2.4 and strict torch.export treat a module as a constant. They then

    1. call a Sequential's children directly, and so skip the Sequential's hooks;
    2. ignore a class's own ``__call__`` (pytorch/pytorch#138619);
    3. run the hooks of a torch.nn layer on fake tensors;
    4. miss later changes to the hooks (pytorch/pytorch#117758).

    torch.compile always gets True. Export gets True only for a module that fault 1 or 2 would affect. Faults 3 and 4 do
    an export no harm, whereas True makes it fail on a root module that has parameters of its own. For any other module
    the attribute must seem not to exist, so this raises AttributeError.
    """
    tracer = getattr(getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None), "current_tx", None)
    if tracer is None or not getattr(tracer, "export", False) or isinstance(module, sys.modules["torch"].nn.Sequential):
        return True
    if "__call__" in vars(type(module)) and not any(value is module for value in tracer.f_locals.values()):
        return True  # it has its own __call__, and is not the root
    raise AttributeError


# Tools that would lose the hooks


def _refuse_script(module: Any) -> object:
    if not module.__frontend_hooks__.sites:
        return module
    raise RuntimeError(
        f"torch.jit.script cannot compile the Python hooks on this {type(module).__name__}, and would leave them out. "
        "Call frontend_hooks.remove_hooks() on it first, or use torch.export or torch.jit.trace, which keep them."
    )


def refuse_fusion(cls: type, caller: FrameType | None) -> None:
    """Raise if the function that is looking up this stand-in is the one behind ``quantization.fuse_modules``.

    That tool merges layers such as a convolution and a batch norm into one. The hooks of each would be lost, or would
    get another layer's output. Its lookup of the layers' types is the only moment at which we can notice it.
    """
    if caller is not None and caller.f_globals.get("__name__") == "torch.ao.quantization.fuser_method_mappings":
        raise RuntimeError(
            f"This {cls.__name__} cannot be fused with other layers, because its hooks would no longer see its own "
            "input and output. Call frontend_hooks.remove_hooks() on it first, and hook the fused layer."
        )


def _get_qconfig(module: Any) -> object:
    """Keep quantization away from a hooked layer, and say so.

    torch.ao.quantization replaces each layer whose ``qconfig`` is not None by a new object, which would have no hooks.
    """
    own = own_attributes(module)
    if "qconfig" not in own:
        raise AttributeError("qconfig")
    if own["qconfig"] is None or not _quantization_may_replace(module):
        return own["qconfig"]
    warnings.warn(
        f"This {type(module).__name__} is not quantized, because its quantized replacement would lose its hooks. "
        "Call frontend_hooks.remove_hooks() on it first, and add the hooks to the quantized model.",
        stacklevel=2,
    )
    return None


def _set_qconfig(module: object, value: object) -> None:
    own_attributes(module)["qconfig"] = value


def _delete_qconfig(module: object) -> None:
    if "qconfig" not in own_attributes(module):
        raise AttributeError("qconfig")
    del own_attributes(module)["qconfig"]


def _quantization_may_replace(module: Any) -> bool:
    """Tell whether the class is in one of torch's tables or, since users have tables too, is a layer with weights."""
    tables = sys.modules.get("torch.ao.quantization.quantization_mappings")
    return bool(module._parameters) or any(type(module) in getattr(tables, name, ()) for name in _QUANTIZATION_TABLES)
