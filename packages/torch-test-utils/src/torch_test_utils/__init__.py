"""Memory assertions, version gates and crash isolation for PyTorch tests.

Importing this package does not import torch.
"""

from . import gates, isolation, memory, processes
from .gates import *  # noqa: F403
from .isolation import *  # noqa: F403
from .memory import *  # noqa: F403
from .processes import *  # noqa: F403

try:
    from ._setup_info_generated import long_version as __long_version__
    from ._setup_info_generated import version as __version__
except ModuleNotFoundError:  # The build generates that module, so a source tree that was never built lacks it.
    __version__ = __long_version__ = "unknown"

__all__ = ["__long_version__", "__version__"]
__all__ += gates.__all__
__all__ += isolation.__all__
__all__ += memory.__all__
__all__ += processes.__all__
