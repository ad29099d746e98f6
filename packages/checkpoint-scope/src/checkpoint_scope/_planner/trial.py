"""Running the user's step, with some rules installed for that one run."""

import contextlib
import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _compiled
from .._calls import RuleForCall, close_abandoned
from .._engine.observer import Observer
from .._engine.tracker import this_thread
from .._errors import Site
from .._rerun import Watcher
from .._snapshot import Snapshot
from .._torch import profiler
from . import libraries
from .allocator import Allocator
from .anchors import Anchors
from .blocks import Block
from .digest import digest
from .gradients import Gradients
from .guard import BackwardReached, Facts, Guard
from .hooks import install
from .meter import Meter, Recording, TensorMeter
from .records import Trace
from .rule import WHOLE, Rule
from .segments import Layout
from .splitter import Cuts, Splitter
from .state import State, changes_parameters
from .survey import Survey
from .trace import Tracer

#: A trace is repeated this often at most, if it shows further ops that cannot be recomputed.
_RETRACES = 2


class Peak(NamedTuple):
    """A measured peak, and the highest that measuring the same plan again can give."""

    bytes: int
    at_most: int

    @classmethod
    def of(cls, recording: Recording) -> "Peak":
        return cls(recording.peak, recording.highest_repeat())


class _Lessons(Observer):
    """Collects the ops that no plan may recompute, because something changes their input or result before backward."""

    def __init__(self) -> None:
        #: For each scope's name, those ops as pairs of name and occurrence.
        self.kept: dict[str | None, set[tuple[str, int]]] = defaultdict(set)

    def must_store(self, site: Site, name: str, occurrence: int) -> bool:
        self.kept[site.name].add((name, occurrence))
        return True

    def count(self) -> int:
        return sum(map(len, self.kept.values()))


class _FlopCounter(Watcher):
    """Notes the FLOPs of one call of a compiled block."""

    def __init__(self, facts: Facts, flops: dict[str, int], block: str) -> None:
        self._facts, self._before, self._flops, self._block = facts, facts.forward_flops, flops, block

    def returned(self) -> None:
        self._flops[self._block] = self._facts.forward_flops - self._before


