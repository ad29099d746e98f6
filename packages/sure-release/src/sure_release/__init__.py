"""Build, check, publish and tag a Python project with one command. If it is interrupted, run it again to resume."""

from ._cli import main
from ._errors import ReleaseError
from ._manifest import Manifest, Release, read_manifest
from .scheme import Stamp

try:
    from ._setup_info_generated import long_version as __long_version__
    from ._setup_info_generated import version as __version__
except ModuleNotFoundError:  # the build generates that module, so a plain checkout lacks it
    __version__ = __long_version__ = "unknown"

__all__ = ["Manifest", "Release", "ReleaseError", "Stamp", "__long_version__", "__version__", "main", "read_manifest"]
