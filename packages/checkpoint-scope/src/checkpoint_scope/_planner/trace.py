"""Recording one run of the training step: the tensors that each op reads and makes, and when backward uses them.

All times in this module are *marks*: the increasing numbers that `Meter.mark` returns. The records hold only weak
references, so they do not change when tensors are freed.
"""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, UntypedStorage, nn

from .._engine.observer import Call, Dropped, Observer
from .._errors import Site
from .._ops import Op, tensors_in
from .._reasons import LATER_SCOPE
from .._rerun import Watcher
from .._tensors import storage_of
from .._torch.dynamo import hidden_from_dynamo
from .._torch.tensors import root_of
from .flops import flops_of
from .meter import Meter
from .rule import Rule, counting

#: The reason that `fit` gives a scope when it has a tensor stored only to split a long submodule into parts. The final
#: plan may still recompute such a tensor, unlike one that the scope stored because it cannot be recomputed.
SPLIT = "stored by fit, to split a long block"


@dataclass(eq=False)
class SeenStorage:
    reference: weakref.ref[UntypedStorage]
    address: int
    #: A time at which the storage was alive. It tells the storage apart from others that had the same address.
    alive_at: int
    #: The storage's current contents, if they are the result of an op that can be recomputed. Otherwise it is None.
    value: "SeenValue | None" = None
    #: `is_stored` is True if the scope had to store the tensor. `is_split` is True if `fit` chose to store it, to split
    #: a long submodule into parts.
    is_stored: bool = False
    is_split: bool = False
    #: True if the scope had to store the tensor because of how it was made, as by a custom kernel. It is False if the
    #: only reason was that a later scope read the tensor.
    is_opaque: bool = False
    #: True if the tensor was made in one of the user's own checkpoint scopes, outside the submodules that `fit` plans
    #: for. No plan affects such a tensor.
    is_foreign: bool = False
    saves: list["SeenSave"] = field(default_factory=list)
    #: The recorded ops that read the storage's current contents as an input, which their own scope cannot recompute.
    readers: list["SeenOp"] = field(default_factory=list)
    #: Recomputation may keep a storage alive after the user's code has dropped it. To learn when that code dropped it,
    #: we hold weak references to the user's tensors on the storage. `tensors` has those that are still alive, by id.
    #: `wanted_until` is the latest time at which one of them was alive.
    tensors: dict[int, weakref.ref[Tensor]] = field(default_factory=dict)
    wanted_until: int = 0


@dataclass(eq=False)
class SeenValue:
    storage: SeenStorage
    call: "SeenCall"
    maker: int
    keepable: bool = True


@dataclass(eq=False)
class SeenSave:
    dropped: bool
    #: The start and end time of each unpacking of this saved tensor by autograd.
    unpacks: list[tuple[int, int]] = field(default_factory=list)
    released: int | None = None


@dataclass(eq=False)
class SeenOp:
    name: str
    occurrence: int
    began: int
    ended: int = 0
    #: The op's inputs and results. An entry is a `SeenValue` if this submodule call can recompute the tensor, and
    #: otherwise just the tensor's `SeenStorage`.
    reads: list[SeenValue | SeenStorage] = field(default_factory=list)
    makes: list[SeenValue | SeenStorage] = field(default_factory=list)
    overwrites: SeenValue | None = None
    #: If a later in-place op overwrites an input of this op, the scope first copies that input. Each entry has the
    #: times before and after one such copy.
    copies: list[tuple[int, int]] = field(default_factory=list)
    flops: int = 0
    moved: int = 0


@dataclass(eq=False)
class SeenCall:
    block: str
    began: int
    ops: list[SeenOp] = field(default_factory=list)


class SeenRerun(Watcher):
    """Records the times of one call of a submodule, and of the second call that recomputes it in backward."""

    waits = True

    def __init__(self, block: str, op_name: str, flops: int, meter: Meter) -> None:
        self.block, self.op_name, self.flops, self._meter = block, op_name, flops, meter
        #: The start and end time of the forward call.
        self.began = self.ended = meter.mark()
        #: The start and end time of each call that backward made. With retain_graph=True, each pass makes one.
        self.repeats: list[tuple[int, int]] = []
        self._repeat_began = 0

    def returned(self) -> None:
        self.ended = self._meter.mark()

    def rerun_began(self) -> None:
        self._repeat_began = self._meter.mark()

    def rerun_ended(self) -> None:
        self.repeats.append((self._repeat_began, self._meter.mark()))


