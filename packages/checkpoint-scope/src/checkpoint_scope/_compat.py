"""Every private or version-dependent torch name that the package uses, with the versions that need it."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, methodcaller
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C
_F = TypeVar("_F", bound=Callable[..., Any])
_Held = TypeVar("_Held", Tensor, UntypedStorage)

# ---- dynamo, without importing it ----

_eval_frame = _C._dynamo.eval_frame
_SKIPS_CALLEES = hasattr(_eval_frame, "set_code_exec_strategy")  # from 2.7


def never_compiled(function: _F) -> _F:
    """Keep dynamo from compiling `function` as a frame of its own. It can still inline it."""
    if _SKIPS_CALLEES:
        skip = _eval_frame._FrameAction.SKIP
        _eval_frame.set_code_exec_strategy(function.__code__, _eval_frame._FrameExecStrategy(skip, skip))
    else:
        _eval_frame.skip_code(function.__code__)
    return function


def hidden_from_dynamo(function: _F) -> _F:
    """Keep dynamo out of `function` and all that it calls. For callbacks, which can fire within compiled code."""
    if _SKIPS_CALLEES:
        return never_compiled(function)

    @functools.wraps(function)
    def hidden(*args: Any, **kwargs: Any) -> Any:
        callback = _eval_frame.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _eval_frame.set_eval_frame(callback)

    return cast(_F, never_compiled(hidden))


def in_inductor_code() -> bool:
    """Whether generated code called the current op. Its kernels reuse the op's result by pointer."""
    if "torch._inductor" not in sys.modules:
        return False
    frame: Any = sys._getframe(1)
    for _ in range(8):
        if frame is None:
            break
        if "extern_kernels" in frame.f_globals:
            return True
        frame = frame.f_back
    return False


def in_transform() -> bool:
    """Whether torch.func, a tracer, or anything else that forbids saved-tensor hooks is running."""
    if _C._functorch.peek_interpreter_stack() is not None or not hooks_allowed() or _C._is_tracing():
        return True
    keys = _C._TorchDispatchModeKey
    return any(_C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE, keys.FUNCTIONAL))


# ---- the dispatcher ----

OpOverload: Any = torch._ops.OpOverload
OpOverloadPacket: Any = torch._ops.OpOverloadPacket
schema_of: Callable[[Any], Any] = attrgetter("_schema")
#: Calls an ATen overload without its Python wrapper.
kernel_of: Callable[[Any], Callable[..., Any]] = attrgetter("_op")
any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
no_torch_function = _C.DisableTorchFunction


def is_decomposed(overload: Any) -> bool:
    """Whether autograd splits the op into others, so that no dispatch mode sees it."""
    name, has_kernel = overload.name(), _C._dispatch_has_kernel_for_dispatch_key
    if not _C._dispatch_has_kernel(name):  # a TorchScript builtin
        return True
    return has_kernel(name, "CompositeImplicitAutograd") and not has_kernel(name, "CPU")


_HIGHER_ORDER_OPS: dict[str, Any] = torch._ops._higher_order_ops


@functools.cache
def _allow_higher_order_ops(mode: type, count: int) -> None:
    """Older versions refuse cond and flex_attention under a mode that has no rule for them. `count` keys the cache."""
    for op in list(_HIGHER_ORDER_OPS.values()):
        if mode not in vars(op).get("python_key_table", vars(op).get("python_key_mode_table")):
            op.py_impl(mode)(functools.partial(_call_without_mode, op))


@never_compiled
def _call_without_mode(op: Any, mode: object, /, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that neither imports dynamo nor switches it off."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        pass  # the base class only prepares for __enter__

    @classmethod
    def _should_skip_dynamo(cls) -> bool:  # from 2.11, True makes the first op import dynamo
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def start(self) -> None:
        if _GUARDS_SEE_MODES:
            _Placeholder.register()
            _Placeholder.state.wanted = True
        # __enter__ also sets flags for all threads, under which a compiled function stays eager for good
        # (pytorch/pytorch#190286).
        self._join_stack()

    def _join_stack(self) -> None:
        if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):  # up to 2.8
            _allow_higher_order_ops(cast(Any, type(self)), len(_HIGHER_ORDER_OPS))
        _C._push_on_torch_dispatch_stack(self)

    def stop(self) -> None:
        _Placeholder.state.wanted = False
        self._leave_stack()

    def _leave_stack(self) -> None:
        """Also from under modes that were entered later."""
        stack = [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())]
        if self in stack:
            later = stack[stack.index(self) + 1 :]
            for _ in range(len(later) + 1):
                _C._pop_torch_dispatch_stack(None)
            for mode in later:
                _C._push_on_torch_dispatch_stack(mode)


