"""The function that takes the place of an ordinary method. This is the path whose speed matters.

Each hooked method gets a copy of `_hooked` with globals of its own. A closure would be plainer, but Dynamo in older
torch releases reads a method's closure through ``obj.__class__``, which is the real class and has another function.
"""

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from . import _torch
from ._chain import is_async, run, run_async

if TYPE_CHECKING:
    from ._wrappers import Site

    # The globals of each copy.
    site = cast(Site, ...)
    cls = base = slot = original = cast(Any, ...)


def _hooked(self: object, /, *args: Any, **kwargs: Any) -> Any:
    hooks = site.only_post
    if hooks is None or type(self) is not cls or (getattr(base, slot) is not original and site.is_patched()):
        chain, method, leading = site.resolve(self)
        return run(chain, self, method, leading, args, kwargs)
    # The usual case is spelled out, as a call with a star costs about as much as all the rest.
    if kwargs:
        result = original(self, *args, **kwargs) if args else original(self, **kwargs)
    elif (count := len(args)) == 1:
        result = original(self, args[0])
    elif count == 2:
        result = original(self, args[0], args[1])
    else:
        result = original(self, *args) if count else original(self)
    for hook in hooks:
        changed = hook(self, args, kwargs, result)
        if changed is not None:
            result = changed
    return result


async def _hooked_async(self: object, /, *args: Any, **kwargs: Any) -> Any:
    chain, method, leading = site.resolve(self)
    return await run_async(chain, self, method, leading, args, kwargs)


def make_function(site: "Site") -> Callable[..., Any]:
    """Return a function that looks like the site's method and runs its hooks around it."""
    method = getattr(site.base, site.slot)
    template = _hooked_async if is_async(method) else _hooked
    # torch.compile caches and counts recompilations by code object, so unrelated methods must not share one.
    code = template.__code__.replace(co_name=f"hooked_{site.slot}")
    scope: dict[str, object] = {"__builtins__": __builtins__, "run": run, "run_async": run_async, "site": site}
    scope.update(cls=site.cls, base=site.base, slot=site.slot, original=site.original, **_torch.expected_globals())
    return functools.update_wrapper(types.FunctionType(code, scope), method)


def is_our_function(function: object) -> bool:
    """Tell whether `make_function` made this."""
    return type(function) is types.FunctionType and function.__code__.co_filename == _hooked.__code__.co_filename
