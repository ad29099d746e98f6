"""What the earlier runs of a scope have shown.

Two things can spoil a recipe (the recorded ops that recompute a tensor) without the recorder seeing them: a kernel
writes to a result by pointer, or the program changes an input after the scope. Guarding against both in every step
would mean hashing every result, copying every input and waiting for the device. But training repeats itself. So the
engine does all that only in a scope's first runs, which are called *careful*, and notes a *lesson* for each op that
turned out to need it. Later runs apply the lessons. They still check what they recompute, but a fault that first shows
there can only be reported.

An op is identified as in the plans of `fit`: by its name, and by how many ops of that name the run had before it.
"""

import functools
import weakref
from collections.abc import Callable, Hashable

from ._errors import Site
from ._tensors import is_capturing

#: The name of an op, and how many ops of that name came before it in the run.
Occurrence = tuple[str, int]


class History:
    """The lessons of one scope, and which of its ops need no more care.

    A *round* is all the runs up to a backward pass. An op is familiar once it has been run carefully in two rounds,
    since a program's first step often differs from the rest.
    """

    #: How many backward passes have unpacked a tensor, in any thread.
    backward_passes = 0

    def __init__(self) -> None:
        #: The ops whose results are stored, because something that torch does not see writes to them.
        self.stored: set[Occurrence] = set()
        #: For each op with an input that is changed before backward, the places of those inputs among its arguments.
        self.copied: dict[Occurrence, set[Hashable]] = {}
        #: Whether a result has been cast after the scope. Only then do later runs prepare for that. See casts.py.
        self.has_casts = False
        #: Three counts for each op name: the ops that are familiar, those that have had one careful round, and those in
        #: the present round.
        self.familiar: dict[str, int] = {}
        self._seen_once: dict[str, int] = {}
        self._in_round: dict[str, int] = {}
        self._round = -1
        self._last_careful: Callable[[], Run | None] = lambda: None

    def begin_run(self) -> None:
        if not self._in_round and not self._seen_once:
            return
        # If the last run is gone, no backward pass will come for it.
        if self._round != History.backward_passes or self._last_careful() is None:
            once, latest = self._seen_once, self._in_round
            self.familiar = _most(
                self.familiar, {name: min(count, latest.get(name, 0)) for name, count in once.items()}
            )
            once = _most(once, latest)
            self._seen_once = {name: count for name, count in once.items() if count > self.familiar.get(name, 0)}
            self._in_round = {}

    def begin_careful_op(self, run: "Run", name: str, count: int) -> bool:
        """Count the `count`th op of this name, which is not familiar. Returns whether the run can be careful.

        It cannot while a CUDA graph is being captured.
        """
        if is_capturing():
            return False
        self._in_round[name] = max(count, self._in_round.get(name, 0))
        self._round, self._last_careful = History.backward_passes, weakref.ref(run)
        return True

    def start_over(self) -> None:
        """Make the next runs careful again. The lessons stay."""
        self.familiar, self._seen_once, self._in_round = {}, {}, {}


def _most(first: dict[str, int], second: dict[str, int]) -> dict[str, int]:
    return {name: max(first.get(name, 0), second.get(name, 0)) for name in first.keys() | second.keys()}


@functools.lru_cache(maxsize=4096)
def history_of(site: Site) -> History:
    """Return the history for a scope's name, file and line. A `with` statement makes a new scope object each time."""
    return History()


class Run:
    """One run of a scope. It counts the ops, and takes the lessons to the history and to the observers."""

    __slots__ = ("__weakref__", "counts", "history", "is_spoiled", "site", "tell")

    def __init__(self, history: History, site: Site, tell: Callable[[Site, str, int], bool]) -> None:
        """`tell` calls `Observer.must_store`."""
        history.begin_run()
        self.history, self.site, self.tell = history, site, tell
        self.counts: dict[str, int] = {}
        #: Set once an observer has let a replay go on with a changed input, so that its results are known to be wrong.
        self.is_spoiled = False

    def result_changed(self, name: str, occurrence: int) -> bool:
        """Note that replaying the op does not give what its result came to hold. Returns whether to ignore that."""
        if (name, occurrence) not in self.history.stored:
            self.history.stored.add((name, occurrence))
            self.history.start_over()  # the result will be an input now, and its early readers may need a copy
        return self.tell(self.site, name, occurrence)

    def input_changed(self, name: str, occurrence: int, place: Hashable) -> bool:
        """Note that an input of the op was changed before the replay. Returns whether to ignore that."""
        self.history.copied.setdefault((name, occurrence), set()).add(place)
        return self.tell(self.site, name, occurrence)


#: An op of one run: the run, and the two parts of its `Occurrence`.
Turn = tuple[Run, str, int]
