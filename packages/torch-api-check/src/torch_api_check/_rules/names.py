"""The rules for uses of torch: missing-name, missing-argument, changed-default and deprecated."""

import ast
import difflib
import functools
from typing import NamedTuple

from .._data.api import INSTANCE, Api, Name, dotted
from .._data.calls import changed_defaults, rejected_arguments
from .._findings import Need
from .._guards.callers import Callers
from .._guards.reach import Reach
from .._source.patches import Patches
from .._source.project import Project
from .._uses.records import Kind, Use, shape_of
from .sheet import Located, Sheet, place_of
from .wording import first_label, known_part, lifetime, near_names


class _Facts(NamedTuple):
    name: Name
    missing: int
    deprecated: Name | None


@functools.lru_cache(maxsize=2**16)
def _facts(api: Api, written: Name, known: int) -> _Facts:
    name = known_part(api, written)
    missing = api.missing(name) & ~api.lookup(name[:known]).missing
    parts = (name[:length] for length in range(len(name), known, -1) if name[length - 1] != INSTANCE)
    return _Facts(name, missing, next((part for part in parts if api.deprecation(part)[0]), None))


class NameRules:
    def __init__(
        self, api: Api, project: Project, reach: Reach, callers: Callers, callers_for_minimum: Callers
    ) -> None:
        """`callers_for_minimum` serves uses that work on every supported release, and so can only set the minimum."""
        self._api, self._timeline = api, api.timeline
        self._patches, self._reach, self._callers = Patches(project), reach, callers
        self._callers_for_minimum = callers_for_minimum
        self._floor = 0
        """The newest point known to be too old for the project. Older points cannot affect the minimum."""

    def apply(self, use: Use, sheet: Sheet) -> None:
        name, missing, deprecated = _facts(self._api, use.name, use.known)
        if missing:
            self._missing_name(use, name, missing, sheet)
        if use.kind in (Kind.NEVER_EVALUATED, Kind.ASSIGNED):
            return
        if deprecated and "deprecated" in sheet.rules:
            self._deprecated(use, deprecated, sheet)
        if use.call:
            shape = shape_of(use.call)
            called = use.callee
            for argument, parameter, has, rejects in rejected_arguments(self._api, called, shape):
                nodes = [keyword for keyword in use.call.keywords if keyword.arg == argument]
                node = use.call.args[argument] if isinstance(argument, int) else nodes[0]
                self._missing_argument(use, called, node, parameter, has, rejects, sheet)
            if "changed-default" in sheet.rules:
                for parameter, defaults in changed_defaults(self._api, called, shape):
                    self._changed_default(use, called, parameter, defaults, sheet)

    def _reaching(self, use: Use, wanted: int, sheet: Sheet, exception: str = "", word: str = "") -> int:
        """Of the `wanted` points, those that get to the use and do not catch `exception` there."""
        if not wanted:
            return 0
        node = (
            sheet.module.statement_at((use.node.lineno, use.node.col_offset))
            if isinstance(use.node, ast.alias)
            else use.node
        )
        assert node is not None
        route = self._reach.route(sheet.module, node, word)
        if use.origin and route.points & wanted:
            wanted &= self._reach.route(sheet.module, use.origin).points or wanted
        callers = self._callers if wanted & sheet.supported else self._callers_for_minimum
        return callers.reaching(route, wanted, exception)

    def _failing(self, use: Use, absent: int, present: int, sheet: Sheet, exception: str, word: str) -> int:
        """The points that fail at a use. Those outside the range count only if they could raise the minimum."""
        too_old = absent & self._before_last(present)
        return self._reaching(
            use, absent & sheet.supported | too_old >> self._floor << self._floor, sheet, exception, word
        )

    def _before_last(self, present: int) -> int:
        shipped = self._timeline.shipped
        return shipped & (1 << (present & shipped).bit_length()) - 1

    def _need(self, node: Located, rule: str, name: str, failing: int, present: int, sheet: Sheet) -> None:
        if (too_old := failing & self._before_last(present)) and not sheet.is_ignored(rule, node):
            self._floor = max(self._floor, too_old.bit_length() - 1)
            sheet.needs.append((too_old.bit_length() - 1, Need(place_of(sheet.module, node), name)))

    def _missing_name(self, use: Use, name: Name, missing: int, sheet: Sheet) -> None:
        api, present = self._api, self._api.lookup(name).present
        word = self._first_absent(name, missing)[-1]
        if use.kind is Kind.NEVER_EVALUATED:
            failing = 0 if present else missing
        elif use.kind is Kind.ASSIGNED and not (present and api.rejects_assignment(name)):
            return
        elif use.kind is Kind.FROM_IMPORT:
            no_module = missing & api.lookup(use.name[:-1]).missing
            failing = self._failing(use, no_module, present, sheet, Kind.IMPORT.value, word)
            failing |= self._failing(use, missing & ~no_module, present, sheet, use.kind.value, word)
        else:
            exception = Kind.IMPORT.value if use.kind is Kind.IMPORT else Kind.READ.value
            failing = self._failing(use, missing, present, sheet, exception, word)
        if not failing or (use.kind is not Kind.ASSIGNED and self._project_supplies(name, failing, sheet)):
            return
        self._need(use.node, "missing-name", dotted(name), failing, present, sheet)
        if failing := failing & sheet.supported:
            message = f"`{dotted(name)}` {lifetime(self._timeline, present, failing)}"
            if not present:
                near = near_names(api, name, failing, 1)
                advice = f"Did you mean `{near[0]}`?" if near else "Correct the name, or remove the use."
            else:
                replacement = api.deprecation(name)[1] if failing & self._timeline.after(present) else ""
                advice = (f"torch recommends `{replacement}`. " if replacement else "") + self._remedy(failing, present)
            sheet.add(use.node, "missing-name", dotted(name), failing, message, advice)

    def _first_absent(self, name: Name, points: int) -> Name:
        """The shortest start of `name` that any of the points lacks."""
        starts = (name[:length] for length in range(2, len(name) + 1))
        return next(start for start in starts if self._api.lookup(start).missing & points)

    def _project_supplies(self, name: Name, points: int, sheet: Sheet) -> bool:
        if self._api.rejects_assignment(name):
            return False
        owner, member = dotted(self._first_absent(name, points)).split(".")[-2:]
        # Outside the supported range a missing name is no error, and only raises the minimum.
        return self._patches.adds(owner, member, anywhere=bool(points & sheet.supported))

    def _remedy(self, failing: int, present: int) -> str:
        timeline = self._timeline
        too_old, too_new = failing & self._before_last(present), failing & timeline.after(present)
        bounds = [f">={first_label(timeline, timeline.after(too_old))}"] if too_old else []
        bounds += [f"<{first_label(timeline, too_new)}"] if too_new and present & timeline.shipped else []
        action = "Replace or guard it" if too_new else "Guard it"
        return f"{action}, or require torch{','.join(bounds)}." if bounds else f"{action}."

    def _missing_argument(
        self, use: Use, name: Name, node: Located, parameter: str, has: int, rejects: int, sheet: Sheet
    ) -> None:
        failing = self._failing(use, rejects, has, sheet, "TypeError", parameter)
        self._need(node, "missing-argument", f"{dotted(name)}({parameter}=)", failing, has, sheet)
        if failing := failing & sheet.supported:
            message = f"The argument `{parameter}` of `{dotted(name)}` {lifetime(self._timeline, has, failing)}"
            if has:
                advice = self._remedy(failing, has)
            else:
                keywords = {keyword for signature, _ in self._api.signatures(name) for keyword in signature.keywords}
                near = difflib.get_close_matches(parameter, sorted(keywords), 1)
                advice = f"Did you mean `{near[0]}`?" if near else "Remove the argument."
            sheet.add(node, "missing-argument", dotted(name), failing, message, advice)

    def _changed_default(self, use: Use, name: Name, parameter: str, defaults: dict[str, int], sheet: Sheet) -> None:
        if sum(bool(points & sheet.supported) for points in defaults.values()) < 2:
            return
        reached = self._reaching(use, sum(defaults.values()) & sheet.supported, sheet)
        seen = sorted((points & reached, default) for default, points in defaults.items() if points & reached)
        if len(seen) > 1:
            values = " and ".join(f"{default} on {self._timeline.describe(points)}" for points, default in seen)
            message = f"The default of `{parameter}` in `{dotted(name)}` is {values}"
            sheet.add(use.node, "changed-default", dotted(name), reached, message, f"Pass `{parameter}` explicitly.")

    def _deprecated(self, use: Use, name: Name, sheet: Sheet) -> None:
        points, replacement = self._api.deprecation(name)
        if reached := self._reaching(use, points & sheet.supported, sheet):
            since = first_label(self._timeline, points)
            when = f"{since} or earlier" if since == first_label(self._timeline, self._timeline.shipped) else since
            advice = f"Use `{replacement}`." if replacement else "See its documentation for the replacement."
            if replacement and (lacking := self._api.missing(tuple(replacement.split("."))) & sheet.supported):
                advice = f"Use `{replacement}`, except on {self._timeline.describe(lacking)}, where it is missing."
            sheet.add(
                use.node, "deprecated", dotted(name), reached, f"`{dotted(name)}` was deprecated in {when}", advice
            )
