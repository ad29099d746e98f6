"""All that a plan says, as data. Users' pickles name the classes of this module."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from .libraries import unsharded_class_name
from .rule import Rule


class CurvePoint(NamedTuple):
    """One plan that `fit` could have chosen.

    Attributes:
        peak: Its predicted peak, in bytes.
        extra_flops: The FLOPs of the matmuls, convolutions and attention that it runs again in each step.
    """

    peak: int
    extra_flops: int


@dataclass(frozen=True)
class ModelSummary:
    """Identifies the architecture that a plan is for. It ignores weights' values, dtype, device and FSDP2 sharding."""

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
    #: A description, for the printed plan, of the ops that backward runs again.
    summary: str
    extra_flops: int
    #: The bytes that the recomputed ops read and write. None if the plan was saved by a release that did not count
    #: them.
    moved: int | None = None


@dataclass(frozen=True)
class Contents:
    model: ModelSummary
    budget: int
    peak: int
    extra_flops: int
    forward_flops: int
    #: False if the workspace of kernels could not be measured, because another profiler was on.
    counts_workspace: bool
    blocks: tuple[BlockPlan, ...]
    curve: tuple[CurvePoint, ...]
    #: Whether the budget would still hold if each block were recomputed as a whole, as a compiled block has to be.
    fit_whole: bool = False
    #: Whether the peaks are those of a whole iteration, and not of one step.
    is_iteration: bool = False
