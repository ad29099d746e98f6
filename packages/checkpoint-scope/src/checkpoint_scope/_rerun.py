"""Recomputing a whole block (a submodule such as one layer) by calling it a second time in backward.

A plan from `fit` does that where a checkpoint scope cannot record the block's ops: for a compiled block, and for a
block with custom kernels.

`_rerun_state.py` gives the second call the state that the first call had. `_rerun_checks.py` compares the results of
the two calls, to detect a block that depends on anything else.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from ._engine.saved_hooks import WholeCallHooks, before_function_saves
from ._errors import RecomputeError
from ._rerun_checks import SameBits, SimilarNorms, is_plain, may_agree
from ._rerun_saved import Saved, in_retained_pass, unpack
from ._rerun_state import ForwardState
from ._snapshot import Snapshot
from ._tensors import storage_of
from ._torch.dynamo import hidden_from_dynamo
from ._torch.functions import keep_saved_objects
from ._torch.modes import is_tracing
from ._torch.tensors import root_of, tensors_on, version_of

#: A saved tensor below this many bytes, such as a seed or a scale, is kept for backward. Freeing it would save little.
_TINY = 1 << 8


class _Second(threading.local):
    #: True while this thread is calling a block again in backward, to recompute its saved tensors.
    is_running = False


second_call = _Second()


class Watcher:
    """Callbacks for the stages of a block's forward call and its second call in backward. `fit` overrides them."""

    #: If True, the results of the two calls are compared at once, even if the host must wait for an accelerator.
    waits = False
    #: If True, a block that modifies an argument, or assigns to the `.data` of a tensor that it has saved, is an error.
    #: Checking for that keeps the block's saved tensors in memory until the block returns.
    is_strict = False

    def called(self, module: nn.Module, arguments: object) -> None:
        """Called just before the block's forward call."""

    def returned(self) -> None:
        """Called when the block's forward call has returned and its saved tensors have been freed."""

    def rerun_began(self) -> None:
        """Called in backward, just before the block is called a second time."""

    def rerun_ended(self) -> None:
        """Called when the second call has recomputed the saved tensors, and its other results have been freed."""


class _Kind(NamedTuple):
    """What we remember of a saved tensor. Both calls must save the same shapes and dtypes, in the same order."""

    shape: torch.Size | None
    dtype: torch.dtype
    requires_grad: bool


class _Enough(Exception):
    """Raised from the pack hook to stop a block's second call once it has recomputed all the tensors that we need."""


