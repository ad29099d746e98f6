"""``check --fix``: check, make the edits in memory, and check again until nothing is left to fix."""

import dataclasses
import difflib
import io
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ._check import Run
from ._common.files import write_atomically
from ._findings import Finding, Report
from ._fixes.content import edited
from ._fixes.edits import Edit, Fix
from ._formats import shown
from ._rules.outcome import Outcome, awaited
from ._source.notebook import MAX_NOTEBOOK_BYTES
from ._source.scopes import Module
from ._source.text import Unreadable, decode_python, read_bytes

# Each round of fixing removes one level of nested version checks. Python allows 100 levels of indentation.
_MAX_ROUNDS = 200
_Stamp = tuple[int, int] | None
"""A file's modification time and size, used to detect edits during the run. None if they cannot be read."""


@dataclass
class Changes:
    """The content of the fixed files before and after fixing. Nothing is saved until `write` is called."""

    before: dict[Path, bytes] = field(default_factory=dict)
    after: dict[Path, bytes] = field(default_factory=dict)
    counts: dict[Path, int] = field(default_factory=dict)
    """How many findings were fixed in each file."""
    refused: dict[Path, str] = field(default_factory=dict)
    """The files whose fixes could not be applied, each with the cause."""
    keep_flags: set[Path] = field(default_factory=set)
    """The files in which a flag such as ``TORCH_2`` must keep its version check, since a constant caused new errors."""
    keep_mentions: set[str] = field(default_factory=set)
    """The names of functions, classes and modules that only dead branches use, and that have errors without them."""

    def holds_back(self, path: Path, fix: Fix) -> bool:
        return bool((fix.settles and path in self.keep_flags) or fix.mentions & self.keep_mentions)

    def refuse(self, path: Path, cause: str) -> None:
        self.refused[path] = cause
        self.after.pop(path, None)
        self.counts.pop(path, None)

    def write(self) -> None:
        for path, content in list(self.after.items()):
            try:
                now = path.read_bytes()
                # The file already has the new content if it was written through another link.
                if now not in (self.before[path], content):
                    self.refuse(path, "it was changed during the check. Run the command again")
                elif not os.access(path, os.W_OK):
                    self.refuse(path, "it is read-only")
                elif now != content:
                    write_atomically(path, content)
            except OSError as error:
                self.refuse(path, f"it cannot be written: {error.strerror}")

    def diff(self) -> Iterator[bytes]:
        """Yield the lines of a patch with all the changes, in a form that ``git apply`` accepts."""
        for path in sorted(self.after):
            old, new = (io.BytesIO(content[path]).readlines() for content in (self.before, self.after))
            name = os.fsencode(shown(path).lstrip("/"))
            name += b"\t" * (b" " in name)  # Without the tab, `patch` would end the name at its first space.
            for line in difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name):
                yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def fix(run: Run, *, unsafe: bool, write: bool) -> tuple[Report, Changes]:
    """Fix the files of `run`. Return the remaining findings and the changes, which are saved only if `write`."""
    stamps = {path: _stamp(path) for path in run.paths}
    before = run.outcomes(run.paths, {})
    keep_mentions: set[str] = set()
    while True:
        changes, outcomes = _rounds(run, dict(before), Changes(keep_mentions=keep_mentions), stamps, unsafe)
        # If a deleted branch held the only call or import of some code for old torch releases, that code is no longer
        # guarded and now has errors. In that case start again and keep such branches, so that the user can delete them
        # together with the code.
        stranded = {name for path in run.paths for name in _stranded(path, before[path], outcomes[path], changes)}
        if stranded <= keep_mentions:
            break
        keep_mentions |= stranded
    if write:
        changes.write()
        outcomes |= run.outcomes(list(changes.refused), changes.after)
    for path, outcome in outcomes.items():
        outcome.withdraw_fixes({finding for finding, each in outcome.fixes if changes.holds_back(path, each)})
    return run.report(outcomes), changes


def _stranded(path: Path, before: Outcome, after: Outcome, changes: Changes) -> Iterator[str]:
    """Yield the names of the module, classes and functions that contain an error that the fixes caused in `path`."""
    new = _errors(after) - _errors(before)
    if not new or path.suffix != ".py":
        return
    module = Module(path, decode_python(changes.after.get(path) or read_bytes(path)))
    yield path.parent.name if path.stem == "__init__" else path.stem
    for place in (finding.place for finding in after.findings if (finding.rule, finding.name) in new):
        scope = module.scope_at((place.line, place.column - 1))
        while scope.parent:
            yield getattr(scope.node, "name", "")
            scope = scope.parent


