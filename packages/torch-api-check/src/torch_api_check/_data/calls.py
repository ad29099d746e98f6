"""Works out which torch releases reject an argument of a call, and which changed defaults the call relies on.

A set of torch versions is an integer with one bit for each version. The code calls these bits *points* (see
`_data.releases`).
"""

import functools
from typing import NamedTuple

from .api import INSTANCE, Api, Name
from .signature import Signature

# torch uses these defaults to detect that the caller gave no value. When a default changes to or from one of them,
# assume that the behaviour stayed the same. The `behaviour` module lists the exceptions.
_NOT_GIVEN = {"None", "'deprecated'"}
_SAME_VALUE = {"False": "0", "True": "1", "[]": "()"}


class Shape(NamedTuple):
    """The number of positional arguments in a call, and the names of its keyword arguments."""

    positional: int
    keywords: tuple[str, ...]
    unpacks: bool
    """True if the call has ``*args`` or ``**kwargs``, which may pass further arguments."""


class Rejection(NamedTuple):
    argument: str | int
    """The rejected argument: its keyword, or its index if it is positional."""
    parameter: str
    """The name of the parameter that receives the argument. Empty if no torch release has such a parameter."""
    has: int
    rejects: int


def _by_position(api: Api, name: Name, signature: Signature) -> tuple[str, ...]:
    """Return the parameters of `signature` that receive positional arguments, without a bound ``self`` or ``cls``."""
    parameters = signature.positional or ()
    if name[-1] == "__new__":  # This is a static method, so its caller passes the class too.
        return parameters
    found = api.lookup(name)
    is_bound = INSTANCE in name[-2:] or found.is_class
    receivers = ("self", "cls") if is_bound else ("cls",) if found.in_class else ()
    return parameters[1:] if parameters and parameters[0] in receivers else parameters


def _too_many(api: Api, name: Name, count: int) -> Rejection:
    """Work out which torch releases accept `count` positional arguments in a call of `name`, and which do not."""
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
    # A function that may take `*args` has no fixed limit. Still count the argument as rejected in releases that do not
    # accept its parameter by keyword either.
    gone = short & api.keyword(name, parameter)[1] if parameter else 0
    return Rejection(count - 1, parameter, has | short & api.timeline.shipped & ~gone, rejects | gone)


@functools.lru_cache(maxsize=2**16)
def rejected_arguments(api: Api, name: Name, shape: Shape) -> list[Rejection]:
    found = [Rejection(keyword, keyword, *api.keyword(name, keyword)) for keyword in shape.keywords]
    found += [_too_many(api, name, shape.positional)] if shape.positional else []
    # An object's class may override torch's method. So in a method call, accept a parameter that torch never had.
    return [rejection for rejection in found if rejection.rejects and (rejection.has or INSTANCE not in name)]


def most_positional(api: Api, name: Name, points: int) -> int:
    """Return the largest number of positional parameters that `name` has in any of the torch versions `points`."""
    return max(len(_by_position(api, name, signature)) for signature, where in api.signatures(name) if where & points)


class Added(NamedTuple):
    """A parameter that torch added to a method."""

    parameter: str
    position: int | None
    """The parameter's index, not counting ``self``. None if it is keyword-only."""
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
    """Return the parameters that a call omits and whose default differs between torch releases.

    Each parameter comes with a map from its defaults to bit masks of the torch versions that have them.
    """
    given = set(shape.keywords)
    for signature, _ in api.signatures(name):
        # The order of a C++ function's parameters is unknown. So if the call has a positional argument after the
        # tensor, assume that it may set any parameter.
        is_open = signature.positional is None and shape.positional > (INSTANCE not in name)
        given.update(signature.keywords if is_open else _by_position(api, name, signature)[: shape.positional])
    found = []
    for parameter, defaults in () if shape.unpacks else api.defaults(name).items():
        values = {default: points for default, points in defaults.items() if default not in _NOT_GIVEN}
        if len({_SAME_VALUE.get(default, default) for default in values}) > 1 and parameter not in given:
            found.append((parameter, values))
    return found


@functools.lru_cache(maxsize=2**16)
def has_changed_defaults(api: Api, name: Name) -> bool:
    """Return whether any default of `name` differs between torch releases. For most names, none does."""
    return any(len(defaults) > 1 for defaults in api.defaults(name).values())
