import gc
import random
import threading
import weakref

import pytest
import torch

from tests.torch_test_utils.memory.helpers import N, T, profile, tensor
from torch_test_utils import MeasurementError, measure_memory


def test_peak_and_retained_are_exact(torch_device):
    with measure_memory(device=torch_device) as m:
        a = tensor(4, device=torch_device)
        b = tensor(2, device=torch_device)
        del a
        c = tensor(1, device=torch_device)
    assert (m.peak, m.retained) == (6 * T, b.nbytes + c.nbytes)
    assert [a.size for a in m.alive_at_peak] == [4 * T, 2 * T]
    assert [a.size for a in m.alive_at_end] == [2 * T, T]
    assert m.on(torch_device).levels == [0, 4 * T, 6 * T, 2 * T, 3 * T]


@pytest.mark.parametrize("seed", range(5))
def test_levels_agree_with_plain_bookkeeping(seed):
    rng = random.Random(seed)
    alive, levels = [], [0]
    with measure_memory() as m:
        for _ in range(200):
            if alive and rng.random() < 0.45:
                levels.append(levels[-1] - alive.pop(rng.randrange(len(alive))).nbytes)
            else:
                alive.append(torch.empty(rng.choice([1, 7, 64, 1000]), dtype=torch.uint8))
                levels.append(levels[-1] + alive[-1].nbytes)
    assert m.on("cpu").levels == levels
    assert sum(a.size for a in m.alive_at_peak) == m.peak == max(levels)
    assert sorted(a.size for a in m.alive_at_end) == sorted(t.nbytes for t in alive)


def test_temporaries_inside_an_op_count():
    x = torch.ones(8, N)
    with measure_memory() as m:
        result = torch.logsumexp(x, 1)
    assert m.retained == result.nbytes
    assert (m.alive_at_peak[0].op, m.alive_at_peak[0].size) == ("aten::logsumexp", x.nbytes)


def test_older_memory_never_counts_whoever_profiled_it():
    unprofiled = tensor(8)
    with measure_memory():
        profiled = tensor(8)
    with measure_memory() as m:
        del unprofiled, profiled
        kept = tensor(8)
    assert m.on("cpu").levels == [0, kept.nbytes]


def test_views_and_writes_in_place_allocate_nothing():
    x = torch.ones(N)
    with measure_memory() as m:
        x.view(2, -1).t().exp_()
    assert (m.peak, m.retained, m.alive_at_peak, m.devices) == (0, 0, [], {})
    assert str(m) == "nothing was allocated"


def test_a_training_step_repeats_to_the_byte():
    model, x = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Dropout()), torch.ones(16, 32)
    levels = []
    for _ in range(2):
        model.zero_grad()
        with measure_memory() as m:
            model(x).sum().backward()
        levels.append(m.on("cpu").levels)
    assert levels[0] == levels[1]
    assert m.retained == sum(p.nbytes for p in model.parameters())


def make_cycle():
    cycle = [tensor()]
    cycle.append(cycle)
    return cycle


def test_cycles_count_towards_the_peak_whatever_the_collector_would_do_and_are_not_retained():
    with measure_memory() as m:
        for _ in range(3):
            make_cycle()
            [[] for _ in range(3000)]
    assert (m.peak, m.retained) == (3 * T, 0)
    assert gc.isenabled()


def test_a_cycle_that_survived_a_collection_in_the_block_is_not_retained():
    with measure_memory() as m:
        cycle = make_cycle()
        gc.collect(0)
        del cycle
    assert m.retained == 0


def test_a_disabled_collector_stays_disabled():
    gc.disable()
    try:
        with measure_memory():
            tensor()
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_measuring_keeps_no_tensor_alive():
    with measure_memory():
        x = tensor()
    ref = weakref.ref(x)
    del x
    assert ref() is None


def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_other_threads_and_foreign_buffers_are_invisible():
    kept = []
    with measure_memory() as m:
        in_thread(lambda: kept.append(tensor()))
        kept.append(torch.frombuffer(bytearray(T), dtype=torch.uint8))
    assert len(kept) == 2
    assert m.peak == 0


def test_memory_freed_by_another_thread_counts_until_its_address_is_used_again():
    addresses = set()
    with measure_memory() as m:
        for _ in range(30):
            box = [tensor(64)]
            addresses.add(box[0].data_ptr())
            in_thread(box.clear)
    assert m.retained == len(addresses) * 64 * T


def test_a_device_that_was_not_used_has_no_usage():
    with measure_memory() as m:
        tensor()
    assert list(m.devices) == ["cpu"]
    assert (m.on("cpu:0").peak, m.on(torch.device("cpu")).peak, m.on("cuda").peak) == (T, T, 0)
    with pytest.raises(ValueError, match="device='gpu' is not a torch device"):
        m.on("gpu")


@pytest.mark.requires_cuda
def test_devices_are_counted_apart():
    with measure_memory() as m:
        on_cpu = tensor(1)
        tensor(4, device="cuda:0")
    assert (m.on("cpu").peak, m.on("cuda").peak, m.on("cuda:0").retained) == (T, 4 * T, 0)
    assert (m.peak, m.retained) == (4 * T, on_cpu.nbytes)


def test_the_result_cannot_be_read_early():
    with measure_memory() as m:
        with pytest.raises(MeasurementError, match="after the `with` block"):
            m.peak
        assert repr(m) == str(m) == "<MemoryMeasurement unfinished>"


def test_an_error_in_the_block_passes_through_and_stops_the_profiler():
    with pytest.raises(KeyError), measure_memory():
        raise KeyError
    with measure_memory() as m:
        tensor()
    assert m.peak == T


def test_nesting_is_refused_and_leaves_the_outer_measurement_intact():
    with measure_memory() as outer:
        with pytest.raises(MeasurementError, match="already running"), measure_memory():
            pass
        tensor()
    assert outer.peak == T


def test_a_running_profiler_is_refused_on_any_thread():
    errors = []

    def attempt():
        try:
            with measure_memory():
                pass
        except MeasurementError as error:
            errors.append(str(error))

    with profile(with_stack=False):
        attempt()
        in_thread(attempt)
    assert len(errors) == 2
    assert all("already running" in error for error in errors)


def test_a_profiler_started_in_the_block_is_an_error():
    with (
        pytest.raises((MeasurementError, RuntimeError), match=r"measurement was lost|already enabled"),
        measure_memory(),
    ):
        tensor()
        with profile(with_stack=False):
            tensor()
    with measure_memory() as m:
        tensor()
    assert m.peak == T


def test_the_figures_of_a_chosen_gpu_that_was_not_used_are_refused():
    with measure_memory(device="cuda") as m:
        tensor()
    for figure in ("peak", "retained"):
        with pytest.raises(MeasurementError, match=r"nothing was allocated on cuda.*: cpu"):
            getattr(m, figure)
    assert m.on("cuda").peak == 0
    assert "peak=0" in repr(m)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_scheduled_profiler_is_refused_in_its_warmup_and_not_while_it_waits():
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], schedule=schedule) as prof:
        with measure_memory() as m:
            tensor()
        assert m.peak == T
        prof.step()
        with pytest.raises(MeasurementError, match="already running"), measure_memory():
            pass
        prof.step()
        tensor()
    assert "aten::empty" in [event.name for event in prof.events()]