def _rounds(
    run: Run, outcomes: dict[Path, Outcome], changes: Changes, stamps: dict[Path, _Stamp], unsafe: bool
) -> tuple[Changes, dict[Path, Outcome]]:
    """Make fixes in memory and check again, until no fix is left."""
    is_complete = True
    for _ in range(_MAX_ROUNDS):
        ready = _ready(outcomes, changes, unsafe)
        earlier = dataclasses.replace(changes, after=dict(changes.after), counts=dict(changes.counts)), dict(outcomes)
        if not ready and is_complete:
            break
        for path, fixes in ready.items():
            _apply(path, fixes, changes, stamps[path])
        # Fixes seldom affect other files. To save time, recheck all files only in a round that has no fix to apply.
        is_complete = not ready
        readers = {reader for fixes in ready.values() for _, each in fixes for reader in each.readers}
        active = [p for p in run.paths if is_complete or outcomes[p].fixes or p in changes.before or p in readers]
        outcomes |= run.outcomes(active, changes.after)
        worse = {path for path in active if _errors(outcomes[path]) - _errors(earlier[1][path])}
        # Once a flag such as `OLD_TORCH` is the constant False, it no longer guards the code under it, which may then
        # show new errors. If that happened, undo this round and keep the version checks in those flags.
        if guards := {p for p, fixes in ready.items() for _, f in fixes if f.settles and worse & {p, *f.readers}}:
            changes, outcomes = earlier
            changes.keep_flags |= guards
        for path in [path for path in changes.after if _is_damaged(outcomes[path], run, path)]:
            changes.refuse(path, "the result could not be checked. Please report this")
            outcomes |= run.outcomes([path], changes.after)
    return changes, outcomes


def _errors(outcome: Outcome) -> Counter[tuple[str, str]]:
    return Counter((finding.rule, finding.name) for finding in outcome.findings if finding.is_error)


def _stamp(path: Path) -> _Stamp:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _is_damaged(outcome: Outcome, run: Run, path: Path) -> bool:
    """Return whether fixing broke `path`: it no longer parses, or it is a notebook with more unparsable cells."""

    def unread_cells(each: Outcome) -> int:
        return sum(not item.name for item in each.unchecked)

    unread = unread_cells(outcome)
    return bool(outcome.failure or (unread and unread > unread_cells(run.outcomes([path], {})[path])))


def _ready(
    outcomes: dict[Path, Outcome], changes: Changes, unsafe: bool
) -> dict[Path, list[tuple[Finding | None, Fix]]]:
    """Choose the fixes to apply in this round.

    A flag such as ``TORCH_2 = torch.__version__ >= "2"`` is fixed last. Once it is the constant True, the conditions
    that read it no longer count as version checks, and so would never be simplified.
    """
    allowed = [
        (path, finding, each)
        for path, outcome in outcomes.items()
        for finding, each in outcome.fixes
        if (unsafe or not each.risk) and path not in changes.refused
        if not changes.holds_back(path, each)
    ]
    chosen = [item for item in allowed if not item[2].settles] or [
        (path, finding, each) for path, finding, each in allowed if not any(awaited(finding, each, path, outcomes))
    ]
    ready: dict[Path, list[tuple[Finding | None, Fix]]] = {}
    for path, finding, each in chosen:
        ready.setdefault(path, []).append((finding, each))
    return ready


def _apply(path: Path, fixes: list[tuple[Finding | None, Fix]], changes: Changes, stamp: _Stamp) -> None:
    claimed: set[tuple[int, int]] = set()
    edits: set[Edit] = set()
    count = 0
    for finding, each in sorted(fixes, key=lambda item: (min(item[1].claims), item[1].edits)):
        if claimed.isdisjoint(each.claims):
            claimed |= each.claims
            edits.update(each.edits)
            count += finding is not None
    try:
        if path not in changes.before:
            changes.before[path] = read_bytes(path, MAX_NOTEBOOK_BYTES)
            if _stamp(path) != stamp:
                raise Unreadable("it was changed during the check. Run the command again")
        changes.after[path] = edited(path, changes.after.get(path, changes.before[path]), edits)
        changes.counts[path] = changes.counts.get(path, 0) + count
    except Unreadable as error:
        changes.refuse(path, str(error))
