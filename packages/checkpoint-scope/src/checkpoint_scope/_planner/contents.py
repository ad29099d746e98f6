"""The data of a `Plan`, without its hooks: what is printed, saved and pickled.

Users' pickles refer to these classes by this module's path, so they must stay importable from here.
"""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from .libraries import unsharded_class_name
from .rule import Rule


class CurvePoint(NamedTuple):
    """The memory and extra work of one plan that `fit` could have chosen. `Plan.curve` is a tuple of these.

    Attributes:
        peak: The plan's predicted peak memory, in bytes.
        extra_flops: The FLOPs of the matmuls, convolutions and attention that the plan recomputes in each step.
    """

    peak: int
    extra_flops: int


@dataclass(frozen=True)
class ModelSummary:
    """Identifies a model's architecture, so that `Plan.load` can reject a plan that was made for another model.

    It does not depend on the values, dtype or device of the weights, or on whether FSDP2 has sharded them.
    """

    name: str
    parameters: int
    #: A hash of the names and classes of all submodules, and the names and shapes of all parameters.
    digest: str

    @classmethod
    def of(cls, model: nn.Module) -> "ModelSummary":
        classes = [(name, unsharded_class_name(module)) for name, module in model.named_modules()]
        shapes = sorted((name, tuple(parameter.shape)) for name, parameter in model.named_parameters())
        digest = hashlib.sha256(repr((classes, shapes)).encode()).hexdigest()[:32]
        return cls(classes[0][1], sum(parameter.numel() for parameter in model.parameters()), digest)


@dataclass(frozen=True)
class BlockPlan:
    name: str
    rule: Rule
    #: A description of the ops that backward recomputes, such as "2 matmuls, 12 cheap ops". `print(plan)` shows it.
    summary: str
    extra_flops: int
    #: The bytes that the recomputed ops read and write. It is None if the plan was loaded from a file of an older
    #: release, which did not record this number.
    moved: int | None = None


@dataclass(frozen=True)
class Contents:
    model: ModelSummary
    budget: int
    peak: int
    extra_flops: int
    forward_flops: int
    #: False if the peaks leave out the scratch memory that kernels allocate internally. `fit` cannot measure that
    #: memory while the user has another torch profiler running.
    counts_workspace: bool
    blocks: tuple[BlockPlan, ...]
    curve: tuple[CurvePoint, ...]
    #: True if the budget would still hold with each submodule in `blocks` recomputed entirely. That matters if the user
    #: compiles the submodules later, because a compiled submodule can only be recomputed entirely.
    fit_whole: bool = False
    #: True if the peaks cover a whole training iteration, with gradients and optimizer. False if they cover only one
    #: forward and backward pass.
    is_iteration: bool = False
