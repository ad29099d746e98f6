"""What takes the place of a hooked method.

An ordinary method gets an ordinary function on the stand-in class, which is quick and which tracers understand.
Everything else gets a data descriptor: class and static methods, callable objects, and methods that the instance
overrides in its ``__dict__``. That leaves the ``__dict__`` as its other users expect to find it. Only for a torch
module is such an override wrapped where it lies.

Other libraries keep the ``obj.method`` that they found and call it from their own wrapper, perhaps long after the hooks
have gone, or on a copy. So a wrapper that is out of date still calls the method, and runs the hooks that its object has
now, unless a newer wrapper further out is running them. Wrappers are known by ``type(x) is``, since another library's
proxy around one, such as wrapt's, passes ``isinstance``.
"""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any, Literal

from . import _torch
from ._chain import NO_HOOKS, Args, Chain, is_async, run, run_async
from ._function import is_our_function, make_function
from ._lookup import MISSING, bind, class_attribute, inherited, is_plain_method, own_attributes

Style = Literal["function", "descriptor", "in_dict"]


class Site:
    """One hooked method of one stand-in class."""

    def __init__(self, cls: type, base: type, name: str, slot: str, style: Style) -> None:
        self.cls = cls
        self.base = base
        self.name = name
        self.slot = slot  # the attribute that is wrapped, which is `name` except in a torch module
        self.style = style
        self.chain = NO_HOOKS
        # The post hooks, while they are all there is and the class's function is the one to run them.
        self.only_post: tuple[Callable[..., Any], ...] | None = None
        # What the function is to call from now on, once a patch on the class has taken it as the original.
        self.pinned: Any = None
        self.wrapper: object = None  # stays so for a callable that only the instance has
        if style == "descriptor":
            self.wrapper = Descriptor(base, name)
        elif style == "function" or is_plain_method(base, slot):
            # A patch may have put something there that is not called as a function is; it then never matches.
            original = self.original = getattr(base, slot) if is_plain_method(base, slot) else MISSING
            self.is_patched = _torch.constant_while_tracing(lambda: getattr(base, slot) is not original)
            self.wrapper = make_function(self)

    def update(self, chain: Chain) -> None:
        """Make calls run these hooks."""
        self.chain = chain
        self.only_post = chain.post if chain.post_only and self.style == "function" else None

    def retire(self) -> None:
        """Note that the wrapper is no longer on the class."""
        self.only_post = None
        self.chain = NO_HOOKS

    def resolve(self, obj: object) -> tuple[Chain, Any, Args]:
        """Return the hooks, the method and its leading arguments, for a function that may be out of date."""
        if self.pinned is not None:
            return NO_HOOKS, bind(self.pinned, obj, self.base), ()
        chain = self._hooks_due(obj)
        if getattr(self.base, self.slot) is self.original or not self.is_patched():
            return chain, self.original, (obj,)
        return chain, inherited(obj, self.base, self.slot), ()

    def _hooks_due(self, obj: object) -> Chain:
        now = self if type(obj) is self.cls and self.chain is not NO_HOOKS else _current_site(obj, self.name)
        if now is None or now.slot != self.slot or now.style == "descriptor":
            return NO_HOOKS
        if now.style == "in_dict" and self.name in obj.__dict__:
            return NO_HOOKS
        if now.base is not self.base and getattr(now.base, self.slot) is not getattr(self.base, self.slot):
            return NO_HOOKS  # the object has a new class, whose override is calling us
        return now.chain


def _current_site(obj: object, name: str) -> Site | None:
    table = getattr(type(obj), "__frontend_hooks__", None)
    return None if table is None else table.sites.get(name)


class Descriptor:
    """Runs the hooks around whatever the attribute would otherwise be."""

    __code__ = None  # Dynamo in torch 2.3 reads this of whatever it finds in a method's place

    def __init__(self, base: type, name: str) -> None:
        self.base = base
        self.name = name
        # These are bound beforehand, since Dynamo in torch 2.3 and 2.7 gets that step wrong when it traces it.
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
        if attributes is not own_attributes(obj):
            raise AttributeError(f"{self.base.__name__!r} object attribute {self.name!r} is read-only")
        if type(value) is HookedMethod and value.args[0] is obj and value.args[1] == self.name:
            value = value.__wrapped__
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
        if name in ("__func__", "__copy__", "__deepcopy__") or not self.args:  # these would lead around the hooks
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
    site = _current_site(obj, name)
    # With another override in place, a later patch is calling us, and the hooks are running around that.
    return NO_HOOKS if site is None or own_attributes(obj).get(name) is not override else site.chain


def call_bound(obj: object, name: str, override: object, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call that came through a `Descriptor`. Pickles may name this function."""
    return run(_bound_chain(obj, name, override), obj, method, (), args, kwargs)


async def call_bound_async(obj: object, name: str, override: object, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Do as `call_bound`, for an ``async`` method."""
    return await run_async(_bound_chain(obj, name, override), obj, method, (), args, kwargs)


class InDict(HookedMethod):
    """Hooks around an override, in its place in the instance's ``__dict__``. Copies get the bare override."""

    __doc__ = vars(HookedMethod)["__doc__"]

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)


def _call_in_dict(site: Site, owner: Callable[[], object], method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run(site.chain, owner(), method, (), args, kwargs)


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
