"""Questions about a call: which releases reject one of its arguments, and which defaults it relies on.

A *point* is one version of torch, and a set of points is an integer with one bit for each (see `_data.releases`).
"""

import functools
from typing import NamedTuple

from .api import INSTANCE, Api, Name
from .signature import Signature

# torch uses these defaults to detect that the caller gave no value. A change to one of them keeps the old meaning,
# unless the `behaviour` module says otherwise.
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
    """Empty for a positional argument that no release has a name for."""
    has: int
    rejects: int


def _by_position(api: Api, name: Name, signature: Signature) -> tuple[str, ...]:
    """The parameters that a call's positional arguments go to."""
    parameters = signature.positional or ()
    found = api.lookup(name)
    is_bound = INSTANCE in name[-2:] or found.is_class
    receivers = ("self", "cls") if is_bound else ("cls",) if found.in_class else ()
    return parameters[1:] if parameters and parameters[0] in receivers else parameters


def _too_many(api: Api, name: Name, count: int) -> Rejection:
    """Which releases take the last of `count` positional arguments, and which do not."""
    has = short = rejects = 0
    parameters = set()
    for signature, points in api.signatures(name):
        if len(accepted := _by_position(api, name, signature)) >= count:
            parameters.add(accepted[count - 1])
            has |= points
        elif signature.is_limited:
            rejects |= points
        elif signature.positional is not None:
            short |= points
    parameter = min(parameters, default="")
    # Where a function may take `*args`, the argument still fails if its parameter is gone altogether.
    gone = short & api.keyword(name, parameter)[1] if parameter else 0
    return Rejection(count - 1, parameter, has | short & api.timeline.shipped & ~gone, rejects | gone)


@functools.lru_cache(maxsize=2**16)
def rejected_arguments(api: Api, name: Name, shape: Shape) -> list[Rejection]:
    found = [Rejection(keyword, keyword, *api.keyword(name, keyword)) for keyword in shape.keywords]
    found += [_too_many(api, name, shape.positional)] if shape.positional else []
    # The object may be of a subclass that overrides the method, so a parameter that torch never had is no error.
    return [rejection for rejection in found if rejection.rejects and (rejection.has or INSTANCE not in name)]


def most_positional(api: Api, name: Name, points: int) -> int:
    """The most positional arguments that any of these points has parameters for."""
    return max(len(_by_position(api, name, signature)) for signature, where in api.signatures(name) if where & points)


class Added(NamedTuple):
    """A parameter that torch added to a method."""

    parameter: str
    position: int | None
    """Its index after ``self``. None if it can only be given by keyword."""
    has: int


@functools.lru_cache(maxsize=2**12)
def added_parameters(api: Api, method: Name) -> list[Added]:
    found: dict[str, Added] = {}
    signatures = sorted(api.signatures(method), key=lambda item: item[1])
    for signature, _ in signatures:
        by_position = _by_position(api, method, signature)
        for parameter in sorted(signature.keywords - {"self", "cls"}) if signature.positional is not None else ():
            has, rejects = api.keyword(method, parameter)
            if rejects & api.timeline.older_than_last(has):
                position = by_position.index(parameter) if parameter in by_position else None
                found[parameter] = Added(parameter, position, has & api.timeline.from_oldest(rejects))
    return list(found.values())


@functools.lru_cache(maxsize=2**16)
def changed_defaults(api: Api, name: Name, shape: Shape) -> list[tuple[str, dict[str, int]]]:
    """Each parameter that the call leaves out and whose default has changed its meaning, with each default's points."""
    given = set(shape.keywords)
    for signature, _ in api.signatures(name):
        # The order of a C++ function's parameters is not known, so a positional argument after the tensor may be any of
        # them.
        is_open = signature.positional is None and shape.positional > (INSTANCE not in name)
        given.update(signature.keywords if is_open else _by_position(api, name, signature)[: shape.positional])
    found = []
    for parameter, defaults in () if shape.unpacks else api.defaults(name).items():
        values = {default: points for default, points in defaults.items() if default not in _NOT_GIVEN}
        if len({_SAME_VALUE.get(default, default) for default in values}) > 1 and parameter not in given:
            found.append((parameter, values))
    return found
