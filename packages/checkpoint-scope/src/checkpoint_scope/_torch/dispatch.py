"""Access to torch's ops and to the dispatch keys, which decide whether autograd, autocast and modes see a call."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

_C: Any = torch._C

OpOverload: Any = torch._ops.OpOverload
OpOverloadPacket: Any = torch._ops.OpOverloadPacket
schema_of: Callable[[Any], Any] = attrgetter("_schema")
#: Returns the C++ function behind an ATen overload. Calling that directly skips the overload's Python wrapper.
kernel_of: Callable[[Any], Callable[..., Any]] = attrgetter("_op")
any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
any_mode_is_on: Callable[[], int] = _C._len_torch_dispatch_stack
no_torch_function = _C.DisableTorchFunction

_Key = _C.DispatchKey
_PYTHON_KEYS = _C.DispatchKeySet(_Key.Python).add(_Key.PythonTLSSnapshot)
_PLAIN_KEYS = _C.DispatchKeySet(_Key.BackendSelect).add(_Key.ADInplaceOrView)
_MODE_KEYS = _PLAIN_KEYS | _PYTHON_KEYS
_AUTOCAST_KEYS = [key for name, key in _Key.__members__.items() if name.startswith("Autocast")]
_AUTOCAST_AND_PYTHON_KEYS = functools.reduce(_C.DispatchKeySet.add, _AUTOCAST_KEYS, _PYTHON_KEYS)
with _C._DisableAutocast(), _C._AutoDispatchBelowAutograd():
    _AUTOGRAD_KEYS = _C._dispatch_tls_local_exclude_set().remove(_Key.ADInplaceOrView) - _PYTHON_KEYS

#: A context manager that hides ops from autograd, autocast, vmap and dispatch modes. Views made in it still share their
#: base's version counter.
unobserved = functools.partial(_C._ForceDispatchKeyGuard, _PLAIN_KEYS, _AUTOGRAD_KEYS | _PYTHON_KEYS)
#: A context manager in which autograd sees ops, but autocast and dispatch modes do not.
with_autograd_only = functools.partial(_C._ForceDispatchKeyGuard, _PLAIN_KEYS, _AUTOCAST_AND_PYTHON_KEYS)


def below_autograd() -> Any:
    """Return a context that hides ops from autograd and autocast, but not from modes such as a FLOP counter."""
    return _C._ForceDispatchKeyGuard(_MODE_KEYS if _C._len_torch_dispatch_stack() else _PLAIN_KEYS, _AUTOGRAD_KEYS)


def is_decomposed(overload: Any) -> bool:
    """Return whether torch splits `overload` into other ops before any dispatch mode can see it."""
    name, has_kernel = overload.name(), _C._dispatch_has_kernel_for_dispatch_key
    if not _C._dispatch_has_kernel(name):  # a TorchScript builtin
        return True
    return has_kernel(name, "CompositeImplicitAutograd") and not has_kernel(name, "CPU")


def with_keys_restored(call: Callable[..., Any], *, for_writes: bool) -> Callable[..., Any]:
    """Wrap `call`, the kernel of an op that calls other ops, so that those behave as they do without a mode.

    While a dispatch mode handles an op, torch switches off every dispatch key above the mode. The wrapper switches some
    on again. Without that, complex `linalg.pinv` ignores the conjugate views that it makes
    (upstream:mode-ignores-conjugate-views), and `_foreach_mul_` advances no version counter
    (upstream:mode-skips-foreach-versions). Pass `for_writes=True` to correct the second problem.
    """
    keys = _C.DispatchKeySet(_Key.Conjugate).add(_Key.Negative).add(_Key.ZeroTensor)
    keys = keys.add(_Key.ADInplaceOrView) if for_writes else keys

    def restored(*args: Any, **kwargs: Any) -> Any:
        included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
        with _C._ForceDispatchKeyGuard(included, excluded - keys):
            return call(*args, **kwargs)

    return restored


def whole_if_composite(func: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    """If `func` is a composite op, wrap its kernel `call` to behave under inference_mode as it does without a mode.

    Normally autograd splits a composite op into other ops before a dispatch mode sees it. Under inference_mode the mode
    gets the op unsplit, and the inner ops run with the dispatch keys above the mode switched off. `flatten` then
    returns a view with a separate version counter, and `einsum` ignores autocast
    (upstream:mode-changes-composite-ops-in-inference).
    """
    has_kernel = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, func.name())
    if not (_C._dispatch_has_kernel(func.name()) and has_kernel(_Key.CompositeImplicitAutograd)):
        return call
    # Switch a key back on only if the op has no kernel for it. If it has one, that kernel ran before the mode.
    pending = [key for key in (_Key.ADInplaceOrView, *_AUTOCAST_KEYS) if not has_kernel(key)]
    restored = with_keys_restored(call, for_writes=False)

    def whole(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_inference_mode_enabled():
            return call(*args, **kwargs)
        with torch.overrides.enable_reentrant_dispatch():
            at_entry = _C._dispatch_tls_local_exclude_set()
        excluded = _C._dispatch_tls_local_exclude_set()
        for key in pending:
            if not at_entry.has(key):
                excluded = excluded.remove(key)
        with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
            return restored(*args, **kwargs)

    return whole
