"""Comparing tensor hashes that are on an accelerator, without making the host wait for the device.

A *fingerprint* is a hash of a storage. A backward pass collects pairs of fingerprints that should be equal: that of a
tensor from forward, and that of its recomputed copy. When the pass ends, one kernel compares all pairs, and the result
is copied to the host asynchronously. The host reads the result once the copy is complete: at the end of that backward
pass if the device is done by then, and otherwise when a later scope opens or a later pass ends.
"""

from collections import defaultdict, deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _errors, _hashes
from .._errors import Site
from .._history import History
from .._tensors import is_capturing
from .._torch.autograd import PerBackward
from .._torch.dispatch import no_torch_function, unobserved
from .._torch.dynamo import hidden_from_dynamo


class Subject(NamedTuple):
    """Identifies the recomputed tensor that a pair of hashes belongs to, for the error message if they differ."""

    site: Site
    op: object
    history: History | None


class _Verdict(NamedTuple):
    #: A device event that completes when `differs` has been copied to the host.
    event: Any
    #: The result of comparing the hashes, on the host. A hash is several integers, and each gets one boolean here.
    differs: Tensor
    #: The tensors that were compared, in order, each with the number of elements that its hash takes up in `differs`.
    subjects: list[tuple[Subject, int]]


_on_their_way: deque[_Verdict] = deque()


class Audit(PerBackward):
    """The pairs of hashes that one backward pass expects to be equal. `finish` starts comparing them."""

    def __init__(self) -> None:
        self._pairs: dict[torch.device, list[tuple[Tensor, Tensor, Subject]]] = defaultdict(list)

    def expect_equal(self, first: Tensor, second: Tensor, subject: Subject) -> None:
        self._pairs[first.device].append((first, second, subject))

    @hidden_from_dynamo
    def finish(self) -> None:
        while self._pairs and not is_capturing():
            device, pairs = self._pairs.popitem()
            firsts, seconds, subjects = zip(*pairs, strict=True)
            with unobserved(), no_torch_function():
                differs = _sent_to_host(torch.cat(firsts) != torch.cat(seconds))
                lengths = [first.numel() for first in firsts]
            _on_their_way.append(_Verdict(_event_on(device), differs, list(zip(subjects, lengths, strict=True))))
        raise_if_failed()


def _sent_to_host(tensor: Tensor) -> Tensor:
    try:
        return tensor.to("cpu", non_blocking=True)
    except RuntimeError:  # a non-blocking `to` allocates pinned memory, which this backend lacks
        return torch.empty_like(tensor, device="cpu").copy_(tensor, non_blocking=True)


def _event_on(device: torch.device) -> Any:
    """Return an event that completes after all the work queued so far on the current stream of `device`."""
    module = getattr(torch, device.type)
    if device.type == "mps":  # MPS has only one stream
        event = module.Event()
        event.record()
    elif hasattr(module, "Event") and hasattr(module, "current_stream"):
        event = module.current_stream(device).record_event()
    else:
        event = torch.Event(device)
        event.record()
    return event


def raise_if_failed() -> None:
    """Raise RecomputeError if a hash comparison that the device has finished shows a difference. Never waits."""
    while _on_their_way and not is_capturing():
        try:
            verdict = _on_their_way.popleft()
        except IndexError:  # another thread has just emptied the queue
            return
        if not verdict.event.query():
            _on_their_way.appendleft(verdict)
            return
        differs, start, failed = _hashes.contents(verdict.differs.untyped_storage(), verdict.differs.nbytes), 0, []
        if 1 not in differs:
            continue
        for subject, length in verdict.subjects:
            if 1 in differs[start : start + length]:
                failed.append(subject)
                if subject.history is not None:
                    subject.history.start_over()
            start += length
        # Discard the pending comparisons of later training steps. They have the same fault, and one error is enough.
        _on_their_way.clear()
        raise _errors.result_differed(failed[0].site, str(failed[0].op))
