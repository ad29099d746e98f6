"""Save memory in PyTorch training by recomputing chosen tensors in backward instead of storing them."""

from ._apply import ApplyHandle, apply
from ._errors import RecomputeError
from ._planner.budget import BudgetError
from ._planner.contents import CurvePoint
from ._planner.fit import fit
from ._planner.plan import Plan
from ._planner.trainer import fit_trainer
from ._report import Report, ScopeReport, report
from ._scope import gradient_checkpoint_scope

try:
    from ._setup_info_generated import long_version as __long_version__
    from ._setup_info_generated import version as __version__
except ModuleNotFoundError:  # the build generates that module, so a plain source tree lacks it
    __version__ = __long_version__ = "unknown"

__all__ = [
    "ApplyHandle",
    "BudgetError",
    "CurvePoint",
    "Plan",
    "RecomputeError",
    "Report",
    "ScopeReport",
    "__long_version__",
    "__version__",
    "apply",
    "fit",
    "fit_trainer",
    "gradient_checkpoint_scope",
    "report",
]
