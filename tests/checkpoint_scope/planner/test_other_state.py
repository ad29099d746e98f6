"""Planning runs the step several times. Training then goes on as if it had not, whatever state the step keeps."""

import collections
import dataclasses
import gc
import io
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.fit.measure import peak_of
from checkpoint_scope import fit
from tests.checkpoint_scope.planner import collector, jobs, kernel_blocks
from tests.checkpoint_scope.planner.jobs import WIDTH, check_trains_as_without_a_plan, training


class FilledOnce(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.has_centre = False

    def forward(self, x):
        if not self.has_centre:
            self.centre.copy_(x.detach().mean((0, 1)))
            self.has_centre = True
        return x - self.centre


@dataclasses.dataclass(slots=True)
class Schedule:
    ticks: int = 0


class Bookkeeper(nn.Module):
    """Scales its input by a number that depends on state of every kind."""

    def __init__(self):
        super().__init__()
        self.calls, self.history, self.recent, self.seen = 0, [], collections.deque(maxlen=2), set()
        self.schedule, self.nested = Schedule(), {"inner": types.SimpleNamespace(total=0.0)}
        self.generators = random.Random(1), np.random.default_rng(1), np.random.RandomState(1)
        self.counts, self.small, self.large = np.zeros(2), torch.zeros(2), torch.zeros(100_000)

    def forward(self, x):
        self.calls += 1
        self.schedule.ticks += 1
        self.nested["inner"].total += sum(generator.random() for generator in self.generators)
        self.history.append(1), self.recent.append(self.calls), self.seen.add(self.calls)
        self.counts += 1
        self.small += 1
        self.large[-1] += 1
        self.added_later = getattr(self, "added_later", 0) + 1
        numbers = [self.calls, self.schedule.ticks, self.nested["inner"].total, len(self.history), sum(self.recent)]
        numbers += [len(self.seen), self.counts[0], float(self.small[0] + self.large[-1]), self.added_later]
        return x * float(sum(numbers))


class BuildsItsHead(nn.Module):
    def forward(self, x):
        if not hasattr(self, "head"):
            self.head = nn.Linear(x.shape[-1], 3)
        return self.head(x)


def with_hook_that_fires_once():
    layer = nn.Identity()
    handle = layer.register_forward_hook(lambda module, args, output: (handle.remove(), output * 2)[1])
    return layer


@pytest.mark.parametrize("layer", [FilledOnce, Bookkeeper, BuildsItsHead, with_hook_that_fires_once])
def test_state_of_a_layer(layer):
    check_trains_as_without_a_plan(lambda: training(jobs.stack(depth=2).append(layer())))


def new_critic():
    return nn.Sequential(nn.utils.spectral_norm(nn.Linear(WIDTH, 8)), nn.BatchNorm1d(48), nn.Linear(8, 1))


@pytest.mark.parametrize("method", ["__call__", "forward"])
def test_another_network_in_the_step(method):
    def make():
        model, critic, batch = jobs.stack(depth=2), new_critic(), torch.randn(4, 48, WIDTH)
        return model, lambda: getattr(critic, method)(model(batch)).sum().backward(), critic.state_dict

    check_trains_as_without_a_plan(make)


def test_another_network_from_before_the_collector_was_frozen():
    model, critic, batch = jobs.stack(depth=2), new_critic(), torch.randn(4, 48, WIDTH)
    before = jobs.snapshot(critic)
    gc.freeze()
    fit(model, lambda: critic(model(batch)).sum().backward(), peak="1GiB")
    assert jobs.snapshot(critic) == before


@pytest.mark.parametrize("planned", ["generator", "both"])
def test_a_step_that_also_trains_the_critic(planned):
    def make():
        generator, critic, batch = jobs.stack(depth=2), new_critic(), torch.randn(4, 48, WIDTH)
        optimizer = torch.optim.Adam(critic.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def step():
            fake = generator(batch)
            optimizer.zero_grad()
            (critic.requires_grad_()(fake.detach()) - critic(batch)).mean().backward()
            optimizer.step(), scheduler.step()
            critic.requires_grad_(False)(fake).mean().backward()

        model = generator if planned == "generator" else nn.ModuleList([generator, critic])
        return model, step, lambda: (critic.state_dict(), optimizer.state_dict()["state"], scheduler.get_last_lr())

    check_trains_as_without_a_plan(make)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_another_network_keeps_gradients_that_the_step_clears(set_to_none):
    job, head = jobs.job(jobs.stack(depth=2)), nn.Linear(200, 200)
    head(torch.ones(200)).sum().backward()
    before = jobs.snapshot(head)
    fit(job.model, lambda: (head.zero_grad(set_to_none), job.step()), peak="1GiB")
    assert jobs.snapshot(head) == before


@pytest.mark.parametrize("inside", [False, True])
def test_a_teacher_that_follows_the_model_after_backward(inside):
    def make():
        student, teacher = jobs.stack(depth=2), jobs.stack(depth=2).requires_grad_(False)
        batch = torch.randn(4, 48, WIDTH)

        def step():
            (student(batch) - teacher(batch.flip(0))).square().mean().backward()
            for follower, parameter in zip(teacher.parameters(), student.parameters(), strict=True):
                follower.data.lerp_(parameter.data + 1, 0.1)

        return nn.ModuleList([student, teacher]) if inside else student, step, teacher.state_dict

    check_trains_as_without_a_plan(make)


class ModuleMetric(nn.Module):
    """As in torchmetrics: the state is in plain attributes, and `update` goes past the module's hooks."""

    def __init__(self):
        super().__init__()
        self.total, self.values, self.count = torch.zeros(()), [], 0

    def update(self, value):
        self.total += value
        self.values.append(value)
        self.count += 1


class PlainMetric:
    def __init__(self):
        self.total, self.values, self.count = torch.zeros(()), [], 0

    update = ModuleMetric.update


class RebindingMetric(PlainMetric):
    def update(self, value):
        self.total, self.count = self.total + value, self.count + 1


@pytest.mark.parametrize("kind", [ModuleMetric, PlainMetric, RebindingMetric])
def test_a_metric(kind):
    def make():
        job, metric, running = jobs.job(jobs.stack(depth=2)), kind(), torch.zeros(())

        def step():
            (loss := job.loss()).backward()
            metric.update(loss.detach())
            running.add_(loss.detach())

        return job.model, step, lambda: (metric.total, metric.values, metric.count, running)

    check_trains_as_without_a_plan(make)


def test_a_carried_state_a_generator_and_a_counter_of_the_loop():
    def make():
        loop = types.SimpleNamespace(batch=torch.randn(4, 48, WIDTH), steps=0)
        model, carried, generator = jobs.stack(depth=2), None, np.random.default_rng(0)

        def step():
            nonlocal carried
            loop.steps += 1
            output = model(loop.batch * generator.random() + (0 if carried is None else carried[0]))
            carried = (output.detach(),)
            (loop.steps * output).mean().backward()

        return model, step, list

    check_trains_as_without_a_plan(make)


def test_logs_and_iterators_go_on():
    class Loop:
        def __init__(self):
            self.job, self.weights, self.losses = jobs.job(jobs.stack(depth=2)), torch.ones(2), []

        def step(self):
            self.job.step()
            self.losses.append(next(self.job.model.numbers))
            print("a line", file=self.job.model.log.file)
            self.job.model.log.lines += 1

    loop = Loop()
    loop.job.model.numbers, loop.job.model.log = iter(range(9)), types.SimpleNamespace(file=io.StringIO(), lines=0)
    fit(loop.job.model, loop.step, peak="1GiB")
    assert loop.losses == [0, 1, 2]
    assert loop.job.model.log.lines == loop.job.model.log.file.getvalue().count("\n") == 3


class Table(nn.Module):
    """Builds a large table in its first step, with a larger temporary."""

    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.ones(4, 50_000).sum(0)
        return x * self.table[:WIDTH]


class Clustering(nn.Module):
    """Notes in a buffer, unseen by its version counter, that the work of its first step is done."""

    table = None

    def __init__(self):
        super().__init__()
        self.register_buffer("is_done", torch.tensor(False))

    def forward(self, x):
        if not self.is_done:
            self.is_done.data.copy_(torch.ones(200_000).all())
        return x


@pytest.mark.parametrize("place", [0, 4])
@pytest.mark.parametrize("layer", [Table, Clustering])
def test_the_budget_covers_what_only_the_first_step_allocates(layer, place):
    job = jobs.job(jobs.stack().insert(place, layer()))
    for parameter in job.model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    plan = jobs.at_floor(job)
    assert job.model[place].table is None
    assert 0.97 * plan.peak <= peak_of(lambda: (job.step(), job.step())) <= plan.budget


@pytest.mark.parametrize("to", [None, jobs.Layer])
@pytest.mark.parametrize("is_flag_restored", [True, False])
def test_a_gradient_hook_that_a_layer_adds_in_its_first_call_runs_once(is_flag_restored, to):
    class Halving(jobs.Layer):
        has_hook = False

        def activation(self, x):
            if not self.has_hook:
                self.up.weight.register_hook(lambda gradient: gradient / 2)
                (self if is_flag_restored else Halving).has_hook = True
            return super().activation(x)

    def make():
        Halving.has_hook = False
        return training(jobs.stack(Halving, 2))

    check_trains_as_without_a_plan(make, lambda model, step: fit(model, step, peak="1GiB", to=to), steps=1)


def test_a_gradient_hook_that_the_step_removes_after_backward():
    """A run that `fit` aborts does not get to remove its hook."""

    def make():
        workload = jobs.job(jobs.stack(depth=2))

        def step():
            handle = workload.model[0].up.weight.register_hook(lambda gradient: gradient / 2)
            workload.step()
            handle.remove()

        return workload.model, step, list

    check_trains_as_without_a_plan(make, lambda model, step: fit(model, step, peak="1GiB"), steps=1)


def test_lists_in_which_the_step_puts_results_keep_their_length():
    workload, slots, pairs = jobs.job(), [None], []

    def step():
        slots[0] = workload.loss()
        pairs.append([1, slots[0]])
        slots[0].backward()

    fit(workload.model, step, peak="1GiB")
    assert len(slots) == 1 and set(map(len, pairs)) == {2}


def test_a_view_from_an_aborted_run_is_an_error_with_a_remedy():
    workload, losses = jobs.job(), []

    def step():
        losses.append(workload.loss().view(1))
        sum(losses).backward()
        losses.clear()

    with pytest.raises(ValueError, match="empty the list before its forward"):
        fit(workload.model, step, peak="1GiB")


@pytest.mark.parametrize("activate", [torch.tanh, kernel_blocks.Kernel.apply], ids=["plain", "custom kernel"])
def test_a_global_list_of_losses_that_the_step_empties_after_backward(activate):
    """`fit` aborts some runs of the step, which then leave their losses in the list."""

    class Balanced(kernel_blocks.Block):
        def middle(self, x):
            collector.add(("balance", x.square().mean()))
            return activate(x)

    def make():
        workload = kernel_blocks.job(Balanced)
        collector.LOSSES.clear()

        def step():
            (workload.loss() + sum(each for _, each in collector.LOSSES)).backward()
            collector.LOSSES.clear()

        return workload.model, step, list

    check_trains_as_without_a_plan(make, steps=1)
