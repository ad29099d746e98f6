"""Backing up tensors that existed before `fit` ran the training step, and restoring them afterwards."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage, nn

from .._hashes import fingerprint, on_host
from .._tensors import storage_of, view_of
from .._torch.dispatch import no_torch_function, unobserved
from .._torch.nodes import GradientHooks
from .._torch.tensors import is_leaf, version_of
from .meter import storages_in


class TensorState:
    """A backup of one tensor's storage, gradient, hooks and `requires_grad`. Only `protect` copies the data."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        with no_torch_function():
            self._storage = None if tensor.is_meta else storage_of(tensor)
            self._data = None if self._storage is None else tensor.data
            self._requires_grad, self._is_leaf = tensor.requires_grad, is_leaf(tensor)
            self.gradient = tensor.grad if self._is_leaf else None
            self._hooks = GradientHooks(tensor) if self._is_leaf else None
        #: The hooks at the first `note_rewind` before which the step had changed them, or None.
        self._hooks_at_rewind: GradientHooks | None = None
        #: True once a backward pass has begun with other hooks than `_hooks_at_rewind`.
        self._is_hooked_again = False
        self._version = self.version()
        self._copy: Tensor | None = None
        #: The size and hash of the storage, if `note_hash` was called.
        self._hash: tuple[int, int] | None = None

    def version(self) -> int:
        with no_torch_function():
            return 0 if self.tensor.is_inference() else version_of(self.tensor)

    @property
    def has_copy(self) -> bool:
        return self._copy is not None

    def note_hash(self) -> None:
        """Hash the tensor's storage, so that `is_lost` also sees a write through `.data`."""
        self._hash = self._current_hash()

    def _current_hash(self) -> tuple[int, int] | None:
        if self._storage is None:
            return None
        size = self._storage.nbytes()
        return size, on_host(fingerprint(self._storage, size))

    def is_lost(self) -> bool:
        """Return whether the tensor was modified without a copy having been made, so that it cannot be restored."""
        if self.has_copy:
            return False
        return self.version() != self._version or (self._hash is not None and self._current_hash() != self._hash)

    def protect(self) -> None:
        """Copy the tensor's data for `restore_contents`, unless that was done already."""
        if self._copy is not None:
            return
        if self._storage is None:
            with torch.no_grad():
                self._copy = self.tensor.detach().clone()
        elif size := self._storage.nbytes():
            # Keep the copy in host memory, because the accelerator is short of memory. Use a `bytearray` instead of
            # torch's allocator, so that the copy is not measured as part of the step.
            with unobserved():
                self._copy = torch.frombuffer(bytearray(size), dtype=torch.uint8).copy_(_bytes_of(self._storage, size))

    def restore_contents(self) -> None:
        tensor, copy, storage = self.tensor, self._copy, self._storage
        if storage is None:
            if copy is not None:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(copy)
            return
        assert self._data is not None
        if not tensor.is_nested and (storage_of(tensor) is not storage or tensor.shape != self._data.shape):
            tensor.data = self._data
        if copy is not None and storage.nbytes() >= len(copy):
            now = _bytes_of(storage, len(copy))
            # Skip the write if nothing changed, because the tensor may be memory-mapped read-only.
            if not (now.is_cpu and torch.equal(now, copy)):
                now.copy_(copy)

    def note_rewind(self) -> None:
        """Note that the program's attributes are about to be restored, and that the step will then run again."""
        with no_torch_function():
            if self._hooks_at_rewind is None and self._hooks is not None and self._hooks.is_changed():
                self._hooks_at_rewind = GradientHooks(self.tensor)

    def note_backward(self) -> None:
        """Note that a backward pass begins. The step may have added a hook that it will remove after that pass."""
        if self._hooks_at_rewind is not None:
            with no_torch_function():
                self._is_hooked_again |= self._hooks_at_rewind.is_changed()

    def restore_hooks(self, *, if_untested: bool) -> None:
        """Remove the gradient hooks that the step has added, provided that training will add them again.

        A program that adds a hook only once remembers that in a flag, which `fit` may or may not restore. We know that
        it does if the step added the hook again after a rewind. Without a rewind, `if_untested` decides.
        """
        with no_torch_function():
            since = self._hooks_at_rewind
            is_added_again = if_untested if since is None else self._is_hooked_again or since.is_changed()
            if self._hooks is not None and is_added_again:
                self._hooks.restore()

    def restore_gradient(self) -> None:
        with no_torch_function():
            if self._is_leaf and is_leaf(self.tensor):
                if self.tensor.requires_grad != self._requires_grad:
                    self.tensor.requires_grad_(self._requires_grad)
                if self.tensor.grad is not self.gradient:
                    self.tensor.grad = self.gradient


class TensorStates:
    """The `TensorState` backups of many tensors and of their gradients, indexed by tensor and by storage."""

    def __init__(self) -> None:
        self.by_id: dict[int, TensorState] = {}
        self._by_storage: dict[int, tuple[UntypedStorage, list[TensorState]]] = {}

    def add(self, tensors: Iterable[Tensor]) -> list[TensorState]:
        """Start tracking `tensors`, and return their backups.

        A tensor that was added before keeps its earlier backup.
        """
        return [self.by_id.get(id(each)) or self._add(each) for each in tensors if not nn.parameter.is_lazy(each)]

    def on(self, storage: UntypedStorage) -> list[TensorState]:
        found = self._by_storage.get(id(storage))
        return [] if found is None else found[1]

    def _add(self, tensor: Tensor) -> TensorState:
        state = self.by_id[id(tensor)] = TensorState(tensor)
        for storage in storages_in(tensor):
            self._by_storage.setdefault(id(storage), (storage, []))[1].append(state)
        if state.gradient is not None:
            self.add([state.gradient])
        return state


def _bytes_of(storage: UntypedStorage, size: int) -> Tensor:
    return view_of(storage, (torch.uint8, torch.Size([size]), (1,), 0, False, False))
