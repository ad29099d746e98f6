"""The wrappers that replace a hooked method and run its hooks.

While an object has hooks, its type is a generated subclass of its original class. There are three styles of wrapper:

- "function": an ordinary method gets an ordinary function on the subclass. That is fast, and torch's tracers understand
  it. See `_function.py`.
- "descriptor": anything else gets a data descriptor on the subclass. That covers class and static methods, callable
  objects, and methods that are overridden in the instance's ``__dict__``. The ``__dict__`` itself is left unchanged.
- "in_dict": if a torch module overrides the method in its ``__dict__``, that entry is replaced with a wrapper, because
  torch.compile looks in the ``__dict__`` first.

This module recognises its own wrappers with ``type(x) is``, because a proxy around a wrapper, such as wrapt's, would
also pass ``isinstance``.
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
    """Return the wrapper to put on the generated subclass for the hooked method `site`.

    Return None if no wrapper is needed there, because the callable is wrapped in the instance's ``__dict__`` only.
    """
    if site.style == "descriptor":
        return Descriptor(site.base, site.name)
    # A method that is wrapped in the instance's __dict__ ("in_dict") also gets a function on the class, so that the
    # hooks still run if that __dict__ entry is deleted.
    return make_function(site) if site.style == "function" or is_plain_method(site.base, site.slot) else None


class Descriptor:
    """A data descriptor that looks the method up as usual, in the instance and then the class, and adds the hooks."""

    # torch.compile on 2.3 reads `__code__` from any class attribute that is called as a method
    # (upstream:dynamo-descriptors).
    __code__ = None

    def __init__(self, base: type, name: str) -> None:
        self.base = base
        self.name = name
        # Look up a static or class method now instead of in `__get__`, because some releases of torch.compile cannot
        # trace that lookup (upstream:dynamo-descriptors).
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
        # `own_attributes` returns a new dict on each call if the object has no __dict__, so this tests for that case.
        if attributes is not own_attributes(obj):
            raise AttributeError(f"{self.base.__name__!r} object attribute {self.name!r} is read-only")
        if type(value) is HookedMethod and value.args[0] is obj and value.args[1] == self.name:
            # Someone is undoing a patch by assigning back the wrapper that `__get__` gave them. Store the bare method,
            # so that it is not wrapped twice.
            value = value.__wrapped__
        attributes[self.name] = value

    def __delete__(self, obj: object) -> None:
        if own_attributes(obj).pop(self.name, MISSING) is MISSING:
            raise AttributeError(self.name)


class HookedMethod(functools.partial[Any]):
    """A callable with hooks around it.

    The wrapped callable is ``self.args[-1]``, and attribute access is forwarded to it.
    """

    @property
    def __wrapped__(self) -> Any:
        return self.args[-1]

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self.args[-1].__doc__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        # Do not forward these three attributes. Code that used them would call or copy the wrapped callable without the
        # hooks.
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
    # `override` is the instance's __dict__ entry at the time when this method was looked up. If the entry has changed
    # since, a newer patch is calling the method that it saved. The hooks already run around that patch, and must not
    # run a second time here.
    return NO_HOOKS if site is None or own_attributes(obj).get(name) is not override else site.chain()


def call_bound(obj: object, name: str, override: object, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `method`, which was looked up through a `Descriptor`, with the hooks of ``obj.name`` around it.

    Pickles may refer to this function by name, so it must not be moved or renamed.
    """
    return run(_bound_chain(obj, name, override), obj, method, (), args, kwargs)


async def call_bound_async(obj: object, name: str, override: object, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The version of `call_bound` for an ``async`` method."""
    return await run_async(_bound_chain(obj, name, override), obj, method, (), args, kwargs)


class InDict(HookedMethod):
    """A wrapper that replaces a callable in the instance's ``__dict__``. Copying it gives the bare callable."""

    __doc__ = vars(HookedMethod)["__doc__"]

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)


def _call_in_dict(site: Site, owner: Callable[[], object], method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run(site.chain(), owner(), method, (), args, kwargs)


def is_wrapped_in_dict(obj: object, site: Site) -> bool:
    """Return whether the hooked method's entry in ``obj.__dict__`` is already wrapped with the hooks of `site`."""
    value = own_attributes(obj).get(site.name)
    return type(value) is InDict and value.args[0] is site


def wrap_in_dict(obj: object, site: Site) -> None:
    """If ``obj.__dict__`` has a callable under the hooked method's name, wrap it with the hooks of `site`."""
    attributes = own_attributes(obj)
    if callable(override := attributes.get(site.name)):
        bare = override.__wrapped__ if type(override) is InDict else override
        attributes[site.name] = InDict(_call_in_dict, site, _torch.traceable_ref(obj), bare)


def unwrap_in_dict(obj: object, name: str) -> None:
    """If ``obj.__dict__[name]`` is one of our wrappers, replace it with the callable that it wraps.

    That includes a wrapper from the class, which a library may have saved and later assigned back as the original
    method.
    """
    attributes = own_attributes(obj)
    value = attributes.get(name)
    if type(value) is InDict:
        value = attributes[name] = value.__wrapped__
    if type(value) is types.MethodType and value.__self__ is obj and is_our_function(value.__func__):
        attributes[name] = types.MethodType(vars(value.__func__)["__wrapped__"], obj)
