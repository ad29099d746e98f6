"""Access to torch's stack of saved-tensor hooks. Each thread has one, and only the pair of hooks on top runs.

Up to torch 2.7 there is no way to read the top pair (pytorch/pytorch#129867). On those versions, importing this module
replaces torch's push and pop functions with ones that also keep a copy of the stack. Doing that at the first scope
would be too late for `with save_on_cpu(), gradient_checkpoint_scope():`, where `save_on_cpu` pushes first.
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
#: A list of calls to pass to `all_at_once`. Pushes and pops are returned in this form, so that a caller can combine
#: several and run them without Ctrl-C coming in between.
Steps = list[Callable[[], object]]

_autograd: Any = torch._C._autograd
_push, _pop = _autograd._push_saved_tensors_default_hooks, _autograd._pop_saved_tensors_default_hooks
_disable, _enable = _autograd._saved_tensors_hooks_disable, _autograd._saved_tensors_hooks_enable


def hooks_allowed() -> bool:
    return _autograd._saved_tensors_hooks_get_disabled_error_message() is None


def around_disabling_hooks(before: Callable[[], None], after: Callable[[], None]) -> None:
    """Patch torch to call `before` just before it disables saved-tensor hooks, and `after` once it enables them.

    torch.func disables the hooks while it runs, and raises if any are on. torch offers no other way to learn of that in
    time to remove ours (pytorch/pytorch#141845).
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
    """Return whether `pair` belongs to torch.utils.checkpoint, either to its forward or to its recomputation."""
    return getattr(pair[1], "__module__", None) == "torch.utils.checkpoint"


if hasattr(_autograd, "_top_saved_tensors_default_hooks"):  # added in torch 2.8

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
            #: Our copy of torch's stack: each hook pair pushed since the import, with the `backward_id()` at that time.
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
            # The top pair can be replaced only in the backward pass that pushed it, or outside backward if it was
            # pushed there. Up to torch 2.4, popping an inherited pair in backward crashes (pytorch/pytorch#130734).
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
