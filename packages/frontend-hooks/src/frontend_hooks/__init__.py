"""Run hooks before and after any method of a single object, without affecting other instances of its class."""

from ._api import (
    ForwardHooksMixin,
    HookInfo,
    PostHook,
    PreHook,
    list_hooks,
    register_forward_hook,
    register_forward_pre_hook,
    remove_hooks,
    setup_post_hook_on_method,
    setup_pre_hook_on_method,
)
from ._capture import Capture, capture
from ._handle import RemovableHandle

try:
    from ._setup_info_generated import long_version as __long_version__
    from ._setup_info_generated import version as __version__
except ModuleNotFoundError:  # the build generates that module, so a plain checkout lacks it
    __version__ = __long_version__ = "unknown"

__all__ = [
    "Capture",
    "ForwardHooksMixin",
    "HookInfo",
    "PostHook",
    "PreHook",
    "RemovableHandle",
    "__long_version__",
    "__version__",
    "capture",
    "list_hooks",
    "register_forward_hook",
    "register_forward_pre_hook",
    "remove_hooks",
    "setup_post_hook_on_method",
    "setup_pre_hook_on_method",
]
