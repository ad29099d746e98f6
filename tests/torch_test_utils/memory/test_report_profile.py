import ast
import runpy

import pytest
import torch
from torch.profiler import ProfilerActivity

from tests.torch_test_utils.memory.helpers import N, T, next_line, profile, tensor
from torch_test_utils import MeasurementError, MemoryCheckError, report_profile

FLAGS = {"activities": [ProfilerActivity.CPU], "profile_memory": True, "with_stack": True, "record_shapes": True}


pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")


class Noisy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(N))
        self.input = torch.nn.Parameter(torch.ones(N))

    def noise(self):
        return torch.randn(N)

    def forward(self, x):
        return (self.weight + self.noise()) * x

    def demo_run(self, optimizer):
        self(self.input).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_an_event_list_for_a_training_step_holds_twice_in_a_row():
    model = Noisy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.demo_run(optimizer)
    for _ in range(2):
        with torch.profiler.profile(**FLAGS) as prof, torch.profiler.record_function("step"):
            model.demo_run(optimizer)
        report_profile(
            prof,
            [
                ("pycall", {"callsite_name": "demo_run"}),
                ("pycall", {"callsite_name": "forward"}),
                ("pycall", {"callsite_name": "noise", "caller_name": "forward", "caller_loc": "*_profile.py:*"}),
                ("pyccall", {"caller_name": "noise"}),
                ("alloc", {"name": "*/demo_run/forward/noise/aten::randn", "size": T, "total_alloc": T}),
                ("torchop", {"name": "aten::add", "inputs": [f"float32[{N}]", "float32[*]", 1]}),
                ("alloc", {"name": "*/demo_run/forward/aten::add", "size": T, "total_alloc": 2 * T}),
                ("dealloc", {"name": "*/noise/aten::randn", "size": -T, "total_alloc": T}),
                ("alloc", {"name": "*/forward/aten::mul", "size": T, "total_alloc": 2 * T}),
                ("dealloc", {"name": "*/forward/aten::mul", "size": -T, "total_alloc": T}),
                ("pycall", {"callsite_name": "backward"}),
                ("alloc", {"name": "*/backward/*MulBackward0", "size": T, "total_alloc": 2 * T}),
                ("alloc", {"name": "*/backward/*MulBackward0", "size": T, "total_alloc": 3 * T}),
                ("dealloc", {"name": "*/forward/aten::add", "size": -T, "total_alloc": 2 * T}),
                ("torchop", {"name": "Optimizer.step#SGD.step"}),
                ("torchop", {"name": "Optimizer.zero_grad#SGD.zero_grad"}),
                ("dealloc", {"name": "*/backward/*MulBackward0", "size": -T, "total_alloc": T}),
                ("dealloc", {"name": "*/backward/*MulBackward0", "size": -T, "total_alloc": 0}),
            ],
        )


def printed_events(capsys):
    """The indent, kind and fields of each printed line."""
    events = []
    for line in capsys.readouterr().out.splitlines():
        kind, fields = line.split(maxsplit=1)
        events.append((len(line) - len(line.lstrip()), kind, ast.literal_eval(fields)))
    return events


def test_the_tree_is_indented_in_time_order_and_has_every_field(capsys):
    def outer():
        return torch.empty(N)

    with profile() as prof:
        line = next_line()
        outer()
    report_profile(prof)
    events = printed_events(capsys)
    start = next(i for i, (_, _, fields) in enumerate(events) if fields.get("callsite_name") == "outer")
    indents, kinds, (call, c_call, op, alloc, free) = zip(*events[start : start + 5], strict=True)
    this_test = "test_the_tree_is_indented_in_time_order_and_has_every_field"
    assert kinds == ("pycall", "pyccall", "torchop", "alloc", "dealloc")
    assert [indent - indents[0] for indent in indents] == [0, 2, 4, 6, 0]
    assert call["caller_loc"].endswith(f"test_report_profile.py:{line}")
    assert call["caller_name"] == this_test
    assert c_call.keys() == {"caller_loc", "caller_name"}
    assert op.keys() == {"name", "inputs"}
    assert alloc == {"id": free["id"], "name": f"{this_test}/outer/aten::empty", "size": T, "total_alloc": T}
    assert free == alloc | {"size": -T, "total_alloc": 0}


