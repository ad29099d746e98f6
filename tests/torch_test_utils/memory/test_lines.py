"""Allocations are blamed on the right op and line."""

import contextlib
import runpy
import sys

import pytest
import torch

from tests.dynamo import require_dynamo
from tests.torch_test_utils.memory import helpers
from tests.torch_test_utils.memory.helpers import N, T, next_line, profile, tensor
from torch_test_utils import measure_memory
from torch_test_utils.memory import _lines


def origins(allocations):
    return [(a.op, a.location.line) for a in sorted(allocations, key=lambda a: a.start) if a.size >= T]


def test_operators_have_their_own_lines():
    x = torch.ones(32, 32)
    with measure_memory() as m:
        line = next_line()
        a = x + x
        b = a @ x
        c = -b
        _ = c[x > 0]
    assert origins(m.alive_at_end) == [
        ("aten::add", line),
        ("aten::matmul", line + 1),
        ("aten::neg", line + 2),
        ("aten::index", line + 3),
    ]
    assert m.alive_at_end[0].location[::2] == (__file__, "test_operators_have_their_own_lines")


def test_the_rest_of_a_line_after_a_call_is_the_callers():
    def generate(x):
        yield x + x

    x = torch.ones(N)
    with measure_memory() as m:
        line = next_line()
        kept = [tensor() * x]
        kept += [next(generate(x)) - x]
    assert origins(m.alive_at_end) == [("aten::mul", line), ("aten::sub", line + 1)]


def test_the_stack_holds_the_users_functions_and_none_of_torch_or_pytest():
    class Model(torch.nn.Module):
        def forward(self):
            return tensor()

    with measure_memory() as m:
        Model()()
    [allocation] = m.alive_at_peak
    assert [location.function for location in allocation.stack] == [sys._getframe().f_code.co_name, "forward", "tensor"]
    assert allocation.location.file == helpers.__file__


def test_a_block_inside_the_users_own_context_manager():
    @contextlib.contextmanager
    def measured():
        with measure_memory() as m:
            yield m

    with measured() as m:
        line = next_line()
        torch.empty(N)
    assert origins(m.alive_at_peak) == [("aten::empty", line)]


def test_backward_memory_names_its_node_and_the_forward_line():
    x = torch.ones(N, requires_grad=True)
    with measure_memory() as m:
        line = next_line()
        y = x.exp()
        y = y.sum()
        y.backward()
    [gradient] = [a for a in m.alive_at_end if a.size == T]
    assert (gradient.op, gradient.location.line, gradient.forward_stack[-1].line) == ("ExpBackward0", line + 2, line)
    assert f"test_lines.py:{line + 2}, for the op at " in m.report()


def test_ops_inside_labels_and_custom_functions_keep_their_names():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + x

    x = torch.ones(N)
    with measure_memory() as m, torch.profiler.record_function("label"):
        x.neg()
        Double.apply(x)
    assert [(a.op, a.location.function) for a in m.on("cpu").allocations] == [
        ("aten::neg", sys._getframe().f_code.co_name),
        ("aten::add", "forward"),
    ]


def test_the_report_groups_by_line_and_shows_the_source():
    kept = []
    with measure_memory() as m:
        for _ in range(3):
            line = next_line()
            kept.append(torch.ones(N))
        torch.zeros(N)
    report = m.report(top=1).splitlines()
    assert report[0] == "peak on cpu: 16.00 KiB (16,384 B)"
    assert report[1].startswith("    12.00 KiB  aten::ones at ")
    assert report[1].endswith(f"test_lines.py:{line} (3 allocations)")
    assert [text.strip() for text in report[2:5]] == [
        "kept.append(torch.ones(N))",
        "4.00 KiB  from 1 more",
        "retained on cpu: 12.00 KiB (12,288 B)",
    ]


def test_a_line_in_an_installed_library_comes_with_the_line_that_called_it(tmp_path):
    library = tmp_path / "site-packages" / "torchlib.py"
    library.parent.mkdir()
    library.write_text("def double(x):\n    return x + x\n")
    double, x = runpy.run_path(str(library))["double"], torch.ones(N)
    with measure_memory() as m:
        line = next_line()
        double(x)
    assert "aten::add at torchlib.py:2 from " in m.report()
    assert f"test_lines.py:{line}\n" in m.report()


