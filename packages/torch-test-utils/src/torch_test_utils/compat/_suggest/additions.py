"""Creates registry entries for the failures that nothing expects yet, one for each error and range of versions.

A *setup* is one combination of torch release, Python version, platform and device. A set of setups is stored as a bit
mask; see `evidence`.
"""

from __future__ import annotations

import builtins
import re
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from ..._common.gate import Gate
from ..._common.selector import function_of
from ..._common.text import clipped, counted, printable
from ..._core.causes import Cause, first_line, split_message
from ..._core.results import Result
from .cover import Cover
from .evidence import Evidence, Failures
from .failures import CRASH, NO_TEXT, cause_to_gate
from .revisions import Revision
from .scopes import scoped

_TITLE_LIMIT = 110
_NAME_LIMIT = 50


@dataclass
class _Group:
    """Tests that can share one registry entry.

    ``failing`` and ``excluded`` are bit masks of the `Setup` values in which the entry must and must not apply.
    """

    failing: int
    excluded: int
    tests: list[str]


def add_gates(failures: Failures, revisions: list[Revision], taken: Collection[str], evidence: Evidence) -> list[str]:
    """Cover ``failures`` by extending the gates in ``revisions``, or by appending new gates with names not in
    ``taken``.

    Return the tests that cannot be covered, because their outcome depends on a platform or device that a registry entry
    cannot name.
    """
    names, left_over = dict.fromkeys([*taken, "format"], 1), []
    by_expectation = defaultdict(list)
    for revision in revisions:
        if revision.new and revision.new.selector:
            by_expectation[_expectation(revision.new)].append(revision)
    for template, groups in _by_gate(failures, evidence).items():
        for group in _merged(template, groups, evidence):
            gate = scoped(template, evidence, group.failing, group.excluded)
            if gate is None:
                left_over += group.tests
            elif not any(_extend(other, group, evidence) for other in by_expectation[_expectation(gate)]):
                selector = Cover(evidence, group.tests, gate).selector()
                revisions.append(Revision(None, _named(replace(gate, selector=selector), names), set(group.tests)))
    return left_over


def _by_gate(failures: Failures, evidence: Evidence) -> dict[Gate, list[_Group]]:
    """Group the failing tests by their error, and then by the setups (torch, Python, platform, device) where it occurs.

    Each key is a `Gate` that describes the error, but has no versions or tests yet.
    """
    titles: dict[object, str] = {}
    templates: dict[tuple[Cause, bool], Gate] = {}
    found: defaultdict[Gate, defaultdict[tuple[int, int], list[str]]] = defaultdict(lambda: defaultdict(list))
    for test, own in sorted(failures.items()):
        history = evidence.tests[test]
        everywhere: defaultdict[Cause, int] = defaultdict(int)
        for bit, result in history.failures:
            everywhere[cause_to_gate(result)] |= bit
        masks: defaultdict[Cause, int] = defaultdict(int)
        examples = {}
        for bit, result in own:
            masks[cause := cause_to_gate(result)] |= bit
            examples[cause] = result
        for cause, failing in masks.items():
            is_flaky = bool(everywhere[cause] & history.worked)  # The test both passed and failed in the same setup.
            if (cause, is_flaky) not in templates:
                gate = _template(cause, is_flaky)
                # Two errors that differ only in text that the `match` pattern omits end up in the same registry entry,
                # so they must get the same title.
                title = titles.setdefault(_expectation(gate), _title(cause, examples[cause]))
                templates[cause, is_flaky] = replace(gate, reason=title)
            excluded = history.worked
            for other, mask in everywhere.items():
                excluded |= mask if other != cause else 0
            found[templates[cause, is_flaky]][failing, excluded & ~failing].append(test)
    return {gate: [_Group(*masks, tests) for masks, tests in groups.items()] for gate, groups in found.items()}


def _template(cause: Cause, is_flaky: bool) -> Gate:
    if cause is CRASH:
        return Gate("", "skip", registered=True)
    name = cause.error_class
    kind = getattr(builtins, name, None) or (name if re.fullmatch(r"\w+(\.\w+)+", name) else Exception)
    pattern = "^$" if cause.literals == NO_TEXT else cause.pattern
    if cause.literals and cause.literals[0].startswith("assert "):
        # Anchor the pattern. pytest also prints an `assert ...` line below the custom message of an assertion, and an
        # unanchored pattern would match those unrelated failures too.
        pattern = f"^{pattern}"
    match = re.compile(pattern) if pattern else None
    return Gate("", "xfail", registered=True, raises=(kind,), match=match, strict=not is_flaky)