class _Token:
    """Records when autograd releases a saved tensor.

    The scope keeps the token alive for exactly as long as the saved tensor, so `__del__` runs at the release.
    """

    def __init__(self, save: SeenSave, meter: Meter, is_timed: bool) -> None:
        self.save, self.meter, self.is_timed, self.began = save, meter, is_timed, 0

    @hidden_from_dynamo
    def __del__(self) -> None:
        self.save.released = self.meter.mark()


class Tracer(Observer):
    def __init__(self, meter: Meter, call_flops: Mapping[str, int]) -> None:
        self._meter, self._call_flops = meter, call_flops
        self.calls: list[SeenCall] = []
        self.reruns: list[SeenRerun] = []
        self.storages: list[SeenStorage] = []
        #: The time at which backward first unpacked a saved tensor.
        self.backward: int | None = None
        #: If some scope was inactive and so recomputed nothing, this is the reason, as text for the error message.
        self.idle: str | None = None
        self._by_id: dict[int, SeenStorage] = {}
        #: The op that is running now, with its submodule call. It is set when the scope asks whether to recompute the
        #: op.
        self._running: tuple[SeenCall, SeenOp] | None = None
        #: The time at which the latest op ended or the latest scope was opened, whichever came last.
        self._latest = 0

    def begin_rerun(self, block: str, op_name: str) -> SeenRerun:
        """Start recording a call of the submodule `block` that is recomputed whole, as one op named `op_name`."""
        self.reruns.append(SeenRerun(block, op_name, self._call_flops.get(block, 0), self._meter))
        return self.reruns[-1]

    def begin_call(self, block: str) -> Callable[[Op], bool]:
        """Start one call of the submodule named `block`, and return the function that its scope asks about each op.

        That function records the op, and always answers "recompute".
        """
        call = SeenCall(block, self._meter.mark())
        self.calls.append(call)

        def recomputes(name: str, occurrence: int) -> bool:
            self._running = call, SeenOp(name, occurrence, self._meter.mark())
            return True

        return counting(recomputes)

    def splitting(self, tensor: Tensor) -> None:
        """Note that `fit` is about to store `tensor` only to split a long submodule. The tensor is recomputable."""
        if (storage := storage_of(tensor)) is not None and (seen := self._known(storage)) is not None:
            seen.is_split = True
            self._follow(tensor, seen, self._meter.mark())

    def finish(self) -> None:
        """Drop the weak references to tensors after the run, since they make `torch.utils.swap_tensors` fail."""
        for storage in self.storages:
            if storage.tensors:
                storage.tensors.clear()
                storage.wanted_until = self._meter.mark()

    def rules(self) -> dict[str, Rule]:
        """Return rules that reproduce the recorded run: recompute every op, except where a submodule was split."""
        decisions: dict[str, list[tuple[str, int, bool]]] = {}
        for call in self.calls:
            for op in call.ops:
                split = any(type(made) is SeenValue and made.keepable and made.storage.is_split for made in op.makes)
                decisions.setdefault(call.block, []).append((op.name, op.occurrence, not split))
        decisions |= {rerun.block: [(rerun.op_name, 0, True)] for rerun in self.reruns}
        return {block: Rule.of(own) for block, own in decisions.items()}

    # ---- the `Observer` callbacks, which checkpoint scopes call ----

    def scope_opened(self, site: Site, idle: str | None) -> None:
        self.idle, self._latest = self.idle or idle, self._meter.mark()

    def backward_began(self) -> None:
        if self.backward is None:
            self.backward = self._meter.mark()

    def op_ran(self, event: Call) -> None:
        running, self._running = self._running, None
        op, began, now = event.op, self._latest, self._meter.mark()
        self._latest = now
        written = op.written(event.args, event.kwargs) if op.writes and not op.is_batch_norm else []
        if event.reason is not None:
            for _, target in self._seen_in(written, now):
                if target.value is not None:
                    target.value.keepable = False
                for reader in target.readers:
                    reader.reads = [read for read in reader.reads if read is not target]
                    reader.copies.append((began, now))
                target.value, target.is_stored, target.readers = None, True, []
        elif running is None:
            for _, result in self._seen_in(event.result, now):
                result.is_foreign = True
        else:
            running[1].ended = now
            self._add_op(*running, event, written)

    def stored(self, site: Site, storage: UntypedStorage, reason: str) -> None:
        if reason != SPLIT:
            seen = self._known(storage) or self._add(storage, self._meter.mark())
            seen.is_stored, seen.is_opaque = True, seen.is_opaque or reason != LATER_SCOPE

    def saved(self, storage: UntypedStorage | None, dropped: Dropped | None) -> _Token | None:
        if storage is None:
            return None
        seen = self._known(storage) or self._add(storage, self._meter.mark())
        if seen.is_foreign:
            return None
        seen.saves.append(SeenSave(dropped is not None))
        return _Token(seen.saves[-1], self._meter, is_timed=dropped is not None or seen.is_split)

    def unpack_began(self, token: Any) -> None:
        if token.is_timed:
            token.began = self._meter.mark()

    def unpack_ended(self, token: Any) -> None:
        if token.is_timed:
            token.save.unpacks.append((token.began, self._meter.mark()))

    # ---- building the graph ----

    def _add_op(self, call: SeenCall, noted: SeenOp, event: Call, written: list[Tensor]) -> None:
        op, now = event.op, noted.ended
        arguments = self._seen_in([event.args, *event.kwargs.values()], now)
        # ops such as `zeros_like` and `empty_like` read only their input's shape
        if op.fill is None and not op.is_uninitialised:
            for tensor, storage in arguments:
                value = storage.value
                is_own = value is not None and value.call is call and not storage.is_stored
                noted.reads.append(value if value is not None and is_own else storage)
                noted.moved += tensor.nbytes
                if not is_own:
                    storage.readers.append(noted)
                if not is_own or storage.is_split:
                    self._follow(tensor, storage, now)
        noted.flops = flops_of(op, event.args, event.result)
        results = self._seen_in(written or event.result, now)
        if written:
            noted.overwrites = results[0][1].value
            if noted.overwrites is None or noted.overwrites.call is not call:
                return
            noted.overwrites.keepable = False
        for tensor, storage in results:
            # Skip a result that is only a view of an argument, because it allocates nothing.
            if written or all(storage is not other for _, other in arguments):
                storage.value = None if storage.is_stored else SeenValue(storage, call, len(call.ops))
                noted.makes.append(storage.value or storage)
                noted.moved += tensor.nbytes
        call.ops.append(noted)

    def _follow(self, tensor: Tensor, storage: SeenStorage, now: int) -> None:
        storage.wanted_until = now
        root, meter = root_of(tensor), self._meter
        key = id(root)
        if key not in storage.tensors and not isinstance(root, nn.Parameter):

            @hidden_from_dynamo
            def freed(_: object) -> None:
                storage.tensors.pop(key, None)
                storage.wanted_until = meter.mark()

            storage.tensors[key] = weakref.ref(root, freed)

    def _seen_in(self, nest: Any, now: int) -> list[tuple[Tensor, SeenStorage]]:
        pairs = ((tensor, storage_of(tensor)) for tensor in tensors_in(nest))
        return [(t, self._known(storage) or self._add(storage, now)) for t, storage in pairs if storage is not None]

    def _known(self, storage: UntypedStorage) -> SeenStorage | None:
        seen = self._by_id.get(id(storage))
        return seen if seen is not None and seen.reference() is storage else None

    def _add(self, storage: UntypedStorage, now: int) -> SeenStorage:
        seen = self._by_id[id(storage)] = SeenStorage(weakref.ref(storage), storage.data_ptr(), now)
        self.storages.append(seen)
        return seen
