"""``torch-api diff``: lists the changes between two releases, in torch's public API or in what some code uses.

`old` and `new` identify the two releases as bit masks of torch versions (see `_data.releases`).
"""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ._check import tuned_interpreter
from ._data.api import PACKAGES, Api, Name, Namespace, dotted
from ._data.calls import changed_defaults, rejected_arguments
from ._errors import CheckError
from ._findings import Place
from ._formats import counted, where
from ._history import changes
from ._job import Job, Part
from ._rules.checker import Checker
from ._rules.outcome import Outcome
from ._rules.sheet import place_of
from ._rules.wording import known_part
from ._uses.records import Kind, Use, shape_of


def release(api: Api, written: str) -> int:
    """Return the bit mask of the release that the user typed: 2.4, v2.4.1, or the version of a recorded build."""
    masks = api.timeline.masks
    minor = ".".join(written.removeprefix("v").split(".")[:2])
    if points := masks.get(written) or masks.get(minor):
        return points
    known = api.timeline.describe(api.timeline.recorded)
    raise CheckError(
        f"{written!r} is not a known torch release. Name one of {known}, or add it with `torch-api record`."
    )


def _public_names(api: Api, old: int, new: int) -> Iterator[Name]:
    """Yield each public name. A module or class that has several names is visited once, under the shortest."""
    pending: deque[Name] = deque((package,) for package in PACKAGES)
    entered = set(PACKAGES)
    while pending:
        owner = pending.popleft()
        for member in sorted(api.attributes(owner, old | new, inherited=owner == ("torch", "Tensor"))):
            name = (*owner, member)
            found = api.lookup(name)
            namespaces = found.namespaces(old | new)
            if member.startswith("_") or name == ("torch", "ops") or not _is_at_home(name, namespaces):
                continue
            yield name
            inner = {namespace.name for namespace in namespaces}
            if found.present & old and found.present & new and inner - entered:
                entered |= inner
                pending.append(name)


def _is_at_home(name: Name, namespaces: list[Namespace]) -> bool:
    """Return False if `name` is only an import of a module or class that another public module defines."""
    for namespace in namespaces:
        home = namespace.name.partition(":")[0]
        if namespace.is_module and home != dotted(name) and "._" not in home:
            return False
        if namespace.is_class and "._" not in home and not f"{home}.".startswith(f"{dotted(name[:-1])}."):
            return home == "torch" and len(name) == 2
    return True


def of_api(api: Api, old: int, new: int) -> list[str]:
    lines = [
        f"{dotted(name)}: {change}"
        for name in _public_names(api, old, new)
        for change, _ in changes(api, name, old, new)
    ]
    return [*sorted(lines), f"{counted(len(lines), 'change')}."]


def _relevant(api: Api, use: Use, old: int, new: int) -> Iterator[tuple[Name, str]]:
    name = known_part(api, use.callee)
    parameters = {""} if len(name) > use.known or use.call else set()
    if use.call:
        shape = shape_of(use.call)
        parameters.update(rejection.parameter for rejection in rejected_arguments(api, name, shape))
        parameters.update(parameter for parameter, _ in changed_defaults(api, name, shape))
    return ((name, change) for change, parameter in changes(api, name, old, new) if parameter in parameters)


def of_source(api: Api, old: int, new: int, job: Job) -> tuple[list[str], dict[Path, str]]:
    """List the API changes from `old` to `new` that affect the files of `job`, even in code behind a version check.

    Returns the lines to print, and the files that could not be read, each with the cause.
    """
    checkers: dict[Part, Checker] = {}
    places: dict[str, set[Place]] = {}
    failures = dict(job.listing.unreadable)
    known: dict[object, list[tuple[Name, str]]] = {}
    with tuned_interpreter():
        for path in job.listing.files:
            part, outcome = job.part_of(path.parent), Outcome()
            checkers[part] = checkers.get(part) or Checker(api, part.root, only_files=job.only_files)
            for module, walk in checkers[part].walks(path, outcome):
                for use in walk.uses:
                    key = (use.name, use.known, use.call and shape_of(use.call))
                    if key not in known:
                        known[key] = list(_relevant(api, use, old, new))
                    for name, change in () if use.kind is Kind.NEVER_EVALUATED else known[key]:
                        places.setdefault(f"{dotted(name)}: {change}", set()).add(place_of(module, use.node))
            if outcome.failure:
                failures[path] = outcome.failure
    lines = [
        line
        for change in sorted(places)
        for line in (change, *(f"  {where(place)}" for place in sorted(places[change])))
    ]
    files = counted(len(job.listing.files - failures.keys()), "file")
    return [
        *lines,
        f"{counted(len(places), 'change')} in the API used by {files}.",
    ], failures
