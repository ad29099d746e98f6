"""What a stand-in class holds in place of a hooked method.

An ordinary method gets an ordinary function, which is quick and which tracers understand. Everything else gets a data
descriptor: class and static methods, callable objects, and methods that the instance overrides in its ``__dict__``.
That leaves the ``__dict__`` as its other users expect to find it, so they can undo their patches in any order.

Other libraries keep the ``obj.method`` that they found and call it from their own wrapper, perhaps long after the hooks
have gone, or on a copy. So a wrapper that is out of date still calls the method, and runs the hooks that its object has
now, unless a newer wrapper further out is running them.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

from ._chain import NO_HOOKS, Chain, is_async, run, run_async
from ._lookup import MISSING, bind, class_attribute, inherited, own_attributes
from ._stand_in import StandIn, real_class


def current_chain(obj: object, name: str) -> Chain:
    """Return the hooks that one method of the object has now."""
    cls: Any = type(obj)
    site = cls.__hooks__.sites.get(name) if isinstance(cls, StandIn) else None
    return NO_HOOKS if site is None else site.chain


class Site:
    """One hooked method of one stand-in class."""

    def __init__(self, cls: StandIn, name: str, chain: Chain) -> None:
        self.base: type = real_class(cls)
        self.name = name
        # What the wrapper is to call from now on, once a patch on the class has taken it as the original.
        self.pinned = MISSING
        self.update(chain)
        self.wrapper = Descriptor(self.base, name) if chain.outermost else _function(self, cls)

    def update(self, chain: Chain) -> None:
        """Make calls run these hooks."""
        self.chain = chain
        self.live: Chain | None = chain

    def retire(self) -> None:
        """Note that the wrapper is no longer on the class."""
        self.live = None
        self.chain = NO_HOOKS

    def resolve(self, obj: object) -> tuple[Chain, Any]:
        """Return the hooks and the bound method for a call that may have come through an outdated function."""
        if self.pinned is not MISSING:
            return NO_HOOKS, bind(self.pinned, obj, self.base)
        chain = current_chain(obj, self.name)
        overridden = class_attribute(real_class(type(obj)), self.name) is not class_attribute(self.base, self.name)
        return NO_HOOKS if chain.outermost or overridden else chain, inherited(obj, self.base, self.name)


def _function(site: Site, cls: type) -> Callable[..., Any]:
    base, name = site.base, site.name
    original = getattr(base, name)

    def hooked(self: object, /, *args: Any, **kwargs: Any) -> Any:
        chain = site.live
        if chain is None or type(self) is not cls or getattr(base, name) is not original:
            chain, method = site.resolve(self)
            return run(chain, self, method, (), args, kwargs)
        if not chain.post_only:
            return run(chain, self, original, (self,), args, kwargs)
        # The usual case is spelled out to save a call.
        result = original(self, *args, **kwargs)
        for hook in chain.post:
            changed = hook(self, args, kwargs, result)
            if changed is not None:
                result = changed
        return result

    async def hooked_async(self: object, /, *args: Any, **kwargs: Any) -> Any:
        chain, method = site.resolve(self)
        return await run_async(chain, self, method, args, kwargs)

    wrapper: Any = hooked_async if is_async(original) else hooked
    # torch.compile caches and counts recompilations by code object, so unrelated methods must not share one.
    wrapper.__code__ = wrapper.__code__.replace(co_name=f"hooked_{name}")
    functools.update_wrapper(wrapper, original)
    wrapper.__hooked__ = name
    return wrapper  # type: ignore[no-any-return]


class Descriptor:
    """Runs the hooks around whatever the attribute would otherwise be."""

    def __init__(self, base: type, name: str) -> None:
        self.base = base
        self.name = name

    def __get__(self, obj: object, cls: type | None = None) -> Any:
        if obj is None:
            return getattr(self.base, self.name)
        override = own_attributes(obj).get(self.name)
        method = inherited(obj, self.base, self.name) if override is None else override
        return (AsyncHookedMethod if is_async(method) else HookedMethod)(obj, self.name, override, method)

    def __set__(self, obj: object, value: object) -> None:
        if isinstance(value, HookedMethod) and value.__self__ is obj and value._name == self.name:
            value = value.__wrapped__
        vars(obj)[self.name] = value

    def __delete__(self, obj: object) -> None:
        if own_attributes(obj).pop(self.name, MISSING) is MISSING:
            raise AttributeError(self.name)


class HookedMethod:
    """What a `Descriptor` gives: the method with its hooks. Other attributes are those of the method."""

    def __init__(self, obj: object, name: str, override: object, method: Callable[..., Any]) -> None:
        self.__self__ = obj
        self.__wrapped__ = method
        self.__doc__ = method.__doc__
        self._name = name
        self._override = override

    def _chain(self) -> Chain:
        if own_attributes(self.__self__).get(self._name) is not self._override:
            return NO_HOOKS  # a later patch is calling us, and the hooks are running around that
        return current_chain(self.__self__, self._name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return run(self._chain(), self.__self__, self.__wrapped__, (), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("__wrapped__", "__func__", "__deepcopy__", "__setstate__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, HookedMethod):
            return NotImplemented
        return self.__self__ is other.__self__ and self.__wrapped__ == other.__wrapped__

    def __hash__(self) -> int:
        return hash((id(self.__self__), self._name))

    def __repr__(self) -> str:
        return f"<hooked {self.__wrapped__!r}>"


class AsyncHookedMethod(HookedMethod):
    """A `HookedMethod` whose hooks see the awaited result."""

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return await run_async(self._chain(), self.__self__, self.__wrapped__, args, kwargs)


def drop_leftover(obj: object, name: str) -> None:
    """Where a library has undone its patch by assigning our wrapper back, give it the method that it took that for."""
    value = own_attributes(obj).get(name)
    if isinstance(value, types.MethodType) and value.__self__ is obj:
        function = value.__func__
        if getattr(function, "__hooked__", None) == name and function.__code__.co_name == f"hooked_{name}":
            own_attributes(obj)[name] = types.MethodType(function.__wrapped__, obj)  # type: ignore[attr-defined]