_GUARDS_SEE_MODES = not hasattr(_C._dynamo.guards, "set_is_in_mode_without_ignore_compile_internals")  # up to 2.9


class _Placeholder(DispatchMode):
    """Stands in for our mode while dynamo compiles.

    Dynamo takes all modes off to compile. Its guards then fail under a mode, and it would compile each call anew
    until it gave up on the function for good.
    """

    state = threading.local()

    @hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))

    @classmethod
    def register(cls) -> None:
        """Call this often: `torch.compiler.reset()` drops the callbacks."""
        handler = getattr(sys.modules.get("torch._dynamo"), "callback_handler", None)
        if handler is not None and cls._compile_began not in handler.start_callbacks:
            handler.register_start_callback(cls._compile_began)
            handler.register_end_callback(cls._compile_ended)

    @classmethod
    def _compile_began(cls, *_: object) -> None:
        mode = cls() if getattr(cls.state, "wanted", False) else None
        vars(cls.state).setdefault("modes", []).append(mode)
        if mode is not None:
            mode._join_stack()

    @classmethod
    def _compile_ended(cls, *_: object) -> None:
        modes = getattr(cls.state, "modes", None)
        if modes and (mode := modes.pop()) is not None:
            mode._leave_stack()


_Key = _C.DispatchKey
_PYTHON_KEYS = _C.DispatchKeySet(_Key.Python).add(_Key.PythonTLSSnapshot)
_PLAIN_KEYS = _C.DispatchKeySet(_Key.BackendSelect).add(_Key.ADInplaceOrView)
_MODE_KEYS = _PLAIN_KEYS | _PYTHON_KEYS
_AUTOCAST_KEYS = [key for name, key in _Key.__members__.items() if name.startswith("Autocast")]
_AUTOCAST_AND_PYTHON_KEYS = functools.reduce(_C.DispatchKeySet.add, _AUTOCAST_KEYS, _PYTHON_KEYS)
with _C._DisableAutocast(), _C._AutoDispatchBelowAutograd():
    _AUTOGRAD_KEYS = _C._dispatch_tls_local_exclude_set().remove(_Key.ADInplaceOrView) - _PYTHON_KEYS

#: A context without autograd, autocast, vmap or dispatch modes, in which views share their version counter.
unobserved = functools.partial(_C._ForceDispatchKeyGuard, _PLAIN_KEYS, _AUTOGRAD_KEYS | _PYTHON_KEYS)


def below_autograd() -> Any:
    """Like `unobserved`, but dispatch modes, such as a FLOP counter, still see the ops."""
    return _C._ForceDispatchKeyGuard(_MODE_KEYS if _C._len_torch_dispatch_stack() else _PLAIN_KEYS, _AUTOGRAD_KEYS)


def with_keys_restored(call: Callable[..., Any], *, for_writes: bool) -> Callable[..., Any]:
    """Undo, for the ops that a kernel calls, what torch switches off within every dispatch mode.

    Otherwise complex `linalg.pinv` ignores conjugate views, and `_foreach_mul_` advances no version counter.
    """
    keys = _C.DispatchKeySet(_Key.Conjugate).add(_Key.Negative).add(_Key.ZeroTensor)
    keys = keys.add(_Key.ADInplaceOrView) if for_writes else keys

    def restored(*args: Any, **kwargs: Any) -> Any:
        included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
        with _C._ForceDispatchKeyGuard(included, excluded - keys):
            return call(*args, **kwargs)

    return restored


def whole_if_composite(func: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    """Under inference_mode a composite op reaches a mode whole, so the ops that it calls need their keys back too.

    Otherwise `flatten` gives a view with a version counter of its own, and `einsum` escapes autocast.
    """
    has_kernel = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, func.name())
    if not (_C._dispatch_has_kernel(func.name()) and has_kernel(_Key.CompositeImplicitAutograd)):
        return call
    # A key for which the op has a kernel of its own has done its work already.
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


# ---- tensors and storages ----

