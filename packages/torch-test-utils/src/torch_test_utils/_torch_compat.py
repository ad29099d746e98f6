"""Every private or version-dependent torch name that this package uses.

This module imports torch, so other modules import it inside the functions that need it.
"""

from __future__ import annotations

import functools
import gc
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C import _profiler
from torch.autograd import profiler as _autograd_profiler

from .memory._errors import MeasurementError
from .memory._events import Event, Location, MemoryEvent, OpEvent, PythonEvent

_P = ParamSpec("_P")
_R = TypeVar("_R")

_MEMORY = "[memory]"
_BACKWARD_PREFIX = "autograd::engine::evaluate_function: "
_BACKWARD_SCOPE = _profiler.RecordScope.BACKWARD_FUNCTION.value
_LABEL_SCOPE = _profiler.RecordScope.USER_SCOPE.value


def profiler_is_running() -> bool:
    """Tell whether a profiler is running on any thread. Other threads matter because all threads share one trace."""
    return torch._C._autograd._profiler_enabled() or _autograd_profiler._is_profiler_enabled or _one_is_warming_up()


def _one_is_warming_up() -> bool:
    """Tell whether a `torch.profiler.profile` with a schedule is in its warm-up steps.

    torch sets no flag during warm-up, so we search the heap for the profiler object. We must detect this case: if we
    ran our own profiler during the warm-up, the user's profiler would segfault later.
    """
    if torch.profiler.profiler.PROFILER_STEP_NAME not in _autograd_profiler.KinetoStepTracker._step_dict:
        return False  # no torch.profiler.profile is open
    return any(
        type(prof) is torch.profiler.profile
        and getattr(prof, "current_action", None) is torch.profiler.ProfilerAction.WARMUP
        and prof.profiler is not None
        and trace_of(prof.profiler) is None
        for prof in gc.get_referrers(torch.profiler.profile)
    )


def start_memory_profiler() -> None:
    """Start torch's profiler, to record the ops and allocations of this thread."""
    # Use the autograd profiler directly. torch.profiler.profile would spend seconds importing the compiler, and may
    # issue a warning (pytorch/pytorch#180348).
    _autograd_profiler.profile(use_kineto=True, profile_memory=True).__enter__()


def stop_memory_profiler() -> Any:
    """Stop the profiler and return its trace for `read_events`. Return None if other code has already stopped it."""
    # Avoid the profiler's __exit__, because up to torch 2.4 it builds a summary table, which is slow.
    try:
        return torch._C._autograd._disable_profiler() if torch._C._autograd._profiler_enabled() else None
    finally:
        _autograd_profiler._run_on_profiler_stop()


def stop_recording_ops() -> None:
    """In a forked child process, stop the profiler inherited from the parent from recording ops.

    We cannot stop that profiler altogether: doing so calls into the tracing library, whose threads do not exist after a
    fork. So it still records each allocation and free, at a cost of about 50 bytes each.
    """
    torch._C._autograd._enable_record_function(False)


def accelerators() -> list[str]:
    """Return the types of accelerator that are available, such as "cuda", including any out-of-tree backend."""
    kinds = ["cuda", "xpu", torch._C._get_privateuse1_backend_name()]
    available = [kind for kind in kinds if hasattr(torch, kind) and getattr(torch, kind).is_available()]
    return [*available, "mps"] if torch.backends.mps.is_available() else available


def accelerators_in_use() -> list[str]:
    """Return the types of accelerator that this process has initialised. This function does not initialise any."""
    kinds = [kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_initialized()]
    out_of_tree = torch._C._get_privateuse1_backend_name()
    if module := getattr(torch, out_of_tree, None):
        kinds += [out_of_tree] if getattr(module, "is_initialized", module.is_available)() else []
    if torch.backends.mps.is_available() and torch.mps.current_allocated_memory():  # torch.mps has no is_initialized
        kinds.append("mps")
    return kinds


def allocator_statistics(kind: str, index: int) -> Mapping[str, int]:
    """Return the equivalent of `torch.cuda.memory_stats` for any accelerator, or {} if it keeps no statistics."""
    module = getattr(torch, kind)
    try:
        if hasattr(module, "memory_stats"):
            return dict(module.memory_stats(index))
        accelerator: Any = getattr(torch, "accelerator", None)
        return dict(accelerator.memory_stats(index)) if hasattr(accelerator, "memory_stats") else {}
    except RuntimeError:  # torch raises this if the device's allocator keeps no statistics.
        return {}


def clear_cublas_workspaces() -> None:
    """Free the scratch memory that torch keeps for cuBLAS. The next matrix product allocates it again."""
    torch._C._cuda_clearCublasWorkspaces()


def marker(name: str) -> Any:
    """Return a reusable context manager that appears in the profile as an op called ``name``.

    We avoid `record_function` because it goes through the dispatcher, so a user's dispatch mode would see an extra op.
    """
    return _profiler._RecordFunctionFast(name)


