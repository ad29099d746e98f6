"""Planning leaves the model and the process as they were, however it ends."""

import contextlib
import gc
import itertools
import os
import random
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import checkpoint_scope
from checkpoint_scope import BudgetError, fit
from tests.checkpoint_scope.oracle import hooks_are_on, modes_are_on
from tests.checkpoint_scope.planner import jobs


class Restless(nn.Module):
    """Draws from every kind of generator, and changes its buffers in place and by assignment."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.register_buffer("calls", torch.zeros(()))
        self.generator = torch.Generator().manual_seed(5)

    def forward(self, x):
        self.calls = self.calls + 1
        noise = torch.rand(8, generator=self.generator).to(x.device) * random.random() * np.random.rand()
        return self.norm(torch.dropout(self.linear(x) + noise, 0.2, True)).tanh()


@pytest.fixture(params=["with gradients", "without gradients"])
def job(request, torch_device):
    job = jobs.job(jobs.stack(Restless, 2), shape=(512, 8), device=torch_device)
    if request.param == "with gradients":
        job.step()
    return job


@contextlib.contextmanager
def unchanged(model):
    def state():
        private = [module.generator.get_state().tolist() for module in model.modules() if type(module) is Restless]
        process = gc.isenabled(), hooks_are_on(), modes_are_on(), torch.autograd._profiler_enabled()
        return jobs.snapshot(model), jobs.hooks_of(model), private, process

    before = state()
    yield
    assert state() == before


def test_after_a_plan_and_after_a_refusal(job):
    with unchanged(job.model):
        floor = job.floor()
    with unchanged(job.model), fit(job.model, job.step, peak=floor) as plan:
        assert plan.names


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("trial", range(3))
def test_after_an_error_in_the_step(job, error, where, trial):
    calls = itertools.count()

    def fail(*_):
        if next(calls) == trial:
            raise error

    layer = job.model[1].linear
    layer.register_forward_hook(fail) if where == "forward" else layer.weight.register_hook(fail)
    with unchanged(job.model), pytest.raises(error):
        job.floor()


def test_after_ctrl_c_at_any_line():
    """Interrupts the first and the last run of the profiler's lines, and of a sample of those that change state."""
    job = jobs.job(jobs.stack(Restless, 2), shape=(512, 8))
    job.step()
    floor, package = job.floor(), Path(checkpoint_scope.__file__).parent
    files = {str(package / "_planner" / f"{name}.py") for name in ("fit", "trial", "state", "plan", "hooks")}
    files |= {str(package / "_apply.py"), str(package / "_torch" / "profiler.py")}

    def fit_interrupted_at(stop):
        lines = []

        def trace(frame, event, _):
            if frame.f_code.co_filename not in files or frame.f_code.co_name.startswith("<"):
                return None
            line = frame.f_code.co_filename, frame.f_lineno
            # The profiler reports an extra free now and then, which would shift the numbers of all later lines.
            if event == "line" and not (frame.f_code.co_name == "events_of" and line in lines):
                lines.append(line)
                if len(lines) == stop:
                    raise KeyboardInterrupt(line)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            plan = fit(job.model, job.step, peak=floor)
        finally:
            sys.settrace(previous)
        plan.remove()
        return lines

    numbered = list(enumerate(fit_interrupted_at(None), start=1))
    stops = sorted({stop for order in (numbered, numbered[::-1]) for stop in {at: n for n, at in order}.values()})
    starting = [stop for stop in stops if numbered[stop - 1][1][0].endswith("profiler.py")]
    for stop in sorted({*random.Random(0).sample(stops, 50), *starting}):
        with unchanged(job.model), pytest.raises(KeyboardInterrupt):
            fit_interrupted_at(stop)


def test_tensors_outside_the_model_keep_their_gradients():
    model, head = jobs.stack(), nn.Linear(jobs.WIDTH, 1)
    batch = torch.randn(2, 8, jobs.WIDTH, requires_grad=True)
    head(batch.detach()).sum().backward()
    with unchanged(head):
        fit(model, lambda: head(model(batch)).sum().backward(), peak="1GiB")
    assert batch.grad is None


