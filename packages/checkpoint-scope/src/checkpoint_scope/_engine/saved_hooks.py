"""Our saved-tensor hooks. For each tensor that autograd saves, they decide whether to keep it or recompute it."""

from typing import Any

from torch import Tensor, UntypedStorage

from .. import _errors, _reasons
from .._graph.inputs import Input
from .._graph.recipes import claim_inputs
from .._history import History
from .._tensors import storage_of
from .._torch import functions, modes, nodes, saved_hooks
from .._torch.autograd import NO_BACKWARD, after_backward, backward_id
from .._torch.dynamo import hidden_from_dynamo, never_compiled
from .._torch.saved_hooks import HookPair
from .._torch.tensors import alias_of, identity_of, root_of, version_of
from . import casts
from .buffers import Buffer, find
from .hook_stack import OwnHooks
from .observer import BackwardReached, Observer
from .region import Region
from .slots import Slot
from .tracker import Tracker, this_thread


def in_transform() -> bool:
    """Return whether torch.func, a tracer, or anything else that forbids saved-tensor hooks is running."""
    return modes.is_tracing() or not saved_hooks.hooks_allowed()


class WholeCallHooks:
    """The base class of the object whose saved-tensor hooks are on in a block that backward will call again.

    It lets `before_function_saves` recognise those hooks without importing _rerun.py, which defines them.
    """


def before_function_saves() -> bool:
    """Prepare for a custom Function to save tensors, and return whether our hooks, and no others, will get them."""
    tracker = this_thread()
    top = saved_hooks.top_hooks()
    hooks = None if top is None else getattr(top[0], "__self__", None)
    # The Function's backward may write to the tensors that it saved. Other nodes that saved the same tensors must
    # detect that, so from now on each `Slot` holds its tensor's version counter.
    if tracker.open_region is not None:
        tracker.open_region.buffers.stop_putting_off_witnesses()
    return isinstance(hooks, WholeCallHooks) or (isinstance(hooks, Hooks) and hooks.outer is None)


class Hooks(OwnHooks):
    """The pack and unpack hooks that all scopes of a thread share. Backward may call them from any thread."""

    def __init__(self, tracker: Tracker, outer: HookPair | None) -> None:
        self.tracker, self.outer = tracker, outer

    @hidden_from_dynamo
    def pack(self, tensor: Tensor) -> "_Packed":
        tracker, outer = self.tracker, self.outer
        storage = storage_of(tensor)
        if not tracker.regions:
            tracker.settle()
        elif storage is not None:
            buffer = find(id(storage))
            if buffer is None and tracker.open_region is None:
                buffer = casts.track_cast(tensor, storage, tracker.regions)
            # `region` is None if the tensor was made by a scope in another thread.
            region = None if buffer is None else tracker.regions.get(buffer.table)
            if buffer is not None and region is not None:
                is_whole = buffer is region.latest_buffer and tensor is region.latest_result and not version_of(tensor)
                needs_no_check = is_whole and outer is None and not tensor.is_cuda
                reason = None if needs_no_check else self._why_stored(region, buffer, tensor, storage)
                if reason is None:
                    slot = Slot(region, buffer, tensor, storage, is_whole, outer is not None)
                    return _observed(slot, storage, region.observers) if region.observers else slot
                buffer.store(storage, reason)
            elif tracker.open_region is not None and tracker.open_region.kept:
                tracker.open_region.kept.pop(id(storage), None)
        if outer is None:
            packed: _Packed = _Stored(tensor, tracker.open_region)
        else:
            packed = _Delegated(tracker.paused(outer[0], tensor), outer)
        return _observed(packed, storage, tracker.observers) if tracker.observers else packed

    @hidden_from_dynamo
    def unpack(self, packed: "_Packed") -> Tensor:
        tracker = self.tracker
        backward = backward_id()
        if backward != tracker.last_backward and backward != NO_BACKWARD:
            after_backward(_SettleAfterBackward(tracker))
            tracker.last_backward = backward
            History.backward_passes += 1
            if not in_transform():  # ignore the backward pass that the compiler runs on fake tensors
                tracker.backward_began()
        return packed.unpack(backward)

    def _why_stored(self, region: Region, buffer: Buffer, tensor: Tensor, storage: UntypedStorage) -> str | None:
        is_open = region.buffers.is_open
        if not is_open and self.tracker.open_region is not None:
            return _reasons.LATER_SCOPE
        if tensor.is_nested:
            return _reasons.NOT_PLAIN
        if reason := buffer.doubt(tensor, storage):
            return reason
        if tensor.is_cuda and not region.is_on_first_stream(tensor):
            return _reasons.OTHER_STREAM
        if is_open and self.outer is None:  # while the scope is open, it holds all its inputs anyway
            return None
        assert buffer.value is not None
        offload = None if self.outer is None else self._offload
        return None if claim_inputs(buffer.value, region.epoch, offload) else _reasons.INPUT_GONE

    def _offload(self, held: Input) -> None:
        self.tracker.paused(held.offload, self.outer)


