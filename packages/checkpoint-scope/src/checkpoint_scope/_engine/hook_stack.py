"""Putting our saved-tensor hooks on torch's stack, and leaving the stack as we found it.

torch runs only the innermost pair of pack and unpack hooks (pytorch/pytorch#129867), and ours must stay on after the
scope's `with` block ends. Suppose that we pushed our pair on top of another, such as that of `save_on_cpu`. Its
`__exit__` would then pop our pair instead of its own. So we replace the other pair with ours and delegate to it. The
stack then ends up right, whichever of the two exits first.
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
    """The base class that identifies our own saved-tensor hooks. `outer` is the hook pair that ours replaced."""

    outer: HookPair | None
    pack: Callable[[Tensor], Any]
    unpack: Callable[[Any], Tensor]


def _owner(pair: HookPair) -> OwnHooks | None:
    owner = getattr(pair[0], "__self__", None)
    return owner if isinstance(owner, OwnHooks) else None


class HookStack:
    """Installs and removes our saved-tensor hooks in one thread. Ctrl-C in a method cannot corrupt torch's stack."""

    def __init__(self) -> None:
        #: True if our hooks may be on torch's stack. If it is False, they are certainly not.
        self.installed = False
        #: Guards `remove` against re-entry: a garbage collection during it can free a tensor, which calls it again.
        self._removing = False
        #: Holds our hook pair from when `step_aside` takes it off the stack until `come_back` restores it.
        self._aside: list[HookPair] = []

    def install(self, make: Callable[[HookPair | None], OwnHooks]) -> str | None:
        """Make sure that our hooks are on top of torch's stack. Return None, or the reason why that is impossible.

        Call `Tracker.begin_region` first. Otherwise a callback could find the hooks unneeded and remove them meanwhile.
        """
        top = top_hooks()
        if top is not None and saved_hooks.is_checkpoint(top):
            # Do nothing inside torch.utils.checkpoint. It already drops all saved tensors, and it requires that forward
            # and recomputation save the very same tensors.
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
        """Remove our hooks until `come_back`, unless they replaced other hooks. torch.func raises if any are on."""
        top = top_hooks()
        if top is not None and (owner := _owner(top)) is not None and owner.outer is None:
            all_at_once(*popping(), partial(self._aside.append, top))

    def come_back(self) -> None:
        if self._aside:
            self.installed = True
            all_at_once(*pushing(self._aside[-1]), self._aside.clear)

    def remove(self) -> None:
        """Remove all our hooks from torch's stack. Does nothing while backward or a torch.func transform runs."""
        # Popping hooks during backward is useless, because autograd's engine restores the stack after each node. Up to
        # torch 2.4 it also crashes (pytorch/pytorch#130734).
        if self._removing or backward_id() != NO_BACKWARD or not saved_hooks.hooks_allowed():
            return
        taken: list[HookPair] = []
        try:
            self._remove(taken)
        except BaseException:  # finish the removal even after Ctrl-C; see _interrupts.py
            self._remove(taken)
            raise

    def _remove(self, taken: list[HookPair]) -> None:
        """Pop all hook pairs into `taken`, then push back other code's pairs. torch shows only the top of the stack."""
        self._removing = True
        while self.installed and (pair := top_hooks()) is not None:
            all_at_once(*popping(), partial(taken.append, pair))
        self.installed = False
        while taken:
            owner = _owner(taken[-1])
            theirs = taken[-1] if owner is None else owner.outer
            all_at_once(*([] if theirs is None else pushing(theirs)), taken.pop)
        self._removing = False
