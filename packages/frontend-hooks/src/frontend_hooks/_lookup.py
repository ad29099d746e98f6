"""Helpers that look up attributes without going through the object's ``__getattribute__``, and `hookable_method`."""

import difflib
import functools
import inspect
import types
from typing import Any

MISSING: Any = object()

_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_PLAIN_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_CLASS_PROTOCOL = {"__class__", "__new__", "__init_subclass__", "__class_getitem__", "__subclasshook__"}
_COPY_PROTOCOL = {"__reduce_ex__", "__setstate__", "__copy__", "__deepcopy__"}


def class_attribute(cls: type, name: str) -> Any:
    """Return the raw attribute `name` from the ``__dict__`` of `cls` or of a base class, or else `MISSING`."""
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def own_attributes(obj: object) -> dict[str, Any]:
    """Return the ``__dict__`` of `obj`, or a new empty dict if it has none."""
    try:
        return object.__getattribute__(obj, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def bind(attribute: Any, obj: object, cls: type) -> Any:
    """Bind the class attribute `attribute` to `obj` by the descriptor protocol, as ``obj.name`` would."""
    get = getattr(type(attribute), "__get__", None)
    return attribute if get is None else get(attribute, obj, cls)


def inherited(obj: object, cls: type, name: str) -> Any:
    """Look up the attribute `name` for `obj` on the class `cls`, ignoring the object's own ``__dict__`` and type."""
    attribute = class_attribute(cls, name)
    if attribute is not MISSING:
        return bind(attribute, obj, cls)
    fallback = class_attribute(cls, "__getattr__")
    if fallback is MISSING:
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
    return bind(fallback, obj, cls)(name)


def is_special(name: str) -> bool:
    """Return whether `name` is a dunder name. Python's operators look those up only on the class, not the instance."""
    return name.startswith("__") and name.endswith("__")


def is_plain_method(cls: type, name: str) -> bool:
    """Return whether `name` is an ordinary method, so that ``cls.name(obj, ...)`` is the same as ``obj.name(...)``."""
    return isinstance(class_attribute(cls, name), _PLAIN_METHODS)


def is_overridden(obj: object, name: str) -> bool:
    """Return whether the ``__dict__`` of `obj` has an attribute `name`, which hides any method of that name."""
    return not is_special(name) and name in own_attributes(obj)


def hookable_method(obj: object, cls: type, name: str) -> Any:
    """Return the method `name` of `obj`, an instance of `cls`, or raise an error that says why it cannot be hooked."""
    if issubclass(cls, type):
        raise TypeError(f"Cannot hook {name!r} on the class {obj!r}: hooks belong to one object, so pass an instance.")
    refusal = f"Cannot hook {cls.__name__}.{name}"
    if cls.__flags__ & _IMMUTABLE_TYPE and not issubclass(cls, types.ModuleType):
        raise TypeError(
            f"{refusal}: {cls.__name__} is a built-in or extension type, whose instances cannot be changed. "
            "Use an instance of a Python subclass, or of a class that wraps it."
        )
    if name in _CLASS_PROTOCOL:
        raise TypeError(f"{refusal}: it acts on the class, not on one object. Patch the class instead.")
    if name in _COPY_PROTOCOL:
        raise TypeError(f"{refusal}: it is what carries hooks over to copies. Hook __getstate__ or __reduce__ instead.")

    attribute = class_attribute(cls, name)
    if inspect.isdatadescriptor(attribute) or isinstance(attribute, functools.cached_property):
        kind = "slot" if isinstance(attribute, types.MemberDescriptorType) else "property"
        raise TypeError(f"{refusal}: it is a {kind}, not a method. Hook a method that uses it instead.")
    if is_overridden(obj, name):
        method = own_attributes(obj)[name]
    elif attribute is not MISSING:
        method = bind(attribute, obj, cls)
    else:
        method = _from_getattr(obj, cls, name, refusal)
    if not callable(method) or isinstance(method, type):
        what = "a class" if isinstance(method, type) else f"of type {type(method).__name__}"
        raise TypeError(f"{refusal}: it is {what}, not a method. Pass the name of a method.")
    return method


def _from_getattr(obj: object, cls: type, name: str, refusal: str) -> Any:
    try:
        method = MISSING if is_special(name) else inherited(obj, cls, name)
    except AttributeError:
        method = MISSING
    if method is MISSING:
        near = difflib.get_close_matches(name, [*dir(cls), *own_attributes(obj)], n=1, cutoff=0.8)
        advice = f"Did you mean {near[0]!r}?" if near and near[0] != name else "Pass the name of a method."
        raise AttributeError(f"{refusal}: the object has no such method. {advice}")
    if callable(method) and not (inspect.isroutine(method) or isinstance(method, functools.partial)):
        raise TypeError(
            f"{refusal}: it is a {type(method).__name__} object, not a method. "
            f"Hook that object itself, with register_forward_hook(obj.{name}, hook)."
        )
    return method