version_of: Callable[[Tensor], int] = attrgetter("_version")
identity_of: Callable[[Tensor], int] = attrgetter("_cdata")
#: A detached alias that shares the version counter and that no mode sees. Within a mode, use it `unobserved`.
alias_of: Callable[[Tensor], Tensor] = functools.partial(Tensor._make_subclass, Tensor)
keeping_version: Any = torch.autograd.grad_mode._unsafe_preserve_version_counter
negated_view: Callable[[Tensor], Tensor] = torch._neg_view


def root_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or itself."""
    base = tensor._base
    return tensor if base is None else base


def node_of_view(view: Tensor) -> Any:
    """After a write, asking for a view's `grad_fn` rebuilds it, for some views by running their ops again.

    Within a dispatch mode autograd would not see those, and the view would be cut off from its base for good.
    """
    if not version_of(view):
        return view.grad_fn
    with _C._ForceDispatchKeyGuard(_PLAIN_KEYS, _AUTOCAST_AND_PYTHON_KEYS):
        return view.grad_fn


def is_lazy_zero(tensor: Tensor) -> bool:
    return bool(tensor._is_zerotensor())


def revive(reference: Callable[[], _Held | None]) -> _Held | None:
    """Follow a weak reference to a tensor or a storage."""
    found: Any = reference()
    # Up to 2.9, a StorageWeakRef elsewhere keeps the Python object of a freed storage, and using that crashes.
    if found is None or (type(found) is UntypedStorage and not _C._storage_Use_Count(found._cdata)):
        return None
    found._fix_weakref()  # in those versions C++ may own the object, and must hand it back
    return cast(_Held, found)


def dense_parts(tensor: Any) -> Iterator[Tensor]:
    """The strided tensors that hold the data of a wrapper subclass or a sparse tensor, or else the tensor itself."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(part := getattr(tensor, name), Tensor):
                yield from dense_parts(part)
    elif tensor.layout == torch.sparse_coo:
        yield tensor._values()
    elif tensor.is_sparse_csr:
        yield tensor.values()
    elif _C._has_storage(tensor):
        yield tensor


def stream_of(tensor: Tensor) -> int:
    """The current stream on the device of a CUDA tensor."""
    return cast(int, _C._cuda_getCurrentRawStream(tensor.get_device()))


# ---- autograd ----

#: False within a custom Function's forward and under inference_mode, but true under no_grad.
outside_custom_function: Callable[[], bool] = _C._is_fwd_grad_enabled
#: The number of the running backward pass, or NO_BACKWARD.
backward_id: Callable[[], int] = _C._current_graph_task_id
NO_BACKWARD = -1
running_node: Callable[[], Any] = _C._current_autograd_node
#: Autograd numbers the nodes of a thread in the order in which it makes them.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
number_of: Callable[[Any], int] = methodcaller("_sequence_nr")
CustomNode: type = _C._FunctionBase
#: Whether the running backward pass retains its graph. Old versions cannot tell, so assume that it does.
retains_graph: Callable[[], bool] = getattr(_C._autograd, "_get_current_graph_task_keep_graph", lambda: True)


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running pass succeeds. The engine drops the callback once it has restored thread state."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saves_own_result(tensor: Tensor) -> bool:
    return hasattr(root_of(tensor).grad_fn, "_raw_saved_result")


def saved_integer(node: Any, name: str) -> Any:
    """An integer argument, or a tuple of them, of a node's op. Negative ones come back as unsigned."""
    saved = getattr(node, f"_saved_{name}")
    signed = [n - 2**64 if n is not None and n >= 2**63 else n for n in (saved if type(saved) is tuple else [saved])]
    return tuple(signed) if type(saved) is tuple else signed[0]


# ---- the stack of saved-tensor hooks ----

HookPair = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
_autograd = _C._autograd


def push_hooks(pair: HookPair) -> None:
    _autograd._push_saved_tensors_default_hooks(*pair)


def pop_hooks() -> None:
    _autograd._pop_saved_tensors_default_hooks()


def hooks_allowed() -> bool:
    return _autograd._saved_tensors_hooks_get_disabled_error_message() is None


