"""The events through which `report()` and `fit` follow what scopes do. See `Tracker.observing`.

A `Site` is the name, file and line of a scope. A *dropped* tensor is one that backward recomputes.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor, UntypedStorage

from .._errors import Site
from .._graph.recipes import Value
from .._ops import Op


class Call(NamedTuple):
    """One call of an op that made or wrote data in a scope. An observer must not keep references to its tensors."""

    #: The name and source location of the outermost open scope.
    site: Site
    op: Op
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any
    #: Why the op was not recorded, or None if it was. Even if it was recorded, `Observer.stored` may report that one of
    #: its results will not be recomputed.
    reason: str | None


class Dropped(Protocol):
    """A tensor that autograd saved and that backward will recompute. `Slot` implements this protocol."""

    def site(self) -> Site:
        """Return the name and source location of the outermost scope in which the tensor was made."""

    def value(self) -> Value | None:
        """Return the record of how to recompute the tensor, or None if we have since decided to keep it in memory."""

    def is_in_memory(self) -> bool:
        """Return whether the tensor's storage from the forward pass is still alive."""

    def is_frozen(self) -> bool:
        """Return whether backward gets the contents from when the tensor was saved, even if it was written later."""


class BackwardReached(BaseException):
    """Raised to abort the user's training step when backward begins, if only the forward pass is needed.

    It derives from `BaseException`, so that an `except Exception` in the step does not catch it.
    """


class Observer:
    """A base class for listeners to the events of scopes. Override the methods for the events that you need.

    An observer gets the events of those scopes that are opened within `Tracker.observing`. During backward, its methods
    may be called from one of autograd's worker threads.
    """

    #: An observer that needs only the forward pass sets this to False. Nothing is then kept for backward, and a
    #: backward pass that asks for a saved tensor raises `BackwardReached`.
    needs_backward = True

    def scope_opened(self, site: Site, idle: str | None) -> None:
        """Called when an outermost scope opens. If it will do nothing, `idle` is the reason, and no events follow."""

    def scope_closed(self, site: Site) -> None:
        """Called when an outermost scope has closed."""

    def op_ran(self, call: Call) -> None:
        """Called after each op in a scope, except for views. Any ops that this method runs are not recorded."""

    def input_read(self, tensor: Tensor, storage: UntypedStorage) -> None:
        """Called when a scope starts to keep `tensor` alive, as an input for recomputing other tensors."""

    def stored(self, site: Site, storage: UntypedStorage, reason: str) -> None:
        """Called when a storage that was made in a scope turns out not to be recomputable, for this `reason`."""

    def saved(self, storage: UntypedStorage | None, dropped: Dropped | None) -> object:
        """Called when autograd saves a tensor, in a scope or after one.

        Args:
            storage: The tensor's storage, or None for a subclass or a sparse tensor.
            dropped: What autograd holds in place of the tensor, or None if autograd keeps the tensor as usual.

        Returns:
            None, or any object as a token. We keep the token for exactly as long as autograd keeps the saved tensor,
            and pass it to `unpack_began` and `unpack_ended`.
        """
        return None

    def must_store(self, site: Site, name: str, occurrence: int) -> bool:
        """Called when an op cannot be recomputed, because its input or its result was changed after it ran.

        The same op may be reported several times.

        Args:
            site: The innermost scope around the op that a plan from `fit` opened, or else the outermost scope.
            name, occurrence: The op's name, and how many ops of that name came before it in that scope.

        Returns:
            True to let backward continue with wrong values instead of raising RecomputeError. That is acceptable while
            `fit` runs a step only to measure its memory.
        """
        return False

    def backward_began(self) -> None:
        """Called when a backward pass is about to unpack its first saved tensor."""

    def unpack_began(self, token: Any) -> None:
        """Called when backward asks for a saved tensor. Any recomputation happens between this and `unpack_ended`."""

    def unpack_ended(self, token: Any) -> None:
        """Called when unpacking a saved tensor has finished or has raised an error."""
