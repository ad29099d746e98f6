"""Watching one trial: what each op of a block reads and makes, and when backward uses each saved tensor.

All times here are *marks*: the numbers that `Meter.mark` returns. Nothing here keeps a tensor alive.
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
from .rule import WHOLE, Rule, counting

#: The reason for storing a tensor that a trial gives when it splits a block. A plan may still recompute such a tensor,
#: unlike one that the engine stored for a reason of its own.
SPLIT = "stored by fit, to split a long block"


@dataclass(eq=False)
class SeenStorage:
    reference: weakref.ref[UntypedStorage]
    address: int
    #: A mark at which it was alive, to tell it from others that had the same address.
    alive_at: int
    #: Its present contents, if an op of a block made them and the engine can recompute them.
    value: "SeenValue | None" = None
    #: `is_stored`: the engine had to store it. `is_split`: the trial chose to store it, to split a block.
    is_stored: bool = False
    is_split: bool = False
    #: Whether the engine had to store it because of how it was made, and not because a later block read it.
    is_opaque: bool = False
    #: Whether it comes from a scope that the user wrote outside all blocks. A plan changes nothing about it.
    is_foreign: bool = False
    saves: list["SeenSave"] = field(default_factory=list)
    #: The ops that have read its present contents and cannot recompute them.
    readers: list["SeenOp"] = field(default_factory=list)
    #: The trial may keep a storage alive after the program is done with it, so we watch the program's own tensors on
    #: it. `tensors` has those that are still alive, by id. `wanted_until` is the latest mark at which one was.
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
    #: The first and last mark of each unpacking.
    unpacks: list[tuple[int, int]] = field(default_factory=list)
    released: int | None = None


@dataclass(eq=False)
class SeenOp:
    name: str
    occurrence: int
    began: int
    ended: int = 0
    #: An entry is a `SeenValue` if the contents can be recomputed in this call, and otherwise just the `SeenStorage`.
    reads: list[SeenValue | SeenStorage] = field(default_factory=list)
    makes: list[SeenValue | SeenStorage] = field(default_factory=list)
    overwrites: SeenValue | None = None
    #: For each input that a later op overwrote, the two marks between which the engine copied it for this op.
    copies: list[tuple[int, int]] = field(default_factory=list)
    flops: int = 0
    moved: int = 0


@dataclass(eq=False)
class SeenCall:
    block: str
    began: int
    ops: list[SeenOp] = field(default_factory=list)


class SeenRerun(Watcher):
    """One call of a compiled block."""

    def __init__(self, block: str, flops: int, meter: Meter) -> None:
        self.block, self.flops, self._meter = block, flops, meter
        #: The start and the end of the first call and, if backward needed one, those of the second.
        self.marks = [meter.mark()]

    def returned(self) -> None:
        self.marks.append(self._meter.mark())

    rerun_began = rerun_ended = returned


class _Token:
    """Notes when autograd releases a saved tensor. The engine keeps the token for exactly as long as that tensor."""

    def __init__(self, save: SeenSave, meter: Meter, is_timed: bool) -> None:
        self.save, self.meter, self.is_timed, self.began = save, meter, is_timed, 0

    @hidden_from_dynamo
    def __del__(self) -> None:
        self.save.released = self.meter.mark()


class Tracer(Observer):
    def __init__(self, meter: Meter, compiled_flops: Mapping[str, int]) -> None:
        self._meter, self._compiled_flops = meter, compiled_flops
        self.calls: list[SeenCall] = []
        self.reruns: list[SeenRerun] = []
        self.storages: list[SeenStorage] = []
        #: The mark at which backward first unpacked something.
        self.backward: int | None = None
        #: Why scopes could do nothing, if some could not.
        self.idle: str | None = None
        self._by_id: dict[int, SeenStorage] = {}
        #: The op that the engine has asked about and is running now.
        self._running: tuple[SeenCall, SeenOp] | None = None
        #: The mark at which the latest op ended, or the latest scope was opened.
        self._latest = 0

    def begin_rerun(self, block: str) -> SeenRerun:
        """Called in place of a compiled block's `Rule`. Returns the watcher for this call."""
        self.reruns.append(SeenRerun(block, self._compiled_flops.get(block, 0), self._meter))
        return self.reruns[-1]

    def begin_call(self, block: str) -> Callable[[Op], bool]:
        """Called in place of the block's `Rule`. Returns a function that notes each op and has it recomputed."""
        call = SeenCall(block, self._meter.mark())
        self.calls.append(call)

        def recomputes(name: str, occurrence: int) -> bool:
            self._running = call, SeenOp(name, occurrence, self._meter.mark())
            return True

        return counting(recomputes)

    def splitting(self, tensor: Tensor) -> None:
        """The trial is about to store this tensor by choice."""
        if (storage := storage_of(tensor)) is not None and (seen := self._known(storage)) is not None:
            seen.is_split = True
            self._follow(tensor, seen, self._meter.mark())

    def finish(self) -> None:
        """Stop watching tensors when the trial ends, since weak references to them would block `swap_tensors`."""
        for storage in self.storages:
            if storage.tensors:
                storage.tensors.clear()
                storage.wanted_until = self._meter.mark()

    def rules(self) -> dict[str, Rule]:
        """The plan that does what this trial did: recompute all but the results at which it split a block."""
        decisions: dict[str, list[tuple[str, int, bool]]] = {}
        for call in self.calls:
            for op in call.ops:
                split = any(type(made) is SeenValue and made.keepable and made.storage.is_split for made in op.makes)
                decisions.setdefault(call.block, []).append((op.name, op.occurrence, not split))
        return {block: Rule.of(own) for block, own in decisions.items()} | {each.block: WHOLE for each in self.reruns}

    # ---- the engine's events ----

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
        if op.fill is None and not op.is_uninitialised:  # ops that fill a tensor or leave it empty read only a shape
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
            if written or all(storage is not other for _, other in arguments):  # or else it is a view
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