class Call(WholeCallHooks):
    """One call of `function`, which runs `module`. Backward runs it again to recompute the tensors that it saved."""

    def __init__(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        state: ForwardState,
        watcher: Watcher,
        *,
        is_compiled: bool,
    ) -> None:
        self._name, self._watcher, self._is_compiled = type(module).__name__, watcher, is_compiled
        self._repeat: Callable[..., Any] | None = function
        self._state: ForwardState | None = state
        #: Only if the watcher `is_strict`: each saved tensor, with the storage that it had when it was saved.
        self._originals: list[tuple[Tensor, UntypedStorage | None]] = []
        #: The placeholder and the shape and dtype of each tensor that the block saved, in the order of saving.
        self._saved: list[tuple[weakref.ref[Saved], _Kind]] = []
        #: The storage ids of the block's arguments, parameters and buffers. We never free a saved tensor that is on one
        #: of these storages, since the storage would stay alive anyway.
        self._outside = {id(storage_of(tensor)) for tensor in state.tensors}
        self._is_sharded = state.is_sharded
        #: The saved tensors that we have yet to free. Maps each storage to the positions in `_saved` of the tensors on
        #: it. Tensors without an ordinary storage, such as sparse ones, are listed under None.
        self._to_drop: dict[UntypedStorage | None, list[int]] = {}
        #: The positions in `_saved` of the tensors that were freed, and that the second call must therefore bring back.
        self._dropped: set[int] = set()
        self._bits, self._norms = SameBits(), SimilarNorms([])

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the first call, return its result, and free the tensors that it saves for backward."""
        repeat, state = self._repeat, self._state
        assert repeat is not None and state is not None
        keep_saved_objects(before_function_saves)
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, unpack):
                output = repeat(*args, **kwargs)
            has_new_data = any(storage_of(tensor) is not storage for tensor, storage in self._originals)
        finally:
            self._originals = []
        state.forget_logs()
        has_changed_input = state.changed_tensor() is not None
        if self._watcher.is_strict and (has_new_data or has_changed_input):
            raise self._error("it modifies an argument, or assigns to the .data of a tensor that it has saved")
        # Free the remaining saved tensors only if the block did not write to its arguments or weights. If it did, a
        # second call could not reproduce the first.
        if not has_changed_input:
            outputs = _tensors_in(output)
            # Keep the saved tensors that share memory with an output. The program still has that memory, and backward
            # must see what the program writes to it.
            for storage in [each for each in map(storage_of, outputs) if each is not None]:
                self._to_drop.pop(storage, None)
            while self._to_drop:
                self._drop(next(iter(self._to_drop)))
            self._norms = SimilarNorms(outputs if self._is_compiled else [])
            self._watcher.returned()
        if not self._dropped:
            self._release()
        self._to_drop = {}
        return output

    @hidden_from_dynamo
    def _pack(self, tensor: Tensor) -> Saved | Tensor:
        # Up to torch 2.4, this hook also gets the fake tensors with which the compiler traces. Leave those alone.
        if is_tracing():
            return tensor
        # Free the tensors that were saved earlier in this call and that the block's code no longer refers to.
        if not self._is_compiled:
            for earlier, positions in list(self._to_drop.items()):
                if earlier is not None and tensors_on(earlier) <= len(positions):
                    self._drop(earlier)
        storage = storage_of(tensor) if is_plain(tensor) else None
        # A weight that FSDP has gathered during the call is not in `_outside`. FSDP frees it and gathers it again.
        is_outside = id(storage) in self._outside or (self._is_sharded and isinstance(root_of(tensor), nn.Parameter))
        if storage is None or (not is_outside and storage.nbytes() >= _TINY):
            self._to_drop.setdefault(storage, []).append(len(self._saved))
            self._bits.largest = max(self._bits.largest, 0 if storage is None else storage.nbytes())
        if self._watcher.is_strict:
            self._originals.append((tensor, storage_of(tensor)))
        saved = Saved(self._bring_back, tensor)
        self._saved.append((weakref.ref(saved), _kind_of(tensor)))
        return saved

    def _drop(self, storage: UntypedStorage | None) -> None:
        """Free the saved tensors that are on `storage`."""
        needs_hash = storage is not None and not self._is_compiled
        for position in self._to_drop.pop(storage):
            reference, kind = self._saved[position]
            # Keep a tensor that was modified after it was saved, so that `unpack` raises autograd's usual error.
            if (saved := reference()) is None or saved.tensor is None or version_of(saved.tensor) != saved.version:
                continue
            if needs_hash:
                self._bits.note(position, saved.tensor, needs_grad=kind.requires_grad)
            saved.tensor, needs_hash = None, False  # one hash covers the whole storage
            self._dropped.add(position)

    def _bring_back(self) -> None:
        if self._repeat is None or self._state is None:
            raise self._error("an earlier attempt failed, or the block ran a backward pass inside its forward")
        if (changed := self._state.changed_tensor()) is not None:
            raise self._error(
                f"a tensor of shape {list(changed.shape)} that it reads was modified in-place after its forward pass. "
                f"Change that tensor after backward, or {self._other_remedy()}"
            )
        self._watcher.rerun_began()
        is_last = not in_retained_pass()
        try:
            again = self._run_again(self._repeat, self._state, is_last)
            for position, tensor in again.items():
                if (saved := self._saved[position][0]()) is not None:
                    saved.refill(tensor)
            again.clear()
        finally:
            if is_last:
                self._release()
        self._watcher.rerun_ended()

    def _run_again(self, repeat: Callable[..., Any], state: ForwardState, is_last: bool) -> dict[int, Tensor]:
        """Call the block again, and return the recomputed saved tensors, keyed by their position in `_saved`."""
        kinds: list[_Kind] = []
        again: dict[int, Tensor] = {}
        # An uncompiled block is stopped as soon as it has saved the last tensor that we need, to save time and memory.
        # A compiled block runs to its end.
        count = len(self._saved) if self._is_compiled else max(self._dropped) + 1

        @hidden_from_dynamo
        def collect(tensor: Tensor) -> Tensor | None:
            if is_tracing():
                return tensor
            if len(kinds) in self._dropped:
                again[len(kinds)] = tensor.detach()
            kinds.append(_kind_of(tensor))
            if len(kinds) >= count and not self._is_compiled:
                raise _Enough
            return None  # no backward pass should reach the graph of this call

        outputs: list[Tensor] = []
        was_running = second_call.is_running
        with (
            state.restored(is_last=is_last) as (args, kwargs),
            torch.autograd.graph.saved_tensors_hooks(collect, unpack),
        ):
            try:
                second_call.is_running = True
                outputs = _tensors_in(repeat(*args, **kwargs))
            # We cannot catch just `_Enough`, because TorchScript turns it into a RuntimeError. So check below whether
            # `collect` had reached the point where it raises.
            except Exception:
                if len(kinds) < count or self._is_compiled:
                    raise
                del kinds[count:]
            finally:
                second_call.is_running = was_running
        answers: list[bool | Tensor] = [False]
        if [(kind.shape, kind.dtype) for _, kind in self._saved[:count]] == [(k.shape, k.dtype) for k in kinds]:
            answers = [*self._norms.agreement(outputs), *self._bits.agreement(again)]
        if not may_agree(answers, self._name, wait=self._watcher.waits):
            raise self._error(
                "its second call gave another result than its first. It depends on something that changed in between, "
                "such as a global variable or a tensor that was written through .data, or it is not deterministic. "
                f"Remove that cause, or {self._other_remedy()}"
            )
        return again

    def _release(self) -> None:
        """Drop our references to the block's arguments and to the saved state, which only the second call needs."""
        self._repeat = self._state = None

    def _error(self, cause: str) -> RecomputeError:
        block = f"the compiled {self._name}" if self._is_compiled else f"{self._name} by calling it again"
        return RecomputeError(f"the plan of checkpoint_scope.fit cannot recompute {block}: {cause}.")

    def _other_remedy(self) -> str:
        if self._is_compiled:
            return "leave the block uncompiled"
        return "pass `to=` to fit, which then calls no uncompiled block again"


def _tensors_in(output: object) -> list[Tensor]:
    return Snapshot((), [output]).tensors


def _kind_of(tensor: Tensor) -> _Kind:
    return _Kind(None if tensor.is_nested else tensor.shape, tensor.dtype, tensor.requires_grad)
