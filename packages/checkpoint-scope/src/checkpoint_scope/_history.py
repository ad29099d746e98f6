"""Remembering what the earlier runs of a scope have shown, so that later runs can skip most checks.

Two kinds of change that we cannot see would make recomputation wrong: a kernel writes to a result through a raw
pointer, or the program changes an input after the scope. Guarding against both in every training step would mean
hashing every result, copying every input and waiting for the device.

But training steps repeat themselves. So we do all that only in a scope's first runs, which are called *careful*, and
note each op whose result or input changed. Later runs store the results or copy the inputs of only those ops. They
still check what they recompute, but if a change first appears in a later run, they can only raise an error.

Across runs, an op is identified by its name and by how many ops of that name came before it, as in plans from `fit`.
"""

import functools
import weakref
from collections.abc import Callable, Hashable

from ._errors import Site
from ._tensors import is_capturing

#: Identifies an op across runs of a scope: its name, and how many ops of that name came before it in the run.
Occurrence = tuple[str, int]


class History:
    """What the runs of one scope have shown: which ops need a precaution, and which have been checked enough.

    A *round* is all the runs of the scope between two backward passes. An op is *familiar*, and needs no more extra
    checks, once it has been checked in two rounds. One round is not enough, since a program's first training step often
    differs from the rest.
    """

    #: A counter for the whole process: how many backward passes have unpacked a tensor through our hooks.
    backward_passes = 0

    def __init__(self) -> None:
        #: The ops whose results must be stored, because an earlier run saw them changed by an unrecorded write.
        self.stored: set[Occurrence] = set()
        #: The ops that must read a copy of an input, because an earlier run saw that input change before backward. Each
        #: maps to the indices or keywords of the arguments to copy.
        self.copied: dict[Occurrence, set[Hashable]] = {}
        #: True once a result has been cast to another dtype after the scope. Only then do later runs do the extra work
        #: that makes such casts recomputable. See casts.py.
        self.has_casts = False
        #: For each op name, how many ops of that name have been checked in two rounds (`familiar`), in one earlier
        #: round (`_seen_once`), and in the current round (`_in_round`).
        self.familiar: dict[str, int] = {}
        self._seen_once: dict[str, int] = {}
        self._in_round: dict[str, int] = {}
        self._round = -1
        self._last_careful: Callable[[], Run | None] = lambda: None

    def begin_run(self) -> None:
        if not self._in_round and not self._seen_once:
            return
        # Start a new round if a backward pass has run since the last checked run. Also start one if that run has been
        # freed, since no backward pass can come for it then.
        if self._round != History.backward_passes or self._last_careful() is None:
            once, latest = self._seen_once, self._in_round
            self.familiar = _most(
                self.familiar, {name: min(count, latest.get(name, 0)) for name, count in once.items()}
            )
            once = _most(once, latest)
            self._seen_once = {name: count for name, count in once.items() if count > self.familiar.get(name, 0)}
            self._in_round = {}

    def begin_careful_op(self, run: "Run", name: str, count: int) -> bool:
        """Note that `run` has reached its `count`th op called `name`, and that this op still needs extra checks.

        Return whether those checks are possible. They are not while a CUDA graph is being captured.
        """
        if is_capturing():
            return False
        self._in_round[name] = max(count, self._in_round.get(name, 0))
        self._round, self._last_careful = History.backward_passes, weakref.ref(run)
        return True

    def start_over(self) -> None:
        """Make the next runs check every op again, as the first runs did. `stored` and `copied` are kept."""
        self.familiar, self._seen_once, self._in_round = {}, {}, {}


def _most(first: dict[str, int], second: dict[str, int]) -> dict[str, int]:
    return {name: max(first.get(name, 0), second.get(name, 0)) for name in first.keys() | second.keys()}


@functools.lru_cache(maxsize=4096)
def history_of(site: Site) -> History:
    """Return the `History` for `site`. It is cached, because a `with` statement makes a new scope object each time."""
    return History()


class Run:
    """One run of a scope. It counts ops by name, and reports changed tensors to the `History` and to observers."""

    __slots__ = ("__weakref__", "counts", "history", "is_spoiled", "site", "tell")

    def __init__(self, history: History, site: Site, tell: Callable[[Site, str, int], bool]) -> None:
        """`tell` calls `Observer.must_store` on each observer, and returns whether any of them returned True."""
        history.begin_run()
        self.history, self.site, self.tell = history, site, tell
        self.counts: dict[str, int] = {}
        #: True once an observer has let recomputation go on with a changed input. Its results are then known to be
        #: wrong, so a hash mismatch raises no error.
        self.is_spoiled = False

    def result_changed(self, name: str, occurrence: int) -> bool:
        """Note that this op's result was changed by an unrecorded write. Return True if no error should be raised."""
        if (name, occurrence) not in self.history.stored:
            self.history.stored.add((name, occurrence))
            # From now on the result is stored, so it becomes an input of the ops that read it. Check all ops again,
            # since those that read it before the write may need a copy.
            self.history.start_over()
        return self.tell(self.site, name, occurrence)

    def input_changed(self, name: str, occurrence: int, place: Hashable) -> bool:
        """Note that this op's argument at `place` changed before backward. Return True if no error should be raised."""
        self.history.copied.setdefault((name, occurrence), set()).add(place)
        return self.tell(self.site, name, occurrence)


#: Identifies one call of an op: the run of the scope, the op's name, and how many ops of that name came before it.
Turn = tuple[Run, str, int]
