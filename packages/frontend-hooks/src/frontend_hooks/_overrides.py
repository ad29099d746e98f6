"""Detects whether a patch that is assigned over a hooked method still calls the hooks.

A function that is assigned to ``module.forward`` after a hook was added normally calls the previous ``forward``, which
runs the hooks. Some patches never do. accelerate's ``unwrap_model`` follows ``__wrapped__`` down to the class's
function and assigns that, and libraries of faster kernels assign a function of their own. The hooks then have to be
moved so that they run around the patch.

The detection is a heuristic. If it moves the hooks although the patch does call them, only the order of patch and hooks
changes. Each still runs once.
"""

import contextlib
import functools
import types

from ._function import is_our_function
from ._lookup import own_attributes

_TRANSPARENT = (types.FunctionType, types.MethodType, functools.partial)
_MOST_VISITS = 1000


def bypasses_hooks(obj: object, name: str) -> bool:
    """Return whether the patch in ``obj.__dict__[name]`` refers to none of our wrappers, and so skips the hooks."""
    attributes = own_attributes(obj)
    # For another kind of callable, such as a mock, we cannot see what it calls. Leave the hooks where they are.
    if type(attributes.get(name)) not in _TRANSPARENT:
        return False
    # Search all of the object's attributes, because a patch may keep the method that it wraps in another attribute,
    # such as ``module._old_forward``.
    pending: list[object] = list(attributes.values())
    seen: set[int] = set()
    while pending and len(seen) < _MOST_VISITS:
        value = pending.pop()
        if is_our_function(value):
            return False
        if type(value) in _TRANSPARENT and id(value) not in seen:
            seen.add(id(value))
            pending += _referred_to_by(value)
    return True


def _referred_to_by(value: object) -> list[object]:
    if isinstance(value, types.MethodType):
        return [value.__func__]
    found = [*vars(value).values()]  # the function's attributes, including __wrapped__
    if isinstance(value, functools.partial):
        return [*found, value.func, *value.args, *value.keywords.values()]
    assert isinstance(value, types.FunctionType)
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell: the closure variable is not assigned yet
            found.append(cell.cell_contents)
    found += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    return found + [value.__globals__.get(name) for name in value.__code__.co_names]
