"""Checks that the profiler saw every allocation on an accelerator such as a GPU.

The profiler sees only what the device's allocator reports to it, and only from the measuring thread and the backward
passes which that thread starts. A missed allocation would make the measurement too low, and a memory check could pass
wrongly. So we compare the profile with the allocator's own statistics. If the allocator has no statistics, we make a
trial allocation to see whether it reports to the profiler at all.

This module imports torch, so other modules import it inside the functions that need it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

import torch

from .. import _torch_compat as compat
from ._errors import MeasurementError
from ._events import Event, MemoryEvent
from ._sizes import format_exact


def allocated_so_far() -> dict[str, int]:
    """Return the cumulative bytes allocated on each accelerator in use, or 0 if its allocator does not count them."""
    return {
        f"{kind}:{index}": compat.allocator_statistics(kind, index).get("allocated_bytes.all.allocated", 0)
        for kind in compat.accelerators_in_use()
        for index in range(1 if kind == "mps" else getattr(torch, kind).device_count())
    }


def unseen_devices(events: Iterable[Event], allocated_before: Mapping[str, int] | None = None) -> dict[str, str]:
    """Map each device on which the profile ``events`` missed some allocations to a message that says why.

    ``allocated_before`` is the result of `allocated_so_far` from when the profile began, if that is known.
    """
    seen: Counter[str] = Counter()
    for event in events:
        if isinstance(event, MemoryEvent):
            seen[event.device] += max(event.size, 0)
    allocated = allocated_so_far()
    missed = {}
    if allocated_before is not None:
        missed = {name: total - allocated_before.get(name, 0) - seen[name] for name, total in allocated.items()}

    reasons: dict[str, str] = {}
    for kind in dict.fromkeys(name.partition(":")[0] for name in allocated):
        names = [name for name in allocated if name.startswith(f"{kind}:")]
        incomplete = [name for name in names if missed.get(name, 0) > 0]
        verified = allocated_before is not None and any(allocated[name] for name in names) and not incomplete
        if verified or any(name in seen for name in names) or _reports_to_profiler(kind):
            reasons |= {name: _missed_bytes(name, missed[name]) for name in incomplete}
        else:
            reasons |= dict.fromkeys(names, _silent_allocator(kind))
    return reasons


def _reports_to_profiler(kind: str) -> bool:
    if kind == "cuda" and torch.cuda.get_allocator_backend() == "native":
        # The native allocator is known to report. Skip the trial allocation, which might create a CUDA context of
        # hundreds of megabytes.
        return True
    if compat.profiler_is_running():
        raise MeasurementError("another profiler is running, and torch allows only one. End it first.")
    compat.start_memory_profiler()
    try:
        with compat.marker("torch_test_utils trial allocation"):
            # Allocating a storage runs no op, so a user's dispatch mode cannot intercept it.
            torch.UntypedStorage(1, device=kind)
    finally:
        trace = compat.stop_memory_profiler()
    return any(isinstance(event, MemoryEvent) and event.device != "cpu" for event in compat.read_events(trace))


def _missed_bytes(name: str, size: int) -> str:
    return (
        f"the allocator of {name} handed out {format_exact(size)} that the profiler did not see, so the figures "
        "would be too low. The profiler sees only the measuring thread and the backward passes that it starts. "
        "Keep other threads from allocating on that device during the measurement."
    )


def _silent_allocator(kind: str) -> str:
    remedy = "Use an allocator that does, such as CUDA's native one instead of cudaMallocAsync"
    if kind == "cuda":
        remedy = (
            f"It is {torch.cuda.get_allocator_backend()}: go back to the native one, by removing `backend:` from "
            "PYTORCH_ALLOC_CONF or PYTORCH_CUDA_ALLOC_CONF"
        )
    return (
        f"memory on {kind} cannot be measured, because its allocator reports nothing to torch's profiler. "
        f"{remedy}. To measure the CPU alone, pass device='cpu'."
    )
