"""The stand-in device imitates what it says it does. Otherwise the tests that run on it would prove nothing."""

import copy
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

MiB = 2**20


@pytest.fixture
def device(stand_in, torch_device):
    return torch_device


def allocate(size, device):
    return torch.empty(size, dtype=torch.uint8, device=device)


def test_results_and_gradients_equal_the_cpu_s(device):
    on_cpu = nn.Sequential(nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.SiLU(), nn.LayerNorm(7), nn.Linear(7, 2))
    on_device, x = copy.deepcopy(on_cpu).to(device), torch.randn(5, 3, 8)
    on_cpu(x).square().sum().backward()
    on_device(x.to(device)).square().sum().backward()
    for expected, actual in zip(on_cpu.parameters(), on_device.parameters(), strict=True):
        assert actual.grad.device == device
        assert torch.equal(actual.grad.cpu(), expected.grad)
    assert torch.equal(on_device[1].running_mean.cpu(), on_cpu[1].running_mean)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_agree_with_the_cpu_s(device, kind):
    on_cpu, x = kind(3, 4), torch.randn(5, 2, 3)
    on_device = copy.deepcopy(on_cpu).to(device)
    on_cpu(x)[0].sum().backward()
    on_device(x.to(device))[0].sum().backward()
    torch.testing.assert_close([p.grad.cpu() for p in on_device.parameters()], [p.grad for p in on_cpu.parameters()])


def test_tensors_of_two_devices_do_not_mix(device):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, 2, device=device) @ torch.ones(2, 2)


def test_backward_has_a_thread_of_its_own(device):
    x, threads = torch.ones(1, device=device, requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert len(threads) == 1
    assert threads != [threading.get_ident()]


def test_blocks_are_rounded_and_a_small_rest_is_not_cut_off(stand_in, device):
    torch.standin.empty_cache()
    assert stand_in.peak_of(lambda: allocate(1, device)) == 512
    assert stand_in.peak_of(lambda: allocate(41 * MiB, device)) == 42 * MiB
    assert stand_in.peak_of(lambda: allocate(40 * MiB, device)) == 40 * MiB
    with stand_in.expandable_segments():
        assert stand_in.peak_of(lambda: allocate(41 * MiB, device)) == 41 * MiB


def test_statistics(stand_in, device):
    before = torch.accelerator.memory_stats()
    kept = allocate(100, device)
    allocate(600, device)
    change = {name: value - before[name] for name, value in torch.standin.memory_stats(device).items()}
    assert (change["allocation.all.allocated"], change["allocation.all.freed"]) == (2, 1)
    assert (change["allocated_bytes.all.allocated"], change["allocated_bytes.all.current"]) == (1536, 512)
    assert (change["requested_bytes.all.allocated"], change["requested_bytes.all.current"]) == (700, kept.nbytes)
    with stand_in.without_statistics():
        assert not torch.standin.memory_stats()


def test_the_profiler_sees_the_device_s_memory_alone_unless_it_is_hidden(stand_in, device):
    def memory_of_an_op():
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            x.nonzero()
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        return [(event.device_type().name, event.nbytes()) for event in events]

    x = torch.ones(128, device=device)
    assert memory_of_an_op() == [("STANDIN", 1024), ("STANDIN", -1024)]
    with stand_in.hidden_from_profiler():
        assert memory_of_an_op() == []
        assert stand_in.peak_of(x.nonzero) == 1024


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda x: (x * 2).sum().backward(), 0),
        (lambda x: x[x.argsort()], 0),
        (lambda x: x.to("cpu", non_blocking=True), 0),
        (lambda x: x.cpu(), 1),
        (lambda x: torch.ones(2).to(x.device), 1),
        (lambda x: x.sum().item(), 1),
        (lambda x: bool(x.any()), 1),
        (lambda x: torch.equal(x, x), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: torch.accelerator.synchronize(), 1),
    ],
)
def test_waits_are_counted(stand_in, device, action, waits):
    x, before = torch.ones(4, device=device, requires_grad=True), stand_in.host_waits()
    action(x)
    assert stand_in.host_waits() - before == waits


@pytest.mark.parametrize("draw", [torch.rand_like, nn.functional.dropout])
def test_random_ops_use_the_device_s_generator(device, draw):
    x, on_cpu, on_device = torch.ones(64, device=device), torch.get_rng_state(), torch.standin.get_rng_state()
    first, second = draw(x), draw(x)
    torch.standin.set_rng_state(on_device)
    assert torch.equal(draw(x), first)
    assert not torch.equal(second, first)
    assert torch.equal(torch.get_rng_state(), on_cpu)


def test_a_generator_of_the_user_s(device):
    default = torch.standin.get_rng_state()
    draws = [torch.randn(8, device=device, generator=torch.Generator(device).manual_seed(n)) for n in (1, 1, 2)]
    assert [torch.equal(draws[0], draw) for draw in draws] == [True, True, False]
    assert torch.equal(torch.standin.get_rng_state(), default)


def test_autocast(device):
    layer = nn.Linear(4, 4, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(torch.ones(4, device=device))
        z = y.softmax(0)
    z[0].backward()
    assert (y.dtype, z.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)


def test_a_data_loader_pins_memory(device):
    (batch,) = torch.utils.data.DataLoader(torch.ones(2, 3), batch_size=2, pin_memory=True)
    assert batch.is_pinned()
    assert not batch.clone().is_pinned()


def test_a_process_that_ends_with_backward_exits_cleanly(stand_in, pytestconfig):
    program = (
        "import torch, tests.stand_in_device; torch.ones(1, device='standin', requires_grad=True).sum().backward()"
    )
    process = subprocess.run([sys.executable, "-c", program], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
