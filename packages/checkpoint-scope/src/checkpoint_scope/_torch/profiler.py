"""torch's profiler, set up to record only allocations, our own marks and the autograd nodes that backward runs.

The profiler is the only way to observe the CPU allocator, including the temporary memory that a kernel uses while it
runs. It reports the allocators of accelerators in the same form. We use its private functions because the public
classes also record and summarise every op, which takes several times as long as a small model's training step.
"""

import functools
import gc
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import _profiler

from .._interrupts import all_at_once

_autograd: Any = torch._C._autograd
_MARK = "checkpoint_scope mark "

#: One recorded event. An allocation or a free is (address, size, device type), with a negative size for a free. A call
#: of `mark` is the number that was passed to it.
Event = tuple[int, int, str] | int


def is_available() -> bool:
    """Return whether no other profiler is on. A process can run only one, so starting ours would end or crash it."""
    if _autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled:
        return False
    if torch.profiler.profiler.PROFILER_STEP_NAME not in torch.autograd.profiler.KinetoStepTracker._step_dict:
        return True
    # A profiler with a schedule sets no flag during its warm-up phase, so search the live objects for one.
    profilers = (each for each in gc.get_referrers(torch.profiler.profile) if type(each) is torch.profiler.profile)
    return all(each.current_action is not torch.profiler.ProfilerAction.WARMUP for each in profilers)


def start() -> Any:
    """Start the profiler and open a range, as `record_function` does. Return the range, to be passed to `stop`.

    The range is needed because torch discards an accelerator's allocations unless they happen within one. Backward runs
    in a separate thread for each accelerator, so we also record a range for each autograd node, which links that
    thread's events to ours.
    """
    settings: Any = _profiler.ProfilerConfig
    config = settings(_profiler.ProfilerState.KINETO, False, True, False, False, False, _profiler._ExperimentalConfig())
    # CPU activity is enough, since the allocators of all devices run on the host.
    activities = {_profiler.ProfilerActivity.CPU}
    prepare = functools.partial(_autograd._prepare_profiler, config, activities)
    ranges = {_profiler.RecordScope.USER_SCOPE, _profiler.RecordScope.BACKWARD_FUNCTION}
    enable = functools.partial(_autograd._enable_profiler, config, activities, ranges)
    # Make both calls atomically: a Ctrl-C between them would stop any profiler from starting again in this process.
    _quietly(all_at_once, prepare, enable)
    return _autograd._record_function_with_args_enter("checkpoint_scope trial")


def stop(outer_range: Any) -> Any:
    """Stop the profiler and return its recording, or None if it was not running.

    `outer_range` is what `start` returned, or None if `start` was interrupted.
    """
    if outer_range is not None and _autograd._profiler_enabled():
        _autograd._record_function_with_args_exit(outer_range)
    return _quietly(_autograd._disable_profiler) if _autograd._profiler_enabled() else None


def _quietly(function: Callable[..., Any], *args: object) -> Any:
    """Call `function`, and filter the profiler's progress messages out of standard error.

    C++ code writes those messages, so we redirect the file descriptor. The only setting that hides them would also hide
    the profiler's errors for the whole process.
    """
    with tempfile.TemporaryFile() as written, open(os.dup(2), "wb") as stderr:
        try:
            os.dup2(written.fileno(), 2)
            result = function(*args)
            os.dup2(stderr.fileno(), 2)
        except BaseException:  # see _interrupts.py for why this is not `finally`
            os.dup2(stderr.fileno(), 2)
            raise
        written.seek(0)
        stderr.writelines(line for line in written if not line.startswith((b"USDT:", b"STAGE:")))
        return result


def mark(number: int) -> None:
    """Put a numbered mark in the recording. Unlike `record_function`, this runs no op, so no dispatch mode sees it."""
    _autograd._record_function_with_args_exit(_autograd._record_function_with_args_enter(f"{_MARK}{number}"))


def events_of(recording: Any) -> Iterator[Event]:
    """Return the allocations, frees and marks of all threads in a recording, in order of time."""
    timed: list[tuple[int, Event]] = []
    nodes = recording.experimental_event_tree()
    for node in nodes:
        fields = node.extra_fields
        if type(fields) is _profiler._ExtraFields_Allocation:
            timed.append((node.start_time_ns, (fields.ptr, fields.alloc_size, fields.device.type)))
        else:
            if (name := node.name).startswith(_MARK):
                timed.append((node.start_time_ns, int(name.removeprefix(_MARK))))
            nodes += node.children
    timed.sort(key=lambda pair: pair[0])
    return (event for _, event in timed)
