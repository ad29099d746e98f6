"""Running the user's training step for `fit`. Each run is called a *trial*, and has its own temporary hooks."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _compiled
from .._calls import RuleForCall, close_abandoned
from .._engine.observer import BackwardReached, Observer
from .._engine.tracker import this_thread
from .._snapshot import Snapshot
from .._torch import profiler
from . import leftovers, libraries
from .allocator import Allocator
from .anchors import Anchors
from .blocks import Block
from .digest import digest
from .gradients import Gradients
from .guard import Facts, Guard
from .hooks import install
from .layouts import Layout
from .lessons import CallFollower, Lessons
from .meter import Meter, Recording, TensorMeter
from .named_state import NamedState
from .records import Trace
from .rule import COMPILED, SECOND_CALL, WHOLE, Rule, called_again
from .side_effects import SideEffectCheck
from .splitter import Cuts, Splitter
from .state import State, changes_parameters
from .survey import Survey
from .trace import Tracer

#: The maximum number of times that `Trials.trace` records the step again. It does so when a run reveals further ops
#: that cannot be recomputed.
_RETRACES = 2


class Peak(NamedTuple):
    """A measured peak (`bytes`), and the highest value that measuring the same plan again can give (`at_most`)."""

    bytes: int
    at_most: int

    @classmethod
    def of(cls, recording: Recording) -> "Peak":
        return cls(recording.peak, recording.highest_repeat())


class Trials:
    """Runs the user's training step as often as one call of `fit` needs.

    Always call `close` at the end. It undoes the side effects of those runs.

    Args:
        roots: Further objects to restore, besides all modules, optimizers, schedulers and gradient scalers.
    """

    def __init__(self, model: nn.Module, step: Callable[[], object], location: str, roots: Iterable[object]) -> None:
        self._model, self._step, self._location = model, step, location
        self.state = State(model, step, roots)
        self.gradients = Gradients(self.state)
        self.facts = Facts(devices={parameter.device for parameter in model.parameters() if not parameter.is_meta})
        self.allocator = Allocator((), ())
        #: True in a distributed job. The step then calls collectives, so all ranks must run it the same number of
        #: times, even a rank that has already found its plan.
        self.in_lockstep = torch.distributed.is_available() and torch.distributed.is_initialized()
        #: False if the user has another torch profiler running. The scratch memory that kernels allocate internally
        #: cannot be measured then.
        self.sees_workspace = profiler.is_available()
        #: The parameters whose `.grad` is set to None before each run of the step.
        self.without_gradients: Sequence[Tensor] = ()
        self.steps_per_trial = 1
        #: True if `survey` found that the step calls submodules directly, and never the model itself.
        self.bypasses_model = False
        #: If some scope was inactive and so recomputed nothing, this is the reason, as text for the error message.
        self.idle: str | None = None
        #: If recomputing layers by a second call proved unsafe, this is the reason, as text for the error message.
        self.no_second_calls: str | None = None
        #: The names of the submodules with a scope that the step called.
        self.called: set[str] = set()
        #: The bytes that the model's first step allocates and never frees, such as caches. The method `trace` sets
        #: this.
        self.kept_from_first_step = 0
        self._made_in_first_step: dict[int, UntypedStorage] | None = None
        #: True if the model's first step may allocate differently from later steps, as when it initialises a codebook.
        self._first_step_may_differ = False
        self._lessons = Lessons()
        #: The forward FLOPs of each submodule that is recomputed by a second call, by its name.
        self._call_flops: dict[str, int] = {}
        #: The ids of the optimizers that the step runs before its last backward pass, as a GAN's does for its critic.
        self._own_optimizers: set[int] = set()
        #: If the latest run of the step was aborted, these are the tensors with a graph that it made.
        self._leftovers: list[weakref.ref[Tensor]] = []
        self._collector_was_on = gc.isenabled()
        #: The cleanup functions for the current run of the step. Each is added before the action that it undoes, and is
        #: safe to call twice, so cleanup works wherever Ctrl-C interrupts.
        self._undo: list[Callable[[], object]] = []

    def begin(self) -> None:
        gc.disable()  # the cycle collector would free tensors at different times in each run
        _compiled.set_planning(True)

    def survey(self, blocks: Sequence[Block]) -> Survey:
        survey = Survey(needs_backward=False)
        guard = Guard(self._model, self.state, self.gradients, Facts(), forward_only=True)
        with contextlib.suppress(BackwardReached):
            self._run({block.name: partial(survey.begin_call, block.name) for block in blocks}, set(), guard, [survey])
        self._end_trial()
        # These ops were counted within this run's scopes. Later runs have other scopes, so the counts would be wrong
        # there.
        self._lessons.kept.clear()
        self.state.rewind()
        self.called.update(survey.calls)
        self.bypasses_model = "" not in survey.calls
        return survey

    def warm_up(self, layout: Layout) -> None:
        """Run the step once without measuring it, and check that it has a backward pass.

        This run also gets one-time allocations out of the way, such as library workspaces and caches. It raises an
        error if a submodule in `layout.called_again` is unsafe to call a second time.
        """
        guard = Guard(self._model, self.state, self.gradients, self.facts)
        self.facts.forward_flops = 0
        self._run_recomputing(layout, guard)
        self.facts.forward_flops //= self.steps_per_trial
        if not self.facts.saw_backward:
            raise ValueError(
                "the step ran no backward pass. It must run forward and backward, "
                "as in: step = lambda: model(batch).loss.backward()"
            )
        self._made_in_first_step = self.state.new_storages()
        # To measure the first step separately, `measure` has to restore the model's state. If only some ranks did that,
        # they might call different collectives from the others. So distributed jobs never do it.
        self._first_step_may_differ = self.state.is_changed() and not self.in_lockstep
        self.allocator = Allocator(self.facts.devices, (size for _, size in self.facts.results))

    def trace(self, layout: Layout) -> tuple[Trace, Peak, dict[str, Rule], Anchors]:
        """Run the step under the profiler with every op recomputed, and record its ops and allocations.

        Return the record, the measured peak, the rules that would reproduce this run, and the mapping from the ops of
        outer modules to the layers within them.
        """
        for _ in range(1 if self.in_lockstep else 1 + _RETRACES):
            lessons, meter = self._lessons.count(), self._meter()
            tracer = Tracer(meter, self._call_flops)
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
        """Return `rules`, changed to store the result of each op that an earlier run showed cannot be recomputed."""
        return {block: rule.keeping(self._kept_in(block)) for block, rule in rules.items()}

    def measure(self, rules: Mapping[str, Rule]) -> Peak:
        """Run the step with `rules` installed on the named submodules, and return its peak memory.

        If the model's first step may differ from later steps, both are measured and the higher peak counts. Memory that
        the first step allocates and never frees is left out.
        """
        later = self._metered(rules)
        if not self._first_step_may_differ:
            return Peak.of(later)
        self.state.rewind()
        first = self._metered(rules)
        self._first_step_may_differ = [each.size for each in first.allocations] != [a.size for a in later.allocations]
        return Peak(*map(max, Peak.of(later), (each - self.kept_from_first_step for each in Peak.of(first))))

    def measure_other(self, work: Callable[[], object]) -> Recording:
        """Call `work`, a part of training other than the step, such as the optimizer's update.

        Return its allocations.
        """
        meter, guard = self._meter(), Guard(self._model, self.state, self.gradients, Facts())
        self._undo += [meter.stop, guard.stop]
        meter.start()
        guard.start()
        work()
        self._end_trial()
        return meter.recording()

    def close(self) -> None:
        """Undo the side effects of all runs of the step. It is safe to call this again after an interruption."""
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
        self._run(rules, called_again(rules), meter)
        return meter.recording()

    def _run_recomputing(self, layout: Layout, watcher: Guard | Meter, tracer: Tracer | None = None) -> Survey:
        """Run the step with every op of `layout.blocks` recomputed, in the segments that `layout` defines.

        Return a `Survey` of the ops. It is filled only if `layout` has scopes within scopes (`layout.inner`).
        """
        cuts, splitter, survey = Cuts(layout.kept, tracer), Splitter(layout.blocks, tracer), Survey()
        named = NamedState()

        def begin_call(block: Block, is_inner: bool) -> Any:
            name = block.name
            if name in layout.called_again:
                if tracer is not None:
                    return tracer.begin_rerun(name, SECOND_CALL)
                return SideEffectCheck(self.facts, self._call_flops, name, self.state, named)
            if _compiled.is_compiled(block.module):
                return (
                    tracer.begin_rerun(name, COMPILED) if tracer else CallFollower(self.facts, self._call_flops, name)
                )
            asked = [WHOLE.keeping(self._kept_in(name))(), cuts.begin_call(name)]
            asked += [tracer.begin_call(name)] if tracer and not is_inner else []
            asked += [survey.begin_call(name)] if layout.inner else []
            # Do not short-circuit: each function in `asked` counts the ops, so it must see every op.
            return lambda op: False not in [recomputes(op) for recomputes in asked]

        for joint in splitter.joints:
            self._undo.append(joint.register_forward_pre_hook(splitter.at_joint).remove)
        needed = ((splitter, splitter.joints), (tracer, tracer), (survey, layout.inner), (cuts, layout.kept))
        rules = {block.name: partial(begin_call, block, False) for block in layout.blocks}
        rules |= {block.name: partial(begin_call, block, True) for block in layout.inner}
        observers = [observer for observer, is_needed in needed if observer and is_needed]
        self._run(rules, layout.called_again, watcher, observers, tracer)
        return survey

    def _run(
        self,
        rules: Mapping[str, RuleForCall],
        called_again: Set[str],
        watcher: Guard | Meter,
        observers: Sequence[Observer] = (),
        tracer: Tracer | None = None,
    ) -> None:
        self._end_trial()  # the previous run may have ended in an error
        leftovers.detach(self._leftovers)
        self._leftovers, earlier = [], leftovers.recent_results()
        undo, guard = self._undo, watcher if isinstance(watcher, Guard) else None
        self.gradients.free(self.without_gradients)
        self.state.rewind_generators()  # so that every run has the same dropout masks and picks the same experts
        # Turn off transformers' random skipping of layers, because the plan must hold for a step that runs them all.
        for holder, chance in libraries.layer_drop(self._model):
            undo.append(partial(setattr, holder, "layerdrop", chance))
            holder.layerdrop = 0.0
        undo.append(partial(_compiled.leave, self._model))
        undo.append(install(self._model, rules, self._location, fit_whole=True, called_again=called_again).remove)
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
        try:
            for _ in range(self.steps_per_trial):
                self._step()
        except (BackwardReached, Exception) as error:
            self._leftovers = [each for key, each in leftovers.recent_results().items() if key not in earlier]
            if isinstance(error, BackwardReached) and all(each.needs_backward for each in observers):
                raise leftovers.unusable() from None
            raise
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
        # Back up the optimizer's tensors now, because a fused kernel may write to them without `Guard` seeing it.
        self.state.protect(Snapshot([optimizer]).tensors)

    def _end_trial(self) -> None:
        while self._undo:
            self._undo[-1]()
            self._undo.pop()
        if not gc.isenabled():
            # Free this run's reference cycles. Automatic collection is off, so they are all still in the youngest
            # generation.
            gc.collect(0)


def parameters_of(optimizers: Iterable[Optimizer]) -> Iterator[Tensor]:
    return (parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"])