@pytest.mark.parametrize(
    "user_code", [__file__, [__file__], lambda file: file == __file__], ids=["path", "list", "test"]
)
def test_user_code_can_be_narrowed(user_code):
    with measure_memory(user_code=user_code) as m:
        line = next_line()
        tensor()
    assert origins(m.alive_at_peak) == [("aten::empty", line)]


@pytest.mark.parametrize(("user_code", "problem"), [("no/such/folder", "does not exist"), ([], "is empty")])
def test_user_code_that_names_nothing_is_refused(user_code, problem):
    with pytest.raises(ValueError, match=problem), measure_memory(user_code=user_code):
        pass


def test_an_import_is_charged_to_its_line(tmp_path, monkeypatch):
    (tmp_path / "allocates_on_import.py").write_text(f"import torch\ntable = torch.empty({N})\n")
    monkeypatch.syspath_prepend(tmp_path)
    with measure_memory() as m:
        line = next_line()
        __import__("allocates_on_import")
        _ = torch.ones(N)
    del sys.modules["allocates_on_import"]
    assert origins(m.alive_at_end) == [("aten::empty", line), ("aten::ones", line + 1)]


def test_a_line_that_runs_too_often_is_called_unknown_and_never_taken_for_another(monkeypatch):
    monkeypatch.setattr(_lines, "MAX_VISITS_PER_LINE", 3)
    with measure_memory() as m:
        for _ in range(5):
            line = next_line()
            torch.empty(N)
        torch.empty(N)
    lines = [a.location and a.location.line for a in m.on("cpu").allocations]
    assert lines == [line, line, line, None, None, line + 1]


def test_a_loop_on_one_line_keeps_its_line_however_long_it_is(monkeypatch):
    monkeypatch.setattr(_lines, "MAX_VISITS_PER_LINE", 3)
    with measure_memory() as m:
        line = next_line()
        [torch.empty(N) for _ in range(10)]
    assert [a.location and a.location.line for a in m.on("cpu").allocations] == [line] * 10


def test_plain_python_makes_a_bounded_number_of_markers(monkeypatch):
    def fibonacci(n):
        return n if n < 2 else sum(fibonacci(n - back) for back in (1, 2))

    monkeypatch.setattr(_lines, "MAX_VISITS_PER_LINE", 10)
    with profile(with_stack=False) as prof:
        tracer = _lines.LineTracer(lambda file: file == __file__)
        tracer.start()
        sum(fibonacci(n % 10) for n in range(200))
        tracer.stop()
    assert 10 < len(prof.function_events) < 50
    assert len(tracer.stacks) < 50


@contextlib.contextmanager
def traced_by(function):
    previous = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(previous)


def test_another_trace_function_misses_nothing():
    seen = []

    def trace(frame, event, arg):
        if frame.f_code.co_name in ("block", "tensor"):
            seen.append((frame.f_code.co_name, frame.f_lineno, event))
            return trace
        return None

    def block(context):
        with context as m:
            tensor()
        tensor()
        return m

    with traced_by(trace):
        block(contextlib.nullcontext())
        plain, seen = seen, []
        m = block(measure_memory())
        assert sys.gettrace() is trace
    assert seen == plain
    assert m.alive_at_peak[0].location.function == "tensor"


def test_lines_are_unknown_once_a_debugger_takes_over():
    with traced_by(None), measure_memory() as m:
        sys.settrace(None)
        torch.empty(N)
    assert m.peak == T
    assert "aten::empty at an unknown line" in m.report()


def test_a_compiled_function_is_measured_and_the_compiler_sees_only_it():
    require_dynamo()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    compiled, x = torch.compile(lambda x: (x + x).exp(), backend=backend, fullgraph=True), torch.ones(N)
    for _ in range(2):
        with measure_memory() as m:
            result = compiled(x)
    assert (m.peak, m.retained, len(graphs)) == (2 * T, result.nbytes, 1)
    assert m.alive_at_end[0].location.file == __file__
