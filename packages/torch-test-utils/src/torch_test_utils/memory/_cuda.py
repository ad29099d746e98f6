"""Keeps a block's figures on a GPU from depending on the tests that ran before it.

Two kinds of state would make them depend on that:

- cuBLAS workspaces. The first matrix product on each thread and stream allocates one of 8 MiB or more, and torch keeps
  it. Whichever test came first would be charged for it. So they are released before and after each block. What the
  second release frees is a workspace that the block has allocated, and is left out of the figures.
- Cached blocks. The allocator hands out a cached block whole if splitting it would leave 1 MiB or less, and the
  profiler reports the size of the whole block. So the cache is emptied before each block.

On CUDA, neither is touched while a CUDA graph exists, because a graph may have captured a workspace's address. Other
accelerators have only their cache emptied.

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
    """Free cuBLAS's workspaces so that the profile shows it. Call this after the block, while the profiler runs."""
    if _may_release():
        with compat.marker(_RELEASE):
            compat.clear_cublas_workspaces()


def without_workspaces(events: list[Event]) -> list[Event]:
    """Remove what `release_workspaces` has added to a profile, and the allocations that it freed."""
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
    # A block that runs on the CPU must not start CUDA, which takes memory and breaks later forks.
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call, unused-ignore]
        return False
    graph = torch.cuda.CUDAGraph
    kinds = (graph, *graph.__subclasses__())
    return not any(type(referrer) in kinds for referrer in gc.get_referrers(*kinds))
