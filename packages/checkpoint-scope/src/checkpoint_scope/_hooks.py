"""The saved-tensor hooks: deciding for each tensor that autograd saves whether it is dropped."""

from typing import Any

from torch import Tensor, UntypedStorage

from . import _casts, _compat, _errors, _recipes, _tensors
from ._compat import HookPair
from ._hook_stack import OwnHooks
from ._inputs import Input
from ._recorder import LATER_SCOPE, NOT_PLAIN
from ._slots import Slot
from ._tracking import BUFFERS, Buffer, Tracker

#: Why a tensor is stored. The report shows these words.
INPUT_GONE = "an input was changed or freed before it was saved"
OTHER_STREAM = "saved on a second CUDA stream"


class Hooks(OwnHooks):
    """The one pair for all scopes of a thread. Backward may call it from any thread."""

    def __init__(self, tracker: Tracker, outer: HookPair | None) -> None:
        self.tracker, self.outer = tracker, outer

    @_compat.hidden_from_dynamo
    def pack(self, tensor: Tensor) -> Any:
        tracker = self.tracker
        storage = _tensors.storage_of(tensor)
        if not tracker.regions:
            tracker.settle()
        elif storage is not None:
            buffer = BUFFERS.get(id(storage))
            if buffer is None and tracker.recorder is None:
                buffer = _casts.track_cast(tensor, storage)
            if buffer is not None and (region := buffer.region).tracker is tracker:
                is_whole = buffer is region.newest and tensor is region.last and not _compat.version_of(tensor)
                needs_no_check = is_whole and self.outer is None and tensor.is_cpu
                reason = None if needs_no_check else self._why_stored(buffer, tensor, storage)
                if reason is None:
                    slot = Slot(buffer, tensor, storage, is_whole, self.outer is not None)
                    if region.ledger is not None:
                        region.ledger.dropped(slot, storage)
                    return slot
                buffer.store(storage, reason)
        if tracker.ledger is not None and storage is not None:
            tracker.ledger.saved(storage)
        if self.outer is None:
            return _Stored(tensor)
        was_paused, tracker.paused = tracker.paused, True
        try:
            return (self.outer[0](tensor),)
        finally:
            tracker.paused = was_paused

    @_compat.hidden_from_dynamo
    def unpack(self, packed: Any) -> Tensor:
        tracker = self.tracker
        backward = _compat.backward_id()
        if backward != tracker.last_backward and backward != _compat.NO_BACKWARD:
            tracker.last_backward = backward
            if not _compat.in_transform():  # the compiler runs a backward pass of its own on fake tensors
                tracker.backward_began()
            _compat.after_backward(_SettleAfterBackward(tracker))
        if type(packed) is tuple:
            assert self.outer is not None
            return self.outer[1](packed[0])
        return packed.unpack(backward)  # type: ignore[no-any-return]

    def _why_stored(self, buffer: Buffer, tensor: Tensor, storage: UntypedStorage) -> str | None:
        region = buffer.region
        if not region.is_open and self.tracker.recorder is not None:
            return LATER_SCOPE
        if tensor.is_nested:
            return NOT_PLAIN
        if reason := buffer.doubt(tensor, storage):
            return reason
        if tensor.is_cuda:
            stream = _compat.stream_of(tensor)
            if region.streams.setdefault(tensor.get_device(), stream) != stream:
                return OTHER_STREAM
        if region.is_open and self.outer is None:
            return None
        assert buffer.value is not None
        offload = None if self.outer is None else self._offload
        return None if _recipes.claim_inputs(buffer.value, region.epoch, offload) else INPUT_GONE

    def _offload(self, held: Input) -> None:
        assert self.outer is not None
        was_paused, self.tracker.paused = self.tracker.paused, True
        try:
            held.offload(self.outer)
        finally:
            self.tracker.paused = was_paused


class _Stored:
    """A tensor that is not ours, with the check for in-place changes that hooks switch off."""

    __slots__ = ("identity", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        # Holding an op's own output would leak its graph (pytorch/pytorch#115255). A leaf is held itself, as by
        # autograd, because sharders assign to its .data between forward and backward.
        if tensor.grad_fn is not None:
            tensor = _compat.alias_of(tensor) if type(tensor) is Tensor else tensor.detach()
        self.tensor = tensor
        self.version = _compat.version_of(tensor)
        self.identity = _compat.identity_of(tensor)

    def unpack(self, backward: int) -> Tensor:
        tensor = self.tensor
        version = _compat.version_of(tensor)
        if version != self.version:
            described = f"[{tensor.type()} {'nested' if tensor.is_nested else list(tensor.shape)}]"
            raise RuntimeError(_errors.modified_after_saving(described, version, self.version))
        if _compat.identity_of(tensor) != self.identity:
            raise RuntimeError(
                "a tensor needed for gradient computation was modified by swap_tensors. Swap it after backward."
            )
        return tensor


class _SettleAfterBackward:
    """The engine frees its callbacks after it has restored the hook stack: the first moment at which a pop lasts."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker

    @_compat.never_compiled
    def __call__(self) -> None:
        pass

    @_compat.never_compiled
    def __del__(self) -> None:
        self.tracker.settle()
