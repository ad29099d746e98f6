"""The function that takes the place of an ordinary method. This is the path whose speed matters.

`_hooked` and `_hooked_async` are templates. Each hooked method gets a copy of one, in which the global `_site` is that
method's site. A closure would be the usual way, but torch.compile would look for it in the wrong function: it finds a
method's closure through ``obj.__class__``, which is the real class (upstream:dynamo-closure-through-class).
"""

import functools
import types
from collections.abc import Callable
from typing import Any, cast

from . import _torch
from ._chain import is_async, run, run_async
from ._site import Site

_site = cast(Site, None)  # never read here: only the copies run, and each has its own


def make_function(site: Site) -> Callable[..., Any]:
    """Return a function that looks like the site's method and runs its hooks around it."""
    method = getattr(site.base, site.slot)
    template = _hooked_async if is_async(method) else _hooked
    # torch.compile caches and counts recompilations by code object, so unrelated methods must not share one.
    code = template.__code__.replace(co_name=f"hooked_{site.slot}")
    own_globals = {"__builtins__": __builtins__, "run": run, "run_async": run_async, "_site": site}
    return functools.update_wrapper(types.FunctionType(code, own_globals | _torch.expected_globals()), method)


def is_our_function(function: object) -> bool:
    """Tell whether `make_function` made this."""
    return type(function) is types.FunctionType and function.__code__.co_filename == _hooked.__code__.co_filename


def _hooked(self: object, /, *args: Any, **kwargs: Any) -> Any:
    post_hooks = _site.only_post
    original = _site.original
    if (
        post_hooks is None
        or type(self) is not _site.cls  # the function is called on a copy, or the object has changed its class
        or (getattr(_site.base, _site.slot) is not original and _site.is_patched())
    ):
        chain, method, leading = _site.resolve(self)
        return run(chain, self, method, leading, args, kwargs)

    # The rest is `run` for the usual case. Short calls are spelled out, because *args would double the overhead.
    if kwargs:
        result = original(self, *args, **kwargs) if args else original(self, **kwargs)
    elif (count := len(args)) == 1:
        result = original(self, args[0])
    elif count == 2:
        result = original(self, args[0], args[1])
    else:
        result = original(self, *args) if count else original(self)
    for hook in post_hooks:
        changed = hook(self, args, kwargs, result)
        if changed is not None:
            result = changed
    return result


async def _hooked_async(self: object, /, *args: Any, **kwargs: Any) -> Any:
    chain, method, leading = _site.resolve(self)
    return await run_async(chain, self, method, leading, args, kwargs)
