"""A *stand-in* is a subclass that takes the place of an object's real class while the object is hooked.

Python finds ``obj()`` and the other operators on the class, so hooking one object means giving it another class.
The alternatives are worse. Patching the shared class slows every other instance of it. A wrapper in the instance's
``__dict__`` misses operators and slots, forms a reference cycle, and makes copies compute on the original.

A stand-in tries not to be noticed. Making one runs neither ``__init_subclass__`` nor a metaclass's Python code, so it
enters no registry. Code that gets hold of it through ``type(obj)`` and calls it, subclasses it, sets an attribute on it
or tests an instance against it reaches the real class.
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

# A subclass does not inherit these, so the stand-in needs copies.
_IDENTITY = ("__annotations__", "__firstlineno__", "__type_params__")


class StandIn(type):
    """The metaclass of stand-ins; it is combined with the metaclass of the real class."""

    __frontend_hooks__: Any
    """The stand-in's `WrapperSet`."""
    __displaced__: list[tuple[object, object]]
    """One pair for each time that someone assigned over a wrapper, as in ``type(obj).run = patch``: that wrapper, and
    what the real class had under its name. Assigning the wrapper back restores what the real class had."""
    __shadowed__: dict[str, object]
    """What the real class had under each name that was assigned through the stand-in. Deleting the name restores it."""

    def __new__(mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any], /, **kwargs: Any) -> Any:
        """Subclass the real class when someone subclasses a stand-in. `make_stand_in` does not come through here."""
        if _torch.is_tracing_proxy(bases):  # torch.export runs this class in the object's place, so it needs the hooks
            namespace = (
                next(base for base in bases if isinstance(base, StandIn)).__frontend_hooks__.attributes() | namespace
            )
        namespace = {"__module__": sys._getframe(1).f_globals.get("__name__"), **namespace}  # as type() would set it
        return types.new_class(name, tuple(map(real_class, bases)), kwargs, lambda body: body.update(namespace))

    @property
    def __bases__(cls) -> tuple[type, ...]:  # type: ignore[override]
        # ``obj.__class__ = obj.__class__.__bases__[0]`` is how torch's parametrize, for one, removes its own subclass.
        return real_class(cls).__bases__  # type: ignore[no-any-return]

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return real_class(cls)(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, real_class(cls))

    def __subclasscheck__(cls, subclass: type) -> bool:
        # issubclass() could recurse for ever: an abstract base class asks each of its subclasses, this one included.
        return type.__subclasscheck__(real_class(cls), subclass)

    def __setattr__(cls, name: str, value: object) -> None:
        # A tool such as mock.patch undoes its patch by assigning what it found in vars(cls), which is our wrapper, or
        # by deleting the name if it found nothing. In both cases the real class must get back what it had itself.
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
    """A class method of the stand-in whose ``cls`` is the real class."""

    name: str

    def __get__(self, obj: object, cls: type | None = None, /) -> Any:
        return getattr(real_class(cls or type(obj)), self.name)


class _Silencer:
    """Keeps a new stand-in out of the real class's registries, by preceding that class in the MRO for a moment."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """Keep the real class's ``__init_subclass__`` from being reached."""


def real_class(cls: Any) -> Any:
    """Return the class that `cls` stands in for, or else `cls` itself."""
    return cls.__base__ if isinstance(cls, StandIn) else cls


def make_stand_in(base: type, attributes: dict[str, object], more_bases: tuple[type, ...]) -> StandIn:
    """Make a subclass of `base` and `more_bases` with these attributes, and the name and memory layout of `base`."""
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
    # If the stand-in equalled a class that has a reducer in copyreg, pickle would use that reducer and lose the hooks.
    equals_real = _torch.is_looked_up_by_type(base) and base not in copyreg.dispatch_table
    meta = _metaclass(type(base), silence, _torch.compiler_skips_call(base), equals_real)
    cls: StandIn = _native(meta, "__new__")(meta, base.__name__, bases, namespace)
    _native(meta, "__init__")(cls, base.__name__, bases, namespace)
    remove_attribute(cls, "__slots__")  # methods that walk self.__slots__ must find the real ones
    if silence:
        vars(type)["__bases__"].__set__(cls, bases)  # works out the MRO again, now without _Silencer
    return cls


def set_attribute(cls: type, name: str, value: object) -> None:
    """Set an attribute on the stand-in itself."""
    _native(type(cls), "__setattr__")(cls, name, value)


def remove_attribute(cls: type, name: str) -> None:
    """Remove an attribute from the stand-in itself."""
    _native(type(cls), "__delattr__")(cls, name)


def set_class(obj: object, cls: type) -> None:
    """Change the object's type, whatever its ``__setattr__`` and ``__class__`` say."""
    vars(object)["__class__"].__set__(obj, cls)


def frozen_guards(base: type) -> dict[str, object]:
    """Return methods that keep a frozen dataclass frozen.

    The dataclass's own ``__setattr__`` and ``__delattr__`` allow new attributes on an instance of a subclass.
    """
    if not getattr(vars(base).get("__dataclass_params__"), "frozen", False):
        return {}

    def __setattr__(self: object, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    def __delattr__(self: object, name: str) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot delete field {name!r}")

    return {"__setattr__": __setattr__, "__delattr__": __delattr__}


def _class_methods(base: type) -> dict[str, object]:
    """Return replacements for the class methods of `base`, so that their `cls` is never the stand-in."""
    names = {name for cls in base.__mro__ for name, value in vars(cls).items() if isinstance(value, classmethod)}
    methods: dict[str, object] = {}
    for name in names - {"__init_subclass__"}:
        if isinstance(original := class_attribute(base, name), classmethod):
            methods[name] = method = _RealClassMethod(original.__func__)
            method.name = name
    return methods


def _native(meta: type, name: str) -> Any:
    """Return the C implementation of a metaclass's method, so that no override written in Python runs."""
    found = (vars(cls)[name] for cls in meta.__mro__ if name in vars(cls))
    return next(x for x in found if isinstance(x, (types.BuiltinFunctionType, types.WrapperDescriptorType)))


def _mro_with_silencer(cls: type) -> list[type]:
    # _Silencer has to come before the real class. As the first base it would change the memory layout, so it is put
    # into the MRO alone, and only while the class is being made: `make_stand_in` removes __slots__ after that.
    order = type.mro(cls)
    return [cls, _Silencer, *order[1:]] if "__slots__" in vars(cls) else order


def _equals_real_class(cls: type, other: object) -> bool:
    return bool(real_class(cls) == real_class(other))


def _hash_of_real_class(cls: type) -> int:
    _torch.refuse_fusion(cls, sys._getframe().f_back)
    return hash(real_class(cls))


@functools.cache
def _metaclass(real: type, silence: bool, lead_to_call: bool, equals_real: bool) -> Any:
    """Return the metaclass for stand-ins of classes whose metaclass is `real`.

    Args:
        real: The metaclass of the real class.
        silence: Keep the real class's ``__init_subclass__`` from running.
        lead_to_call: Apply `_torch.lookup_that_leads_to_call`.
        equals_real: Make the stand-in equal to the real class, also as a key of a dict.
    """
    # A metaclass written in C has to be the first base, so our methods are repeated here to stay ahead of its own.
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
