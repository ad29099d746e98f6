"""Reads a user's profile into the events that `report_profile` prints and checks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ._device_names import device_name, refuse_unseen, selects
from ._errors import NOTHING_SEEN, MeasurementError
from ._events import Event, MemoryEvent, OpEvent, PythonEvent, pair_frees
from ._user_code import is_test_runner

if TYPE_CHECKING:
    import torch

FIELDS = {
    "alloc": ("id", "name", "size", "total_alloc"),
    "dealloc": ("id", "name", "size", "total_alloc"),
    "torchop": ("name", "inputs"),
    "pycall": ("caller_loc", "caller_name", "callsite_name"),
    "pyccall": ("caller_loc", "caller_name"),
}

_RECIPE = "profile(activities=[ProfilerActivity.CPU], profile_memory=True, with_stack=True, record_shapes=True)"


@dataclass(slots=True, eq=False)
class ProfileEvent:
    kind: str
    fields: dict[str, Any]
    depth: int

    def __str__(self) -> str:
        return f"{self.kind} {self.fields}"


class Profile(NamedTuple):
    events: list[ProfileEvent]
    remaining: list[ProfileEvent]  # The allocations that were never freed.


def read_profile(prof: object, is_user: Callable[[str], bool], device: str | torch.device | None) -> Profile:
    """Read the events of ``prof``, a finished `torch.profiler.profile`. Raise `MeasurementError` if it is unusable."""
    from .. import _torch_compat as compat
    from ._accelerators import unseen_devices

    wanted = None if device is None else device_name(device)
    backend = compat.backend_of(prof)
    trace = compat.trace_of(backend)
    if trace is None:
        raise MeasurementError(
            "the profile has no results. Report it after its `with` block has ended; with a schedule, report it "
            "from on_trace_ready."
        )
    missing = [
        f"{flag}=True" for flag in ("profile_memory", "with_stack", "record_shapes") if not getattr(backend, flag)
    ]
    if not backend.use_cpu:
        missing.append("ProfilerActivity.CPU")
    if missing:
        raise MeasurementError(f"the profile was taken without {' and '.join(missing)}. Take it with {_RECIPE}.")
    events = compat.read_events(trace, with_inputs=True)
    refuse_unseen(unseen_devices(events), wanted)
    events = [event for event in events if not isinstance(event, MemoryEvent) or selects(wanted, event.device)]
    if wanted not in (None, "cpu") and not any(isinstance(event, MemoryEvent) for event in events):
        raise MeasurementError(f"nothing was allocated on {wanted}, so there is nothing to check.")
    if not any(isinstance(e, MemoryEvent) or (isinstance(e, OpEvent) and not e.is_label) for e in events):
        raise MeasurementError(NOTHING_SEEN)
    alive: dict[MemoryEvent, ProfileEvent] = {}
    return Profile(list(_translate(events, is_user, alive)), list(alive.values()))


def _translate(
    events: Sequence[Event], is_user: Callable[[str], bool], alive: dict[MemoryEvent, ProfileEvent]
) -> Iterator[ProfileEvent]:
    ended = pair_frees(events)
    total: defaultdict[str, int] = defaultdict(int)
    # Maps each event to three values that its children inherit: their depth in the printed tree, the path of user
    # functions that they run in (such as "train/step/"), and the outermost op since the last Python call.
    contexts: dict[Event | None, tuple[int, str, str | None]] = {None: (0, "", None)}
    for event in events:
        depth, functions, op = contexts[event.parent]
        if isinstance(event, OpEvent):
            contexts[event] = (depth + 1, functions, op or event.name)
            yield ProfileEvent("torchop", {"name": event.name, "inputs": event.inputs}, depth)
        elif isinstance(event, PythonEvent):
            call = _python_call(event, depth, is_user)
            contexts[event] = (depth + (call is not None), _functions_in(event, functions, is_user), None)
            if call is not None:
                yield call
        elif isinstance(event, MemoryEvent):
            if event in ended:
                freed = alive.pop(ended[event]).fields
                total[event.device] -= freed["size"]
                yield ProfileEvent(
                    "dealloc", freed | {"size": -freed["size"], "total_alloc": total[event.device]}, depth
                )
            if event.size > 0:
                total[event.device] += event.size
                name = _allocation_name(event, functions, op)
                fields = {"id": event.id, "name": name, "size": event.size, "total_alloc": total[event.device]}
                alive[event] = ProfileEvent("alloc", fields, depth)
                yield alive[event]


def _python_call(event: PythonEvent, depth: int, is_user: Callable[[str], bool]) -> ProfileEvent | None:
    """Convert the Python call ``event`` for display. Return None if neither the caller nor the callee is user code."""
    if not is_user(event.caller.file) and (event.callee is None or not is_user(event.callee.file)):
        return None
    fields = {"caller_loc": str(event.caller), "caller_name": event.caller.function}
    if event.callee is None:
        return ProfileEvent("pyccall", fields, depth)
    return ProfileEvent("pycall", fields | {"callsite_name": event.callee.function}, depth)


def _functions_in(event: PythonEvent, outer: str, is_user: Callable[[str], bool]) -> str:
    callee = event.callee
    if callee is None or callee.function == "__torch_dispatch__":
        return outer
    if is_user(callee.file) or (callee.function == "backward" and is_user(event.caller.file)):
        return f"{outer}{callee.function}/"
    return "" if is_test_runner(callee.file) else outer


def _allocation_name(event: MemoryEvent, functions: str, op: str | None) -> str:
    last = op
    if last is None and isinstance(event.parent, PythonEvent) and event.parent.callee is None:
        # A C function that is not an op allocated this, as in get_rng_state. Name the Python function that called it.
        last = event.parent.caller.function
    return (functions + last if last else functions.removesuffix("/")) or "unknown"
