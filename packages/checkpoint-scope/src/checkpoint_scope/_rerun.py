"""Recomputing a compiled block, by calling it a second time in backward.

The second call must see what the first one saw, and change nothing. So it runs with the random generators, the
autocast, the Python state and the small tensors of the first call, and all of those are put back after it. The norms of
its results are compared with those of the first call, which shows if it depended on anything else.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ._engine.audit import Audit, Subject
from ._errors import RecomputeError, Site, modified_after_saving
from ._snapshot import Snapshot, random_states
from ._tensors import storage_of
from ._torch.autograd import NO_BACKWARD, backward_id
from ._torch.dynamo import autocast_like_now, hidden_from_dynamo
from ._torch.modes import is_tracing
from ._torch.modules import forward_hooks_of
from ._torch.tensors import version_of
from ._variables import reach_of

#: A block's buffers and other tensors under this size, such as a batch norm's statistics, are copied for each call.
_SMALL = 1 << 20


class Watcher:
    """Is told of the stages of one call of a compiled block. The planner overrides these methods."""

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


def call_for_rerun(module: nn.Module, call: Callable[[], Any], arguments: object, watcher: Watcher) -> Any:
    """Return `call()`, which runs `module` on `arguments`. Backward calls it again to get the saved tensors back."""
    return _Call(module, call, arguments, watcher).run()


def _state_of(module: nn.Module) -> Snapshot:
    """A snapshot of the module and of the objects that its hooks refer to, since the hooks run again too."""
    own = list(module.modules())
    named = [each for part in own for hook in forward_hooks_of(part) for each in reach_of(hook)[0]]
    others = (part for each in named if issubclass(type(each), nn.Module) for part in each.modules())  # type: ignore[attr-defined]
    return Snapshot(dict.fromkeys([*own, *others]), named)


class _Call:
    def __init__(self, module: nn.Module, call: Callable[[], Any], arguments: object, watcher: Watcher) -> None:
        self._name, self._watcher = type(module).__name__, watcher
        self._repeat: Callable[[], Any] | None = call
        self._states = [_state_of(module), Snapshot((), [arguments])]
        self._rewind_generators = random_states()
        own, given = (state.tensors for state in self._states)
        devices = {"cpu", *(tensor.device.type for tensor in (*own, *given))} - {"meta"}
        self._autocasts = [autocast_like_now(device) for device in devices]
        small = [each for each in own if type(each) is Tensor and _is_plain(each) and each.nbytes < _SMALL]
        self._copies = [(tensor, tensor.detach().clone()) for tensor in small if not tensor.requires_grad]
        copied = {id(tensor) for tensor, _ in self._copies}
        read = (each for each in (*own, *given) if id(each) not in copied and not each.is_inference())
        self._versions = [(tensor, version_of(tensor)) for tensor in read]
        self._trained = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
        #: Each saved tensor in order, with its shape and dtype.
        self._saved: list[tuple[weakref.ref[_Saved], tuple[object, object]]] = []
        self._norms: list[Tensor] = []

    def run(self) -> Any:
        assert self._repeat is not None
        with torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack):
            output = self._repeat()
        # A block that writes to its arguments or its weights cannot be repeated, so it keeps what it saved.
        if self._changed_input() is None:
            outputs = _tensors_in(output)
            self._norms = _norms(outputs)
            # Keep the saved tensors that share memory with an output, an argument or the module's state. The program
            # still has that memory, and backward must see what the program writes to it.
            shared = {
                id(storage_of(tensor)) for tensor in (*outputs, *self._states[0].tensors, *self._states[1].tensors)
            }
            for saved in filter(None, (reference() for reference, _ in self._saved)):
                if saved.tensor is not None and id(storage_of(saved.tensor)) not in shared - {id(None)}:
                    saved.tensor = None
            self._watcher.returned()
        else:
            self._release()
        return output

    @hidden_from_dynamo
    def _pack(self, tensor: Tensor) -> _Saved | Tensor:
        if is_tracing():  # up to torch 2.4, the compiler's own runs on fake tensors reach the hooks
            return tensor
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

        @hidden_from_dynamo
        def collect(tensor: Tensor) -> Tensor | None:
            return tensor if is_tracing() else again.append(tensor.detach())  # type: ignore[func-returns-value]

        with self._as_in_forward(), torch.autograd.graph.saved_tensors_hooks(collect, _unpack):
            outputs = _tensors_in(repeat())
        is_same = [kind for _, kind in self._saved] == list(map(_kind_of, again))
        if not is_same or not all(map(self._may_be_close, self._norms, _norms(outputs))):
            raise self._error(
                "its second call gave another result than its first. It depends on something that changed in between, "
                "such as a global variable or a tensor that was written through .data. Leave the block uncompiled"
            )
        return again

    def _may_be_close(self, norm: Tensor, again: Tensor) -> bool:
        """Whether the norms of the two calls' results agree.

        On an accelerator this returns True at once, so that the host need not wait. A mismatch is then raised later.
        """
        # Not `equal`, because kernels that add with atomics differ in their last bits from run to run.
        is_close = torch.isclose(norm, again, rtol=1e-5, atol=0, equal_nan=True).view(1)
        if is_close.is_cpu or (backward := backward_id()) == NO_BACKWARD:
            return bool(is_close)
        subject = Subject(Site(self._name, "a plan of checkpoint_scope.fit"), "the compiled block", None)
        Audit.of(backward).expect_equal(is_close, torch.ones_like(is_close), subject)
        return True

    @contextlib.contextmanager
    def _as_in_forward(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(random_states())
            self._rewind_generators()
            for state in self._states:
                stack.callback(state.again().restore)
                state.restore()
            for tensor, copy in self._copies:
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = copy
            for parameter, was_trained in self._trained:
                if parameter.requires_grad != was_trained:
                    stack.callback(parameter.requires_grad_, not was_trained)
                    parameter.requires_grad_(was_trained)
            for context in (torch.inference_mode(False), torch.enable_grad(), *self._autocasts):
                stack.enter_context(context)  # type: ignore[arg-type]
            yield

    def _release(self) -> None:
        """Let go of the arguments, and of all else that only a second call needs."""
        self._repeat, self._states, self._copies, self._versions = None, [], [], []

    def _error(self, cause: str) -> RecomputeError:
        return RecomputeError(f"the plan of checkpoint_scope.fit cannot recompute the compiled {self._name}: {cause}.")


@hidden_from_dynamo
def _unpack(saved: _Saved | Tensor | None) -> Tensor:
    if saved is None:
        raise RecomputeError("a compiled block that runs a backward pass inside its forward cannot be recomputed")
    if isinstance(saved, Tensor):
        return saved
    if saved.tensor is None:
        saved.call.bring_back()
    assert saved.tensor is not None
    if (version := version_of(saved.tensor)) != saved.version:  # hooks switch off autograd's own check
        raise RuntimeError(modified_after_saving(f"[{list(saved.tensor.shape)}]", version, saved.version))
    return saved.tensor


def _tensors_in(output: object) -> list[Tensor]:
    return Snapshot((), [output]).tensors


def _kind_of(tensor: Tensor) -> tuple[object, object]:
    return None if tensor.is_nested else tensor.shape, tensor.dtype


def _is_plain(tensor: Tensor) -> bool:
    return storage_of(tensor) is not None and not (tensor.is_nested or tensor.is_inference())


def _norms(tensors: list[Tensor]) -> list[Tensor]:
    real = (each.detach() for each in tensors if _is_plain(each) and each.is_floating_point() and each.itemsize > 1)
    return [torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in real]
