"""What autograd holds in place of a tensor that `_rerun.py` recomputes by calling a block a second time."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ._errors import RecomputeError, modified_after_saving
from ._torch.autograd import NO_BACKWARD, PerBackward, backward_id, retains_graph
from ._torch.dynamo import hidden_from_dynamo
from ._torch.nodes import running_node
from ._torch.tensors import version_of


def in_retained_pass() -> bool:
    """Return whether a backward pass with retain_graph=True is running."""
    return backward_id() != NO_BACKWARD and retains_graph()


class Saved:
    """The object that autograd holds in place of a saved tensor. `tensor` is None while that tensor is freed."""

    __slots__ = ("__weakref__", "bring_back", "is_temporary", "tensor", "version")

    def __init__(self, bring_back: Callable[[], None], tensor: Tensor) -> None:
        #: Calls the block again, and calls `refill` for each tensor that was freed.
        self.bring_back = bring_back
        self.tensor: Tensor | None = tensor.detach()
        self.version = version_of(tensor)
        #: True while `tensor` was recomputed for a backward pass with retain_graph=True, which frees it again.
        self.is_temporary = False

    def refill(self, tensor: Tensor) -> None:
        self.tensor, self.version, self.is_temporary = tensor, version_of(tensor), in_retained_pass()
        if self.is_temporary:
            _RetainedPass.of(backward_id()).temporary.add(self)


class _RetainedPass(PerBackward):
    """Frees the tensors that one backward pass with retain_graph=True recomputed, since autograd does not free them."""

    def __init__(self) -> None:
        self.temporary: weakref.WeakSet[Saved] = weakref.WeakSet()
        self._node: Any = None
        #: The tensors that the current autograd node, `_node`, has unpacked.
        self._in_use: weakref.WeakSet[Saved] = weakref.WeakSet()

    def note_use(self, saved: Saved) -> None:
        """Note that the running node needs `saved`, and free what the previous node has used."""
        if (node := running_node()) is not self._node:
            self._node = node
            self._free(self._in_use)
        self._in_use.add(saved)

    @hidden_from_dynamo
    def finish(self) -> None:
        self._node = None
        self._free(self.temporary)

    def _free(self, tensors: weakref.WeakSet[Saved]) -> None:
        while tensors:
            if (saved := tensors.pop()).is_temporary:
                saved.tensor, saved.is_temporary = None, False


@hidden_from_dynamo
def unpack(saved: Saved | Tensor | None) -> Tensor:
    if saved is None:  # a block's second call saves None in place of each tensor
        raise RecomputeError(
            "backward reached a tensor that a plan of checkpoint_scope.fit made when it called a block a second time. "
            "Either the block runs a backward pass inside its forward, or it or one of its hooks puts results into a "
            "global collection. Run fit again with the model as it is now, and with that block uncompiled"
        )
    if isinstance(saved, Tensor):
        return saved
    if in_retained_pass():
        _RetainedPass.of(backward_id()).note_use(saved)
    if saved.tensor is None:
        saved.bring_back()
    assert saved.tensor is not None
    # Saved-tensor hooks switch off autograd's check for in-place changes, so make that check here.
    if (version := version_of(saved.tensor)) != saved.version:
        raise RuntimeError(modified_after_saving(f"[{list(saved.tensor.shape)}]", version, saved.version))
    return saved.tensor
