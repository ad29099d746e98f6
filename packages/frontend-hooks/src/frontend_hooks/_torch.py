"""The workarounds that make torch's tools, such as torch.compile, see our hooks. This module does not import torch.

While a module is hooked, its type is a generated subclass of its original class (a *stand-in*), which holds the
wrappers that run the hooks.

Dynamo, the tracer behind torch.compile and strict torch.export, reimplements Python's attribute lookup, and not always
correctly. Where it differs from Python, it would silently skip a hook. Every private torch name that this package uses
is in this file. A tag such as ``upstream:NAME`` refers to an entry in upstream-issues.toml, our list of known torch
bugs.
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
"""The name of the method that ``Module.__call__`` delegates to. It runs torch's own hooks and ``forward``."""

STORE = "_forward_hooks_always_called"
"""The name of the ``nn.Module`` attribute, a dict, in which we store a module's hooks under `STORE_KEY`.

Dynamo can reuse a graph for another module only if it reaches the hooks through the module's own attributes. A new
attribute would show in ``vars(module)``, so we borrow one of torch's dicts. That is safe: torch only checks whether
this dict contains the id of one of its own hooks, and those ids are never negative.
"""
STORE_KEY = -1

# TransformerEncoderLayer runs as a fused kernel, which skips its submodules, only if this attribute is not 0.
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
    """Return whether `cls` is a subclass of ``torch.nn.Module``.

    For Dynamo's sake, hooked modules differ from other hooked objects in two ways. ``module.__class__`` is our
    generated subclass instead of the original class, because Dynamo looks up methods there. And if ``forward`` was
    assigned on the instance, the wrapper that runs the hooks goes into the instance's ``__dict__`` instead of on the
    class.
    """
    return _module_class() in cls.__mro__


def is_looked_up_by_type(cls: type) -> bool:
    """Return whether `cls` is one of torch.nn's layers, for which our generated subclass should compare equal to `cls`.

    Many tools find such a layer with ``type(module) == nn.Linear`` or ``table[type(module)]``, and that should still
    work when it is hooked. For other classes, equality is unsafe, because their methods may call
    ``super()``. Dynamo resolves that call with ``__mro__.index(cls)``, which would find the subclass instead of `cls`.
    torch.nn's layers do not call ``super()`` in a forward pass, but ``Module`` itself does.
    """
    return is_module(cls) and cls is not _module_class() and str(cls.__module__).startswith("torch.nn.modules.")


def class_attributes(base: type) -> dict[str, object]:
    """Return the extra attributes that our generated subclass of the module class `base` needs for torch's tools."""
    attributes: dict[str, object] = {"__prepare_scriptable__": _refuse_script}
    attributes[STORE] = {}  # a default for a clone whose __dict__ is still empty
    if not hasattr(base, "torchdynamo_force_dynamic"):
        attributes["torchdynamo_force_dynamic"] = property(_force_dynamic)
    if not hasattr(base, "qconfig"):
        attributes["qconfig"] = property(_get_qconfig, _set_qconfig, _delete_qconfig)
    # GraphModule.recompile() looks for `_wrapped_call` in vars(type(self)). If the subclass lacked it, recompile()
    # would wrap __call__ around itself.
    if "_wrapped_call" in vars(base):
        attributes["_wrapped_call"] = vars(base)["_wrapped_call"]
    if fuses_submodules(base):
        attributes[_FUSABLE] = property(lambda self: 0, lambda self, x: own_attributes(self).update({_FUSABLE: x}))
    return attributes


def fuses_submodules(cls: type) -> bool:
    """Return whether `cls` is a layer that can run inference as one fused kernel, without calling its submodules.

    Such a layer avoids the kernel while it has one of torch's hooks. `class_attributes` makes it do so for our hooks
    too.
    """
    return getattr(sys.modules.get("torch.nn.modules.transformer"), "TransformerEncoderLayer", None) in cls.__mro__


# ---- storing the table of hooks inside a torch module ----


def can_store_table(obj: object, base: type, hooked_names: Collection[str]) -> bool:
    """Return whether `obj` is a torch module whose hooks can be stored inside it, in the dict named by `STORE`.

    That is impossible before ``Module.__init__`` has created the dict, or if ``__getattribute__`` is hooked, since
    reading the dict would then run hooks. On torch 2.3 and 2.4 it is avoided. Storing hooks this way lets modules share
    one wrapper function, but Dynamo compiles each module separately there, and would soon hit its limit on recompiling
    that function.
    """
    if not is_module(base) or _is_torch("2.3.", "2.4."):
        return False
    return STORE in own_attributes(obj) and "__getattribute__" not in hooked_names


