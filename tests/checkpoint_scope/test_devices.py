"""Writes by pointer on any device, and what guarding against them may cost there."""

import contextlib
import ctypes

import pytest
import torch
from torch import nn

import checkpoint_scope
from checkpoint_scope import RecomputeError, gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import check, leaves

pytestmark = pytest.mark.usefixtures("on_each_device")


def kernel(target):
    """Changes a tensor where no dispatch mode and no version counter sees it."""
    if target.device.type in ("cpu", "standin"):
        ctypes.c_float.from_address(target.data_ptr() + 4).value += 1
    else:
        with torch._C._DisableTorchDispatch():
            target.data.view(-1)[1] += 1


def train(scope, make, where, writes_in, steps=6, after_step=lambda: None):
    torch.manual_seed(0)
    (weight,) = leaves(1)
    for step in range(steps):
        data = torch.randn(6, 6)

        def write(place, tensor, step=step):
            if place == where and step in writes_in:
                kernel(tensor)

        with scope():
            x = make(data)
            write("at once", x)
            early = (weight + x).sin()
            write("between two reads", x)
            late = (weight - x).sin()
        write("after the scope", x)
        y = early + late + (x * weight).sin()
        write("after it was saved", x)
        del x, early, late
        write("to the input", data)
        y.sum().backward()
        after_step()
    return weight.grad


PLACES = ["at once", "between two reads", "after the scope", "after it was saved", "to the input"]
MAKERS = {"zeros": torch.zeros_like, "clone": torch.clone, "any op": torch.cos, "in place": lambda t: t.cos().mul_(2)}


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("first", [0, 1], ids=["from the first step", "from the second"])
def test_a_kernel_that_writes_in_each_step(make, where, first):
    case = make, where, range(first, 6)
    assert torch.equal(train(gradient_checkpoint_scope, *case), train(contextlib.nullcontext, *case))


@pytest.mark.parametrize("where", PLACES)
def test_a_kernel_that_starts_late_is_exact_or_refused(where, torch_device):
    def finish_step():
        torch.ones(1).item()  # so that the device's verdict has arrived when the next scope opens

    case = torch.cos, where, [3]
    try:
        got = train(gradient_checkpoint_scope, *case, after_step=finish_step)
    except RecomputeError as error:
        assert "test_devices.py" in str(error) and "pointer" in str(error)
        case = torch.cos, where, range(6)  # the error has made the scope careful again
        got = train(gradient_checkpoint_scope, *case)
    assert torch.equal(got, train(contextlib.nullcontext, *case))


def test_a_kernel_on_a_branch_that_is_first_taken_late():
    def gradient(scope):
        torch.manual_seed(0)
        (weight,) = leaves(1)
        for step in range(6):
            with scope():
                x = weight.cos()
                if step >= 4:
                    extra = torch.zeros(6, 6)
                    kernel(extra)
                    x = x + extra
                y = x.sin()
                x = extra = None
            y.sum().backward()
        return weight.grad

    assert torch.equal(gradient(gradient_checkpoint_scope), gradient(contextlib.nullcontext))


def test_zeros_that_no_kernel_fills_are_dropped():
    def program(scope, probe):
        (weight,) = leaves(1)
        with scope():
            y = weight * probe.watch(torch.zeros(6, 6))
        probe.expect_dropped()
        return torch.autograd.grad(y.sum(), weight)

    check(program)


@pytest.mark.parametrize(("where", "careful_steps"), [(None, 2), *[(place, 4) for place in PLACES]])
def test_the_host_waits_only_in_the_first_steps(stand_in, where, careful_steps):
    waits = [stand_in.host_waits()]
    train(gradient_checkpoint_scope, torch.cos, where, range(7), 7, lambda: waits.append(stand_in.host_waits()))
    assert waits[0] < waits[careful_steps] == waits[-1]


def test_a_scope_that_drops_nothing_stops_waiting(stand_in):
    (weight,), waits = leaves(1), []
    for _ in range(4):
        with gradient_checkpoint_scope():
            y = weight + 1
        y.sum().backward()
        del y
        waits.append(stand_in.host_waits())
    assert waits[1] == waits[-1]


def test_replay_on_a_device_leaves_the_thread_count_alone(torch_device, monkeypatch):
    """After `DataLoader(pin_memory=True)`, backward's thread has another count than the main thread."""
    model, calls = nn.Sequential(nn.Sequential(nn.Linear(6, 6), nn.GELU())), []
    checkpoint_scope.apply(model, "0")
    y = model(torch.randn(6, 6))
    count = torch.get_num_threads()
    monkeypatch.setattr(checkpoint_scope._graph.settings, "get_num_threads", lambda: count + 1)
    writers = list(checkpoint_scope._graph.settings._WRITERS)
    writers[writers.index(torch.set_num_threads)] = calls.append
    monkeypatch.setattr(checkpoint_scope._graph.settings, "_WRITERS", writers)
    y.sum().backward()
    assert bool(calls) == (torch_device.type == "cpu")
