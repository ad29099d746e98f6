import collections
import itertools

import pytest
import torch

from tests.torch_test_utils.memory.helpers import N, T, next_line, tensor
from torch_test_utils import MeasurementError, MemoryCheckError, assert_no_growth

pytestmark = pytest.mark.usefixtures("few_objects")


def test_a_leak_is_named_by_its_line_and_steady_state_is_not():
    weight, state, history = torch.ones(N, requires_grad=True), {}, []
    line = next_line() + 3

    def step():
        state["last"] = torch.ones(4 * N)
        history.append(weight + weight)
        history[-1].sum().backward()

    with pytest.raises(MemoryCheckError) as failure:
        assert_no_growth(step)
    message = str(failure.value)
    assert "limit 0 B, actual 40.00 KiB (40,960 B) in 10 steps" in message
    assert f"test_growth.py:{line} (4.00 KiB per step)" in message
    assert message.count("per step") == 1


def test_one_scalar_per_step_is_found(torch_device):
    losses, x = [], torch.ones(N, device=torch_device)
    with pytest.raises(MemoryCheckError, match="aten::sum"):
        assert_no_growth(lambda: losses.append(x.sum()))


def test_a_buffer_that_is_replaced_by_a_longer_one_is_found():
    box = [tensor()]
    with pytest.raises(MemoryCheckError, match=r"aten::cat .*4\.00 KiB per step"):
        assert_no_growth(lambda: box.append(torch.cat([box.pop(), tensor()])))


def test_a_leak_in_some_steps_only_is_found():
    kept, calls = [], itertools.count()
    with pytest.raises(MemoryCheckError):
        assert_no_growth(lambda: kept.append(tensor(next(calls) % 5 == 0)))


def test_gradients_replaced_state_a_bounded_cache_cycles_and_results_are_no_growth():
    model, recent = torch.nn.Linear(8, 8), collections.deque(maxlen=6)

    def step():
        loss = model(torch.ones(8)).sum()
        loss.backward()
        recent.append(loss.detach())
        cycle = [tensor()]
        cycle.append(cycle)
        return tensor()

    assert assert_no_growth(step).retained == 4 * (72 + 6)


def test_warmup_steps_and_tolerance():
    kept = []
    assert_no_growth(lambda: kept.append(tensor()), warmup=1, steps=3, tolerance="12KiB")
    assert len(kept) == 4
    with pytest.raises(MemoryCheckError):
        assert_no_growth(lambda: kept.append(tensor()), warmup=0, steps=3, tolerance=3 * T - 1)


def test_steps_that_do_nothing_after_the_warmup_never_pass():
    batches = iter([N])
    with pytest.raises(MeasurementError, match="after the warm-up"):
        assert_no_growth(lambda: [torch.ones(size) for size in batches])


@pytest.mark.parametrize("options", [{"steps": 1}, {"warmup": -1}, {"tolerance": "some"}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        assert_no_growth(tensor, **options)


def test_state_that_happens_to_shrink_does_not_hide_a_leak():
    state, losses = {}, []
    line = next_line() + 3

    def step():
        state["batch"] = tensor(next(lengths))
        losses.append(state["batch"].sum())

    lengths = itertools.count(20, -1)
    with pytest.raises(MemoryCheckError, match=rf"actual 40 B in 10 steps(.|\n)*aten::sum at .*:{line} \(4 B per"):
        assert_no_growth(step)
    lengths = itertools.count(20, -1)
    assert_no_growth(step, tolerance=40)


def test_a_queue_whose_first_entries_are_replaced_from_another_line_is_no_growth():
    queue = collections.deque(maxlen=20)

    def step():
        if not queue:
            queue.extend(torch.zeros(N) for _ in range(20))
        queue.append(torch.ones(N))

    assert assert_no_growth(step).retained == 20 * T
