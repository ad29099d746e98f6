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
    """Whether a profiler runs on any thread. Another thread's counts too, since all threads share one trace."""
    return torch._C._autograd._profiler_enabled() or _autograd_profiler._is_profiler_enabled or _one_is_warming_up()


def _one_is_warming_up() -> bool:
    """Whether a profiler with a schedule is in its warm-up steps.

    torch sets no flag during those steps, so the heap has to be searched for the profiler. It must be found, because
    it segfaults later if another profiler has run in the meantime.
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
    """Record ops and allocations on this thread."""
    # torch.profiler.profile would spend seconds on importing the compiler, and may warn (pytorch/pytorch#180348).
    _autograd_profiler.profile(use_kineto=True, profile_memory=True).__enter__()


def stop_memory_profiler() -> Any:
    """Return the trace for `read_events`, or None if something else has stopped the profiler."""
    # The profiler's own __exit__ is not used: up to 2.4 it builds a summary table, which is slow.
    try:
        return torch._C._autograd._disable_profiler() if torch._C._autograd._profiler_enabled() else None
    finally:
        _autograd_profiler._run_on_profiler_stop()


def stop_recording_ops() -> None:
    """Keep the profiler that a forked process has inherited from recording ops.

    Stopping that profiler is not safe: it would call into the tracing library, whose threads the fork does not have.
    So the profiler still notes each allocation and free, at about 50 bytes each.
    """
    torch._C._autograd._enable_record_function(False)


def accelerators() -> list[str]:
    """The types of accelerator that this machine has, an out-of-tree backend included."""
    kinds = ["cuda", "xpu", torch._C._get_privateuse1_backend_name()]
    available = [kind for kind in kinds if hasattr(torch, kind) and getattr(torch, kind).is_available()]
    return [*available, "mps"] if torch.backends.mps.is_available() else available


def accelerators_in_use() -> list[str]:
    """The types of accelerator that this process has started to use. Asking does not start one."""
    kinds = [kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_initialized()]
    out_of_tree = torch._C._get_privateuse1_backend_name()
    if module := getattr(torch, out_of_tree, None):
        kinds += [out_of_tree] if getattr(module, "is_initialized", module.is_available)() else []
    if torch.backends.mps.is_available() and torch.mps.current_allocated_memory():  # torch.mps has no is_initialized
        kinds.append("mps")
    return kinds


def allocator_statistics(kind: str, index: int) -> Mapping[str, int]:
    """What `torch.cuda.memory_stats` gives, for any accelerator. Empty if its allocator keeps no statistics."""
    module = getattr(torch, kind)
    try:
        if hasattr(module, "memory_stats"):
            return dict(module.memory_stats(index))
        accelerator: Any = getattr(torch, "accelerator", None)
        return dict(accelerator.memory_stats(index)) if hasattr(accelerator, "memory_stats") else {}
    except RuntimeError:  # how torch says that this allocator has none
        return {}


def clear_cublas_workspaces() -> None:
    """Free the scratch memory that torch keeps for cuBLAS. The next matrix product allocates it again."""
    torch._C._cuda_clearCublasWorkspaces()


def marker(name: str) -> Any:
    """Return a reusable context manager that appears in the profile as an op called `name`.

    `record_function` would do the same, but a dispatch mode would see it as an op too.
    """
    return _profiler._RecordFunctionFast(name)


def hidden_from_compiler(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Like `torch.compiler.disable`, without the seconds that it spends on importing the compiler.

    While a compiled function runs, torch.compile tries to compile every Python function that is called. That includes
    our trace function.
    """
    frames: Any = torch._C._dynamo.eval_frame

    def hidden(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        previous = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(previous)

    if hasattr(frames, "set_code_exec_strategy"):  # from 2.7
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(hidden.__code__, frames._FrameExecStrategy(skip, default))
    else:
        frames.skip_code(hidden.__code__)
    return hidden


def backend_of(prof: object) -> Any:
    """The object that holds a profile's flags and trace, or None if it has not started."""
    if isinstance(prof, _autograd_profiler.profile):
        return prof
    if isinstance(prof, torch.profiler.profiler._KinetoProfile):
        return prof.profiler
    raise TypeError(f"expected a torch.profiler.profile, got {type(prof).__name__}")


def trace_of(backend: Any) -> Any:
    """The trace in what `backend_of` gave, for `read_events`. None if the profiler has not finished."""
    return getattr(backend, "kineto_results", None)


def read_events(trace: Any, *, with_inputs: bool = False) -> list[Event]:
    """Read a trace into records, in time order. A parent comes before its children."""
    events: list[Event] = []
    # The experimental tree is the only view that has allocations, ops and Python calls together.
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
    """Recover an accelerator's allocations and frees that happened outside every op and range.

    The tree leaves those out (tree-drops-device-memory-events in upstream-issues.toml). A range around the whole block
    avoids that on the calling thread, but not on backward's, where a callback may free a tensor. The trace's flat list
    has these events without their addresses, so the addresses are read from an exported copy of the trace.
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
    return int(event.start_ns() if hasattr(event, "start_ns") else event.start_us() * 1000)  # start_ns from 2.4


def _accelerator_addresses(trace: Any) -> list[int]:
    """The address of each allocation and free on an accelerator, in time order."""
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
