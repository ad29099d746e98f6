"""The events that the engine tells the report and the planner about. See `Tracker.observing`.

A `Site` is the name, file and line of a scope. A *recipe* is the recorded ops that recompute a tensor.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor, UntypedStorage

from .._errors import Site
from .._graph.recipes import Value
from .._ops import Op


class Call(NamedTuple):
    """An op that made or wrote data in a scope. An observer must not keep its tensors."""

    #: The outermost open scope.
    site: Site
    op: Op
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any
    #: Why the op was not recorded, or None if it was. A single result of a recorded op can still be `stored`.
    reason: str | None


class Dropped(Protocol):
    """A saved tensor for which autograd got a recipe. `Slot` implements this."""

    def site(self) -> Site:
        """The outermost scope that the tensor was made in."""

    def value(self) -> Value | None:
        """Its recipe. None if the tensor came to be stored after it was saved."""

    def is_in_memory(self) -> bool:
        """Whether the storage from forward is still alive."""

    def is_frozen(self) -> bool:
        """Whether it stands for the value at the time of saving, whatever was written later."""


class BackwardReached(BaseException):
    """Raised to abort the user's training step when backward begins, if only the forward pass is needed.

    It derives from `BaseException`, so that an `except Exception` in the step does not catch it.
    """


class Observer:
    """Override the events that you need. An observer hears of the scopes that are opened while it observes.

    The events of backward can come from one of backward's own threads.
    """

    #: An observer that needs only the forward pass sets this to False. Nothing is then kept for backward, and a
    #: backward pass that asks for a saved tensor raises `BackwardReached`.
    needs_backward = True

    def scope_opened(self, site: Site, idle: str | None) -> None:
        """An outermost scope was opened. `idle` is the reason if it does nothing, and then no other event follows."""

    def scope_closed(self, site: Site) -> None:
        """An outermost scope was closed."""

    def op_ran(self, call: Call) -> None:
        """An op other than a view has run in a scope. Ops that this method runs are not recorded."""

    def input_read(self, tensor: Tensor, storage: UntypedStorage) -> None:
        """A scope's recipes have begun to hold a tensor that they cannot recompute."""

    def stored(self, site: Site, storage: UntypedStorage, reason: str) -> None:
        """A storage made in a scope got no recipe, or has lost it."""

    def saved(self, storage: UntypedStorage | None, dropped: Dropped | None) -> object:
        """Autograd saved a tensor, in a scope or after one.

        Args:
            storage: None for a subclass or a sparse tensor.
            dropped: None if autograd keeps the tensor as usual.

        Returns:
            None, or a token. A token lives for exactly as long as the saved tensor, and is passed to `unpack_began`
            and `unpack_ended`.
        """
        return None

    def must_store(self, site: Site, name: str, occurrence: int) -> bool:
        """An op cannot be recomputed as it was recorded: its input or its result was changed later.

        Args:
            site: The innermost scope around the op that has a rule from a plan of `fit`, or else the outermost scope.
            name, occurrence: The op, counted as that scope's rule counts. One op may be reported repeatedly.

        Returns:
            True to have backward go on with wrong values where it would raise RecomputeError. The trial steps of `fit`,
            which only measure, may do that.
        """
        return False

    def backward_began(self) -> None:
        """A backward pass is about to unpack its first tensor."""

    def unpack_began(self, token: Any) -> None:
        """Backward asks for a saved tensor. Any replay for it runs before `unpack_ended`."""

    def unpack_ended(self, token: Any) -> None:
        """Backward has got the saved tensor, or an error."""
