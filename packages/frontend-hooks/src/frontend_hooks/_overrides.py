"""Tells a patch that replaces a hooked method from one that wraps it.

A function that is assigned to ``module.forward`` after a hook was added normally calls the ``forward`` that it found,
which runs the hooks. Some never do: accelerate's ``unwrap_model`` follows ``__wrapped__`` down to the class's function
and assigns that, and libraries of faster kernels assign a function of their own. The hooks then have to move outside
the patch. If we move them although the patch does call them, only the order of patch and hooks changes; each still runs
once.
"""

import contextlib
import functools
import types

from ._function import is_our_function
from ._lookup import own_attributes

_TRANSPARENT = (types.FunctionType, types.MethodType, functools.partial)
_MOST_VISITS = 1000


def bypasses_hooks(obj: object, name: str) -> bool:
    """Tell whether the patch in the object's attribute `name` refers to no wrapper of ours, and so skips the hooks."""
    attributes = own_attributes(obj)
    if type(attributes.get(name)) not in _TRANSPARENT:  # a mock, say: what it calls cannot be seen
        return False
    # The other attributes count too, since a patch may keep what it wraps in one, as in ``module._old_forward``.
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
    found = [*vars(value).values()]  # which include __wrapped__
    if isinstance(value, functools.partial):
        return [*found, value.func, *value.args, *value.keywords.values()]
    assert isinstance(value, types.FunctionType)
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            found.append(cell.cell_contents)
    found += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    return found + [value.__globals__.get(name) for name in value.__code__.co_names]
