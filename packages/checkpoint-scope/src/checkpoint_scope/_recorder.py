"""Recording the ATen ops of an open scope. When in doubt about an op, its results are left to be stored."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _casts, _compat, _inputs, _ops, _random, _settings, _tensors, _tracking
from ._inputs import Input
from ._ops import Op
from ._options import Options, caller_location
from ._recipes import Scratch, Source, Step, Value
from ._tracking import BUFFERS, Buffer, Region

#: Why a tensor is stored. The report shows these words.
KEPT = "kept by keep="
IN_FUNCTION = "made in a custom Function, compiled code or inference_mode"
IN_BACKWARD = "made during backward"
NOT_PLAIN = "made from or as a subclass, sparse, nested, quantized or inference tensor"
LATER_SCOPE = "input of a later scope"
GATHERED = "made from a weight that FSDP gathered within the scope"
UNKNOWN_DRAW = "random numbers whose generator state could not be captured"

_HOLDS_TENSORS = (Tensor, list)


class _Unrecordable(Exception):
    """Carries the reason why a call's results are stored."""


class Recorder(_compat.DispatchMode):
    """The dispatch mode of one region. Nested scopes share it."""

    def __init__(self, region: Region) -> None:
        super().__init__()
        self.region = region
        #: The open scopes, outermost first, each with the object that will close it.
        self.scopes: list[tuple[object, Options]] = []
        self.results = _casts.Results()
        self._backward = _compat.backward_id()
        self._gathered: set[int] = set()
        self._keeping: list[Options] = []

    def scopes_changed(self) -> None:
        self._site = self.scopes[-1][1].site
        self._keeping = [options for _, options in self.scopes if options.keeps_some]
        self.region.verify |= self.scopes[-1][1].verify
        self.results.watch_all |= _compat.any_autocast_enabled()

    @_compat.hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        op = _ops.KNOWN.get(id(func)) or _ops.describe(func)
        kwargs = kwargs or {}
        region = self.region
        if region.tracker.paused:
            return op.call(*args, **kwargs)
        if self.results.watch_all:
            self.results.watch(region.last)
        if self.results.is_unmarked:
            self.results.mark_last(region, args)
        if op.is_inert:
            region.newest = None
            result = op.call(*args, **kwargs)
            region.last = result if _compat.outside_custom_function() else None
            return result

        step = reason = None
        try:
            self._check(op, args, kwargs)
            step = self._plan_write(op, args, kwargs) if op.writes else self._plan(op, args, kwargs)
        except _Unrecordable as refusal:  # the op runs outside this handler, so that its errors are not chained
            reason = refusal.args[0]
        region.last = region.newest = None  # it must not add to the op's peak
        if reason is not None:
            return self._store(op, args, kwargs, reason)
        if op.is_simple:
            result = op.call(*args, **kwargs)
            region.newest = self._track(op, step, result)
        else:
            result = self._record(op, args, kwargs, step)
        region.last, self.results.is_unmarked = result, True
        return result

    def _check(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not op.is_aten and not any(options.trusts(op) for _, options in self.scopes):
            raise _Unrecordable(_ops.NOT_ATEN)
        if _compat.backward_id() != self._backward:
            raise _Unrecordable(IN_BACKWARD)
        if not _compat.outside_custom_function():
            trusted = any(options.trusts_running_function() for _, options in self.scopes)
            if not trusted or torch.is_inference_mode_enabled():
                raise _Unrecordable(IN_FUNCTION)
        elif not torch.is_grad_enabled() and _compat.in_inductor_code():
            raise _Unrecordable(IN_FUNCTION)
        if op.refusal is not None and not op.reshapes:
            raise _Unrecordable(op.refusal)
        if op.depends_on_device and (reason := op.refusal_for(args, kwargs)):
            raise _Unrecordable(reason)
        for options in self._keeping:
            if options.keeps(op, args, kwargs):
                raise _Unrecordable(KEPT)

    # ---- before the op runs: finding its sources ----

    def _plan(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], unread: Sequence[Any] = ()) -> Step | None:
        """The step for a call. None if it needs no tensor's value. `unread` has the places that need only memory."""
        if op.is_uninitialised or op.fill is not None:
            return None
        sources: list[Source] = []
        gapped, gapped_kwargs = [*args], {**kwargs}
        for index, argument in enumerate(args):
            if isinstance(argument, _HOLDS_TENSORS):
                gapped[index] = self._take(index, argument, sources, unread)
        for keyword, argument in kwargs.items():
            if isinstance(argument, _HOLDS_TENSORS):
                gapped_kwargs[keyword] = self._take(keyword, argument, sources, unread)
        return Step(op, gapped, gapped_kwargs, sources, _settings.current(op.uses_libraries), self._site)

    def _take(self, place: Any, argument: Any, sources: list[Source], unread: Sequence[Any]) -> Any:
        """Move the tensors of an argument to `sources`, and return what is left of it."""
        if type(argument) is list:
            return tuple(
                self._take((place, index), item, sources, ()) if isinstance(item, Tensor) else item
                for index, item in enumerate(argument)
            )
        if place in unread:
            sources.append((place, Scratch.like(argument), None))
            return None
        region = self.region
        storage = _tensors.storage_of(argument)
        if storage is None:
            raise _Unrecordable(NOT_PLAIN)
        buffer = BUFFERS.get(id(storage))
        if buffer is not None:
            if buffer is region.newest and argument is region.last and not _compat.version_of(argument):
                reason, geometry = None, None
            elif argument.is_nested or argument.is_inference():
                raise _Unrecordable(NOT_PLAIN)
            else:
                # Storing the results of earlier scopes bounds each replay to one scope.
                reason = buffer.doubt(argument, storage) if buffer.region is region else LATER_SCOPE
                geometry = _tensors.geometry_of(argument)
            if reason is None and (value := buffer.value) is not None:
                value.readers += 1
                sources.append((place, value, geometry))
                return None
            buffer.store(storage, reason or _tracking.CHANGED)
        sources.append((place, self._input(argument, storage), None))
        return None

    def _input(self, tensor: Tensor, storage: torch.UntypedStorage) -> Input:
        if tensor.is_nested:
            raise _Unrecordable(NOT_PLAIN)
        if id(storage) in self._gathered:
            raise _Unrecordable(GATHERED)
        region, geometry = self.region, _tensors.geometry_of(tensor)
        key = (id(storage), _compat.identity_of(_compat.root_of(tensor)), geometry)
        reference = region.inputs.get(key)
        held = None if reference is None else reference()
        if held is None or not held.still_is(tensor, storage):
            if not _tensors.is_ordinary(tensor) or tensor.is_inference() or _compat.is_lazy_zero(tensor):
                raise _Unrecordable(NOT_PLAIN)
            if held is not None:  # it still has to be found when inputs are loosened
                region.inputs[key, id(held)] = weakref.ref(held)
            held = Input(tensor, storage, geometry)
            region.inputs[key] = weakref.ref(held)
            if region.ledger is not None and _compat.saves_own_result(tensor):
                region.ledger.saved(storage)
        return held

    def _plan_write(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Step | None:
        written = op.written(args, kwargs)
        if op.is_batch_norm:
            step = self._plan(op, args, kwargs, op.writes if written else ())
            # In eval mode too, recipes get a copy of the statistics: a later update advances no version counter.
            statistics = [op.argument(position, args, kwargs) for position in op.writes]
            self._before_unrecorded_write(op, list(_ops.tensors_in(statistics)), _ops.SIDE_EFFECTS)
            return step
        (target,) = written
        storage = _tensors.storage_of(target)
        buffer = BUFFERS.get(id(storage))
        if storage is None or target.is_inference() or buffer is None or buffer.region is not self.region:
            raise _Unrecordable(LATER_SCOPE if buffer else _ops.SIDE_EFFECTS)
        key = op.place(op.writes[0], args)
        replaces = op.overwrites and _tensors.covers(target, storage) and not (target.is_conj() or target.is_neg())
        if replaces:  # a kernel that reads its own target sees what it has written so far
            replaces = sum(_tensors.storage_of(t) is storage for t in _ops.tensors_in([args, *kwargs.values()])) == 1
        if not (replaces and buffer.value is None) and (reason := buffer.doubt(target, storage)):
            raise _Unrecordable(reason)
        step = None if op.reshapes else self._plan(op, args, kwargs, (key,) if replaces else ())
        if buffer.stored is not None:  # another argument cast doubt on it
            raise _Unrecordable(_tracking.CHANGED)
        if buffer.witness is None:
            with _compat.unobserved():
                buffer.witness = _tensors.witness_of(target)
        elif not _tensors.share_counter(buffer.witness, target):
            raise _Unrecordable(_tracking.CHANGED)
        if step is not None:
            step.target = key
        return step

    # ---- running the op and tracking its results ----

    def _record(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], step: Step | None) -> Any:
        if op.writes and not op.is_batch_norm:
            return self._record_write(op, args, kwargs, step)
        draw = None
        if op.is_random and _random.draws(op, args, kwargs):
            result, draw = _random.run(op, args, kwargs)
            if draw is None:
                return self._note_stored(result, UNKNOWN_DRAW)
        else:
            result = op.call(*args, **kwargs)
        if op.fill is not None:
            step = self._fill_step(op, args, kwargs, result)
            if step is None:
                return self._note_stored(result, NOT_PLAIN)
        if step is not None:
            step.draw = draw
        if isinstance(result, Tensor):
            self._track(op, step, result)
        elif step is not None and isinstance(result, (tuple, list)):
            step.siblings = {}
            for position, output in enumerate(result[: op.droppable]):
                if isinstance(output, Tensor) and (buffer := self._track(op, step, output)) and buffer.value:
                    step.siblings[position] = weakref.ref(buffer.value)
            self._note_stored(result[op.droppable :], _ops.NOT_REPEATABLE)
        return result

    def _fill_step(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor) -> Step | None:
        storage = _tensors.storage_of(result)
        if storage is None or not _tensors.is_ordinary(result) or result.is_conj() or result.is_neg():
            return None
        fill, fill_args, fill_kwargs = op.as_fill(args, kwargs)
        target: Source = (0, Scratch.like(result), None)
        step = Step(fill, fill_args, fill_kwargs, [target], _settings.current(fill.uses_libraries), self._site)
        step.target = 0
        return step

    def _track(self, op: Op, step: Step | None, output: Tensor) -> Buffer | None:
        storage = _tensors.storage_of(output)
        if storage is None or id(storage) in BUFFERS:  # the latter is a view, whatever the schema says
            return None
        nbytes = storage.nbytes()
        ordinary = (op.is_simple and output.is_cpu) or _tensors.is_ordinary(output)
        if not ordinary or not 0 < output.nbytes == nbytes:
            self.region.note_stored(storage, NOT_PLAIN)
            return None
        if step is None:
            return self.region.track(storage, nbytes, None)
        for _, source, _ in step.sources or ():
            if type(source) is Input and source.storage() is storage:  # a view of an input
                return None
        value = Value(step)
        buffer = self.region.track(storage, nbytes, value)
        if op.makes_buffer or self.region.verify:
            self._watch(op, buffer, value, storage)
        return buffer

    def _record_write(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], step: Step | None) -> Any:
        (target,) = op.written(args, kwargs)
        storage, geometry = target.untyped_storage(), _tensors.geometry_of(target)
        buffer = BUFFERS[id(storage)]
        reason: str | None = _tracking.CHANGED  # stands if the op raises halfway
        try:
            if step is not None and op.is_random:
                result, step.draw = _random.run(op, args, kwargs)
                reason = UNKNOWN_DRAW if step.draw is None else None
            else:
                result, reason = op.call(*args, **kwargs), None
            if step is not None and geometry != _tensors.geometry_of(target):  # out= can resize
                reason = _ops.SIDE_EFFECTS
        finally:
            if reason is not None:
                buffer.store(storage, reason)
        if reason is None:
            buffer.version += 1  # as the counter will once the op returns
            if step is not None:
                buffer.value = value = Value(step)
                buffer.fingerprint, buffer.sealed = None, False
                self._watch(op, buffer, value, storage)
        return result

    def _watch(self, op: Op, buffer: Buffer, value: Value, storage: torch.UntypedStorage) -> None:
        if self.region.verify:
            value.checksum = _tensors.checksum(storage), caller_location("torch")
        elif op.makes_buffer:
            buffer.seal(storage)

    # ---- ops that are not recorded ----

    def _store(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], reason: str) -> Any:
        if op.writes:
            self._before_unrecorded_write(op, op.written(args, kwargs), reason)
            return op.call(*args, **kwargs)
        return self._note_stored(op.call(*args, **kwargs), reason)

    def _before_unrecorded_write(self, op: Op, written: list[Tensor], reason: str) -> None:
        with _compat.no_torch_function():
            storages = [part.untyped_storage() for tensor in written for part in _compat.dense_parts(tensor)]
        for storage in storages:
            if (buffer := BUFFERS.get(id(storage))) is not None:
                buffer.store(storage, reason)
            if op.gathers:
                self._gathered.add(id(storage))
            else:
                _inputs.before_write(storage)

    def _note_stored(self, result: Any, reason: str) -> Any:
        if self.region.ledger is not None:
            for output in _ops.tensors_in(result):
                if (storage := _tensors.storage_of(output)) is not None:
                    self.region.note_stored(storage, reason)
        return result
