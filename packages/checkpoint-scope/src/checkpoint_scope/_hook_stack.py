"""Putting our saved-tensor hooks on torch's stack, and leaving the stack as we found it.

Only the innermost pair of hooks runs (pytorch/pytorch#129867), and ours must stay on after the `with` block ends. A
pair pushed on top of someone else's would be popped by their `__exit__` in place of their own. So we take over their
slot and delegate to them: whichever of us leaves first, the stack ends up right.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from . import _compat
from ._compat import HookPair


class OwnHooks:
    """Marks a pair as ours. `outer` is the pair whose slot it took."""

    outer: HookPair | None
    pack: Callable[[Tensor], Any]
    unpack: Callable[[Any], Tensor]


def _owner(pair: HookPair) -> OwnHooks | None:
    owner = getattr(pair[0], "__self__", None)
    return owner if isinstance(owner, OwnHooks) else None


class HookStack:
    """One thread's dealings with its stack."""

    def __init__(self) -> None:
        #: Whether a pair of ours may be somewhere on the stack.
        self.installed = False
        # A collection can free a result, and so call `remove`, at any point of the methods below.
        self._busy = False
        self._aside: HookPair | None = None

    def install(self, make: Callable[[HookPair | None], OwnHooks]) -> str | None:
        """Have a pair of ours on top. Returns the reason if that cannot be done."""
        top = _compat.top_hooks()
        in_backward = _compat.backward_id() != _compat.NO_BACKWARD
        if top is not None and _compat.is_checkpoint(top):
            # It drops everything already, and needs its two runs to save the very same tensors.
            return "inside torch.utils.checkpoint"
        if in_backward and (top is None or _owner(top) or not _compat.can_replace_top_hooks()):
            return "opened during backward"
        if top is not None and _owner(top):
            return None
        if not _compat.can_replace_top_hooks():
            return "inside saved-tensor hooks that were entered before checkpoint_scope was imported"
        hooks = make(top)
        self._busy = True
        try:
            if top is not None:
                _compat.pop_hooks()
            _compat.push_hooks((hooks.pack, hooks.unpack))
            self.installed = True
        finally:
            self._busy = False
        return None

    def step_aside(self) -> None:
        """Leave the stack empty until `come_back`, if it would be empty without us."""
        top = _compat.top_hooks()
        if top is not None and (owner := _owner(top)) is not None and owner.outer is None:
            _compat.pop_hooks()
            self._aside = top

    def come_back(self) -> None:
        pair, self._aside = self._aside, None
        if pair is not None:
            _compat.push_hooks(pair)

    def remove(self) -> None:
        """Take every pair of ours off the stack, unless now is not the time."""
        # The engine restores the stack after each node, and up to 2.4 a pop there crashes (pytorch/pytorch#130734).
        if self._busy or _compat.backward_id() != _compat.NO_BACKWARD or not _compat.hooks_allowed():
            return
        self._busy = True
        pairs = []
        try:
            while (pair := _compat.top_hooks()) is not None:
                owner = _owner(pair)
                pairs.append(pair if owner is None else owner.outer)
                _compat.pop_hooks()
            self.installed = False
        finally:
            for pair in reversed(pairs):
                if pair is not None:
                    _compat.push_hooks(pair)
            self._busy = False
