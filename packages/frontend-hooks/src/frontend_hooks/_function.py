"""The function that takes the place of an ordinary method. This is the path whose speed matters.

`_hooked` and `_hooked_async` are templates. Each wrapper is a copy of one with globals of its own, which describe its
`Site`: the hooked method and its hooks. A closure would be the usual way, but torch.compile would look for it in the
wrong function: it finds a method's closure through ``obj.__class__``, which is the object's real class and not our
subclass (upstream:dynamo-closure-through-class).

In each copy, the placeholders ``.SLOT`` and ``.STORE`` are renamed to the real attributes. That is quicker than
``getattr``.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, cast

from . import _torch
from ._chain import is_async, run, run_async
from ._site import Site

# These globals are never read here: only the copies of the templates run, and each copy has its own.
_site = cast(Site, None)
_cls: Any = None
_base: Any = None
_original: Any = None
_name = ""
_is_shared = False
_key = _torch.STORE_KEY


def make_function(site: Site) -> Callable[..., Any]:
    """Return a function that looks like the site's method and runs its hooks around it."""
    method = getattr(site.base, site.slot)
    template = _hooked_async if is_async(method) else _hooked
    placeholders = {"SLOT": site.slot, "STORE": _torch.STORE}
    names = tuple(placeholders.get(name, name) for name in template.__code__.co_names)
    # torch.compile caches and counts recompilations by code object, so unrelated methods must not share one.
    code = template.__code__.replace(co_name=f"hooked_{site.slot}", co_names=names)
    own_globals = {"__builtins__": __builtins__, "run": run, "run_async": run_async, **_torch.expected_globals()}
    own_globals.update(_site=site, _cls=site.cls, _base=site.base, _original=site.original)
    own_globals.update(_name=site.name, _is_shared=site.is_shared, _key=_key)
    return functools.update_wrapper(types.FunctionType(code, own_globals), method)


def is_our_function(function: object) -> bool:
    """Tell whether `make_function` made this function."""
    return type(function) is types.FunctionType and function.__code__.co_filename == _hooked.__code__.co_filename


def _hooked(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    site: Site | None = _site  # the site that holds the hooks of `self`, if that is quick to find
    if type(self) is not _cls:  # the function is called on a copy, or the object has changed its class
        site = None
    elif _is_shared:
        try:
            site = self.STORE[_key].sites[_name]
        except (KeyError, AttributeError):  # a copy that has not got its hooks yet
            site = None
    if site is None or not site.is_simple or (_base.SLOT is not _original and _site.is_patched()):
        chain, method, leading = _site.resolve(self)
        return run(chain, self, method, leading, args, kwargs)
    post_hooks = site.only_post
    if post_hooks is None:
        return run(site.chain(), self, _original, (self,), args, kwargs)

    # The rest is `run` for the usual case. Short calls are spelled out, because *args would double the overhead.
    if kwargs:
        result = _original(self, *args, **kwargs) if args else _original(self, **kwargs)
    elif (count := len(args)) == 1:
        result = _original(self, args[0])
    elif count == 2:
        result = _original(self, args[0], args[1])
    else:
        result = _original(self, *args) if count else _original(self)
    for hook in post_hooks:
        changed = hook(self, args, kwargs, result)
        if changed is not None:
            result = changed
    return result


async def _hooked_async(self: object, /, *args: Any, **kwargs: Any) -> Any:
    chain, method, leading = _site.resolve(self)
    return await run_async(chain, self, method, leading, args, kwargs)
