"""Recomputing a compiled block, by calling it a second time in backward.

The second call must see what the first one saw, and change nothing. So it runs with the random generators, the
autocast, the Python state and the small buffers of the first call, and all of those are put back after it.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ._errors import RecomputeError, modified_after_saving
from ._snapshot import Snapshot, random_states
from ._tensors import storage_of
from ._torch.dynamo import autocast_like_now, hidden_from_dynamo
from ._torch.tensors import version_of

#: Buffers under this size, such as the statistics of a batch norm, are copied for each call.
_SMALL = 1 << 20
#: In its first calls, a block's second result is compared with its first. That makes the host wait for the device.
_CHECKED_CALLS = 2


class Watcher:
    """Hears of one call. The planner overrides these methods."""

    def returned(self) -> None:
        """The first call has returned, and its saved tensors were dropped."""

    def rerun_began(self) -> None:
        """The second call begins."""

    def rerun_ended(self) -> None:
        """The saved tensors are back, and all else that the second call made is gone."""


class _Saved:
    """What autograd holds in place of a saved tensor."""

    __slots__ = ("__weakref__", "call", "tensor", "version")

    def __init__(self, call: "_Call", tensor: Tensor) -> None:
        self.call = call
        self.tensor: Tensor | None = tensor.detach()
        self.version = version_of(tensor)


class Rerun:
    """Calls `function`, which runs `module`, and keeps only its arguments for backward."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self.module, self.function = module, function
        self._calls = 0

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], watcher: Watcher) -> Any:
        self._calls += 1
        return _Call(self, args, kwargs, watcher).run(is_checked=self._calls <= _CHECKED_CALLS)


class _Call:
    def __init__(self, rerun: Rerun, args: tuple[Any, ...], kwargs: dict[str, Any], watcher: Watcher) -> None:
        self._name, self._watcher = type(rerun.module).__name__, watcher
        self._repeat: Callable[[], Any] | None = lambda: rerun.function(*args, **kwargs)
        self._state = Snapshot(rerun.module.modules(), [args, kwargs])
        self._rewind_generators = random_states()
        devices = {"cpu", *(tensor.device.type for tensor in self._state.tensors)} - {"meta"}
        self._autocasts = [autocast_like_now(device) for device in devices]
        small = [each for each in rerun.module.buffers() if storage_of(each) is not None and each.nbytes < _SMALL]
        self._buffers = [(buffer, buffer.detach().clone()) for buffer in small]
        copied = set(map(id, small))
        read = (each for each in self._state.tensors if id(each) not in copied and not each.is_inference())
        self._versions = [(tensor, version_of(tensor)) for tensor in read]
        #: Each saved tensor in order, with its shape and dtype.
        self._saved: list[tuple[weakref.ref[_Saved], tuple[object, object]]] = []
        self._norms: list[Tensor] | None = None

    def run(self, is_checked: bool) -> Any:
        assert self._repeat is not None
        with torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack):
            output = self._repeat()
        # A block that writes to its arguments or its weights cannot be repeated, so it keeps what it saved.
        if self._changed_input() is None:
            outputs = _tensors_in(output)
            self._norms = _norms(outputs) if is_checked else None
            # The program still has these, and backward must see what it writes to them.
            shared = {id(storage_of(tensor)) for tensor in (*outputs, *self._state.tensors)}
            for saved in filter(None, (reference() for reference, _ in self._saved)):
                if saved.tensor is not None and id(storage_of(saved.tensor)) not in shared - {id(None)}:
                    saved.tensor = None
            self._watcher.returned()
        else:
            self._release()
        return output

    @hidden_from_dynamo
    def _pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(self, tensor)
        self._saved.append((weakref.ref(saved), _kind_of(tensor)))
        return saved

    def _changed_input(self) -> Tensor | None:
        return next((tensor for tensor, version in self._versions if version_of(tensor) != version), None)

    def bring_back(self) -> None:
        if self._repeat is None:
            raise self._error("an earlier attempt failed. Run the forward pass again")
        if (changed := self._changed_input()) is not None:
            raise self._error(
                f"a tensor of shape {list(changed.shape)} that it reads was modified in-place after its forward pass. "
                "Change that tensor after backward, or leave the block uncompiled"
            )
        self._watcher.rerun_began()
        try:
            again = self._run_again(self._repeat)
            for (reference, _), tensor in zip(self._saved, again, strict=True):
                if (saved := reference()) is not None and saved.tensor is None:
                    saved.tensor, saved.version = tensor, version_of(tensor)
            again.clear()
        finally:
            self._release()
        self._watcher.rerun_ended()

    def _run_again(self, repeat: Callable[[], Any]) -> list[Tensor]:
        again: list[Tensor] = []
        collect = hidden_from_dynamo(lambda tensor: again.append(tensor.detach()))
        with self._as_in_forward(), torch.autograd.graph.saved_tensors_hooks(collect, _never_unpacked):
            outputs = _tensors_in(repeat())
        is_same = [kind for _, kind in self._saved] == list(map(_kind_of, again))
        if not is_same or (self._norms is not None and not all(map(_are_close, self._norms, _norms(outputs)))):
            raise self._error(
                "its second call gave another result than its first. It depends on something that changed in between, "
                "such as a global variable or a tensor that was written through .data. Leave the block uncompiled"
            )
        return again

    @contextlib.contextmanager
    def _as_in_forward(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._state.again().restore)
            stack.callback(random_states())
            self._state.restore()
            self._rewind_generators()
            for buffer, copy in self._buffers:
                stack.callback(setattr, buffer, "data", buffer.data)
                buffer.data = copy
            for context in (torch.inference_mode(False), torch.enable_grad(), *self._autocasts):
                stack.enter_context(context)  # type: ignore[arg-type]
            yield

    def _release(self) -> None:
        """Let go of the arguments, and of all else that only a second call needs."""
        self._repeat, self._state, self._buffers, self._versions = None, Snapshot(()), [], []

    def _error(self, cause: str) -> RecomputeError:
        return RecomputeError(f"the plan of checkpoint_scope.fit cannot recompute the compiled {self._name}: {cause}.")


@hidden_from_dynamo
def _unpack(saved: _Saved) -> Tensor:
    if saved.tensor is None:
        saved.call.bring_back()
    assert saved.tensor is not None
    if (version := version_of(saved.tensor)) != saved.version:  # hooks switch off autograd's own check
        raise RuntimeError(modified_after_saving(f"[{list(saved.tensor.shape)}]", version, saved.version))
    return saved.tensor


def _never_unpacked(_: object) -> Tensor:
    raise RecomputeError("a compiled block that runs a backward pass inside its forward cannot be recomputed")


def _tensors_in(output: object) -> list[Tensor]:
    return Snapshot((), [output]).tensors


def _kind_of(tensor: Tensor) -> tuple[object, object]:
    return None if tensor.is_nested else tensor.shape, tensor.dtype


def _norms(tensors: list[Tensor]) -> list[Tensor]:
    plain = (
        each for each in tensors if each.is_floating_point() and storage_of(each) is not None and not each.is_nested
    )
    return [torch.linalg.vector_norm(tensor.detach()) for tensor in plain if tensor.itemsize > 1]


def _are_close(one: Tensor, other: Tensor) -> bool:
    """Not `equal`, because kernels that add with atomics differ in their last bits from run to run."""
    return torch.allclose(one, other, rtol=max(1e-5, 4 * torch.finfo(one.dtype).eps), atol=0, equal_nan=True)
