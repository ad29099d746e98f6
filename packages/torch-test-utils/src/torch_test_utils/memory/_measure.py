"""`measure_memory` and its result."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ._device_names import device_name, refuse_unseen, selects
from ._errors import NOTHING_SEEN, MeasurementError, require_torch
from ._events import Event, OpEvent, collector_paused
from ._format import format_allocations
from ._sizes import format_exact
from ._usage import Allocation, Analysis, DeviceUsage, analyse
from ._user_code import UserCode, user_code_filter

if TYPE_CHECKING:
    import torch

_BLOCK = "torch_test_utils block"


class MemoryMeasurement:
    """The result of `measure_memory`. It can be read only after the ``with`` block has ended.

    Memory on different devices is never summed. `peak` and `retained` are each the maximum over the devices, so a limit
    that they meet is met on every device. Use `on` or `devices` for the numbers of a single device.
    """

    # Maps each device on which the profiler missed allocations to a message that says why.
    _unseen: Mapping[str, str] = {}

    def __init__(self, device: str | None = None) -> None:
        self._device = device
        self._analysis: Analysis | None = None

    @property
    def devices(self) -> Mapping[str, DeviceUsage]:
        """The usage of each device on which the block allocated memory, keyed by names such as "cpu" and "cuda:0"."""
        return {name: usage for name, usage in analysis_of(self).devices.items() if selects(self._device, name)}

    def on(self, device: str | torch.device) -> DeviceUsage:
        """Return the usage of one ``device``. Plain "cuda" means the GPU with the highest peak."""
        wanted = device_name(device)
        refuse_unseen(self._unseen, wanted)
        usages = [usage for name, usage in analysis_of(self).devices.items() if selects(wanted, name)]
        return max(usages, key=lambda usage: usage.peak, default=DeviceUsage(wanted))

    @property
    def peak(self) -> int:
        """The largest number of bytes that were alive at once, counting only memory allocated inside the block."""
        return self._most("peak").peak

    @property
    def retained(self) -> int:
        """The bytes allocated in the block that were still alive at its end."""
        return self._most("retained").retained

    @property
    def alive_at_peak(self) -> list[Allocation]:
        """The allocations that make up `peak`, largest first."""
        return self._most("peak").alive_at_peak

    @property
    def alive_at_end(self) -> list[Allocation]:
        """The allocations that make up `retained`, largest first."""
        return self._most("retained").alive_at_end

    def report(self, top: int = 10) -> str:
        """Return text that lists, for each device, the ``top`` source lines behind the peak and the retained memory."""
        parts = [
            f"peak on {name}: {format_exact(usage.peak)}\n{format_allocations(usage.alive_at_peak, top)}\n"
            f"retained on {name}: {format_exact(usage.retained)}\n{format_allocations(usage.alive_at_end, top)}"
            for name, usage in self.devices.items()
        ]
        return "\n".join(parts) or "nothing was allocated"

    def save_timeline(self, path: str | os.PathLike[str]) -> None:
        """Save a chart of the live bytes over time to ``path``, coloured by the op and line that allocated them.

        An `.svg` file needs no extra package, and a `.png` file needs matplotlib.
        """
        from ._timeline import save_timeline

        if not self.devices:
            raise MeasurementError("nothing was allocated, so there is no timeline to draw.")
        save_timeline(list(self.devices.values()), path)

    def __str__(self) -> str:
        return repr(self) if self._analysis is None else self.report()

    def __repr__(self) -> str:
        if self._analysis is None:
            return "<MemoryMeasurement unfinished>"
        peak, retained = (self.peak, self.retained) if self.devices else (0, 0)
        return f"<MemoryMeasurement peak={peak}, retained={retained}>"

    def _most(self, figure: str) -> DeviceUsage:
        if self._device not in (None, "cpu"):
            # Raise if the requested GPU was never used. Returning 0 instead would satisfy any limit.
            checked_devices(self)
        return max(self.devices.values(), key=lambda usage: getattr(usage, figure), default=DeviceUsage("cpu"))


@contextmanager
def measure_memory(
    *, device: str | torch.device | None = None, user_code: UserCode = None
) -> Iterator[MemoryMeasurement]:
    """Measure the tensor memory that a ``with`` block allocates on this thread, including temporaries inside ops.

    Memory that was allocated before the block never counts, even if the block frees it. Automatic garbage collection is
    disabled in the block, so that the peak is reproducible. Reference cycles created in the block are collected at its
    end, so they do not count as retained.

    Args:
        device: Count only this device. "cuda" means all GPUs. If it is not the CPU and nothing is allocated on it,
            reading `peak` or `retained` raises `MeasurementError`, while `on(device)` gives zeros.
        user_code: The source files to which allocations are attributed. Give paths of files and folders, or a predicate
            on a file's path. The default is everything except torch, the standard library and pytest.

    Raises:
        MeasurementError: A profiler or another measurement is already running, or the block started one. It is also
            raised if the profiler missed memory on an accelerator, because the allocator does not report to it or
            another thread allocated there.

    >>> import torch
    >>> with measure_memory() as m:
    ...     kept = torch.ones(1000).exp()
    >>> m.peak, m.retained
    (8000, 4000)
    """
    require_torch()
    from .. import _torch_compat as compat
    from . import _accelerators, _cuda
    from ._forks import in_each_fork
    from ._lines import LineTracer

    measurement = MemoryMeasurement(None if device is None else device_name(device))
    tracer = LineTracer(user_code_filter(user_code))
    if compat.profiler_is_running():
        raise MeasurementError(
            "a profiler is already running, and torch allows only one. End it first. measure_memory, the "
            "torch_memory marker and the other memory checks each run one, so they cannot be nested."
        )
    thread, collector_was_on = threading.get_ident(), gc.isenabled()

    def stop_measuring() -> None:
        # If another thread forked, the child has neither our trace function nor the profiler.
        if threading.get_ident() == thread:
            tracer.stop()
            compat.stop_recording_ops()
        if collector_was_on:
            gc.enable()

    _cuda.reset_allocator()
    with collector_paused(), in_each_fork(stop_measuring):
        gc.collect(0)  # Empty the youngest generation, so that afterwards it holds only objects created in the block.
        collections = _collections()
        allocated_before = _accelerators.allocated_so_far()
        compat.start_memory_profiler()
        try:
            # Wrap the block in a profiler range. GPU memory events outside any range can be read only by exporting the
            # trace, which is slow.
            with compat.marker(_BLOCK):
                tracer.start()
                try:
                    yield measurement
                finally:
                    tracer.stop()
                # Collect the block's reference cycles. They are all in generation 0, unless the block ran a collection
                # itself, which may have moved them to an older generation.
                gc.collect(0 if _collections() == collections else 2)
                _cuda.release_workspaces()
        finally:
            trace = compat.stop_memory_profiler()
        events = _without_block_range([] if trace is None else compat.read_events(trace))
        measurement._unseen = _accelerators.unseen_devices(events, allocated_before)
        refuse_unseen(measurement._unseen, measurement._device)
        events = _cuda.without_workspaces(events)
        measurement._analysis = analyse(events, tracer.stacks, trust_last=not tracer.displaced)


def _without_block_range(events: list[Event]) -> list[Event]:
    block = next((event for event in events if isinstance(event, OpEvent) and event.name == _BLOCK), None)
    if block is None:
        raise MeasurementError(
            "the measurement was lost, because the block started or stopped a profiler and torch allows only "
            "one. Profile and measure in separate runs."
        )
    events.remove(block)
    for event in events:
        if event.parent is block:
            event.parent = None
    return events


def analysis_of(measurement: MemoryMeasurement) -> Analysis:
    if measurement._analysis is None:
        raise MeasurementError("there is no result yet: read it after the `with` block has ended without an error.")
    return measurement._analysis


def checked_devices(measurement: MemoryMeasurement) -> Mapping[str, DeviceUsage]:
    """Return the usage of each device that a memory check should examine, or raise `MeasurementError` if there is none.

    A block that ran ops but allocated nothing counts as using zero bytes on the CPU. A block that ran no op at all is
    an error.
    """
    analysis = analysis_of(measurement)
    if measurement.devices:
        return measurement.devices
    if not analysis.devices and not analysis.op_count:
        raise MeasurementError(NOTHING_SEEN)
    if analysis.devices or measurement._device not in (None, "cpu"):
        raise MeasurementError(
            f"nothing was allocated on {measurement._device}, so there is nothing to check. "
            f"Devices that were allocated on: {', '.join(analysis.devices) or 'none'}."
        )
    return {"cpu": DeviceUsage("cpu")}


def _collections() -> list[int]:
    return [generation["collections"] for generation in gc.get_stats()]
