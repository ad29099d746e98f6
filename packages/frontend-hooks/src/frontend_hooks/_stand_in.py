"""Creating the generated subclass (the *stand-in*) that replaces an object's class while the object has hooks.

Python looks up ``obj()`` and the other operators on the class, so hooking them for one object means giving that object
another class. The alternatives are worse. Patching the shared class slows down every other instance. A wrapper in the
instance's ``__dict__`` does not work for operators or with ``__slots__``, forms a reference cycle, and makes copies
call the method of the original object.

The subclass is meant to be invisible. Creating it runs neither ``__init_subclass__`` nor a metaclass's Python code, so
it is not added to any plugin registry. Code can still get it with ``type(obj)``. Calling it, subclassing it, setting an
attribute on it and ``isinstance`` are then all forwarded to the original class, which this package calls the *real
class*.
"""

import copyreg
import dataclasses
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from . import _torch
from ._lookup import MISSING, class_attribute

# A subclass does not inherit these class attributes, so they are copied to the generated subclass.
_IDENTITY = ("__annotations__", "__firstlineno__", "__type_params__")


class StandIn(type):
    """The metaclass of the subclasses that are generated for hooked objects. It forwards to the original class.

    `_metaclass` combines it with the original class's own metaclass.
    """

    __frontend_hooks__: Any
    """The `WrapperSet` that tracks the wrappers for hooked methods on this generated subclass."""
    __displaced__: list[tuple[object, object]]
    """An undo log for patches of a hooked method, as in ``type(obj).run = patch``.

    Each pair has our wrapper that was assigned over, and the original class's own attribute at that time. If the
    patcher later assigns the wrapper back, the original class gets that attribute back instead.
    """
    __shadowed__: dict[str, object]
    """For each name that was assigned with ``type(obj).name = ...``, the original class's previous attribute.

    ``del type(obj).name`` restores that attribute.
    """

    def __new__(mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any], /, **kwargs: Any) -> Any:
        """Handle ``class New(type(hooked_obj))`` by deriving `New` from the object's original class instead.

        `make_stand_in` bypasses this method when it creates our own subclasses.
        """
        # torch.export runs an instance of the new class in place of the hooked module, so that class needs our
        # wrappers.
        if _torch.is_tracing_proxy(bases):
            namespace = (
                next(base for base in bases if isinstance(base, StandIn)).__frontend_hooks__.attributes() | namespace
            )
        # Set `__module__` to the caller's module, as a direct call of type() would.
        namespace = {"__module__": sys._getframe(1).f_globals.get("__name__"), **namespace}
        return types.new_class(name, tuple(map(real_class, bases)), kwargs, lambda body: body.update(namespace))

    @property
    def __bases__(cls) -> tuple[type, ...]:  # type: ignore[override]
        # Report the bases of the original class. Some code, such as torch's parametrize, removes its own subclass with
        # ``obj.__class__ = obj.__class__.__bases__[0]``, and that must still work while the object is hooked.
        return real_class(cls).__bases__  # type: ignore[no-any-return]

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return real_class(cls)(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, real_class(cls))

    def __subclasscheck__(cls, subclass: type) -> bool:
        # Do not call issubclass() here. If the original class is an ABC, it would ask each of its subclasses, including
        # this one, and recurse forever.
        return type.__subclasscheck__(real_class(cls), subclass)

    def __setattr__(cls, name: str, value: object) -> None:
        # Forward the assignment to the original class, and remember how to undo it. A tool such as mock.patch undoes
        # its patch in one of two ways: it assigns back what it found in vars(cls), which is our wrapper, or it deletes
        # the name if it found nothing. In both cases the original class must get its own attribute back.
        had = vars(real_class(cls)).get(name, MISSING)
        value = next((theirs for ours, theirs in cls.__displaced__ if ours is value), value)
        if name in vars(cls):
            cls.__displaced__.append((vars(cls)[name], had))
        cls.__shadowed__.setdefault(name, had)
        _patch_real_class(cls, name, value)

    def __delattr__(cls, name: str) -> None:
        _patch_real_class(cls, name, cls.__shadowed__.pop(name, MISSING))


def _patch_real_class(cls: StandIn, name: str, value: object) -> None:
    with cls.__frontend_hooks__.class_patched(name):
        if value is MISSING:
            delattr(real_class(cls), name)
        else:
            setattr(real_class(cls), name, value)


class _RealClassMethod(classmethod):  # type: ignore[type-arg]
    """A classmethod for the generated subclass, which passes the original class as ``cls`` instead of the subclass."""

    name: str

    def __get__(self, obj: object, cls: type | None = None, /) -> Any:
        return getattr(real_class(cls or type(obj)), self.name)


class _Silencer:
    """A base class that keeps the original class's ``__init_subclass__`` from running for our generated subclass.

    It precedes the original class in the MRO only while the subclass is being created.
    """

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """Do nothing. In particular, do not call ``super().__init_subclass__()``."""


def real_class(cls: Any) -> Any:
    """Return the original class if `cls` is a subclass that was generated for a hooked object, and otherwise `cls`."""
    return cls.__base__ if isinstance(cls, StandIn) else cls


