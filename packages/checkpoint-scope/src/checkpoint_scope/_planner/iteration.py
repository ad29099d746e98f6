"""Measuring the memory that training needs besides forward and backward: gradients, the optimizer and evaluation."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._options import accepts
from .._snapshot import Snapshot
from .._torch.tensors import sparse_indices
from .meter import storages_in
from .trial import Trials, parameters_of


class Part(Enum):
    """The kinds of memory that training needs besides forward and backward. `BudgetError` shows the values as text."""

    GRADIENTS = "gradients of parameters"
    STATE = "the optimizer's state"
    UPDATE = "temporaries of the optimizer's update"
    JOINT_UPDATE = "temporaries of the optimizer, which updates all parameters at once"
    EVALUATION = "the evaluation of one batch"
    BUCKETS = "DDP's buckets, which hold a copy of the gradients"
    BATCHES = "the batches of an iteration, and small allocations of the training loop"
    FIRST_STEP = "tensors that the model's first step makes and keeps"


@dataclass(frozen=True)
class Iteration:
    """The parts of a training iteration, besides forward and backward, that the memory budget has to cover.

    Attributes:
        micro_batches: How many steps accumulate into the gradients before they are freed.
        loop_allocations: The sizes in bytes of the tensors that the training loop holds all the time.
        evaluate: A function that runs one batch of evaluation, or None if training does not evaluate.
        has_buckets: Whether the model will be wrapped in DDP later, whose buckets hold a copy of the gradients.
    """

    optimizers: Sequence[Optimizer]
    micro_batches: int
    loop_allocations: Sequence[int] = ()
    evaluate: Callable[[], object] | None = None
    has_buckets: bool = False

    @classmethod
    def of(cls, optimizer: Optimizer | Iterable[Optimizer] | None, micro_batches: int | None) -> "Iteration | None":
        """Validate these arguments of `fit`. Return None if neither is given: the budget is then for the step alone."""
        if optimizer is None and micro_batches is None:
            return None
        if micro_batches is not None and (type(micro_batches) is not int or micro_batches < 1):
            raise ValueError(f"micro_batches={micro_batches!r} must be a whole number, 1 or more")
        optimizers = [] if optimizer is None else list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
        for each in optimizers:
            if not isinstance(each, Optimizer):
                raise TypeError(f"optimizer takes a torch.optim.Optimizer or a list of them, not {each!r}")
            if not accepts(type(each).step, 1):
                raise ValueError(
                    f"fit cannot measure {type(each).__name__}, whose step() needs an argument. Leave out optimizer=, "
                    "pass micro_batches=, and subtract the optimizer's memory from the budget"
                )
        return cls(optimizers, micro_batches or 1)

    def parameters(self, model: nn.Module) -> list[Tensor]:
        return list({id(each): each for each in (*model.parameters(), *parameters_of(self.optimizers))}.values())


@dataclass
class Surroundings:
    """The bytes that a training iteration needs in addition to the step (forward and backward), by kind."""

    #: The memory that is in use throughout a step but is not part of its measured peak, such as the optimizer's state.
    during_step: Counter[Part] = field(default_factory=Counter)
    #: The memory that is in use at the highest point between two steps, as during the optimizer's update.
    between_steps: Counter[Part] = field(default_factory=Counter)

    def whole(self, step_peak: int) -> int:
        return max(step_peak + self.during_step.total(), self.between_steps.total())


def measure_surroundings(trials: Trials, model: nn.Module, iteration: Iteration | None) -> Surroundings:
    """Measure the memory that a training iteration needs besides forward and backward.

    Call this right after `trials` has run the step, while the parameters still have their gradients.
    """
    always = Counter({Part.FIRST_STEP: trials.kept_from_first_step})
    if iteration is None:
        return Surroundings(always)
    allocator, parameters = trials.allocator, iteration.parameters(model)
    # Count each gradient as a separate allocation, even if it is now a view of a DDP bucket. In a step under
    # `no_sync()`, the gradient is not such a view.
    dense = (part for each in parameters if each.grad is not None for part in _parts(each.grad))
    gradients = sum(allocator.largest_for(size) for size, device in dense if allocator.serves(device.type))
    always[Part.BATCHES] = sum(map(allocator.largest_for, iteration.loop_allocations))
    always[Part.BUCKETS] = gradients * iteration.has_buckets
    always[Part.STATE], temporaries = _measure_update(trials, iteration.optimizers, parameters)
    # gradient clipping allocates a norm for each gradient, and a few more scalars
    clipping = (len(parameters) + 8) * allocator.largest_for(8)
    update = Part.JOINT_UPDATE if _uses_foreach(iteration.optimizers, allocator.device_type) else Part.UPDATE
    phases = [Counter({Part.GRADIENTS: gradients, update: max(temporaries, clipping)})]
    if iteration.evaluate is not None:
        phases.append(Counter({Part.EVALUATION: trials.measure_other(iteration.evaluate).highest_repeat()}))
    accumulated = Counter({Part.GRADIENTS: 0 if trials.without_gradients else gradients})
    return Surroundings(always + accumulated, always + max(phases, key=Counter.total))


def _uses_foreach(optimizers: Iterable[Optimizer], device_type: str) -> bool:
    """Return whether an optimizer updates all parameters at once (`foreach`), torch's default on an accelerator."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups if not group.get("fused"))
    return any(group.get("foreach") or (group.get("foreach", 0) is None and device_type != "cpu") for group in groups)


def _parts(gradient: Tensor) -> list[tuple[int, torch.device]]:
    """Return the size and device of each allocation behind `gradient`. A sparse gradient has several."""
    if type(gradient) is Tensor and gradient.layout == torch.strided:
        return [(gradient.nbytes, gradient.device)]
    storages = storages_in([gradient, sparse_indices(gradient)] if gradient.is_sparse else gradient)
    return [(storage.nbytes(), storage.device) for storage in storages]


def _measure_update(trials: Trials, optimizers: Sequence[Optimizer], parameters: list[Tensor]) -> tuple[int, int]:
    """Return the bytes of the optimizers' state, and the bytes of the temporaries that an update needs.

    Each optimizer runs twice, because its first update also creates its state. The optimizers are restored afterwards.
    """
    before = Snapshot(optimizers)
    protected = trials.state.protect(before.tensors)
    others = set(map(id, storages_in([parameters, [each.grad for each in parameters]])))
    old_state = trials.allocator.bytes_of(each for each in storages_in(before.tensors) if id(each) not in others)

    def update() -> None:
        for optimizer in (*optimizers, *optimizers):
            # a schedule-free optimizer's step() raises unless train() was called
            getattr(optimizer, "train", lambda: None)()
            optimizer.step()

    recording = trials.measure_other(update)
    state = trials.allocator.bytes_of(s for s in storages_in(Snapshot(optimizers).tensors) if id(s) not in others)
    before.restore()
    for tensor in protected:
        tensor.restore_contents()
    return state, max(0, old_state + recording.peak - state)