class _Stored:
    """The packed form of a saved tensor that stays in memory and is not recomputed.

    Autograd does not check for in-place changes to a tensor that was saved through hooks, so `unpack` makes that check.
    """

    __slots__ = ("identity", "tensor", "version")

    def __init__(self, tensor: Tensor, open_region: Region | None) -> None:
        self.version = version_of(tensor)
        # Below we test whether `tensor` is the result of the op that is saving it. That test is slow, and most views
        # can skip it, because torch's view ops, such as `weight.t()`, never save their result. A view still needs the
        # test if a custom Function may have made it, or if autograd may have recorded an in-place op on it.
        root = root_of(tensor)
        views_are_torchs = open_region is not None and not open_region.buffers.may_have_function_views
        is_plain_view = root is not tensor and views_are_torchs and (not self.version or root.is_leaf)
        # If an op saves its own result, hold a detached alias: the tensor itself would form a reference cycle with its
        # node and leak the graph (pytorch/pytorch#115255). Otherwise hold the tensor itself, as autograd does, so that
        # backward sees an assignment to its `.data`.
        if not is_plain_view and nodes.may_be_own_result(tensor, functions.has_saved):
            tensor = alias_of(tensor) if type(tensor) is Tensor else tensor.detach()
        self.tensor = tensor
        self.identity = identity_of(tensor)

    def unpack(self, backward: int) -> Tensor:
        tensor = self.tensor
        version = version_of(tensor)
        if version != self.version:
            described = f"[{tensor.type()} {'nested' if tensor.is_nested else list(tensor.shape)}]"
            raise RuntimeError(_errors.modified_after_saving(described, version, self.version))
        if identity_of(tensor) != self.identity:
            raise RuntimeError(
                "a tensor needed for gradient computation was modified by swap_tensors. Swap it after backward."
            )
        return tensor


class _Delegated:
    """A saved tensor that we passed on to other saved-tensor hooks, which were active before ours replaced them."""

    __slots__ = ("hooks", "packed")

    def __init__(self, packed: Any, hooks: HookPair) -> None:
        self.packed, self.hooks = packed, hooks

    def unpack(self, backward: int) -> Tensor:
        return self.hooks[1](self.packed)


class _Observed:
    """Wraps a packed tensor, to call `Observer.unpack_began` and `Observer.unpack_ended` when it is unpacked."""

    __slots__ = ("packed", "tokens")

    def __init__(self, packed: "_Packed", tokens: list[tuple[Observer, object]]) -> None:
        self.packed, self.tokens = packed, tokens

    def unpack(self, backward: int) -> Tensor:
        for observer, token in self.tokens:
            observer.unpack_began(token)
        try:
            return self.packed.unpack(backward)
        finally:
            for observer, token in self.tokens:
                observer.unpack_ended(token)


class _Discarded:
    """Replaces a saved tensor when `fit` runs only the forward pass. See `Observer.needs_backward`."""

    def unpack(self, backward: int) -> Tensor:
        raise BackwardReached


_Packed = Slot | _Stored | _Delegated | _Observed | _Discarded


def _observed(packed: _Packed, storage: UntypedStorage | None, observers: list[Observer]) -> _Packed:
    dropped = packed if type(packed) is Slot else None
    tokens = [(observer, token) for observer in observers if (token := observer.saved(storage, dropped)) is not None]
    if not all(observer.needs_backward for observer in observers):
        return _Discarded()
    return _Observed(packed, tokens) if tokens else packed


class _SettleAfterBackward:
    """Removes our saved-tensor hooks when a backward pass has ended. It is queued as a callback of that pass.

    Autograd's engine restores the stack of hooks after it has called its callbacks, which would undo a removal in
    `__call__`. It frees the callbacks only after that, so we remove the hooks in `__del__`.
    """

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker

    @never_compiled
    def __call__(self) -> None:
        pass

    @never_compiled
    def __del__(self) -> None:
        if hasattr(self, "tracker"):  # `tracker` is missing if Ctrl-C interrupted `__init__`
            self.tracker.settle()