def test_memory_from_a_c_function_that_is_no_op_is_named_after_its_caller():
    with profile() as prof:
        torch.get_rng_state()
    report_profile(prof, [("alloc", {"name": "test_*/get_rng_state"}), ("dealloc", {})])


@pytest.fixture(scope="module")
def prof():
    """Allocates 99 bytes and T bytes, then frees them in reverse."""
    with profile() as prof:
        small = torch.empty(99, dtype=torch.uint8)
        tensor()
        del small
    return prof


ALLOC, FREE = ("alloc", {"size": T}), ("dealloc", {"size": -T})


@pytest.mark.parametrize(
    "events",
    [
        None,
        [ALLOC, FREE],
        (("alloc", {"size": 99}), ALLOC, FREE, ("dealloc", {"size": -99})),
        [("alloc", {"total_alloc": T, "size": T}), FREE],
        [("alloc", {"total_alloc": T + 198}), FREE],
        [("alloc", {"name": "*/tensor/aten::empt[xy]", "id": "*"}), FREE],
    ],
)
def test_lists_that_match(prof, events):
    report_profile(prof, events)


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([], "no entry left for this alloc"),
        ([ALLOC], "no entry left for this dealloc"),
        ([FREE, ALLOC], r"check_events\[0\] does not match.\n  expected: dealloc .*\n  actual:   alloc "),
        ([("alloc", {"size": T + 1}), FREE], f"size: expected {T + 1}, got {T}"),
        ([("alloc", {"total_alloc": T + 199}), FREE], f"total_alloc: expected {T + 199}, got {T + 99}"),
        ([("alloc", {"total_alloc": T - 1, "size": T}), FREE], "total_alloc: expected"),
        ([("alloc", {"name": "tensor/aten::empty"}), FREE], "name: expected 'tensor/aten::empty', got 'prof/tensor/"),
        ([("alloc", {"name": "*/ATEN::empty"}), FREE], "name: expected"),
        ([("torchop", {"name": "aten::add"}), ALLOC, FREE], "expected: torchop"),
        ([ALLOC, FREE, ("torchop", {})], r"1 of 3 entries unmatched.\n  expected: check_events\[2\], torchop"),
    ],
)
def test_lists_that_do_not_match(prof, events, message):
    with pytest.raises(MemoryCheckError, match=message):
        report_profile(prof, events)


def test_a_failure_shows_its_surroundings_and_the_whole_tree_is_still_printed(prof, capsys):
    with pytest.raises(AssertionError) as failure:
        report_profile(prof, [ALLOC, ("dealloc", {"size": -1})])
    for text in (str(failure.value).partition("Events around it:")[2], capsys.readouterr().out):
        assert f"'size': {T}, 'total_alloc': {T + 99}}}  <- matches check_events[0]" in text
        assert f"'size': {-T}, 'total_alloc': 99}}  <- UNEXPECTED" in text
        assert "'size': -99" in text


@pytest.mark.parametrize("option", ["size_threshold", "_size_threshold"])
def test_the_threshold_is_an_option(prof, option):
    report_profile(prof, [], **{option: T + 1})
    with pytest.raises(MemoryCheckError, match="'size': 99"):
        report_profile(prof, [ALLOC, FREE], **{option: 99})


def test_a_threshold_of_zero_asks_for_exact_totals(prof):
    totals = [("alloc", 99), ("alloc", T + 99), ("dealloc", 99), ("dealloc", 0)]
    report_profile(prof, [(kind, {"total_alloc": total}) for kind, total in totals], size_threshold=0)


