"""Putting our saved-tensor hooks on torch's stack, and leaving the stack as we found it.

Only the innermost pair of hooks runs (pytorch/pytorch#129867), and ours must stay on after the `with` block ends. A
pair pushed on top of someone else's would be popped by their `__exit__` in place of their own. So we take over their
place and delegate to them: whichever of us leaves first, the stack ends up right.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from .. import _reasons
from .._interrupts import all_at_once
from .._torch import saved_hooks
from .._torch.autograd import NO_BACKWARD, backward_id
from .._torch.saved_hooks import HookPair, popping, pushing, top_hooks


class OwnHooks:
    """The base class by which we recognise our own pack and unpack hooks. `outer` is the pair that ours replaced."""

    outer: HookPair | None
    pack: Callable[[Tensor], Any]
    unpack: Callable[[Any], Tensor]


def _owner(pair: HookPair) -> OwnHooks | None:
    owner = getattr(pair[0], "__self__", None)
    return owner if isinstance(owner, OwnHooks) else None


class HookStack:
    """Puts our hooks on one thread's stack and takes them off. The stack stays right if a method is interrupted."""

    def __init__(self) -> None:
        #: False only if no pair of ours is on the stack.
        self.installed = False
        #: Set during `remove`, in which a garbage collection can free a result and so call `remove` again.
        self._removing = False
        #: Our pair, from `step_aside` until `come_back`.
        self._aside: list[HookPair] = []

    def install(self, make: Callable[[HookPair | None], OwnHooks]) -> str | None:
        """Make sure that a pair of ours is on top of the stack. Returns the reason if that cannot be done.

        The thread must have a region already, so that nothing calls `remove` meanwhile.
        """
        top = top_hooks()
        if top is not None and saved_hooks.is_checkpoint(top):
            # torch's checkpoint drops everything already, and needs its two runs to save the very same tensors.
            return _reasons.IN_CHECKPOINT
        if backward_id() != NO_BACKWARD and (top is None or _owner(top) or not saved_hooks.can_replace_top_hooks()):
            return _reasons.OPENED_IN_BACKWARD
        if top is not None and _owner(top):
            return None
        if not saved_hooks.can_replace_top_hooks():
            return _reasons.UNDER_UNKNOWN_HOOKS
        hooks = make(top)
        self.installed = True
        all_at_once(*([] if top is None else popping()), *pushing((hooks.pack, hooks.unpack)))
        return None

    def step_aside(self) -> None:
        """Take our pair off until `come_back`, if it is the only one. torch.func raises while any hooks are on."""
        top = top_hooks()
        if top is not None and (owner := _owner(top)) is not None and owner.outer is None:
            all_at_once(*popping(), partial(self._aside.append, top))

    def come_back(self) -> None:
        if self._aside:
            self.installed = True
            all_at_once(*pushing(self._aside[-1]), self._aside.clear)

    def remove(self) -> None:
        """Take every pair of ours off the stack. Does nothing during backward or torch.func."""
        # The engine restores the stack after each node, and up to 2.4 a pop there crashes (pytorch/pytorch#130734).
        if self._removing or backward_id() != NO_BACKWARD or not saved_hooks.hooks_allowed():
            return
        taken: list[HookPair] = []
        try:
            self._remove(taken)
        except BaseException:  # see _interrupts.py
            self._remove(taken)
            raise

    def _remove(self, taken: list[HookPair]) -> None:
        """Pop all pairs into `taken`, since only the top one can be read, and push back those that are not ours."""
        self._removing = True
        while self.installed and (pair := top_hooks()) is not None:
            all_at_once(*popping(), partial(taken.append, pair))
        self.installed = False
        while taken:
            owner = _owner(taken[-1])
            theirs = taken[-1] if owner is None else owner.outer
            all_at_once(*([] if theirs is None else pushing(theirs)), taken.pop)
        self._removing = False
