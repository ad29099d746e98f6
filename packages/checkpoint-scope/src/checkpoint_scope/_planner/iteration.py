"""The rest of an iteration of training: the gradients, the optimizer and whatever else runs between two steps."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._options import accepts
from .._snapshot import Snapshot
from .meter import storages_in
from .trial import Trials, parameters_of


class Part(Enum):
    """What takes memory besides the step. Each value is the description that a `BudgetError` shows."""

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
    """What a budget covers beyond the step.

    Attributes:
        micro_batches: How many steps add to the gradients before they are freed.
        loop_allocations: The sizes of tensors that the training loop holds throughout.
        evaluate: Runs one batch of evaluation, if training does that.
        has_buckets: Whether the model will be wrapped in DDP later.
    """

    optimizers: Sequence[Optimizer]
    micro_batches: int
    loop_allocations: Sequence[int] = ()
    evaluate: Callable[[], object] | None = None
    has_buckets: bool = False

    @classmethod
    def of(cls, optimizer: Optimizer | Iterable[Optimizer] | None, micro_batches: int | None) -> "Iteration | None":
        """Build an `Iteration` from the arguments of `fit`. None if the budget is for the step alone."""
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
    """The bytes that an iteration needs in addition to the step."""

    #: What is in use throughout a step, and is not part of its measured peak.
    during_step: Counter[Part] = field(default_factory=Counter)
    #: What is in use at the highest point between two steps.
    between_steps: Counter[Part] = field(default_factory=Counter)

    def whole(self, step_peak: int) -> int:
        return max(step_peak + self.during_step.total(), self.between_steps.total())


def measure_surroundings(trials: Trials, model: nn.Module, iteration: Iteration | None) -> Surroundings:
    """Measure what an iteration needs besides the step. Call this right after a trial, while its gradients exist."""
    always = Counter({Part.FIRST_STEP: trials.kept_from_first_step})
    if iteration is None:
        return Surroundings(always)
    allocator, parameters = trials.allocator, iteration.parameters(model)
    # Count each gradient as an allocation of its own, even if it is now a view of DDP's bucket. In a step without
    # synchronisation it is no such view.
    dense = (part for each in parameters if each.grad is not None for part in _parts(each.grad))
    gradients = sum(allocator.largest_for(size) for size, device in dense if allocator.serves(device.type))
    always[Part.BATCHES] = sum(map(allocator.largest_for, iteration.loop_allocations))
    always[Part.BUCKETS] = gradients * iteration.has_buckets
    always[Part.STATE], temporaries = _measure_update(trials, iteration.optimizers, parameters)
    clipping = (len(parameters) + 8) * allocator.largest_for(8)  # a norm for each gradient, and a few more scalars
    update = Part.JOINT_UPDATE if _uses_foreach(iteration.optimizers, allocator.device_type) else Part.UPDATE
    phases = [Counter({Part.GRADIENTS: gradients, update: max(temporaries, clipping)})]
    if iteration.evaluate is not None:
        phases.append(Counter({Part.EVALUATION: trials.measure_other(iteration.evaluate).highest_repeat()}))
    accumulated = Counter({Part.GRADIENTS: 0 if trials.without_gradients else gradients})
    return Surroundings(always + accumulated, always + max(phases, key=Counter.total))


def _uses_foreach(optimizers: Iterable[Optimizer], device_type: str) -> bool:
    """Whether an optimizer updates all parameters at once (`foreach`), as is torch's default on an accelerator."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups if not group.get("fused"))
    return any(group.get("foreach") or (group.get("foreach", 0) is None and device_type != "cpu") for group in groups)


def _parts(gradient: Tensor) -> list[tuple[int, torch.device]]:
    """The size and device of each allocation that a gradient needs."""
    if type(gradient) is Tensor and gradient.layout == torch.strided:
        return [(gradient.nbytes, gradient.device)]
    storages = storages_in([gradient, gradient._indices()] if gradient.is_sparse else gradient)
    return [(storage.nbytes(), storage.device) for storage in storages]


def _measure_update(trials: Trials, optimizers: Sequence[Optimizer], parameters: list[Tensor]) -> tuple[int, int]:
    """Run the optimizers twice, since their first update makes their state, and undo that.

    Returns:
        The bytes of their state, and of their temporaries.
    """
    before = Snapshot(optimizers)
    protected = trials.state.protect(before.tensors)
    others = set(map(id, storages_in([parameters, [each.grad for each in parameters]])))
    old_state = trials.allocator.bytes_of(each for each in storages_in(before.tensors) if id(each) not in others)

    def update() -> None:
        for optimizer in (*optimizers, *optimizers):
            getattr(optimizer, "train", lambda: None)()  # schedule-free optimizers refuse to update without it
            optimizer.step()

    recording = trials.measure_other(update)
    state = trials.allocator.bytes_of(s for s in storages_in(Snapshot(optimizers).tensors) if id(s) not in others)
    before.restore()
    for tensor in protected:
        tensor.restore_contents()
    return state, max(0, old_state + recording.peak - state)
