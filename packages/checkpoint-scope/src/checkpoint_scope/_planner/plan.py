"""The class `Plan`, which `fit` returns.

Users' pickles refer to `Plan` by this module's path, so the class must stay importable from here.
"""

import importlib
import os
from pathlib import Path
from typing import Any

from torch import nn

from .. import _compiled
from .._options import caller_location
from . import files, wording
from .contents import Contents, CurvePoint, ModelSummary
from .hooks import EarlierPlan, install, uninstall
from .libraries import unwrapped
from .rule import called_again


class Plan:
    """A choice of ops to recompute in each submodule of a model.

    `fit` and `Plan.load` return a plan that is already installed on the model. Print it for a summary. As a context
    manager, it calls `remove` on exit.
    """

    def __init__(self, contents: Contents, model: nn.Module, location: str) -> None:
        self._contents = contents
        rules = {block.name: block.rule for block in contents.blocks}
        if rules and _compiled.is_compiled(model):
            _compiled.warn_of_idle_plan()
        self._handle = install(model, rules, location, fit_whole=contents.fit_whole, called_again=called_again(rules))

    @property
    def peak(self) -> int:
        """The most bytes that training allocates under this plan, for a batch like the one that `fit` measured.

        It covers a whole iteration if `fit` was given `optimizer` or `micro_batches`, and otherwise one step.
        """
        return self._contents.peak

    @property
    def budget(self) -> int:
        """The bytes that `fit` was asked to stay within."""
        return self._contents.budget

    @property
    def extra_flops(self) -> int:
        """The FLOPs of the matmuls, convolutions and attention that each step runs again."""
        return self._contents.extra_flops

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the submodules in which ops are recomputed.

        It is empty if the step meets the budget as it is.
        """
        return self._handle.names

    @property
    def curve(self) -> tuple[CurvePoint, ...]:
        """The peak and extra FLOPs of the best plan for each budget, by rising peak.

        The last entry recomputes nothing.
        """
        return self._contents.curve

    def remove(self) -> None:
        """Remove the plan's hooks from the model. A second call does nothing. Copies of the model keep their hooks."""
        self._handle.remove()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, for `Plan.load`.

        Raises:
            FileExistsError: If the file exists, and is neither empty nor a plan.
        """
        files.write(self._contents, Path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: nn.Module) -> "Plan":
        """Install a saved plan on a model, in place of any plan that it has. No step is run.

        Raises:
            ValueError: If the file is not a plan, or the plan was made for a model with other modules or shapes.
        """
        if not isinstance(model, nn.Module):
            raise TypeError(f"Plan.load takes the path and then the model, an nn.Module, not {model!r}")
        contents, model = files.read(Path(path)), unwrapped(model)
        theirs, ours = contents.model, ModelSummary.of(model)
        names = {name for name, _ in model.named_modules(remove_duplicate=False)}
        if theirs != ours or not names.issuperset(block.name for block in contents.blocks):
            raise ValueError(
                f"the plan {path} was made for another model: a {theirs.name} with {theirs.parameters:,} parameters. "
                f"This {ours.name} has {ours.parameters:,}, and its submodules or their shapes differ. Run fit for it"
            )
        earlier = EarlierPlan(model)
        try:
            uninstall(model)
            return cls(contents, model, caller_location())
        except BaseException:
            earlier.put_back()
            raise

    def plot(self, path: str | os.PathLike[str] | None = None, *, axes: Any = None) -> Any:
        """Plot extra FLOPs against peak memory for the plans in `curve`, and mark this plan and its budget.

        This needs matplotlib.

        Args:
            path: A file to save the picture in. Its suffix gives the format.
            axes: The matplotlib axes to draw on. By default a new figure is made.

        Returns:
            The matplotlib figure.
        """
        if axes is None:
            try:
                figures = importlib.import_module("matplotlib.figure")
            except ModuleNotFoundError as error:
                raise ModuleNotFoundError("Plan.plot needs matplotlib: pip install matplotlib") from error
            axes = figures.Figure(figsize=(6.4, 4), layout="constrained").add_subplot()
        size, unit = (2**30, "GiB") if self.curve[-1].peak >= 2**32 else (2**20, "MiB")
        percent = 100 / (self._contents.forward_flops or 1)
        peaks, work = [p.peak / size for p in self.curve], [p.extra_flops * percent for p in self.curve]
        axes.step(peaks, work, where="post", label="cheapest plan for each budget")
        axes.plot(self.peak / size, self.extra_flops * percent, "o", color="black", label="this plan")
        if self.budget <= self.curve[-1].peak:
            axes.axvline(self.budget / size, color="grey", linestyle=":", label="budget")
        axes.set(xlabel=f"peak, {unit}", ylabel="extra FLOPs, % of a forward pass")
        axes.set_title(self._contents.model.name, parse_math=False)
        axes.grid(alpha=0.25)
        axes.legend()
        if path is not None:
            axes.figure.savefig(path)
        return axes.figure

    def __repr__(self) -> str:
        return wording.plan(self._contents)

    def __enter__(self) -> "Plan":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.remove()
