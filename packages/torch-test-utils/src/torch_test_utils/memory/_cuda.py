"""Makes GPU memory measurements independent of the tests that ran earlier.

Two kinds of leftover state would otherwise change the result:

- cuBLAS workspaces. The first matrix product on each thread and stream allocates a workspace of 8 MiB or more, which
  torch keeps. Whichever test came first would be charged for it. So we free the workspaces before and after each
  measurement. Any workspace that is freed afterwards was allocated by the measured code, and is left out of the result.
- The caching allocator's free blocks. The allocator hands out a whole cached block if splitting it would leave 1 MiB or
  less, and the profiler then reports the size of the whole block. So we empty the cache before each measurement.

On CUDA, we do neither while a CUDA graph exists, because the graph may have captured a workspace's address. On other
accelerators we only empty the cache.

This module imports torch, so other modules import it inside the functions that need it.
"""

from __future__ import annotations

import gc

import torch

from .. import _torch_compat as compat
from ._events import Event, MemoryEvent, OpEvent, pair_frees

_RELEASE = "torch_test_utils release workspaces"


def reset_allocator() -> None:
    """Free the allocator's cache and cuBLAS's workspaces. Call this before the profiler starts."""
    if _may_release():
        compat.clear_cublas_workspaces()
        torch.cuda.empty_cache()
    for kind in compat.accelerators_in_use():
        if kind != "cuda" and hasattr(getattr(torch, kind), "empty_cache"):
            getattr(torch, kind).empty_cache()


def release_workspaces() -> None:
    """Free cuBLAS's workspaces inside a named profiler range, which `without_workspaces` looks for.

    Call this after the measured code, while the profiler is still running.
    """
    if _may_release():
        with compat.marker(_RELEASE):
            compat.clear_cublas_workspaces()


def without_workspaces(events: list[Event]) -> list[Event]:
    """Return ``events`` without the frees that `release_workspaces` caused, and without the matching allocations."""
    release = next((event for event in reversed(events) if type(event) is OpEvent and event.name == _RELEASE), None)
    if release is None:
        return events
    dropped: set[Event] = {release}
    ended = pair_frees(events)
    for event in events:
        if isinstance(event, MemoryEvent) and event.parent is release:
            dropped |= {event, ended.get(event, event)}
    return [event for event in events if event not in dropped]


def _may_release() -> bool:
    # Measuring CPU code must not initialise CUDA, which takes memory and breaks later forks.
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call, unused-ignore]
        return False
    graph = torch.cuda.CUDAGraph
    kinds = (graph, *graph.__subclasses__())
    return not any(type(referrer) in kinds for referrer in gc.get_referrers(*kinds))
