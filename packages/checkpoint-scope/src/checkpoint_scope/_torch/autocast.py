"""Letting autocast reach the ops that a kernel calls, as it does outside a dispatch mode.

The kernel of `nn.Bilinear` calls `bmm`, and a custom op may call anything. Autocast normally acts on those calls. But
while a mode handles an op, torch has switched autocast off (upstream:mode-hides-autocast-from-kernels).
"""

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

_C: Any = torch._C
_KEYS = {
    device: key
    for device in ("cpu", "cuda", "mps", "xpu", "hpu")
    if (key := getattr(_C.DispatchKey, f"Autocast{device.upper()}", None)) is not None
}
#: An autocast state: a (device type, dtype) pair for each type of device on which autocast is enabled.
State = tuple[tuple[str, torch.dtype], ...]


def state_in_kernel(callers: Sequence[str]) -> State:
    """Return the autocast state that the current op's kernel would see if no dispatch mode were on.

    Call this from within the mode. torch remembers only the state at the time of the program's own call. But if the
    call went through an op that has an autocast rule, that op switched autocast off for everything below it. To check
    for this, `callers` names the current op and the public ops that are implemented with it, such as "aten::bilinear".
    """
    if _C._len_torch_dispatch_stack():  # another mode is on, so autocast would be off even without ours
        return ()
    with torch.overrides.enable_reentrant_dispatch():
        off = _C._dispatch_tls_local_exclude_set()
    return tuple(
        (device, torch.autocast(device).fast_dtype)
        for device, key in _KEYS.items()
        if not off.has(key) and not any(_C._dispatch_has_kernel_for_dispatch_key(name, key) for name in callers)
    )


def under(state: State, call: Callable[..., Any]) -> Callable[..., Any]:
    def with_autocast(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for device, dtype in state:
                stack.enter_context(torch.autocast(device, dtype))
            return call(*args, **kwargs)

    return with_autocast


def comes_from_pinverse(kwargs: Mapping[str, Any]) -> bool:
    """Return whether the program reached `linalg_pinv` through `torch.pinverse` and not through `linalg.pinv`.

    The difference matters because only `pinverse` has an autocast rule. A dispatch mode is not told the caller, so we
    look for the default tolerance of `pinverse`, or for that name in the calling code.
    """
    if kwargs.get("atol") is None or kwargs.get("rtol") is None or kwargs["rtol"].ndim:
        return False
    frame: Any = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] == __name__.partition(".")[0]:
        frame = frame.f_back
    return "pinverse" in frame.f_code.co_names or (kwargs["rtol"].is_cpu and kwargs["rtol"].item() == 1e-15)
