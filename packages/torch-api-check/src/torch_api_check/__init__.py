"""Find what in your source breaks on which PyTorch release, without installing torch."""

from ._check import check
from ._data.record import record_into
from ._errors import CheckError
from ._findings import Finding, Need, Place, Report, Unchecked
from ._wheel.record import record_symbols_into

try:
    from ._setup_info_generated import long_version as __long_version__
    from ._setup_info_generated import version as __version__
except ModuleNotFoundError:  # The build generates that module, so it is missing in a source tree that was never built.
    __version__ = __long_version__ = "unknown"

__all__ = [
    "CheckError",
    "Finding",
    "Need",
    "Place",
    "Report",
    "Unchecked",
    "__long_version__",
    "__version__",
    "check",
    "record_into",
    "record_symbols_into",
]
