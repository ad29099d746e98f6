"""Splitting long submodules into parts, in the runs in which `fit` recomputes every op to measure the step.

Without splitting, backward would recompute all of a flat `nn.Sequential` at once, which needs as much memory as
recomputing nothing. To split a submodule at some point, its results that are still alive there are stored. Recomputing
a later op then never has to go back past that point.

`Cuts` splits at the points that `segments.py` chose in advance. `Splitter` chooses points while the step runs, for the
cases in which the step's ops cannot be listed in advance, such as distributed jobs.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence, Set

from torch import Tensor, UntypedStorage, nn

from .._engine.observer import Call, Dropped, Observer
from .._engine.session import store_now
from .._ops import Op, tensors_in
from .._torch.dynamo import hidden_from_dynamo
from .._torch.tensors import revive
from .blocks import Block
from .rule import counting
from .trace import SPLIT, Tracer


class Cuts(Observer):
    """Splits submodules at points chosen in advance, by storing the results of the ops in `Layout.kept`."""

    def __init__(self, kept: Mapping[str, Set[tuple[str, int]]], tracer: Tracer | None = None) -> None:
        self._kept, self._tracer = kept, tracer
        self._is_due = False

    def begin_call(self, block: str) -> Callable[[Op], bool]:
        """Start one call of the submodule named `block`, and return the function that its scope asks about each op.

        That function always answers "recompute". It also flags the ops in `kept`, so that `op_ran` stores their
        results.
        """
        kept = self._kept.get(block, ())

        def recomputes(name: str, occurrence: int) -> bool:
            self._is_due |= (name, occurrence) in kept
            return True

        return counting(recomputes)

    def op_ran(self, call: Call) -> None:
        is_due, self._is_due = self._is_due, False
        if is_due and call.reason is None:
            _split(tensors_in(call.result), self._tracer)


def _split(tensors: Iterable[Tensor], tracer: Tracer | None) -> None:
    for tensor in tensors:
        if tracer is not None:
            tracer.splitting(tensor)
        store_now(tensor, SPLIT)


class Splitter(Observer):
    """Decides, just before each submodule in `Block.joints` runs, whether to split the enclosing module there.

    Splitting stores the tensors that are alive at that point, so that backward recomputes the module in parts. If the
    module saves `total` bytes for backward and a split stores `passing` bytes, the peak is lowest when each part saves
    about `sqrt(total * passing)` bytes.
    """

    def __init__(self, blocks: Sequence[Block], tracer: Tracer | None = None) -> None:
        self.joints = list(dict.fromkeys(joint for block in blocks for joint in block.joints))
        self._tracer = tracer
        self._counted: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        #: The tensors that ops have returned since the last split, by id.
        self._results: dict[int, weakref.ref[Tensor]] = {}
        self._passed = self._dropped = self._dropped_at_split = 0

    def scope_opened(self, site: object, idle: str | None) -> None:
        self._dropped_at_split = self._dropped

    def scope_closed(self, site: object) -> None:
        self._results = {}

    def op_ran(self, call: Call) -> None:
        if call.reason is None:
            self._results.update((id(tensor), weakref.ref(tensor)) for tensor in tensors_in(call.result))

    def saved(self, storage: UntypedStorage | None, dropped: Dropped | None) -> None:
        if dropped is not None and storage is not None and storage not in self._counted:
            self._counted.add(storage)
            self._dropped += storage.nbytes()

    @hidden_from_dynamo
    def at_joint(self, module: nn.Module, args: object) -> None:
        self._passed += 1
        alive = {key: tensor for key, reference in self._results.items() if (tensor := revive(reference)) is not None}
        self._results = {key: self._results[key] for key in alive}
        passing = sum(tensor.numel() * tensor.element_size() for tensor in alive.values())
        # Estimate the bytes that the whole forward pass saves for backward, by extrapolating from the part that has
        # run.
        total = self._dropped * max(1, len(self.joints) / self._passed)
        if self._dropped - self._dropped_at_split >= max(2 * passing, math.sqrt(total * passing)) > 0:
            self._dropped_at_split, self._results = self._dropped, {}
            _split(alive.values(), self._tracer)