def hidden_from_compiler(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Wrap ``function`` so that torch.compile does not try to compile it.

    While compiled code runs, torch.compile intercepts every Python call, including calls of our trace function.
    `torch.compiler.disable` would prevent that too, but it spends seconds importing the compiler.
    """
    frames: Any = torch._C._dynamo.eval_frame

    def hidden(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        previous = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(previous)

    if hasattr(frames, "set_code_exec_strategy"):  # torch 2.7 and later
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(hidden.__code__, frames._FrameExecStrategy(skip, default))
    else:
        frames.skip_code(hidden.__code__)
    return hidden


def backend_of(prof: object) -> Any:
    """Return the autograd profiler inside ``prof``, which holds its flags and trace, or None if it has not started."""
    if isinstance(prof, _autograd_profiler.profile):
        return prof
    if isinstance(prof, torch.profiler.profiler._KinetoProfile):
        return prof.profiler
    raise TypeError(f"expected a torch.profiler.profile, got {type(prof).__name__}")


def trace_of(backend: Any) -> Any:
    """Return the trace of a profiler from `backend_of`, to pass to `read_events`.

    Return None if it has not finished.
    """
    return getattr(backend, "kineto_results", None)


def read_events(trace: Any, *, with_inputs: bool = False) -> list[Event]:
    """Convert a profiler ``trace`` to a list of `Event` in time order. A parent comes before its children."""
    events: list[Event] = []
    # Of the profiler's APIs, only experimental_event_tree() gives allocations, ops and Python calls together.
    pending: list[tuple[Iterator[Any], Event | None]] = [(iter(trace.experimental_event_tree()), None)]
    while pending:
        siblings, parent = pending[-1]
        for node in siblings:
            event = _read_event(node, parent, with_inputs)
            if event is not None:
                events.append(event)
            if type(event) is not MemoryEvent and (children := node.children):
                pending.append((iter(children), event or parent))
                break
        else:
            pending.pop()
    if accelerators_in_use():
        events += _memory_events_outside_the_tree(trace, events)
    events.sort(key=attrgetter("time_ns"))
    return events


def _memory_events_outside_the_tree(trace: Any, in_tree: Sequence[Event]) -> list[MemoryEvent]:
    """Return the accelerator allocations and frees that are missing from the profiler's event tree.

    The tree drops those that happen outside any op or `record_function` range (see tree-drops-device-memory-events in
    upstream-issues.toml). Wrapping the measured block in a range fixes that for the calling thread. It does not help on
    the thread that runs backward, where a callback may free a tensor. ``trace.events()`` has the missing events but not
    their addresses, so we read the addresses from an exported copy of the trace.
    """
    cpu = torch._C._autograd.DeviceType.CPU
    listed = [event for event in trace.events() if event.device_type() != cpu and event.name() == _MEMORY]
    known = Counter(
        (event.time_ns // 1000, event.pointer, event.size)
        for event in in_tree
        if type(event) is MemoryEvent and event.device != "cpu"
    )
    if len(listed) == known.total():
        return []
    listed.sort(key=_start_ns)
    out_of_tree = torch._C._get_privateuse1_backend_name()
    missing = []
    for event, address in zip(listed, _accelerator_addresses(trace), strict=True):
        time_ns, size = _start_ns(event), event.nbytes()
        if known[time_ns // 1000, address, size]:
            known[time_ns // 1000, address, size] -= 1
        else:
            kind = event.device_type().name.lower().replace("privateuse1", out_of_tree)
            missing.append(MemoryEvent(time_ns, None, f"{kind}:{event.device_index()}", address, size, None))
    return missing


def _start_ns(event: Any) -> int:
    # start_ns() was added in torch 2.4.
    return int(event.start_ns() if hasattr(event, "start_ns") else event.start_us() * 1000)


def _accelerator_addresses(trace: Any) -> list[int]:
    """Return the memory address of each allocation and free on an accelerator in ``trace``, in time order."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        try:
            trace.save(str(path))
        except RuntimeError as error:
            raise MeasurementError(
                "the profile has device memory events that can be read only by exporting it, and torch exports a "
                "profile only once. Report a profile that has not been exported or reported before."
            ) from error
        exported = json.loads(path.read_bytes())["traceEvents"]
    events = [event for event in exported if event.get("name") == _MEMORY and event["args"]["Device Type"] != 0]
    return [event["args"]["Addr"] for event in sorted(events, key=itemgetter("ts"))]


def _read_event(node: Any, parent: Event | None, with_inputs: bool) -> Event | None:
    fields = node.extra_fields
    kind = type(fields)
    if kind is _profiler._ExtraFields_Allocation:
        device = _name_of(fields.device)
        return MemoryEvent(node.start_time_ns, parent, device, fields.ptr, fields.alloc_size, fields.allocation_id)
    if kind is _profiler._ExtraFields_TorchOp:
        name, scope = fields.name, fields.scope.value
        return OpEvent(
            node.start_time_ns,
            parent,
            name,
            name.removeprefix(_BACKWARD_PREFIX) if name.startswith(_BACKWARD_PREFIX) else None,
            scope == _LABEL_SCOPE,
            -1 if scope == _BACKWARD_SCOPE else fields.sequence_number,
            node.start_tid,
            _describe(fields.inputs) if with_inputs else None,
        )
    if kind is _profiler._ExtraFields_PyCall:
        return PythonEvent(node.start_time_ns, parent, _location(fields.caller), _location(fields.callsite))
    if kind is _profiler._ExtraFields_PyCCall:
        return PythonEvent(node.start_time_ns, parent, _location(fields.caller), None)
    return None


def _location(frame: Any) -> Location:
    return Location(frame.file_name, frame.line_number, frame.function_name)


def _describe(value: Any) -> Any:
    kind = type(value)
    if kind is _profiler._TensorMetadata:
        return f"{_name_of(value.dtype)}{value.sizes}"
    return list(map(_describe, value)) if kind is list else value


@functools.cache
def _name_of(device_or_dtype: object) -> str:
    return str(device_or_dtype).removeprefix("torch.")
