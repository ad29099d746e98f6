"""Pre and post hooks on any method of any one object."""

try:
    from ._setup_info_generated import long_version as __long_version__
    from ._setup_info_generated import version as __version__
except ModuleNotFoundError:  # a source tree that was never built
    __version__ = __long_version__ = "unknown"

__all__ = ["__long_version__", "__version__"]