@pytest.mark.parametrize("forward", [lambda job: job.loss(), lambda job: None])
def test_a_step_without_backward_is_refused(job, forward):
    with unchanged(job.model), pytest.raises(ValueError, match="ran no backward pass"):
        fit(job.model, lambda: forward(job), peak="1GiB")


def subtract(model):
    with torch.no_grad():
        model[0].linear.weight.sub_(1)


UPDATES = {
    "SGD.step": lambda model: torch.optim.SGD(model.parameters(), lr=1).step(),
    "AdamW.step": lambda model: torch.optim.AdamW(model.parameters(), foreach=True).step(),
    "writes to 0.linear.weight": subtract,
    "writes to 1.linear.bias": lambda model: model[1].linear.bias.data.zero_(),
    "replaced 0.norm.bias": lambda model: setattr(model[0].norm.bias, "data", model[0].norm.bias.data + 1),
    "replaced 1.norm.bias": lambda model: setattr(model[1].norm, "bias", nn.Parameter(model[1].norm.bias + 1)),
}


@pytest.mark.parametrize("how", UPDATES)
def test_a_step_that_changes_the_parameters_is_refused_and_they_are_intact(job, how):
    def step():
        job.step()
        UPDATES[how](job.model)

    with unchanged(job.model), pytest.raises(ValueError, match=f"changes the parameters: .*{how}"):
        fit(job.model, step, peak="1GiB")


def test_an_update_that_only_a_later_call_makes_is_undone_or_refused(job):
    def update_every_other_call(update):
        calls = itertools.count(1)
        fit(job.model, lambda: (job.step(), next(calls) % 2 or update(job.model)), peak="1GiB")

    with unchanged(job.model), pytest.raises(ValueError, match="changes the parameters: it calls SGD.step"):
        update_every_other_call(UPDATES["SGD.step"])
    with unchanged(job.model):
        update_every_other_call(subtract)
    job.model[0].linear.weight.requires_grad_(False)
    with unchanged(job.model):
        update_every_other_call(subtract)
    # `fit` copies only small frozen parameters in advance.
    job.model[0].large = large = nn.Parameter(torch.zeros(256, 256), requires_grad=False)
    for write in (lambda model: large.add_(1), lambda model: large.data.add_(1)):
        with pytest.raises(ValueError, match="wrote to 0.large, which could not be undone"):
            update_every_other_call(write)


def test_planning_prints_nothing_and_hides_nothing_that_the_step_prints(capfd):
    job = jobs.job()
    fit(job.model, lambda: (job.step(), os.write(2, b"step\n")), peak="1GiB")
    assert capfd.readouterr() == ("", "step\n" * 3)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.Identity()], ids=["module", "functional"])
def test_a_model_with_dropout_in_eval_mode_gets_a_warning(layer):
    if isinstance(layer, nn.Identity):
        layer.attention_dropout = 0.1
    job = jobs.job(nn.Sequential(jobs.Layer(), layer).eval())
    with pytest.warns(UserWarning, match=r"call model.train\(\) before fit"):
        fit(job.model, job.step, peak="1GiB")
    assert not job.model.training


def test_a_step_that_skips_a_layer_gets_a_warning():
    model, batch = jobs.stack(), torch.randn(4, 48, jobs.WIDTH)
    with pytest.warns(UserWarning, match="the step did not run 2, 3. "):
        fit(model, lambda: model[:2](batch).sum().backward(), peak="1GiB")


def test_a_step_that_runs_another_model_is_named_as_the_cause():
    with pytest.raises(BudgetError, match="Check that the step calls this very model"):
        fit(jobs.stack(), jobs.job().step, peak=1)


def test_a_lazy_model_is_refused():
    with pytest.raises(ValueError, match="Run the lazy model once"):
        fit(nn.LazyLinear(2), pytest.fail, peak="1GiB")


def test_neither_a_plan_nor_an_error_keeps_the_batch_alive():
    model, batches = jobs.stack(), []

    def step():
        batch = torch.randn(4, 48, jobs.WIDTH)
        batches.append(weakref.ref(batch.untyped_storage()))
        model(batch).sum().backward()

    with pytest.raises(BudgetError) as caught:
        fit(model, step, peak=1)
    assert fit(model, step, peak=caught.value.floor).names
    assert not any(batch() for batch in batches)