def _expectation(gate: Gate) -> object:
    return gate.action, gate.raised_names, gate.match, gate.strict


def _title(cause: Cause, example: Result) -> str:
    if cause is CRASH:
        return "The test ends its process"
    line = printable(first_line(split_message(example.message, example.error_class)[1])) if cause.literals else ""
    # Shorten absolute paths, which are specific to the machine that ran the tests.
    line = re.sub(r"(?<![\w.:/])(?:/|[A-Za-z]:\\)(?:[^\s/\\]+[/\\]){2,}", ".../", line)
    return clipped(line, _TITLE_LIMIT) or cause.error_class


def _merged(template: Gate, groups: list[_Group], evidence: Evidence) -> list[_Group]:
    """Merge those ``groups`` of tests that can share one registry entry.

    Groups with the same error can have different masks merely because some tests were skipped or absent on a release.
    """
    pieces = [piece for group in groups for piece in _split(template, group, evidence)]
    merged: list[_Group] = []
    for piece in sorted(pieces, key=lambda piece: -len(piece.tests)):
        for group in merged:
            if template.action == "skip" and group.failing != piece.failing:
                # Merging would skip some tests on releases where they were never seen to crash. A skipped test never
                # runs, so that mistake would never be noticed.
                continue
            failing, excluded = group.failing | piece.failing, group.excluded | piece.excluded
            if not failing & excluded and scoped(template, evidence, failing, excluded):
                group.failing, group.excluded = failing, excluded
                group.tests = list(dict.fromkeys(group.tests + piece.tests))
                break
        else:
            merged.append(piece)
    return merged


def _split(template: Gate, group: _Group, evidence: Evidence) -> Iterator[_Group]:
    """Yield ``group`` itself if one registry entry can describe where it fails.

    Otherwise split it, and yield one group for each combination of Python, platform and device.
    """
    if scoped(template, evidence, group.failing, group.excluded):
        yield group
        return
    pieces: defaultdict[object, int] = defaultdict(int)
    for setup in evidence.setups_in(group.failing):
        pieces[setup[1:]] |= evidence.setups[setup]
    yield from (_Group(failing, group.excluded, group.tests) for failing in pieces.values())


def _extend(revision: Revision, group: _Group, evidence: Evidence) -> bool:
    """Try to add the tests in ``group`` to the existing gate in ``revision``, and return whether that worked.

    The gate must already apply everywhere that these tests fail, and nowhere that they pass.
    """
    gate = revision.new
    assert gate is not None and gate.selector is not None
    applying, condition = evidence.applying(gate), gate.selector.parameters
    if group.failing & ~applying or group.excluded & applying:
        return False
    if gate.action == "skip" and applying != group.failing:
        return False
    if not all(condition.hold(test, evidence.tests[test].parameters) for test in group.tests):
        return False
    patterns = (*gate.selector.patterns, *Cover(evidence, group.tests, gate).patterns(condition))
    revision.new = replace(gate, selector=replace(gate.selector, patterns=tuple(dict.fromkeys(patterns))))
    revision.tests.update(group.tests)
    revision.reasons.append(f"{counted(len(group.tests), 'more test')} failed in the same way")
    return True


def _named(gate: Gate, names: dict[str, int]) -> Gate:
    """Return ``gate`` with a unique name for its registry entry, made from the first words of its error.

    ``names`` maps each name in use to the last number that was appended to it for uniqueness. It is updated in place.
    """
    assert gate.selector is not None
    clause = re.split(r"[.;,] ", gate.match.pattern if gate.match else gate.reason)[0]
    words = _words(clause)
    # The message is too short for a name, as with a bare `assert`. Name the entry after the test instead.
    if len(words) < 2 or gate.reason == gate.raised_names[0]:
        last_name = re.split("::|/", function_of(gate.selector.patterns[0]))[-1]
        words = [*_words(last_name.removesuffix(".py")), "fails"]
    stem = textwrap.shorten(" ".join(dict.fromkeys(words)), _NAME_LIMIT, placeholder="").replace(" ", "-") or "failure"
    name = stem
    while name in names:
        names[stem] += 1
        name = f"{stem}-{names[stem]}"
    names[name] = 1
    return replace(gate, issue=name)


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z][a-z0-9]*", text.lower())