def make_stand_in(base: type, attributes: dict[str, object], more_bases: tuple[type, ...]) -> StandIn:
    """Generate a subclass of `base` and `more_bases` with `attributes`, and the name and memory layout of `base`."""
    bases = (base, *more_bases)
    namespace = {
        **{name: vars(base)[name] for name in _IDENTITY if name in vars(base)},
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__slots__": (),
        "__displaced__": [],
        "__shadowed__": {},
        **_class_methods(base),
        **attributes,
    }
    silence = class_attribute(base, "__init_subclass__") is not vars(object)["__init_subclass__"]
    # For torch.nn's layers, make the subclass compare equal to `base`, unless `base` has a reducer in copyreg. pickle
    # would then find that reducer for the subclass too, skip our __reduce_ex__, and lose the hooks.
    equals_real = _torch.is_looked_up_by_type(base) and base not in copyreg.dispatch_table
    meta = _metaclass(type(base), silence, _torch.compiler_skips_call(base), equals_real)
    cls: StandIn = _native(meta, "__new__")(meta, base.__name__, bases, namespace)
    _native(meta, "__init__")(cls, base.__name__, bases, namespace)
    remove_attribute(cls, "__slots__")  # code that iterates over self.__slots__ must see the slots of `base`
    if silence:
        vars(type)["__bases__"].__set__(cls, bases)  # assigning __bases__ recomputes the MRO, now without _Silencer
    return cls


def set_attribute(cls: type, name: str, value: object) -> None:
    """Set an attribute on the generated subclass `cls` itself. Plain `setattr` would forward to the original class."""
    _native(type(cls), "__setattr__")(cls, name, value)


def remove_attribute(cls: type, name: str) -> None:
    """Delete an attribute of the generated subclass `cls` itself.

    Plain `delattr` would forward to the original class.
    """
    _native(type(cls), "__delattr__")(cls, name)


def set_class(obj: object, cls: type) -> None:
    """Change the type of `obj` to `cls`, bypassing any custom ``__setattr__`` or ``__class__`` property."""
    vars(object)["__class__"].__set__(obj, cls)


def frozen_guards(base: type) -> dict[str, object]:
    """If `base` is a frozen dataclass, return a ``__setattr__`` and ``__delattr__`` that keep its subclass frozen.

    The dataclass's own methods allow setting new attributes on an instance of a subclass, which a hooked object is.
    """
    if not getattr(vars(base).get("__dataclass_params__"), "frozen", False):
        return {}

    def __setattr__(self: object, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    def __delattr__(self: object, name: str) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot delete field {name!r}")

    return {"__setattr__": __setattr__, "__delattr__": __delattr__}


def _class_methods(base: type) -> dict[str, object]:
    """Return replacements for the classmethods of `base`, so that their `cls` is never our generated subclass."""
    names = {name for cls in base.__mro__ for name, value in vars(cls).items() if isinstance(value, classmethod)}
    methods: dict[str, object] = {}
    for name in names - {"__init_subclass__"}:
        if isinstance(original := class_attribute(base, name), classmethod):
            methods[name] = method = _RealClassMethod(original.__func__)
            method.name = name
    return methods


def _native(meta: type, name: str) -> Any:
    """Return the C implementation of the method `name` of the metaclass `meta`, skipping Python overrides."""
    found = (vars(cls)[name] for cls in meta.__mro__ if name in vars(cls))
    return next(x for x in found if isinstance(x, (types.BuiltinFunctionType, types.WrapperDescriptorType)))


def _mro_with_silencer(cls: type) -> list[type]:
    # _Silencer has to precede the original class in the MRO. Making it the first base would change the memory layout,
    # so it is inserted only into the MRO. It is needed only while the class is being created. The presence of __slots__
    # signals that phase, because `make_stand_in` deletes __slots__ afterwards.
    order = type.mro(cls)
    return [cls, _Silencer, *order[1:]] if "__slots__" in vars(cls) else order


def _equals_real_class(cls: type, other: object) -> bool:
    return bool(real_class(cls) == real_class(other))


def _hash_of_real_class(cls: type) -> int:
    _torch.refuse_fusion(cls, sys._getframe().f_back)
    return hash(real_class(cls))


@functools.cache
def _metaclass(real: type, silence: bool, lead_to_call: bool, equals_real: bool) -> Any:
    """Return the metaclass for generating subclasses of a class whose own metaclass is `real`.

    Args:
        real: The metaclass of the hooked object's original class.
        silence: Keep the original class's ``__init_subclass__`` from running.
        lead_to_call: Work around Dynamo ignoring a module's own ``__call__``. See `_torch.lookup_that_leads_to_call`.
        equals_real: Make the subclass compare and hash equal to the original class.
    """
    # `real` has to be the first base in case it is written in C, so its methods would hide those of `StandIn`. Copying
    # the methods of `StandIn` into the new metaclass gives them priority again.
    namespace = {**vars(StandIn), "mro": _mro_with_silencer} if silence else dict(vars(StandIn))
    if lead_to_call:
        namespace["__getattribute__"] = _torch.lookup_that_leads_to_call(real)
    if equals_real:
        namespace.update(__eq__=_equals_real_class, __hash__=_hash_of_real_class)
    meta: Any = type("StandIn", (StandIn,) if real is type else (real, StandIn), namespace)
    copyreg.pickle(meta, _reduce_to_real_class)
    return meta


def _reduce_to_real_class(cls: StandIn) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    return real_class, (real_class(cls),)
