"""What a hooked ``torch.nn.Module`` needs so that torch's tracers see its hooks. Nothing here imports torch.

The tracers do not follow Python's attribute lookup exactly, and where they depart from it they would skip a hook
without a word. Every private torch name that this package knows is in this file.
"""

import copy
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ._lookup import class_attribute, own_attributes


def _module_class() -> Any:
    return getattr(sys.modules.get("torch.nn.modules.module"), "Module", None)


def is_module(cls: type) -> bool:
    """Tell whether this is a subclass of ``torch.nn.Module``.

    Such an object's ``__class__`` has to be its true type, as Dynamo reaches methods and guards through it. And hooks
    around an instance's own ``forward`` have to sit in its ``__dict__``, as Dynamo looks there first.
    """
    return _module_class() in cls.__mro__


def class_attributes(base: type) -> dict[str, object]:
    """Return what the stand-in for a module class needs besides its wrappers."""
    attributes: dict[str, object] = {"__prepare_scriptable__": _refuse_script}
    if not hasattr(base, "torchdynamo_force_dynamic"):
        attributes["torchdynamo_force_dynamic"] = property(_force_dynamic)
    # GraphModule.recompile() looks for this in vars(type(self)), and without it wraps __call__ around itself.
    if "_wrapped_call" in vars(base):
        attributes["_wrapped_call"] = vars(base)["_wrapped_call"]
    if fuses_submodules(base):
        attributes[_FUSABLE] = property(lambda self: 0, lambda self, x: own_attributes(self).update({_FUSABLE: x}))
    return attributes


_FUSABLE = "activation_relu_or_gelu"


def fuses_submodules(cls: type) -> bool:
    """Tell whether this is a layer that for inference runs one kernel in place of its submodules.

    It does not while it has hooks, be they torch's or ours.
    """
    return getattr(sys.modules.get("torch.nn.modules.transformer"), "TransformerEncoderLayer", None) in cls.__mro__


def note_change(module: object) -> None:
    """Write to the module's ``__dict__``, and leave it as it was.

    From 2.9 to 2.11, Dynamo skips the guards of a module whose dicts have not been written to, and so would miss a
    new class (pytorch/pytorch#117758).
    """
    own, name = own_attributes(module), "_forward_hooks_always_called"
    if name in own:
        value = own[name]
        own[name] = copy.copy(value)
        own[name] = value


CALL_IMPL = "_call_impl"


def can_hook_call_impl(obj: object, base: type) -> bool:
    """Tell whether ``obj(...)`` comes down to ``obj._call_impl(...)``, which is then the better place for its hooks.

    Dynamo goes straight there: up to 2.5 for every module, and still for a GraphModule. And torch.fx replaces
    ``Module.__call__`` to record a leaf, so that a hook around that would be traced and then run a second time.
    """
    own = own_attributes(obj)
    if CALL_IMPL in own or own.get("_compiled_call_impl") is not None:  # the latter is set by Module.compile()
        return False
    return not _overrides_call(base)


def _overrides_call(cls: type) -> bool:
    is_graph_module = "_wrapped_call" in vars(cls)
    return not is_graph_module and class_attribute(cls, "__call__") is not vars(_module_class())["__call__"]


def compiler_skips_call(base: type) -> bool:
    """Tell whether Dynamo passes over this class's own ``__call__``, as it does up to 2.5 (pytorch/pytorch#138619)."""
    return is_module(base) and _is_torch("2.3.", "2.4.", "2.5.") and _overrides_call(base)


def lookup_that_leads_to_call(metaclass: type) -> Callable[[type, str], object]:
    """Return a metaclass's ``__getattribute__`` that sends such a Dynamo to the hooks on ``__call__``.

    It asks the class for ``_call_impl``, whereas a real call asks the instance, which a metaclass has no say in.
    """
    lookup: Any = metaclass.__getattribute__

    def __getattribute__(cls: type, name: str) -> object:
        return lookup(cls, "__call__" if name == CALL_IMPL and "__call__" in vars(cls) else name)

    return __getattribute__


def _is_torch(*prefixes: str) -> bool:
    return str(sys.modules["torch"].__version__).startswith(prefixes)


def is_tracing_proxy(bases: tuple[type, ...]) -> bool:
    """Tell whether these are the bases of the class that torch.export makes to run in a module's place."""
    return any(base.__name__ == "AttrProxy" and base.__module__.startswith("torch.") for base in bases)


def constant_while_tracing(function: Callable[[], bool]) -> Callable[[], bool]:
    """Make Dynamo call the function instead of tracing it, as ``torch.compiler.assume_constant_result`` does.

    Up to 2.4, Dynamo finds ``cls.method is method`` false when the method is inherited.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def expected_globals() -> dict[str, object]:
    """Return the globals that a compiled function needs: the bytecode that Dynamo makes in 2.5 may use ``torch``."""
    return {"torch": sys.modules.get("torch")}


def traceable_ref(module: object) -> Callable[[], object]:
    """Return a weak reference to the module, or a strong one up to 2.4, where Dynamo cannot call a weak one."""
    return (lambda: module) if _is_torch("2.3.", "2.4.") else weakref.ref(module)


def _force_dynamic(module: object) -> bool:
    """Keep Dynamo from treating the module as a constant, as torch.compile does up to 2.4 and strict export for longer.

    It would unroll a Sequential past its hooks, pass over a class's own ``__call__``, run a torch.nn layer's hooks on
    fake tensors, and miss later changes. Export needs a root with parameters of its own to stay a constant, and of
    those faults only the first two concern it.
    """
    tracer = getattr(getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None), "current_tx", None)
    if tracer is None or not getattr(tracer, "export", False) or isinstance(module, sys.modules["torch"].nn.Sequential):
        return True
    if "__call__" in vars(type(module)) and not any(value is module for value in tracer.f_locals.values()):
        return True
    raise AttributeError


def _refuse_script(module: Any) -> object:
    if not module.__frontend_hooks__.sites:
        return module
    raise RuntimeError(
        f"torch.jit.script cannot compile the Python hooks on this {type(module).__name__}, and would leave them out. "
        "Call frontend_hooks.remove_hooks() on it first, or use torch.export or torch.jit.trace, which keep them."
    )
