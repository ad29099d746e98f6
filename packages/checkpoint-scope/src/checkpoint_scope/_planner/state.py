"""Undoing what trials change, so that the process is the same after planning as before.

Python state is remembered before the first trial, by `Snapshot`. So are the contents of the model's buffers and trained
parameters, and of small tensors. Any other tensor is copied only when `Guard` or an optimizer announces a write to it.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, UntypedStorage, nn

from .._snapshot import Snapshot, random_states
from .._torch import modules
from .._torch.tensors import identity_of
from .._variables import reach_of
from . import libraries
from .meter import storages_in
from .owners import training_objects
from .tensor_state import TensorState, TensorStates

#: Tensors up to this size are copied at once. Compiled code writes counters and statistics where `Guard` cannot see it.
_SMALL = 1 << 16
#: The limit on the total bytes of the small tensors that are copied at once. A data set may hold many of them.
_ALL_SMALL = 1 << 26


def changes_parameters(how: str) -> ValueError:
    return ValueError(
        f"the step changes the parameters: {how}. It must only run forward and backward. Leave the optimizer's update "
        "out of it, and pass the optimizer to fit as optimizer= if the budget is to cover it"
    )


class State:
    """What the process was like before planning. Making one changes nothing.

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
        #: A snapshot of each other object that the step refers to and that holds a tensor, an array or a random
        #: generator, together with the states of its tensors.
        self._holders = [
            (snapshot, self._tensors.add(snapshot.tensors))
            for snapshot in (Snapshot((), [each]) for each in named)
            if snapshot.holds_numbers()
        ]
        self._written: set[TensorState] = set()
        self._generators: list[Callable[[], object]] = [random_states()]
        self._private_generators: set[int] = set()

    def is_changed(self) -> bool:
        """Whether a trial has changed anything that could make the next step take another path."""
        return bool(self._written) or self._snapshot.is_changed()

    def new_storages(self) -> dict[int, UntypedStorage]:
        """By id, the storages that the model's modules hold now and did not hold before planning."""
        held = storages_in(Snapshot(self._model.modules()).tensors)
        return {id(storage): storage for storage in held if not self._tensors.on(storage)}

    def before_write(self, storage: UntypedStorage) -> None:
        for state in self._tensors.on(storage):
            state.protect()
            self._written.add(state)

    def protect(self, tensors: Iterable[Tensor]) -> list[TensorState]:
        """Copy these tensors now, in case a write bypasses `Guard`. Tensors that we do not remember are skipped."""
        states = [state for tensor in tensors if (state := self._tensors.by_id.get(id(tensor))) is not None]
        for state in states:
            state.protect()
        return states

    def note_generator(self, generator: torch.Generator) -> None:
        """Remember the state of one of the user's own generators. Call this before the step first draws from it."""
        if identity_of(generator) not in self._private_generators:  # type: ignore[arg-type]
            self._generators.append(partial(generator.set_state, generator.get_state()))
            self._private_generators.add(identity_of(generator))  # type: ignore[arg-type]

    def rewind_generators(self) -> None:
        for rewind in reversed(self._generators):  # where two are for the same generator, the earlier state wins
            rewind()

    def check_parameters(self) -> None:
        """Raise if a frozen parameter was written and there is no copy of it.

        That happens if only a later trial writes it, since those trials run without `Guard`.
        """
        for name, parameter in self.parameters.items():
            if self._tensors.by_id[id(parameter)].is_lost():
                raise changes_parameters(f"it wrote to {name}, which could not be undone")

    def rewind(self) -> None:
        """Put back everything but the gradients. Can be called again if it was interrupted."""
        libraries.reshard(self._model)
        for snapshot, tensors in self._holders:
            # If the step changed none of an object's tensors, its lists are taken for logs (of losses, say) and are
            # kept.
            snapshot.restore(logs=not self._written.isdisjoint(tensors) or snapshot.has_replaced_tensor())
        for value, read, write in self._variables:
            if (now := read()) is not value and Snapshot((), [value, now]).tensors:
                write(value)
        self._snapshot.restore()
        for state in self._tensors.by_id.values():
            state.restore_contents()
        self.rewind_generators()

    def restore(self) -> None:
        """Put back everything, including the gradients. Can be called again if it was interrupted."""
        self.rewind()
        for state in self._tensors.by_id.values():
            state.restore_gradient()


def _smallest(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    plain = [tensor for tensor in tensors if type(tensor) is Tensor]
    sizes = sorted((sum(storage.nbytes() for storage in storages_in(each)), at) for at, each in enumerate(plain))
    totals = accumulate(size for size, _ in sizes)
    return (
        plain[at] for (size, at), total in zip(sizes, totals, strict=True) if size <= _SMALL and total <= _ALL_SMALL
    )


def _snapshot_of(owners: dict[int, object]) -> Snapshot:
    """A snapshot of `owners`, without the state of DDP and FSDP and without lazy or half-built modules."""
    roots: list[object] = []
    left_out: list[object] = []
    for owner in owners.values():
        if not isinstance(owner, nn.Module):
            roots.append(owner)
        elif libraries.is_distributed_wrapper(owner):
            roots += [state for state in libraries.communication_states(owner) if state is not None]
        elif modules.is_built(owner):
            roots.append(owner)
        if isinstance(owner, nn.Module) and modules.is_built(owner) and libraries.is_sharded(owner):
            left_out += map(modules.parameters_of, owner.modules())  # FSDP swaps them as it gathers and frees weights
    return Snapshot(roots, left_out=left_out)
