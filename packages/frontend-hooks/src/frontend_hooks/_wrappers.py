"""What takes the place of a hooked method. There are three styles of wrapper.

The *stand-in* is the subclass that an object has as its type while it is hooked. A *site* is one hooked method. An
*override* is a callable in the instance's ``__dict__`` under the method's name.

- "function": an ordinary method gets an ordinary function on the stand-in class. That is quick, and torch's tracers
  understand it. See `_function.py`.
- "descriptor": anything else gets a data descriptor on the stand-in class: class and static methods, callable objects,
  and methods that the instance overrides in its ``__dict__``. The ``__dict__`` itself stays as other code expects it.
- "in_dict": if a torch module overrides the method in its ``__dict__``, the override is wrapped right there, because
  torch.compile looks there first.

We recognise our wrappers by ``type(x) is``. A proxy around one, such as wrapt's, would pass ``isinstance``.
"""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

from . import _torch
from ._chain import NO_HOOKS, Chain, is_async, run, run_async
from ._function import is_our_function, make_function
from ._lookup import MISSING, class_attribute, inherited, is_plain_method, own_attributes
from ._site import Site, current_site


def make_wrapper(site: Site) -> object:
    """Return what the stand-in class needs for this site, or None for a callable that only the instance has."""
    if site.style == "descriptor":
        return Descriptor(site.base, site.name)
    # The "in_dict" style has a function too, for when the override is deleted.
    return make_function(site) if site.style == "function" or is_plain_method(site.base, site.slot) else None


class Descriptor:
    """Runs the hooks around whatever the attribute would otherwise be."""

    __code__ = None  # torch.compile on 2.3 expects this on anything in a method's place (upstream:dynamo-descriptors)

    def __init__(self, base: type, name: str) -> None:
        self.base = base
        self.name = name
        # Bind a static or class method now. Some releases of torch.compile cannot (upstream:dynamo-descriptors).
        same_for_all = type(class_attribute(base, name)) in (staticmethod, classmethod)
        self.shared = getattr(base, name) if same_for_all else None

    def __get__(self, obj: object, cls: type | None = None) -> Any:
        if obj is None:
            return getattr(self.base, self.name)
        override = own_attributes(obj).get(self.name, MISSING)
        if override is MISSING:
            unchanged = self.shared is not None and getattr(self.base, self.name) == self.shared
            method = self.shared if unchanged else inherited(obj, self.base, self.name)
            return _hooked_method(obj, self.name, None, method)
        return _hooked_method(obj, self.name, override, override) if callable(override) else override

    def __set__(self, obj: object, value: object) -> None:
        attributes = own_attributes(obj)
        if attributes is not own_attributes(obj):  # an object without __dict__ gets a new dict each time
            raise AttributeError(f"{self.base.__name__!r} object attribute {self.name!r} is read-only")
        if type(value) is HookedMethod and value.args[0] is obj and value.args[1] == self.name:
            value = value.__wrapped__  # a patch is putting back what it read from __get__
        attributes[self.name] = value

    def __delete__(self, obj: object) -> None:
        if own_attributes(obj).pop(self.name, MISSING) is MISSING:
            raise AttributeError(self.name)


class HookedMethod(functools.partial[Any]):
    """A callable with hooks around it. Its last argument is the callable, whose attributes it shows as its own."""

    @property
    def __wrapped__(self) -> Any:
        return self.args[-1]

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self.args[-1].__doc__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        # Code that took one of these three from the callable would call or copy it without the hooks.
        if name in ("__func__", "__copy__", "__deepcopy__") or not self.args:
            raise AttributeError(name)
        return getattr(self.args[-1], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.args[-1], name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HookedMethod) and self.args[0] is other.args[0] and self.args[1:] == other.args[1:]

    def __hash__(self) -> int:
        return id(self.args[0])

    def __repr__(self) -> str:
        return f"<hooked {self.args[-1]!r}>"


def _hooked_method(obj: object, name: str, override: object, method: Any) -> HookedMethod:
    return HookedMethod(call_bound_async if is_async(method) else call_bound, obj, name, override, method)


def _bound_chain(obj: object, name: str, override: object) -> Chain:
    site = current_site(obj, name)
    # If the object has got another override since this method was read, then that newer patch is calling this method.
    # The hooks already run around the patch, and must not run a second time here.
    return NO_HOOKS if site is None or own_attributes(obj).get(name) is not override else site.chain()


def call_bound(obj: object, name: str, override: object, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method that was read through a `Descriptor`, with its hooks. Pickles may refer to this by name."""
    return run(_bound_chain(obj, name, override), obj, method, (), args, kwargs)


async def call_bound_async(obj: object, name: str, override: object, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Do as `call_bound`, for an ``async`` method."""
    return await run_async(_bound_chain(obj, name, override), obj, method, (), args, kwargs)


class InDict(HookedMethod):
    """A wrapper that replaces an override in the instance's ``__dict__``. Copying it gives the unwrapped override."""

    __doc__ = vars(HookedMethod)["__doc__"]

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)


def _call_in_dict(site: Site, owner: Callable[[], object], method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run(site.chain(), owner(), method, (), args, kwargs)


def is_wrapped_in_dict(obj: object, site: Site) -> bool:
    """Tell whether the override that the object has now is wrapped for this site."""
    value = own_attributes(obj).get(site.name)
    return type(value) is InDict and value.args[0] is site


def wrap_in_dict(obj: object, site: Site) -> None:
    """Put the site's hooks around the object's override, if it has one."""
    attributes = own_attributes(obj)
    if callable(override := attributes.get(site.name)):
        bare = override.__wrapped__ if type(override) is InDict else override
        attributes[site.name] = InDict(_call_in_dict, site, _torch.traceable_ref(obj), bare)


def unwrap_in_dict(obj: object, name: str) -> None:
    """Take our wrappers out of the instance's ``__dict__``, also one that a library put back as the original."""
    attributes = own_attributes(obj)
    value = attributes.get(name)
    if type(value) is InDict:
        value = attributes[name] = value.__wrapped__
    if type(value) is types.MethodType and value.__self__ is obj and is_our_function(value.__func__):
        attributes[name] = types.MethodType(vars(value.__func__)["__wrapped__"], obj)
