"""Undoing the side effects of running the user's training step, so that `fit` leaves the process as it found it.

Before the step first runs, `Snapshot` records the attributes of the Python objects. The model's buffers, its trained
parameters and small tensors are copied then too. Any other tensor is copied only just before a write to it, which
`Guard` or an optimizer hook reports.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, UntypedStorage, nn

from .._snapshot import Snapshot, random_states
from .._tensors import PLAIN_TYPES
from .._torch import modules
from .._torch.tensors import identity_of
from .._variables import reach_of
from . import libraries
from .meter import storages_in
from .owners import training_objects
from .tensor_state import TensorState, TensorStates

#: Tensors of up to this many bytes are backed up before the step first runs, without waiting for a write. The reason is
#: that compiled code writes to counters and statistics without `Guard` seeing the write.
_SMALL = 1 << 16
#: The limit on the total bytes of those backups of small tensors. A data set may hold a great many small tensors.
_ALL_SMALL = 1 << 26


def changes_parameters(how: str) -> ValueError:
    return ValueError(
        f"the step changes the parameters: {how}. It must only run forward and backward. Leave the optimizer's update "
        "out of it, and pass the optimizer to fit as optimizer= if the budget is to cover it"
    )


class State:
    """A backup of the objects and tensors that the training step may change. Creating the backup changes nothing.

    Args:
        roots: Further objects to restore, besides all modules, optimizers, schedulers and gradient scalers.
    """

    def __init__(self, model: nn.Module, step: Callable[[], object], roots: Iterable[object] = ()) -> None:
        self.parameters = dict(model.named_parameters())
        for name, tensor in [*self.parameters.items(), *model.named_buffers()]:
            if nn.parameter.is_lazy(tensor):
                raise ValueError(f"{name} is not initialised yet. Run the lazy model once before fit")
        self._model = model
        named, self._variables = reach_of(step)
        self._snapshot = _snapshot_of({id(each): each for each in (*training_objects([model, *named]), *roots)})
        self._tensors = TensorStates()
        self._tensors.add([*self.parameters.values(), *model.buffers(), *self._snapshot.tensors])
        self.protect([*model.buffers(), *(each for each in self.parameters.values() if each.requires_grad)])
        self.protect(_smallest(self._snapshot.tensors))
        for parameter in self.parameters.values():
            # A copy of another tensor on the same storage, such as a trained parameter, covers this parameter too.
            if not any(state.has_copy for storage in storages_in(parameter) for state in self._tensors.on(storage)):
                self._tensors.by_id[id(parameter)].note_hash()
        #: Backups of the objects that `step` refers to, such as those in its closure, if they hold a tensor, an array
        #: or a random generator. Each entry has the object's `Snapshot` and the `TensorState`s of its tensors.
        self._holders = [
            (snapshot, self._tensors.add(snapshot.tensors))
            for snapshot in (Snapshot((), [each]) for each in named)
            if snapshot.holds_numbers()
        ]
        self._written: set[TensorState] = set()
        self._generators: list[Callable[[], object]] = [random_states()]
        self._private_generators: set[int] = set()

    def is_changed(self) -> bool:
        """Return whether the step has changed a tensor or an attribute, so that its next run might differ."""
        return bool(self._written) or self._snapshot.is_changed()

    def watch(self) -> Callable[[], bool]:
        """Return a function that says whether an attribute of a backed-up object has changed since this call."""
        return self._snapshot.again().differs

    def new_storages(self) -> dict[int, UntypedStorage]:
        """Return, by id, the storages that the model's modules have acquired since the backup, such as caches."""
        held = storages_in(Snapshot(self._model.modules()).tensors)
        return {id(storage): storage for storage in held if not self._tensors.on(storage)}

    def note_backward(self) -> None:
        for state in self._tensors.by_id.values():
            state.note_backward()

    def before_write(self, storage: UntypedStorage) -> None:
        for state in self._tensors.on(storage):
            state.protect()
            self._written.add(state)

    def protect(self, tensors: Iterable[Tensor]) -> list[TensorState]:
        """Back up the contents of `tensors` now, in case they are written without `Guard` seeing it.

        Tensors that this `State` does not track, such as those that the step created, are skipped.
        """
        states = [state for tensor in tensors if (state := self._tensors.by_id.get(id(tensor))) is not None]
        for state in states:
            state.protect()
        return states

    def note_generator(self, generator: torch.Generator) -> None:
        """Back up the state of a `torch.Generator` that the user created.

        Call this before the step first draws from it.
        """
        if identity_of(generator) not in self._private_generators:  # type: ignore[arg-type]
            self._generators.append(partial(generator.set_state, generator.get_state()))
            self._private_generators.add(identity_of(generator))  # type: ignore[arg-type]

    def rewind_generators(self) -> None:
        # in reverse, so that a generator that was saved twice ends in its earliest state
        for rewind in reversed(self._generators):
            rewind()

    def check_parameters(self) -> None:
        """Raise `ValueError` if the step wrote to a frozen parameter of which there is no backup.

        That happens if the step writes the parameter only in one of its later runs. Those runs measure memory, so they
        run without `Guard`, which makes the backups.
        """
        for name, parameter in self.parameters.items():
            if self._tensors.by_id[id(parameter)].is_lost():
                raise changes_parameters(f"it wrote to {name}, which could not be undone")

    def rewind(self) -> None:
        """Restore everything except the gradients and their hooks, before a further run of the step."""
        for state in self._tensors.by_id.values():
            state.note_rewind()
        self._rewind()

    def _rewind(self) -> None:
        libraries.reshard(self._model)
        for snapshot, tensors in self._holders:
            # Restore an object's lists only if the step also changed one of its tensors, as in a metric. Otherwise
            # assume that the lists are logs, such as a history of losses, and leave them as they are.
            snapshot.restore(logs=not self._written.isdisjoint(tensors) or snapshot.has_replaced_tensor())
        for value, read, write in self._variables:
            if (now := read()) is not value and Snapshot((), [value, now]).tensors:
                write(value)
        self._snapshot.restore()
        for state in self._tensors.by_id.values():
            state.restore_contents()
        self.rewind_generators()

    def restore(self) -> None:
        """Restore everything, including the gradients. It is safe to call this again after an interruption."""
        snapshots = (self._snapshot, *(snapshot for snapshot, _ in self._holders))
        has_changed_attributes = any(snapshot.is_changed() for snapshot in snapshots)
        for state in self._tensors.by_id.values():
            state.restore_hooks(if_untested=has_changed_attributes)
        self._rewind()
        for state in self._tensors.by_id.values():
            state.restore_gradient()


def _smallest(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    plain = [tensor for tensor in tensors if type(tensor) in PLAIN_TYPES]
    sizes = sorted((sum(storage.nbytes() for storage in storages_in(each)), at) for at, each in enumerate(plain))
    totals = accumulate(size for size, _ in sizes)
    return (
        plain[at] for (size, at), total in zip(sizes, totals, strict=True) if size <= _SMALL and total <= _ALL_SMALL
    )


def _snapshot_of(owners: dict[int, object]) -> Snapshot:
    """Return a `Snapshot` of the objects in `owners`, except DDP and FSDP wrappers and lazy or half-built modules."""
    roots: list[object] = []
    left_out: list[object] = []
    for owner in owners.values():
        if not isinstance(owner, nn.Module):
            roots.append(owner)
        elif libraries.is_distributed_wrapper(owner):
            roots += [state for state in libraries.communication_states(owner) if state is not None]
        elif modules.is_built(owner):
            roots.append(owner)
        if isinstance(owner, nn.Module) and modules.is_built(owner):
            left_out += modules.sharded_parameters(owner)
    return Snapshot(roots, left_out=left_out)
