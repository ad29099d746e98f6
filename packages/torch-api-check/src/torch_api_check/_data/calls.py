"""Questions about a call: which releases reject one of its arguments, and which defaults it relies on."""

import functools
from typing import NamedTuple

from .api import INSTANCE, Api, Name
from .signature import Signature

# torch uses these to tell that the caller gave no value. It then goes on as before, unless `behaviour` says otherwise.
_NOT_GIVEN = {"None", "'deprecated'"}
_SAME_VALUE = {"False": "0", "True": "1", "[]": "()"}


class Shape(NamedTuple):
    """The arguments of a call."""

    positional: int
    keywords: tuple[str, ...]
    unpacks: bool
    """Whether ``*args`` or ``**kwargs`` may give it more."""


class Rejection(NamedTuple):
    argument: str | int
    """A keyword, or the index of a positional argument."""
    parameter: str
    has: int
    rejects: int


def _by_position(api: Api, name: Name, signature: Signature) -> tuple[str, ...]:
    """The parameters that a call's positional arguments go to."""
    parameters = signature.positional or ()
    is_bound = INSTANCE in name[-2:] or api.lookup(name).is_class
    return parameters[1:] if parameters[:1] == ("cls",) or (is_bound and parameters[:1] == ("self",)) else parameters


@functools.lru_cache(maxsize=2**16)
def rejected_arguments(api: Api, name: Name, shape: Shape) -> list[Rejection]:
    found = [Rejection(keyword, keyword, *api.keyword(name, keyword)) for keyword in shape.keywords]
    # A method may be a subclass's own, with keywords that torch never had.
    found = [rejection for rejection in found if rejection.has or INSTANCE not in name]

    # `Scheduler(optimizer, -1, verbose)` fails where the last parameter is gone, just as `verbose=verbose` does.
    last, too_short, parameters = shape.positional - 1, 0, set()
    for signature, points in api.signatures(name) if shape.positional else ():
        if len(accepted := _by_position(api, name, signature)) > last:
            parameters.add(accepted[last])
        elif signature.positional is not None:
            too_short |= points
    for parameter in sorted(parameters)[:1]:
        has, rejects = api.keyword(name, parameter)
        found += [Rejection(last, parameter, has, rejects & too_short)] if has else []
    return [rejection for rejection in found if rejection.rejects]


@functools.lru_cache(maxsize=2**16)
def changed_defaults(api: Api, name: Name, shape: Shape) -> list[tuple[str, dict[str, int]]]:
    """Each parameter that the call leaves out and whose default has changed its meaning, with each default's points."""
    given = set(shape.keywords)
    for signature, _ in api.signatures(name):
        # The order of a C++ function's parameters is not known, so any of them may follow its tensor.
        is_open = signature.positional is None and shape.positional > (INSTANCE not in name)
        given.update(signature.keywords if is_open else _by_position(api, name, signature)[: shape.positional])
    found = []
    for parameter, defaults in () if shape.unpacks else api.defaults(name).items():
        values = {default: points for default, points in defaults.items() if default not in _NOT_GIVEN}
        if len({_SAME_VALUE.get(default, default) for default in values}) > 1 and parameter not in given:
            found.append((parameter, values))
    return found
