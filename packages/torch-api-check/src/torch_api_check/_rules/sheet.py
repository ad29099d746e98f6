"""Defines `Sheet`, through which the rules ask about the file being checked and record their findings.

A *point* is one version of torch, and a set of points is an integer with one bit for each (see `_data.releases`).
"""

import ast
import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from .._data.api import Api, dotted
from .._findings import RULES, Finding, Need, Place, Unchecked
from .._fixes import names
from .._fixes.edits import Draft, Fix, NoFix
from .._guards.callers import Callers, Verdict
from .._guards.conditions import Conditions
from .._guards.doubts import Lack, Question
from .._guards.reach import Reach
from .._guards.route import Route
from .._names.patches import Patches
from .._source.scopes import Module
from .._uses.records import Use

Located = ast.expr | ast.stmt | ast.alias | ast.keyword
Repair = Callable[[Draft], None]
"""A function that adds the edits that fix a finding to a `Draft`, or raises `NoFix`."""

_IGNORE = re.compile(r"#\s*torch-api\s*:\s*ignore\b(?:\s*\[([^\]]*))?", re.IGNORECASE)


def place_of(module: Module, node: Located) -> Place:
    text, last = module.text, node.end_lineno or node.lineno
    first_line, last_line = text.origin(node.lineno), text.origin(last)
    column = text.character(node.lineno, node.col_offset) + first_line.shift + 1
    end = (last_line.line, text.character(last, node.end_col_offset or 0) + last_line.shift + 1)
    end_column = end[1] if last == node.lineno else len(first_line.written) + 1
    return Place(
        module.path,
        first_line.cell,
        first_line.line,
        column,
        end_column,
        first_line.written,
        None if last == node.lineno else end,
    )


@dataclass
class Analysis:
    """The analyses and state that the rules share among all files of one project."""

    api: Api
    conditions: Conditions
    reach: Reach
    callers: Callers
    patches: Patches
    callers_for_minimum: Callers
    """The search for callers of a use that works on all supported releases, and only affects the minimum version."""
    own_calls: Sequence[Callers]
    """The searches for callers that assume that only the project itself calls its functions, even the public ones."""
    conditional_calls: Callers
    """The search for callers that treats any condition with an unknown result as a guard."""
    feature_calls: Callers
    """Like `conditional_calls`, but only for a condition that is computed from a test for the missing name."""
    backend_calls: Callers
    """The search for callers that treats a class as a guard on the versions where it says that it is unusable."""
    settled: int = 0
    """The torch versions that can no longer affect the project's minimum, since a newer one is known to be too old."""