@pytest.mark.parametrize("events", [None, []])
def test_remaining_allocations_of_any_size_fail_unless_allowed(events, capsys):
    with profile() as prof:
        _ = torch.ones(1)
    with pytest.raises(MemoryCheckError, match=r"1 still alive at the end, 4 B in all.\n.*aten::ones"):
        report_profile(prof, events)
    report_profile(prof, events, allow_remaining_allocs=True)
    assert "1 still alive" in capsys.readouterr().out


def test_memory_of_an_earlier_profile_is_neither_an_event_nor_part_of_the_total():
    with profile():
        kept, freed = tensor(), tensor()
    with profile() as prof:
        del freed
        tensor()
    report_profile(prof, [("alloc", {"total_alloc": T}), ("dealloc", {"total_alloc": 0})])
    del kept


@pytest.mark.parametrize("on_path", [True, False])
@pytest.mark.parametrize("file", ["src/app/model.py", "site-packages/lib/layers.py", "torch_extras.py", "code.py"])
def test_user_code_is_found_in_any_layout(tmp_path, monkeypatch, file, on_path):
    path = tmp_path / file
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("import copy\ndef duplicate(x):\n    return copy.copy(x).norm(dim=0, keepdim=True)\n")
    if on_path:
        monkeypatch.syspath_prepend(path.parent)
    duplicate, x = runpy.run_path(str(path))["duplicate"], torch.ones(2, N)
    with profile() as prof:
        duplicate(x)
    name = "test_user_code_is_found_in_any_layout/{}aten::linalg_vector_norm"
    report_profile(prof, [("alloc", {"name": name.format("duplicate/")}), FREE])
    report_profile(prof, [("alloc", {"name": name.format("")}), FREE], user_code=__file__)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (("aloc", {}), "unknown event 'aloc'. Did you mean 'alloc'?"),
        (("alloc", {"sise": 1}), "unknown alloc field 'sise'. Did you mean 'size'?"),
        (("pyccall", {"callsite_name": "f"}), "unknown pyccall field 'callsite_name'"),
        (("alloc", {"size": "4KiB"}), "must be a number"),
        (("dealloc", {"size": T}), "negative for a dealloc"),
        ("alloc", "must be a pair"),
    ],
)
def test_a_malformed_entry_is_refused_even_if_it_would_not_be_reached(prof, entry, message):
    with pytest.raises(ValueError, match=rf"check_events\[1\].*{message}"):
        report_profile(prof, [FREE, entry])


@pytest.mark.parametrize("flag", ["profile_memory", "with_stack", "record_shapes"])
def test_a_missing_flag_is_named(flag):
    with torch.profiler.profile(**FLAGS | {flag: False}) as prof:
        _ = tensor(1000)
    with pytest.raises(MeasurementError, match=f"without {flag}=True\\."):
        report_profile(prof)


def test_a_profile_without_results_is_refused():
    prof = torch.profiler.profile(**FLAGS)
    with pytest.raises(MeasurementError, match="has no results"):
        report_profile(prof)
    with prof, pytest.raises(MeasurementError, match="has no results"):
        report_profile(prof)
    with pytest.raises(TypeError, match=r"expected a torch\.profiler\.profile, got list"):
        report_profile([])


def test_a_profile_that_saw_nothing_is_refused():
    with profile() as prof:
        bytearray(T)
    with pytest.raises(MeasurementError, match="saw no torch op"):
        report_profile(prof, [])


def test_a_scheduled_profile_is_reported_from_its_callback():
    checked = []

    def check(prof):
        checked.append(report_profile(prof, [ALLOC, FREE]))

    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=2)
    with torch.profiler.profile(**FLAGS, schedule=schedule, on_trace_ready=check) as prof:
        for _ in range(4):
            tensor()
            prof.step()
    assert len(checked) == 2
