"""Recording the ATen ops of an open scope. If an op may not be safe to repeat, its results are left to be stored.

Each recorded call is a `Value`, and the calls that recompute a tensor are its *recipe*. A *region* is one run of an
outermost scope.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, is_grad_enabled

from .. import _hashes, _ops, _reasons, _tensors
from .._errors import Site
from .._graph import inputs, rng
from .._graph.inputs import Input
from .._graph.recipes import Value
from .._history import Run
from .._ops import Op
from .._options import Options, caller_location
from .._tensors import is_ordinary, storage_of
from .._torch.autograd import backward_id, only_in_own_function, outside_custom_function
from .._torch.dispatch import any_autocast_enabled
from .._torch.dynamo import hidden_from_dynamo, in_inductor_code
from .._torch.modes import DispatchMode
from .._torch.tensors import root_of
from . import casts, masks
from .buffers import Buffer, find
from .observer import Call, Observer
from .region import Region
from .sources import Unrecordable, ValueMaker, scratch_for

_NO_KEYWORDS: dict[str, Any] = {}
_known_op = _ops.KNOWN.get


class OpenScope:
    """One scope that is currently open in a thread. `open_scope` documents the arguments."""

    def __init__(self, owner: weakref.ref[Any], options: Options, recompute: Callable[[Op], bool] | None) -> None:
        self.owner, self.options, self.recompute = owner, options, recompute
        #: Counts the ops that run in this scope. None unless `Recorder.set_scopes` has chosen this scope to count them.
        self.run: Run | None = None


def _reads(value: Value, storage: UntypedStorage) -> bool:
    return any(type(source) is Input and source.storage() is storage for _, source, _ in value.sources or ())


def _must_store(observers: list[Observer], site: Site, name: str, occurrence: int) -> bool:
    return True in [observer.must_store(site, name, occurrence) for observer in observers]


class Recorder(DispatchMode):
    """The dispatch mode that records ops while an outermost scope is open. Scopes nested in it use the same mode."""

    def __init__(self, region: Region) -> None:
        super().__init__()
        self.region = region
        #: The open scopes, outermost first. Change them through `set_scopes`.
        self.scopes: tuple[OpenScope, ...] = ()
        self._values = ValueMaker(region)
        self._results = casts.Results(region.buffers)
        self._backward = backward_id()
        self._plans: list[Callable[[Op], bool]] = []
        self._keeping: list[Options] = []
        self._may_keep = False
        #: Numbers each op by how many of the same name came before it. This `Run` belongs to the innermost scope that
        #: was opened by a plan from `fit` (its `recompute` is set), or else to the outermost scope.
        self._run: Run

    def set_scopes(self, scopes: tuple[OpenScope, ...]) -> None:
        self._plans = [scope.recompute for scope in scopes if scope.recompute is not None]
        self._keeping = [scope.options for scope in scopes if scope.options.keeps_some]
        self._may_keep = bool(self._plans or self._keeping)
        if scopes:
            counting = next((scope for scope in reversed(scopes) if scope.recompute is not None), scopes[0])
            if counting.run is None:
                tell = partial(_must_store, self.region.observers)
                counting.run = Run(counting.options.history, counting.options.site, tell)
            self._run, self._values.to_copy = counting.run, ()
            self._values.site = scopes[-1].options.site
            self.region.verify |= scopes[-1].options.verify
            self.region.buffers.is_careful |= self.region.verify
            if any_autocast_enabled():
                self._results.watch_all()
            if self.region.verify or counting.options.history.has_casts:
                self._results.mark_all()
        self.scopes = scopes

    def can_stop(self) -> bool:
        """Return whether this mode can be removed now. If it is removed in an op or in backward, torch restores it."""
        return self.is_on() and backward_id() == self._backward

    def finish(self) -> list[Any]:
        """Stop recording, and return the autograd nodes of results that outlive the scope. Safe to call twice."""
        self.stop()
        region = self.region
        self._results.note_last(region.latest_result)
        region.latest_result = region.latest_buffer = None
        return self._results.mark_survivors()

    @hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        op = _known_op(id(func)) or _ops.describe(func)
        region, results = self.region, self._results
        if op.obeys_autocast:
            op = op.under_autocast(kwargs or {})
        if region.paused:
            region.buffers.may_have_function_views |= op.is_inert and not is_grad_enabled()
            return op.call(*args, **(kwargs or {}))
        if results.is_looking:
            results.look_at(region.latest_result, args)
        if op.is_inert:
            region.latest_buffer, results.is_unmarked = None, False
            if op.detaches:
                region.buffers.stop_putting_off_witnesses()
                _note_detached(args[0])
            result = op.call(*args, **kwargs) if kwargs else op.call(*args)
            if is_grad_enabled():
                region.latest_result = result
            else:
                region.buffers.may_have_function_views = True
                region.latest_result = result if outside_custom_function() else None
            return result

        kwargs = kwargs or _NO_KEYWORDS
        if op.writes:
            region.buffers.take_witnesses()
        value, reason = None, self._why_unrecorded(op, args, kwargs)
        if reason is None:
            try:
                value = self._values.for_call(op, args, kwargs) if op.is_simple else self._value_for(op, args, kwargs)
            # Only note the reason here. If the op ran inside this handler, its own errors would be chained to
            # `refusal`.
            except Unrecordable as refusal:
                reason = refusal.args[0]
        # Release the previous op's result before this op runs, so that we do not raise the peak memory.
        region.latest_result = region.latest_buffer = None
        results.is_unmarked = reason is None
        if reason is not None:
            result = self._run_unrecorded(op, args, kwargs, reason)
        elif op.is_simple:
            region.latest_result = result = op.call(*args, **kwargs) if kwargs else op.call(*args)
            buffer = self._track(op, value, result)
            if not region.buffers.is_careful:
                region.latest_buffer = buffer
        else:
            region.latest_result = result = self._record(op, args, kwargs, value)
        for observer in region.observers:
            observer.op_ran(Call(region.site, op, args, kwargs, result, reason))
        return result

    # ---- before the op runs ----

    def _why_unrecorded(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        if not op.is_aten and not self._trusts(op):
            return _reasons.NOT_ATEN
        if backward_id() != self._backward:
            return _reasons.IN_BACKWARD
        if not outside_custom_function():
            if not self._trusts_running_function(op) or torch.is_inference_mode_enabled():
                return _reasons.IN_FUNCTION
        elif not is_grad_enabled() and in_inductor_code():
            return _reasons.IN_FUNCTION
        if op.refusal is not None and not op.reshapes:
            return op.refusal
        if op.depends_on_device and (reason := _ops.refusal_on_device(op, args, kwargs)):
            return reason
        run, name = self._run, op.name
        counts = run.counts
        occurrence = counts.get(name, 0)
        counts[name] = occurrence + 1
        if self._may_keep and self._keeps(op, args, kwargs):
            return _reasons.KEPT
        history = run.history
        if occurrence >= history.familiar.get(name, 0) and history.begin_careful_op(run, name, occurrence + 1):
            self.region.buffers.is_careful = True
            self._results.mark_all()
        self._values.turn = run, name, occurrence
        if history.copied:
            self._values.to_copy = history.copied.get((name, occurrence), ())
        return _reasons.CHANGED_BEFORE if history.stored and (name, occurrence) in history.stored else None

    # The next three methods are apart from `_why_unrecorded` because their comprehensions would slow each call of it.

    def _trusts(self, op: Op) -> bool:
        return any(scope.options.trusts(op) for scope in self.scopes)

    def _trusts_running_function(self, op: Op) -> bool:
        is_listed = any(scope.options.trusts_running_function() for scope in self.scopes)
        return is_listed or (not op.is_aten and only_in_own_function())

    def _keeps(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Return whether a plan from `fit`, or the option `keep`, asks for the results of this call to be stored."""
        # Build a list instead of stopping at the first False: each `recompute` function must see every op, to count it.
        if False in [bool(recompute(op)) for recompute in self._plans]:
            return True
        return bool(self._keeping) and any(options.keeps(op, args, kwargs) for options in self._keeping)

    def _value_for(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Value | None:
        """Return the `Value` that records a call of an op for which `Op.is_simple` is False.

        Return None if the op reads no tensor's data, like `empty_like` and `zeros_like`, or changes only a tensor's
        shape, like `t_`.
        """
        if op.is_batch_norm:
            statistics = {op.place(position, args): op.argument(position, args, kwargs) for position in op.writes}
            value = self._values.for_call(op, args, kwargs, scratch_for(statistics) if op.written(args, kwargs) else {})
            # Make recorded ops use a copy of the running statistics, even in eval mode. A later update of the
            # statistics advances no version counter, so we could not detect it.
            self._before_unrecorded_write(op, list(_ops.tensors_in([*statistics.values()])), _reasons.SIDE_EFFECTS)
            return value
        if op.workspace is not None:
            return self._values.for_call(op.with_gradients, args, kwargs)
        if op.writes:
            return self._values.for_write(op, args, kwargs)
        return None if op.is_uninitialised or op.fill is not None else self._values.for_call(op, args, kwargs)

    # ---- running the op and tracking its results ----

    def _record(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], value: Value | None) -> Any:
        if op.writes and not op.is_batch_norm:
            return self._record_write(op, args, kwargs, value)
        draw = None
        if op.is_random and rng.draws(op, args, kwargs):
            result, draw = rng.run(op, args, kwargs)
            if draw is None:
                return self._note_stored(result, _reasons.UNKNOWN_DRAW)
        else:
            result = op.call(*args, **kwargs)
        if op.fill is not None:
            value = self._values.for_fill(op, args, kwargs, result)
            if value is None:
                return self._note_stored(result, _reasons.NOT_PLAIN)
        if value is not None:
            value.draw = draw
        if isinstance(result, Tensor):
            self._track(op, value, result)
        elif value is not None and isinstance(result, (tuple, list)):
            value.parts = {}
            for position, output in enumerate(result[: op.droppable]):
                if isinstance(output, Tensor):
                    self._track(op, value, output, position)
            self._note_stored(result[op.droppable :], _reasons.NOT_REPEATABLE)
        return result

    def _track(self, op: Op, value: Value | None, output: Tensor, position: int | None = None) -> Buffer | None:
        """Start tracking `output`, which `value` recomputes. Return its `Buffer`, or None if it cannot be tracked.

        If `value` is None, the memory is tracked as uninitialised. `position` is given for one of several results.
        """
        storage, region = storage_of(output), self.region
        key, table = id(storage), region.buffers
        # If the storage is tracked already, the op returned a view, even if its schema does not say so.
        if storage is None or find(key) is not None:
            return None
        nbytes = storage.nbytes()
        if not nbytes or not ((op.is_simple and output.is_cpu) or is_ordinary(output)) or output.nbytes != nbytes:
            table.note_stored(storage, _reasons.NOT_PLAIN)
            return None
        if value is None:
            return table.track(storage, nbytes, None)
        if key in region.input_storages and _reads(value, storage):  # the op returned a view of an input
            return None
        if position is not None:
            value = value.add_part(position)
        buffer = table.track(storage, nbytes, value)
        if position is not None and position == op.workspace:
            buffer.hashed = 0
        elif op.prepares_memory or table.is_careful:
            self._hash(op, buffer, value, storage)
        return buffer

    def _record_write(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], value: Value | None) -> Any:
        (target,) = op.written(args, kwargs)
        storage, geometry = target.untyped_storage(), _tensors.geometry_of(target)
        buffer = find(id(storage))
        assert buffer is not None
        counter = buffer.before_write(target)
        try:
            reason = None
            if value is not None and op.is_random:
                result, value.draw = rng.run(op, args, kwargs)
                reason = _reasons.UNKNOWN_DRAW if value.draw is None else None
            else:
                result = op.call(*args, **kwargs)
            if value is not None and geometry != _tensors.geometry_of(target):  # an op with out= can resize its target
                reason = _reasons.SIDE_EFFECTS
            if reason is not None:
                buffer.store(storage, reason)
            elif value is None:
                buffer.note_write(counter, None, storage)
            else:
                if op.name == "bernoulli_" and any(options.keeps_expensive for options in self._keeping):
                    value = masks.from_bits(value, target, storage, self.region)
                value.nbytes, gaps = buffer.nbytes, buffer.gaps
                if gaps is None or gaps.closed_by(value, args, target):
                    buffer.note_write(counter, value, storage)
                    self._hash(op, buffer, value, storage)
                else:
                    buffer.note_write(counter, None, storage)
        except BaseException:  # the op may have written part of the tensor before it failed
            buffer.store(storage, _reasons.CHANGED)
            raise
        return result

    def _hash(self, op: Op, buffer: Buffer, value: Value, storage: UntypedStorage) -> None:
        """Hash a new result at once if it must be checked early. Others are hashed only when autograd saves them."""
        if self.region.verify:
            value.checksum = _hashes.checksum(storage), caller_location("torch")
        if op.prepares_memory or self.region.buffers.is_careful:
            buffer.seal(storage)

    # ---- ops that are not recorded ----

    def _run_unrecorded(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], reason: str) -> Any:
        if op.writes:
            self._before_unrecorded_write(op, op.written(args, kwargs), reason)
            return op.call(*args, **kwargs)
        return self._note_stored(op.call(*args, **kwargs), reason)

    def _before_unrecorded_write(self, op: Op, written: list[Tensor], reason: str) -> None:
        """Prepare for an op that will write the tensors in `written` and will not be repeated in backward.

        Those tensors can no longer be recomputed, so they are stored. Recorded ops that read them get a copy of the old
        contents.
        """
        for storage in [storage for tensor in written for storage in _tensors.storages_of(tensor)]:
            if (buffer := find(id(storage))) is not None:
                buffer.store(storage, reason)
            if op.gathers:
                self._values.gathered.add(id(storage))
            else:
                inputs.before_write(storage)

    def _note_stored(self, result: Any, reason: str) -> Any:
        # Remember the results of `keep=`, so that pins.py can check whether they are worth keeping. A plan from `fit`
        # needs no such check, because the planner has already counted their memory.
        may_pin = reason is _reasons.KEPT and not self._plans
        if may_pin or self.region.observers:
            for output in _ops.tensors_in(result):
                if (storage := storage_of(output)) is not None:
                    if may_pin:
                        self.region.kept[id(storage)] = weakref.ref(storage)
                    self.region.buffers.note_stored(storage, reason)
        return result


def _note_detached(tensor: Tensor) -> None:
    """Remember that the program detached `tensor`, so that we can watch `tensor` for changes after the scope.

    Autograd may save only the detached alias, as compiled code does on old torch, while the program keeps `tensor`.
    """
    buffer = find(id(_tensors.storage_of(tensor)))
    if buffer is not None and buffer.detached_from is None:
        buffer.detached_from = weakref.ref(root_of(tensor))