@dataclass
class Sheet:
    analysis: Analysis
    module: Module
    supported: int
    rules: Collection[str]
    findings: set[Finding] = field(default_factory=set)
    unchecked: set[Unchecked] = field(default_factory=set)
    fixes: list[tuple[Finding, Fix]] = field(default_factory=list)
    needs: list[tuple[str, Need]] = field(default_factory=list)
    """Each use that fails on old releases, with the oldest minor release from which on it works."""

    def __post_init__(self) -> None:
        self.api, self.timeline, self.conditions = (
            self.analysis.api,
            self.analysis.api.timeline,
            self.analysis.conditions,
        )

    def reaching(self, use: Use, wanted: int, question: Question) -> Verdict:
        """Return which of the `wanted` torch versions reach `use`."""
        if not wanted:
            return Verdict()
        callers = self.analysis.callers if wanted & self.supported else self.analysis.callers_for_minimum
        return callers.verdict(self.route(use), wanted, question)

    def route(self, use: Use) -> Route:
        reach, node = self.analysis.reach, use.node
        place = self.module.statement_at((node.lineno, node.col_offset)) if isinstance(node, ast.alias) else node
        assert place is not None
        route = reach.route(self.module, place)
        if use.origin and route.points and not (imported := reach.route(self.module, use.origin)).only_for_typing:
            route = route._replace(points=route.points & imported.points, doubts=imported.doubts + route.doubts)
        return route

    def _failing(self, use: Use, wanted: int, question: Question) -> Verdict:
        """Like `reaching`, but mark a version as unchecked if only a call from outside the project can reach `use`."""
        verdict = self.reaching(use, wanted, question)
        if use.is_loose:
            reason = f"an object that is annotated as `{dotted(use.name[: use.known])}` is usually of another class"
            return Verdict(0, verdict.reached | verdict.unchecked, reason)
        if verdict.reached & self.supported:
            refused = self.analysis.reach.refused_in_assignments(self.module, (use.node.lineno, use.node.col_offset))
            verdict = verdict._replace(reached=verdict.reached & ~refused)
        reached = verdict.reached
        for search in self.analysis.own_calls:
            if reached & self.supported:
                reached = search.verdict(self.route(use), reached, question).reached
        reason = verdict.reason
        if reached != verdict.reached:
            reason = reason or "the project guards each of its own calls, but a user could call this code"
        if reached & self.supported and question.lack is not Lack.NEVER_THERE:
            reached, _, unusable = self.analysis.backend_calls.verdict(self.route(use), reached, question)
            reason = reason or unusable
        return Verdict(reached, verdict.unchecked | verdict.reached & ~reached, reason)

    def failing(self, use: Use, absent: int, present: int, exception: str, word: str) -> Verdict:
        """Return which of the `absent` torch versions, those that lack a name or keyword, reach `use` and fail there.

        `present` is the versions that have it. Versions outside the supported range are included if they could raise
        the project's minimum torch version. See `Question` for `exception` and `word`.
        """
        too_old = absent & self.timeline.before_last(present)
        older = self._failing(
            use, too_old & (self.supported | ~self.analysis.settled), Question(Lack.TOO_OLD, exception, word)
        )
        lack = Lack.REMOVED if present else Lack.NEVER_THERE
        others = self._failing(use, absent & ~too_old & self.supported, Question(lack, exception, word))
        return Verdict(
            older.reached | others.reached, older.unchecked | others.unchecked, older.reason or others.reason
        )

    def add(
        self, node: Located, rule: str, name: str, points: int, message: str, advice: str, repair: Repair | None = None
    ) -> None:
        ignored = self._ignored_rules(node)
        if rule in self.rules and rule not in ignored and points & self.supported:
            if unknown := sorted(ignored - RULES.keys()):
                advice += f" The comment ignores {unknown[0]!r}, which is no rule: write ignore[{rule}]."
            finding = Finding(place_of(self.module, node), rule, name, self._versions(points), message, advice)
            if repair and finding not in self.findings and (fix := self._fix(repair)):
                finding = dataclasses.replace(finding, fix="unsafe" if fix.risk else "safe", risk=fix.risk)
                self.fixes.append((finding, fix))
            self.findings.add(finding)

    def _fix(self, repair: Repair) -> Fix | None:
        draft = Draft(self.module)
        try:
            repair(draft)
            return draft.done()
        except NoFix:
            return None

    def replacement(self, use: Use) -> Repair:
        """Return a `Repair` that replaces the deprecated or missing name in `use` with another name."""
        resolver = self.conditions.world.resolver
        return lambda draft: names.replace(draft, use.node, use.name, self.api, self.supported, resolver)

    def add_unchecked(self, node: Located, rule: str, name: str, points: int, reason: str) -> None:
        if points & self.supported and rule in self.rules and rule not in self._ignored_rules(node):
            self.unchecked.add(Unchecked(place_of(self.module, node), name, self._versions(points), reason))

    def add_need(self, node: Located, rule: str, name: str, failing: int, present: int) -> None:
        """Record that `node` raises the minimum torch version, if any `failing` version is too old to have `name`."""
        if (too_old := failing & self.timeline.before_last(present)) and rule not in self._ignored_rules(node):
            self.analysis.settled |= self.timeline.older_than_last(too_old)
            minimum = self.timeline.labels(self.timeline.after(too_old))[0]
            self.needs.append((minimum, Need(place_of(self.module, node), name)))

    def _versions(self, points: int) -> tuple[str, ...]:
        return tuple(self.timeline.labels(points & self.supported))

    def _ignored_rules(self, node: Located) -> set[str]:
        """Return the rules that ``# torch-api: ignore`` comments switch off for `node`.

        A comment counts on the first or last line of the node or of its statement. For a compound statement, only the
        statement's first line counts.
        """
        cache = self.module.cache
        if _IGNORE not in cache:
            comments = self.module.text.comments if _IGNORE.search(self.module.text.source) else {}
            cache[_IGNORE] = {line: match for line, text in comments.items() if (match := _IGNORE.search(text))}
        if not cache[_IGNORE]:
            return set()
        numbers = {node.lineno, node.end_lineno}
        if statement := self.module.statement_at((node.lineno, node.col_offset)):
            numbers |= {statement.lineno} if hasattr(statement, "body") else {statement.lineno, statement.end_lineno}
        matches = filter(None, map(cache[_IGNORE].get, numbers))
        return {rule for match in matches for rule in (RULES if match[1] is None else re.findall(r"[\w-]+", match[1]))}