class Trials:
    """Runs the trials of one call of `fit`. Always call `close` at the end: it undoes all that the trials did.

    Args:
        roots: As for `State`.
    """

    def __init__(self, model: nn.Module, step: Callable[[], object], location: str, roots: Iterable[object]) -> None:
        self._model, self._step, self._location = model, step, location
        self.state = State(model, step, roots)
        self.gradients = Gradients(self.state)
        self.facts = Facts(devices={parameter.device for parameter in model.parameters() if not parameter.is_meta})
        self.allocator = Allocator((), ())
        #: True in a distributed job. Each step then takes part in collectives, so all ranks must run the same number of
        #: trials, whatever each rank finds.
        self.in_lockstep = torch.distributed.is_available() and torch.distributed.is_initialized()
        #: False if another profiler is on, so that the workspace of kernels cannot be measured.
        self.sees_workspace = profiler.is_available()
        #: The parameters whose gradients are freed before each trial.
        self.without_gradients: Sequence[Tensor] = ()
        self.steps_per_trial = 1
        #: Whether a survey has shown that the step calls the model's parts, and not the model.
        self.bypasses_model = False
        #: Why scopes could do nothing, if some could not.
        self.idle: str | None = None
        #: The names of the blocks that the step called.
        self.called: set[str] = set()
        #: The bytes that the model's first step allocates and never frees, such as caches. `trace` sets this.
        self.kept_from_first_step = 0
        self._made_in_first_step: dict[int, UntypedStorage] | None = None
        #: Whether the first step may allocate other memory than later ones, as when it initialises a codebook.
        self._first_step_may_differ = False
        self._lessons = _Lessons()
        self._compiled_flops: dict[str, int] = {}
        #: The ids of the optimizers that the step runs before its last backward pass, as a GAN's does for its critic.
        self._own_optimizers: set[int] = set()
        self._collector_was_on = gc.isenabled()
        #: The cleanup functions of the running trial. Each is added before the action that it undoes, and is safe to
        #: run twice, so that Ctrl-C can come at any point.
        self._undo: list[Callable[[], object]] = []

    def begin(self) -> None:
        gc.disable()  # so that memory is freed at the same moments in every run
        _compiled.set_planning(True)

    def survey(self, blocks: Sequence[Block]) -> Survey:
        survey = Survey()
        guard = Guard(self._model, self.state, self.gradients, Facts(), forward_only=True)
        with contextlib.suppress(BackwardReached):
            self._run({block.name: partial(survey.begin_call, block.name) for block in blocks}, guard, [survey])
        self._end_trial()
        self._lessons.kept.clear()  # they number ops by the survey's scopes, which later trials do not have
        self.state.rewind()
        self.called.update(survey.calls)
        self.bypasses_model = "" not in survey.calls
        return survey

    def warm_up(self, layout: Layout) -> None:
        """Check the step, and let it allocate what only a first step does, such as workspaces and caches."""
        guard = Guard(self._model, self.state, self.gradients, self.facts)
        self.facts.forward_flops = 0
        self._run_recomputing(layout, guard)
        if not self.facts.saw_backward:
            raise ValueError(
                "the step ran no backward pass. It must run forward and backward, "
                "as in: step = lambda: model(batch).loss.backward()"
            )
        self._made_in_first_step = self.state.new_storages()
        # Measuring a first step again means restoring the state. On one rank alone, that could change which collectives
        # the rank runs, so distributed jobs never do it.
        self._first_step_may_differ = self.state.is_changed() and not self.in_lockstep
        self.allocator = Allocator(self.facts.devices, (size for _, size in self.facts.results))

    def trace(self, layout: Layout) -> tuple[Trace, Peak, dict[str, Rule], Anchors]:
        """Measure a run with everything recomputed. The returned rules are the plan that would repeat this run."""
        for _ in range(1 if self.in_lockstep else 1 + _RETRACES):
            lessons, meter = self._lessons.count(), self._meter()
            tracer = Tracer(meter, self._compiled_flops)
            survey = self._run_recomputing(layout, meter, tracer)
            if self._lessons.count() == lessons:
                break
        if (made := self._made_in_first_step) is not None:
            kept = (storage for key, storage in self.state.new_storages().items() if key in made)
            self.kept_from_first_step, self._made_in_first_step = self.allocator.bytes_of(kept), None
        self.idle, recording = tracer.idle, meter.recording()
        if not recording.allocations and self.allocator.device_type != "cpu":
            raise self.allocator.unmeasurable()
        self.called |= {call.block for call in tracer.calls} | {rerun.block for rerun in tracer.reruns}
        return digest(tracer, recording), Peak.of(recording), tracer.rules(), Anchors(survey)

    def allowed(self, rules: Mapping[str, Rule]) -> dict[str, Rule]:
        """These rules, changed to keep the ops that trials have found cannot be recomputed."""
        return {block: rule.keeping(self._kept_in(block)) for block, rule in rules.items()}

    def measure(self, rules: Mapping[str, Rule]) -> Peak:
        """Measure the peak of the step under these rules.

        If the model's first step may differ from later ones, both are measured and the higher peak counts. What the
        first step allocates and never frees is left out.
        """
        later = self._metered(rules)
        if not self._first_step_may_differ:
            return Peak.of(later)
        self.state.rewind()
        first = self._metered(rules)
        self._first_step_may_differ = [each.size for each in first.allocations] != [a.size for a in later.allocations]
        return Peak(*map(max, Peak.of(later), (each - self.kept_from_first_step for each in Peak.of(first))))

    def measure_other(self, work: Callable[[], object]) -> Recording:
        """Run another part of training, such as the optimizer's update."""
        meter, guard = self._meter(), Guard(self._model, self.state, self.gradients, Facts())
        self._undo += [meter.stop, guard.stop]
        meter.start()
        guard.start()
        work()
        self._end_trial()
        return meter.recording()

    def close(self) -> None:
        """Undo all that the trials did. Can be called again if it was interrupted."""
        self._end_trial()
        self.gradients.restore()
        self.state.restore()
        _compiled.set_planning(False)
        if self._collector_was_on:
            gc.enable()

    def _kept_in(self, block: str) -> set[tuple[str, int]]:
        return self._lessons.kept[block or type(self._model).__name__]

    def _meter(self) -> Meter:
        return (Meter if self.sees_workspace else TensorMeter)(self.allocator)

    def _metered(self, rules: Mapping[str, Rule]) -> Recording:
        meter = self._meter()
        self._run(rules, meter)
        return meter.recording()

    def _run_recomputing(self, layout: Layout, watcher: Guard | Meter, tracer: Tracer | None = None) -> Survey:
        """Run with all blocks recomputed, in the layout's segments. The survey is empty unless blocks are nested."""
        cuts, splitter, survey = Cuts(layout.kept, tracer), Splitter(layout.blocks, tracer), Survey()

        def begin_call(block: Block, is_inner: bool) -> Any:
            name = block.name
            if _is_compiled(block):
                return tracer.begin_rerun(name) if tracer else _FlopCounter(self.facts, self._compiled_flops, name)
            asked = [WHOLE.keeping(self._kept_in(name))(), cuts.begin_call(name)]
            asked += [tracer.begin_call(name)] if tracer and not is_inner else []
            asked += [survey.begin_call(name)] if layout.inner else []
            return lambda op: False not in [recomputes(op) for recomputes in asked]  # call all: each counts the ops

        for joint in splitter.joints:
            self._undo.append(joint.register_forward_pre_hook(splitter.at_joint).remove)
        needed = ((splitter, splitter.joints), (tracer, tracer), (survey, layout.inner), (cuts, layout.kept))
        rules = {block.name: partial(begin_call, block, False) for block in layout.blocks}
        rules |= {block.name: partial(begin_call, block, True) for block in layout.inner}
        self._run(rules, watcher, [observer for observer, is_needed in needed if observer and is_needed], tracer)
        return survey

    def _run(
        self,
        rules: Mapping[str, RuleForCall],
        watcher: Guard | Meter,
        observers: Sequence[Observer] = (),
        tracer: Tracer | None = None,
    ) -> None:
        undo, guard = self._undo, watcher if isinstance(watcher, Guard) else None
        self.gradients.free(self.without_gradients)
        self.state.rewind_generators()  # every trial then drops out the same units and picks the same experts
        for holder, chance in libraries.layer_drop(self._model):  # the plan must hold for a step that skips no layer
            undo.append(partial(setattr, holder, "layerdrop", chance))
            holder.layerdrop = 0.0
        undo.append(partial(_compiled.leave, self._model))
        undo.append(install(self._model, rules, self._location, fit_whole=True).remove)
        undo.append(register_optimizer_step_pre_hook(partial(self._before_update, guard)).remove)
        observing = contextlib.ExitStack()
        undo.append(observing.close)
        for observer in (*observers, self._lessons) if rules else ():
            observing.enter_context(this_thread().observing(observer))
        undo.append(watcher.stop)
        if tracer is not None:
            undo.append(tracer.finish)
        undo.append(close_abandoned)
        watcher.start()
        for _ in range(self.steps_per_trial):
            self._step()
        self._end_trial()
        if guard is not None and (update := guard.update_after_backward()):
            raise changes_parameters(update)
        self.state.check_parameters()

    def _before_update(self, guard: Guard | None, optimizer: Optimizer, *_: object) -> None:
        updated = set(map(id, parameters_of([optimizer])))
        if any(id(parameter) in updated for parameter in self.state.parameters.values()):
            how = f"it calls {type(optimizer).__name__}.step()"
            if guard is not None:
                guard.note_update(how)
                self._own_optimizers.add(id(optimizer))
            elif id(optimizer) not in self._own_optimizers:
                raise changes_parameters(how)
        self.state.protect(Snapshot([optimizer]).tensors)  # a fused kernel may write them by pointer

    def _end_trial(self) -> None:
        while self._undo:
            self._undo[-1]()
            self._undo.pop()
        if not gc.isenabled():
            gc.collect(0)  # with the collector off, all of the trial's garbage is in the youngest generation


def parameters_of(optimizers: Iterable[Optimizer]) -> Iterator[Tensor]:
    return (parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"])


def _is_compiled(block: Block) -> bool:
    return _compiled.is_compiled(block.module)
