"""A dispatch mode that watches each op while `fit` runs the step, except in the runs that measure the step's memory.

It backs up tensors before ops write to them, and collects `Facts` about the step.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import is_not
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from .._engine.observer import BackwardReached
from .._ops import describe, tensors_in
from .._rerun import second_call
from .._tensors import storage_of
from .._torch.autograd import NO_BACKWARD, backward_id
from .._torch.dispatch import unobserved
from .._torch.dynamo import hidden_from_dynamo, in_compiled_backward
from .._torch.modes import DispatchMode
from .._torch.modules import is_sharded
from .._torch.tensors import root_of
from .flops import flops_of
from .gradients import Gradients
from .meter import storages_in
from .state import State


@dataclass
class Facts:
    """Facts about the user's training step, which `Guard` collects while the step runs."""

    saw_backward: bool = False
    runs_compiled_code: bool = False
    #: True if a backward pass ran with `create_graph=True`, as for a second derivative.
    differentiates_backward: bool = False
    #: Set when a submodule's second call in backward writes to a tensor that the forward pass has written to as well.
    repeats_a_write: bool = False
    #: Set when a submodule's second call in backward runs a collective op.
    repeats_a_collective: bool = False
    #: The names of the submodules whose second call ran a collective op.
    communicating: set[str] = field(default_factory=set)
    forward_flops: int = 0
    #: The devices on which ops made tensors.
    devices: set[torch.device] = field(default_factory=set)
    #: For each tensor that an op returned: the length of its last dimension, and the bytes of its storage.
    results: set[tuple[int, int]] = field(default_factory=set)


class Guard(DispatchMode):
    """A dispatch mode that protects the user's tensors while `fit` runs the training step.

    Before an op writes to a tensor, `state` makes a backup of it. When an op reads a leaf that requires grad,
    `gradients` sets the leaf's `.grad` aside.
    """

    def __init__(
        self, model: nn.Module, state: State, gradients: Gradients, facts: Facts, *, forward_only: bool = False
    ) -> None:
        super().__init__()
        self._model, self._state, self._gradients, self._facts = model, state, gradients, facts
        self._forward_only = forward_only
        trained = [(name, parameter) for name, parameter in state.parameters.items() if parameter.requires_grad]
        self._storages = [(name, storage) for name, parameter in trained for storage in storages_in(parameter)]
        self._names = {id(storage): name for name, storage in self._storages}
        self._backward = NO_BACKWARD
        self._written_in_forward: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        #: Each trained parameter and its storage at the start of the latest backward pass, by the parameter's name.
        self._at_backward: dict[str, tuple[Tensor, object]] = {}
        #: A description, for the error message, of how the step changed a trained parameter after backward's latest op.
        #: It is None if the step made no such change.
        self._update: str | None = None

    def note_update(self, how: str) -> None:
        if backward_id() == NO_BACKWARD:
            self._update = self._update or how

    def update_after_backward(self) -> str | None:
        """Describe how the step changed a trained parameter after its last backward pass, or return None if it did not.

        Call this after the step has returned. Such a change is an optimizer's update, which the step given to `fit`
        must not make. An earlier change is allowed: it belongs to the forward pass, as when a layer clamps its weight.
        """
        now = self._trained()
        replaced = (name for name, old in self._at_backward.items() if any(map(is_not, old, now.get(name, old))))
        return self._update or next((f"it replaced {name}" for name in replaced), None)

    def _trained(self) -> dict[str, tuple[Tensor, object]]:
        if any(map(is_sharded, self._model.modules())):  # FSDP replaces parameters all the time, which is no update
            return {}
        return {name: (each, storage_of(each)) for name, each in self._model.named_parameters() if each.requires_grad}

    @hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        op, kwargs, backward = describe(func), kwargs or {}, backward_id()
        if backward != NO_BACKWARD:
            self._note_backward(backward)
            self._facts.repeats_a_collective |= second_call.is_running and op.is_collective
        else:
            for tensor in tensors_in(args):
                if tensor.requires_grad and root_of(tensor) is tensor and tensor.is_leaf:
                    self._gradients.put_aside(tensor)
        for storage in storages_in(op.written(args, kwargs)) if op.writes else ():
            self._state.before_write(storage)
            if backward == NO_BACKWARD:
                self._written_in_forward.add(storage)
            elif second_call.is_running and storage in self._written_in_forward:
                self._facts.repeats_a_write = True
            # Only a write by an aten op counts as a parameter update. The schema of a collective op declares that it
            # writes even the arguments that it only sends.
            if op.is_aten and id(storage) in self._names:
                self.note_update(f"{op} writes to {self._names[id(storage)]}")
        if op.is_random and (generator := op.argument(op.position("generator"), args, kwargs)) is not None:
            with unobserved():
                self._state.note_generator(generator)
        result = op.call(*args, **kwargs)
        if not op.is_inert:
            self._note_result(result)
            if backward == NO_BACKWARD:
                self._facts.forward_flops += flops_of(op, args, result)
        return result

    def _note_backward(self, backward: int) -> None:
        self._facts.saw_backward, self._update = True, None
        if self._forward_only:
            raise BackwardReached
        self._facts.runs_compiled_code |= in_compiled_backward()
        self._facts.differentiates_backward |= torch.is_grad_enabled() and not second_call.is_running
        if backward != self._backward:
            self._backward, self._at_backward = backward, self._trained()
            self._state.note_backward()

    def _note_result(self, result: Any) -> None:
        for tensor in tensors_in(result):
            width = 0 if tensor.is_nested or not tensor.dim() else tensor.shape[-1]
            for storage in [each for each in storages_in(tensor) if each.device.type != "meta"]:
                self._facts.devices.add(storage.device)
                self._facts.results.add((width, storage.nbytes()))