def graph_key(hook: object) -> Hashable:
    """Return a key made of the hook's code and the integers that it closes over or has as defaults.

    Dynamo needs separate graphs for hooks with different keys, so modules with such hooks should not share a generated
    subclass. They would share its wrapper function too, and Dynamo allows only a few graphs for one function.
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
        with contextlib.suppress(ValueError):  # an empty cell: the closure variable is not assigned yet
            held.append(cell.cell_contents)
    integers = tuple(value for value in held + defaults if type(value) is int)
    if _is_torch("2.6.", "2.7.", "2.8.", "2.9.", "2.10.", "2.11.", "2.12."):
        # On these releases, Dynamo may not guard on a function's constant default arguments, and would reuse one hook's
        # graph for a hook with other defaults (upstream:dynamo-unguarded-defaults). So add the constant defaults to the
        # key, which forces a recompilation. Constants are told from tensors by having no __dict__.
        return hook.__code__, integers, tuple(repr(value) for value in defaults if not hasattr(value, "__dict__"))
    return hook.__code__, integers


def stored_table(module: Any) -> Any:
    """Return the table of hooks that is stored in `module`, or None. This code must stay traceable by Dynamo."""
    return module._forward_hooks_always_called.get(STORE_KEY)


def store_table(module: object, table: object, separate: bool) -> None:
    """Store `table`, a table of hooks, in the dict `STORE` of `module`.

    With `separate`, that dict is copied first. A shallow copy of a module needs this, as it shares the original's dict.
    """
    own = own_attributes(module)
    if separate:
        own[STORE] = copy.copy(own[STORE])
    own[STORE][STORE_KEY] = table


def discard_table(module: object) -> None:
    """Remove the table of hooks from `module`, if it has one."""
    own_attributes(module).get(STORE, {}).pop(STORE_KEY, None)


# ---- hooks on a torch module's __call__ ----


def can_hook_call_impl(obj: object, base: type) -> bool:
    """Return whether ``obj(...)`` only calls ``obj._call_impl(...)``, so that hooks can wrap that method instead.

    Wrapping ``_call_impl`` is better for two reasons. First, Dynamo skips
    ``__call__`` and goes straight to ``_call_impl``: always for a GraphModule, and for every module up to torch 2.5
    (pytorch/pytorch#138619). Second, torch.fx replaces ``Module.__call__`` to record calls of leaf modules. A hook
    around ``__call__`` would be traced into the graph, and would then run a second time when the graph calls the leaf.
    """
    own = own_attributes(obj)
    if CALL_IMPL in own or own.get("_compiled_call_impl") is not None:  # Module.compile() sets _compiled_call_impl
        return False
    return not _overrides_call(base)


def _overrides_call(cls: type) -> bool:
    is_graph_module = "_wrapped_call" in vars(cls)
    return not is_graph_module and class_attribute(cls, "__call__") is not vars(_module_class())["__call__"]


def compiler_skips_call(base: type) -> bool:
    """Return whether `base` overrides ``__call__`` and Dynamo ignores that, as up to 2.5 (pytorch/pytorch#138619)."""
    return is_module(base) and _is_torch("2.3.", "2.4.", "2.5.") and _overrides_call(base)


def lookup_that_leads_to_call(metaclass: type) -> Callable[[type, str], object]:
    """Return a metaclass ``__getattribute__`` that makes Dynamo run the hooks on a ``__call__`` that it would skip.

    Instead of ``__call__``, Dynamo reads ``_call_impl`` from the module's *class*. The returned method answers that
    lookup with our wrapper of ``__call__``. Eager calls are not affected, because they read ``_call_impl`` from the
    *instance*, and a metaclass takes no part in that lookup.
    """
    lookup: Any = metaclass.__getattribute__

    def __getattribute__(cls: type, name: str) -> object:
        return lookup(cls, "__call__" if name == CALL_IMPL and "__call__" in vars(cls) else name)

    return __getattribute__


# ---- torch.compile and torch.export ----


def note_change(obj: object) -> None:
    """Make compiled code re-evaluate its guards on the module `obj`, after its hooks have changed.

    From torch 2.9 to 2.11, compiled code skips the guards on a module unless the module's ``__dict__`` has been written
    to. It would therefore miss that hooking changed the module's class (pytorch/pytorch#117758). So this function
    writes an entry of the ``__dict__`` and then restores it.
    """
    own = own_attributes(obj)
    if STORE in own and is_module(type(obj)):
        value = own[STORE]
        own[STORE] = copy.copy(value)
        own[STORE] = value


def is_tracing_proxy(bases: tuple[type, ...]) -> bool:
    """Return whether `bases` belong to the proxy class that torch.export creates to run in place of a module."""
    return any(base.__name__ == "AttrProxy" and base.__module__.startswith("torch.") for base in bases)


def constant_while_tracing(function: Callable[_P, bool]) -> Callable[_P, bool]:
    """Make Dynamo call `function` instead of tracing it, as ``torch.compiler.assume_constant_result`` does.

    This serves for code that Dynamo cannot trace, or traces wrongly. For example, up to torch 2.4 it evaluates
    ``cls.method is method`` as false for an inherited method (upstream:dynamo-inherited-method-identity).
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def call_without_dynamo(function: Callable[[], None]) -> None:
    """Call `function` with Dynamo switched off.

    Use this for finalizers, which can fire in the middle of compiled code.

    Dynamo would otherwise try to compile the finalizer too. Under ``fullgraph=True`` or strict export, the resulting
    error would abort the finalizer halfway and leave Dynamo switched off for the rest of the call.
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
    """Return the globals that our wrapper functions need for Dynamo's sake.

    The bytecode that Dynamo generates for a function assumes that it has a global ``torch``
    (upstream:dynamo-needs-torch-global).
    """
    return {"torch": sys.modules.get("torch")}


def traceable_ref(module: object) -> Callable[[], object]:
    """Return a function that returns `module`: a weak reference, or a closure where Dynamo cannot trace calling one.

    Dynamo cannot up to torch 2.4 (upstream:dynamo-weakref-call).
    """
    return (lambda: module) if _is_torch("2.3.", "2.4.") else weakref.ref(module)


def _force_dynamic(module: object) -> bool:
    """Tell Dynamo to trace a hooked module's code.

    Dynamo reads this property as ``module.torchdynamo_force_dynamic``.

    Without it, torch.compile up to 2.4 and strict torch.export treat a module as a constant. They then
    1. call a Sequential's children directly, and so skip the Sequential's hooks;
    2. ignore a class's own ``__call__`` (pytorch/pytorch#138619);
    3. run the hooks of a torch.nn layer on fake tensors;
    4. miss later changes to the hooks (pytorch/pytorch#117758).

    Under torch.compile, the result is always True. Under export, True makes tracing fail for a root module that has
    parameters of its own, and problems 3 and 4 do no harm. So under export the result is True only for a module that
    problem 1 or 2 would affect. For other modules the attribute must appear to be absent, so this raises
    AttributeError.
    """
    tracer = getattr(getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None), "current_tx", None)
    if tracer is None or not getattr(tracer, "export", False) or isinstance(module, sys.modules["torch"].nn.Sequential):
        return True
    if "__call__" in vars(type(module)) and not any(value is module for value in tracer.f_locals.values()):
        return True  # the module has its own __call__, and is not the root module being exported
    raise AttributeError


# ---- guards against torch tools that would silently drop the hooks ----


def _refuse_script(module: Any) -> object:
    if not module.__frontend_hooks__.sites:
        return module
    raise RuntimeError(
        f"torch.jit.script cannot compile the Python hooks on this {type(module).__name__}, and would leave them out. "
        "Call frontend_hooks.remove_hooks() on it first, or use torch.export or torch.jit.trace, which keep them."
    )


def refuse_fusion(cls: type, caller: FrameType | None) -> None:
    """Raise if ``torch.ao.quantization.fuse_modules`` is about to fuse a hooked layer of the class `cls`.

    That tool merges layers, such as a convolution and a batch norm, into one. Their hooks would be lost, or would see
    another layer's output. The only moment at which we can notice the tool is when it hashes a layer's type for a dict
    lookup. So the metaclass's ``__hash__`` calls this function, and `caller` is the frame that does the lookup.
    """
    if caller is not None and caller.f_globals.get("__name__") == "torch.ao.quantization.fuser_method_mappings":
        raise RuntimeError(
            f"This {cls.__name__} cannot be fused with other layers, because its hooks would no longer see its own "
            "input and output. Call frontend_hooks.remove_hooks() on it first, and hook the fused layer."
        )


def _get_qconfig(module: Any) -> object:
    """The getter of a hooked layer's ``qconfig``. If quantization would replace the layer, warn and return None.

    torch.ao.quantization replaces each layer whose ``qconfig`` is not None with a new object, which would have no
    hooks.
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
    """Return whether quantization might replace `module` with a new layer.

    It might if the class is in one of torch's default mappings. Users can pass mappings of their own, so any module
    with parameters counts too.
    """
    tables = sys.modules.get("torch.ao.quantization.quantization_mappings")
    return bool(module._parameters) or any(type(module) in getattr(tables, name, ()) for name in _QUANTIZATION_TABLES)
