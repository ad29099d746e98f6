"""`report()`, which shows how much memory each scope of a forward pass saved, as data and as a table."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ._engine.ledger import Ledger
from ._engine.tracker import this_thread


@dataclass(frozen=True)
class ScopeReport:
    """The memory figures of one scope in bytes, summed over its calls. Nested scopes count towards the outermost."""

    name: str | None
    #: The file and line of the scope, or of the call of `apply`.
    location: str
    calls: int
    #: The bytes of the tensors that autograd would have stored, and that backward recomputes instead.
    dropped: int
    #: The bytes of the tensors that stay alive only because recomputation needs them as inputs. Parameters do not
    #: count, and nor do tensors that autograd stores anyway.
    pinned: int
    #: The bytes of the tensors that were made in the scope but are still stored for backward, keyed by the reason.
    stored: Mapping[str, int]
    #: The part of `dropped` that was not freed yet, because the program still referred to it when the report ended.
    referenced: int
    #: If the scope did nothing in one of its calls, the reason, such as "gradients are off". Otherwise None.
    idle: str | None

    @property
    def net(self) -> int:
        """The bytes saved: `dropped - pinned`. Negative if the scope costs memory."""
        return self.dropped - self.pinned

    @property
    def warning(self) -> str | None:
        """A message if the scope saves nothing or costs memory, and otherwise None."""
        if self.net < 0:
            return "costs memory: it pins more than it drops"
        if self.net > 0:
            return None
        if self.dropped:
            return "saves nothing: it pins as much as it drops"
        if self.idle:
            return f"saves nothing: {self.idle}"
        return f"saves nothing: {'all was stored' if self.stored else 'autograd saved none of its tensors'}"


class Report:
    """The result of `report()`. After the `with` block, print it, or read `scopes` and the totals."""

    def __init__(self) -> None:
        self._scopes: tuple[ScopeReport, ...] | None = None

    @property
    def scopes(self) -> tuple[ScopeReport, ...]:
        """One `ScopeReport` for each scope, in the order in which the scopes first ran."""
        if self._scopes is None:
            raise RuntimeError("the report is still counting: read it after its `with` block")
        return self._scopes

    @property
    def dropped(self) -> int:
        return sum(scope.dropped for scope in self.scopes)

    @property
    def pinned(self) -> int:
        return sum(scope.pinned for scope in self.scopes)

    @property
    def net(self) -> int:
        return self.dropped - self.pinned

    def as_dict(self) -> dict[str, Any]:
        """Return the report as a dict that `json.dumps` accepts."""
        scopes = [{**asdict(scope), "net": scope.net, "warning": scope.warning} for scope in self.scopes]
        return {"dropped": self.dropped, "pinned": self.pinned, "net": self.net, "scopes": scopes}

    def __repr__(self) -> str:
        if self._scopes is None:
            return "<checkpoint_scope report, still counting>"
        if not self.scopes:
            return "No scope ran in this thread. Scopes that are disabled or compiled are not counted."
        rows: list[tuple[str, ...]] = [("scope", "calls", "dropped", "pinned", "net saving")]
        rows += [
            (s.name or s.location, str(s.calls), *map(format_size, (s.dropped, s.pinned, s.net))) for s in self.scopes
        ]
        rows += [("total", "", *map(format_size, (self.dropped, self.pinned, self.net)))]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        notes = [[], *map(_notes, self.scopes), []]
        lines = []
        for (label, *figures), row_notes in zip(rows, notes, strict=True):
            lines.append("  ".join([label.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]))
            lines += [f"  {note}" for note in row_notes]
        return "\n".join(lines)


def _notes(scope: ScopeReport) -> list[str]:
    notes = [f"! {scope.warning}"] if scope.warning else []
    notes += [f"stored {format_size(size)}: {reason}" for reason, size in scope.stored.items()]
    if scope.referenced:
        notes.append(f"{format_size(scope.referenced)} of the dropped is freed only once the program lets go of it")
    return notes


def format_size(nbytes: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if abs(nbytes) >= 1 << power:
            return f"{nbytes / (1 << power):.1f} {unit}"
    return f"{nbytes} B"


@contextlib.contextmanager
def report() -> Iterator[Report]:
    """Measure how much memory each scope saves, for the scopes that this thread opens in the `with` block.

        with checkpoint_scope.report() as r:
            loss = model(batch)
        print(r)

    Raises:
        RuntimeError: If a report is already open in this thread.
    """
    tracker = this_thread()
    if any(isinstance(observer, Ledger) for observer in tracker.observers):
        raise RuntimeError("a checkpoint_scope.report() is already open in this thread; reports cannot be nested")
    result = Report()
    ledger = Ledger()
    try:
        with tracker.observing(ledger):
            yield result
    finally:
        ledger.add_up()
        result._scopes = tuple(
            ScopeReport(
                site.name,
                site.location,
                t.calls,
                t.dropped,
                t.pinned,
                dict(t.stored.most_common()),
                t.referenced,
                t.idle,
            )
            for site, t in ledger.tallies.items()
        )
