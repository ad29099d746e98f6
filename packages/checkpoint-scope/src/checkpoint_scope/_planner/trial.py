"""Running the user's step, with some rules installed for that one run."""

import contextlib
import gc
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._calls import RuleForCall, close_abandoned
from .._engine.tracker import this_thread
from .._torch import profiler
from .blocks import Block
from .digest import digest
from .hooks import install
from .meter import Meter, TensorMeter
from .records import Trace
from .rule import Rule
from .splitter import Splitter
from .state import Guard, State, changes_parameters
from .trace import Tracer


class Trials:
    """Call `close` at the end, whatever happens. It undoes all that the trials did."""

    def __init__(self, model: nn.Module, step: Callable[[], object], blocks: Sequence[Block], location: str) -> None:
        self._model, self._step, self._blocks, self._location = model, step, blocks, location
        self.state = State(model)
        #: False if another profiler is on, so that the workspace of kernels cannot be measured.
        self.sees_workspace = profiler.is_available()
        self.forward_flops = 0
        self.idle: str | None = None
        #: The names of the blocks that the step called.
        self.called: set[str] = set()
        self._collector_was_on = gc.isenabled()
        #: What ends the running trial. Each function is listed before its counterpart runs, and can run twice.
        self._undo: list[Callable[[], object]] = []

    def warm_up(self) -> None:
        """Check the step, and let it allocate what only a first step does, such as workspaces and caches."""
        gc.disable()  # so that memory is freed at the same moments in every run
        guard = Guard(self.state)
        self._run(dict.fromkeys((block.name for block in self._blocks), _everything), guard, Splitter(self._blocks))
        if not guard.saw_backward:
            raise ValueError(
                "the step ran no backward pass. It must run forward and backward, "
                "as in: step = lambda: model(batch).loss.backward()"
            )
        self.forward_flops = guard.forward_flops

    def trace(self) -> tuple[Trace, int, dict[str, Rule]]:
        """Run with everything recomputed. Returns the trace, the peak, and the rules that amount to this run."""
        meter = self._meter()
        tracer = Tracer(meter)
        rules = {block.name: partial(tracer.begin_call, block.name) for block in self._blocks}
        self._run(rules, meter, Splitter(self._blocks, tracer), tracer)
        self.idle, recording = tracer.idle, meter.recording()
        self.called = {call.block for call in tracer.calls}
        return digest(tracer, recording), recording.peak, tracer.rules()

    def measure(self, rules: Mapping[str, Rule]) -> int:
        meter = self._meter()
        self._run(rules, meter)
        return meter.recording().peak

    def close(self) -> None:
        """Can be called again if it was interrupted."""
        self._end_trial()
        self.state.restore()
        if self._collector_was_on:
            gc.enable()

    def _meter(self) -> Meter:
        return Meter() if self.sees_workspace else TensorMeter()

    def _run(
        self,
        rules: Mapping[str, RuleForCall],
        watcher: Guard | Meter,
        splitter: Splitter | None = None,
        tracer: Tracer | None = None,
    ) -> None:
        undo, tracker = self._undo, this_thread()
        self.state.rewind_generators()  # every trial then drops out the same units and picks the same experts
        for holder, chance in _layer_drop(self._model):
            undo.append(partial(setattr, holder, "layerdrop", chance))
            holder.layerdrop = 0.0
        undo.append(install(self._model, rules, self._location).remove)
        undo.append(register_optimizer_step_pre_hook(_refuse_update).remove)
        observing = contextlib.ExitStack()
        undo.append(observing.close)
        for observer in (splitter if splitter and splitter.joints else None, tracer):
            if observer is not None:
                observing.enter_context(tracker.observing(observer))
        if splitter is not None:
            for joint in splitter.joints:
                undo.append(joint.register_forward_pre_hook(splitter.at_joint).remove)
        undo.append(watcher.stop)
        if tracer is not None:
            undo.append(tracer.finish)
        undo.append(close_abandoned)
        watcher.start()
        self._step()
        self._end_trial()
        self.state.check_parameters()
        gc.collect(0)  # with the collector off, all of the trial's garbage is in the youngest generation

    def _end_trial(self) -> None:
        while self._undo:
            self._undo[-1]()
            self._undo.pop()


def _layer_drop(model: nn.Module) -> list[tuple[Any, float]]:
    """Where transformers keeps the chance of skipping a layer. The plan must hold for a step that skips none."""
    holders = (holder for module in model.modules() for holder in (module, vars(module).get("config")))
    chances = ((holder, getattr(holder, "__dict__", {}).get("layerdrop")) for holder in holders)
    return [(holder, chance) for holder, chance in chances if isinstance(chance, float) and chance]


def _everything() -> Callable[[object], bool]:
    return lambda op: True


def _refuse_update(optimizer: object, args: object, kwargs: object) -> None:
    raise changes_parameters(f"it calls {type(optimizer).__name__}.step()")
