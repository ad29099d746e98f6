"""torch's stack of saved-tensor hooks. Each thread has one, and only the pair on top runs.

Up to 2.7 the top pair cannot be read (pytorch/pytorch#129867). On those versions, importing this module replaces
torch's push and pop with functions that also keep a copy of the stack. Doing that at the first scope would be too
late for `with save_on_cpu(), gradient_checkpoint_scope():`, which pushes its pair first.
"""

import functools
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from .._interrupts import all_at_once
from .autograd import backward_id
from .dynamo import hidden_from_dynamo, never_compiled

HookPair = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
#: Calls for `all_at_once`. Changes of the stack take this form so that several can be made without an interrupt.
Steps = list[Callable[[], object]]

_autograd: Any = torch._C._autograd
_push, _pop = _autograd._push_saved_tensors_default_hooks, _autograd._pop_saved_tensors_default_hooks
_disable, _enable = _autograd._saved_tensors_hooks_disable, _autograd._saved_tensors_hooks_enable


def hooks_allowed() -> bool:
    return _autograd._saved_tensors_hooks_get_disabled_error_message() is None


def around_disabling_hooks(before: Callable[[], None], after: Callable[[], None]) -> None:
    """Call back around each period in which torch.func forbids hooks, since it raises if any are on.

    torch offers no other way to learn of that in time (pytorch/pytorch#141845).
    """
    disable, enable = _autograd._saved_tensors_hooks_disable, _autograd._saved_tensors_hooks_enable

    @never_compiled
    @functools.wraps(disable)
    def noted_disable(*args: Any, **kwargs: Any) -> None:
        before()
        disable(*args, **kwargs)

    @never_compiled
    @functools.wraps(enable)
    def noted_enable() -> None:
        enable()
        after()

    _autograd._saved_tensors_hooks_disable, _autograd._saved_tensors_hooks_enable = noted_disable, noted_enable


def is_checkpoint(pair: HookPair) -> bool:
    """Whether the hooks are those of torch.utils.checkpoint, in forward or while it recomputes."""
    return getattr(pair[1], "__module__", None) == "torch.utils.checkpoint"


if hasattr(_autograd, "_top_saved_tensors_default_hooks"):  # from 2.8

    def pushing(pair: HookPair) -> Steps:
        return [partial(_push, *pair)]

    def popping() -> Steps:
        return [_pop]

    def top_hooks() -> HookPair | None:
        return cast("HookPair | None", _autograd._top_saved_tensors_default_hooks(True))

    def can_replace_top_hooks() -> bool:
        return True

else:

    class _Mirror(threading.local):
        def __init__(self) -> None:
            #: Each pair that was pushed since the import, with the backward pass that was running then.
            self.entries: list[tuple[HookPair, int]] = []

    _mirror = _Mirror()

    def pushing(pair: HookPair) -> Steps:
        return [partial(_push, *pair), partial(_mirror.entries.append, (pair, backward_id()))]

    def popping() -> Steps:
        return [_pop, _mirror.entries.pop] if _mirror.entries else [_pop]

    def top_hooks() -> HookPair | None:
        return _mirror.entries[-1][0] if _mirror.entries else None

    def can_replace_top_hooks() -> bool:
        if _mirror.entries:
            # Popping a pair that backward inherited crashes up to 2.4 (pytorch/pytorch#130734).
            return _mirror.entries[-1][1] == backward_id()
        # `_mirror` misses hooks that were pushed before this module was imported. To detect those, disable saved-tensor
        # hooks for a moment: torch raises if any are active.
        try:
            all_at_once(partial(_disable, ""), _enable)
        except RuntimeError:
            _enable()
            return False
        return True

    @hidden_from_dynamo
    def _noted_push(pack: Any, unpack: Any) -> None:
        all_at_once(*pushing((pack, unpack)))

    @hidden_from_dynamo
    def _noted_pop() -> None:
        all_at_once(*popping())

    _autograd._push_saved_tensors_default_hooks = _noted_push
    _autograd._pop_saved_tensors_default_hooks = _noted_pop
