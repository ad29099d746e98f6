"""The wrapper function that replaces an ordinary hooked method. Most hooked calls go through it, so it must be fast.

`_hooked` and `_hooked_async` are templates. Each wrapper is a copy of a template with its own globals dict, which holds
the original method and its hooks. A closure would be the usual way to do that, but it breaks torch.compile. The
compiler looks up a method's closure through ``obj.__class__``, which gives the original class instead of our generated
subclass, so it would read the wrong function's closure (upstream:dynamo-closure-through-class).

In each copy, the placeholder attribute names ``.SLOT`` and ``.STORE`` are replaced with the real names. That is faster
than calling ``getattr``.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, cast

from . import _torch
from ._chain import is_async, run, run_async
from ._site import Site

# These are placeholders for linters and type checkers. `make_function` gives each copy of `_hooked` a globals dict of
# its own with the real values.
_site = cast(Site, None)
_cls: Any = None
_base: Any = None
_original: Any = None
_name = ""
_is_shared = False
_key = _torch.STORE_KEY


def make_function(site: Site) -> Callable[..., Any]:
    """Return a wrapper for the hooked method `site`. It has the method's name and signature, and runs the hooks."""
    method = getattr(site.base, site.slot)
    template = _hooked_async if is_async(method) else _hooked
    placeholders = {"SLOT": site.slot, "STORE": _torch.STORE}
    names = tuple(placeholders.get(name, name) for name in template.__code__.co_names)
    # Give each wrapper its own code object. torch.compile caches graphs and limits recompilations per code object, so
    # unrelated methods must not share one.
    code = template.__code__.replace(co_name=f"hooked_{site.slot}", co_names=names)
    own_globals = {"__builtins__": __builtins__, "run": run, "run_async": run_async, **_torch.expected_globals()}
    own_globals.update(_site=site, _cls=site.cls, _base=site.base, _original=site.original)
    own_globals.update(_name=site.name, _is_shared=site.is_shared, _key=_key)
    return functools.update_wrapper(types.FunctionType(code, own_globals), method)


def is_our_function(function: object) -> bool:
    """Return whether `function` is a wrapper that `make_function` created."""
    return type(function) is types.FunctionType and function.__code__.co_filename == _hooked.__code__.co_filename


def _hooked(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    # The fast path: try to find the `Site` that holds this method's hooks for `self`. None means "use the slow path".
    site: Site | None = _site
    if type(self) is not _cls:  # `self` is a copy of the hooked object, or its class has changed
        site = None
    elif _is_shared:
        try:
            site = self.STORE[_key].sites[_name]
        except (KeyError, AttributeError):  # `self` is a copy whose hooks have not been set yet
            site = None
    if site is None or not site.is_simple or (_base.SLOT is not _original and _site.is_patched()):
        chain, method, leading = _site.resolve(self)
        return run(chain, self, method, leading, args, kwargs)
    post_hooks = site.only_post
    if post_hooks is None:
        return run(site.chain(), self, _original, (self,), args, kwargs)

    # The rest is an inlined `run` for the common case of only post hooks. Calls with up to two arguments are written
    # out, because unpacking *args would double the overhead.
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