def around_disabling_hooks(before: Callable[[], None], after: Callable[[], None]) -> None:
    """Call back around each period in which torch.func forbids hooks, since it raises if any are on.

    torch offers no other way to learn of that in time (pytorch/pytorch#141845).
    """
    disable, enable = _autograd._saved_tensors_hooks_disable, _autograd._saved_tensors_hooks_enable

    @never_compiled
    @functools.wraps(disable)
    def noted_disable(*args: Any, **kwargs: Any) -> None:
        before()
        disable(*args, **kwargs)

    @never_compiled
    @functools.wraps(enable)
    def noted_enable() -> None:
        enable()
        after()

    _autograd._saved_tensors_hooks_disable, _autograd._saved_tensors_hooks_enable = noted_disable, noted_enable


def is_checkpoint(pair: HookPair) -> bool:
    """Whether the hooks are those of torch.utils.checkpoint, in forward or while it recomputes."""
    return getattr(pair[1], "__module__", None) == "torch.utils.checkpoint"


if hasattr(_autograd, "_top_saved_tensors_default_hooks"):  # from 2.8

    def top_hooks() -> HookPair | None:
        return cast("HookPair | None", _autograd._top_saved_tensors_default_hooks(True))

    def can_replace_top_hooks() -> bool:
        return True

else:
    # Only the innermost pair runs (pytorch/pytorch#129867) and it cannot be read, so note each push and pop.
    class _Mirror(threading.local):
        def __init__(self) -> None:
            self.entries: list[tuple[HookPair, int]] = []

    _mirror = _Mirror()
    _push, _pop = _autograd._push_saved_tensors_default_hooks, _autograd._pop_saved_tensors_default_hooks

    @never_compiled
    def _noted_push(pack: Any, unpack: Any) -> None:
        _push(pack, unpack)
        _mirror.entries.append(((pack, unpack), backward_id()))

    @never_compiled
    def _noted_pop() -> None:
        _pop()
        del _mirror.entries[-1:]

    _autograd._push_saved_tensors_default_hooks = _noted_push
    _autograd._pop_saved_tensors_default_hooks = _noted_pop

    def top_hooks() -> HookPair | None:
        return _mirror.entries[-1][0] if _mirror.entries else None

    def can_replace_top_hooks() -> bool:
        if _mirror.entries:
            # Popping a pair that backward inherited crashes up to 2.4 (pytorch/pytorch#130734).
            return _mirror.entries[-1][1] == backward_id()
        try:  # raises if a pair was pushed before this module was imported
            _autograd._saved_tensors_hooks_disable("")
        except RuntimeError:
            return False
        finally:
            _autograd._saved_tensors_hooks_enable()
        return True


# ---- settings that select kernels ----

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]


def _flag(name: str) -> Setting:
    write = getattr(_C, f"_set_{name}")
    # From 2.10 the cuBLAS flags are pairs.
    return getattr(_C, f"_get_{name}"), lambda value: write(*value) if type(value) is tuple else write(value)


def _precision(backend: str, op: str) -> Setting:
    read = functools.partial(_C._get_fp32_precision_getter, backend, op)

    def write(value: str) -> None:
        _C._set_fp32_precision_setter(backend, op, "none")  # inherit, if that gives the value
        if read() != value:
            _C._set_fp32_precision_setter(backend, op, "ieee" if value == "none" else value)

    return read, write


def _set_deterministic(on: bool) -> None:  # the public setter imports inductor
    _C._set_deterministic_algorithms(on, warn_only=torch.is_deterministic_algorithms_warn_only_enabled())


def library_settings() -> Sequence[Setting]:
    """Readers and writers of the flags by which matmul, convolution and their like choose a kernel."""
    flags = ["mkldnn_enabled", "nnpack_enabled", "cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"]
    flags += [f"cublas_allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")]
    flags += ["cublas_allow_fp16_accumulation", "mkldnn_deterministic"]
    settings: list[Setting] = [(torch.are_deterministic_algorithms_enabled, _set_deterministic)]
    if hasattr(_C, "_get_fp32_precision_getter"):  # from 2.9; the older getters may then raise
        settings += [_precision(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv")]
    else:
        flags += ["float32_matmul_precision", "cudnn_allow_tf32"]
    return settings + [_flag(name) for name in flags if hasattr(_C, f"_get_{name}")]


# ---- modules ----


def empty_hook_tables(module: torch.nn.Module) -> list[str]:
    """The names of those of the module's tables of forward hooks that have no entry."""
    return [name for name in ("_forward_pre_hooks", "_forward_hooks") if not list(getattr(module, name))]
