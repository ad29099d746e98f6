"""What `suggest` proposes for each kind of evidence."""

import pytest

from torch_test_utils._core.results import GateRecord, Result

CLOSE = "AssertionError: Tensor-likes are not close!"


def summary(gates):
    return [(gate.scope, str(gate.selector.parameters), *gate.selector.patterns) for gate in gates]


def test_many_failures_with_three_causes_need_three_entries(save, suggest):
    def tests(is_old):
        for module, op in enumerate(["pad", "pool", "pool", "sample", None]):
            for number in range(30):
                for dtype in ("float16", "float32"):
                    message = f'RuntimeError: "{op}" has no Half for [{number}, 3] at {hex(number)} in /tmp/t{number}/x'
                    result = Result("failed", message) if is_old and op and dtype == "float16" else Result("passed")
                    result.parameters = {"device": "cpu", "dtype": dtype}
                    yield f"t/m{module}.py::test_{number}[cpu-{dtype}]", result

    save("2.4.1", dict(tests(is_old=True)))
    save("2.5.0", dict(tests(is_old=False)))
    out, gates = suggest()
    assert summary(gates) == [
        ("torch <=2.4", "dtype=float16", "t/m0.py"),
        ("torch <=2.4", "dtype=float16", "t/m1.py", "t/m2.py"),
        ("torch <=2.4", "dtype=float16", "t/m3.py"),
    ]
    assert (gates[0].raised_names, gates[0].match.pattern) == (("RuntimeError",), '"pad" has no Half for.*at.*in')
    assert "untested" not in out.lower()


def test_a_parameter_that_sets_no_test_apart_is_left_out(save, suggest):
    for version in ("2.4.1", "2.5.0"):
        tests = {}
        for dtype, size in ("a1", "a2", "b1", "b2"):
            outcome = ("failed", "OSError: x") if (version, dtype, size) == ("2.4.1", "a", "1") else ("passed",)
            tests[f"m.py::f[{dtype}{size}]"] = Result(*outcome, parameters={"on": "cpu", "dtype": dtype, "size": size})
        save(version, tests)
    assert summary(suggest()[1]) == [("torch <=2.4", "dtype=a, size=1", "m.py::f")]


@pytest.mark.parametrize(
    ("setup", "scope"),
    [
        ({"python": "3.13.0"}, "every torch with Python >=3.13"),
        ({"platform": "windows"}, "every torch on windows"),
        ({"device": "mps"}, "every torch on mps"),
    ],
)
def test_a_condition_is_added_where_the_test_passes_on_the_same_torch(save, suggest, setup, scope):
    for version in ("2.4.1", "2.5.0"):
        save(version, {"m.py::f": "passed"})
        save(version, {"m.py::f": "OSError: x"}, **setup)
    assert summary(suggest()[1]) == [(scope, "", "m.py::f")]


def test_separate_ranges_share_an_entry_and_each_untested_boundary_is_marked(save, suggest):
    for version, outcome in {"1.13.1": "OSError: x", "2.1.0": "passed", "2.7.1": "OSError: x"}.items():
        save(version, {"m.py::f": outcome})
    out, (gate,) = suggest()
    assert (str(gate.torch), str(gate.untested)) == ("<=1.13 or >=2.7", "==2.0 or >=2.2,<=2.6")
    assert out.endswith("# Untested releases lie beside a boundary of 1 gate. --narrow tries them.\n")

    save("2.4.0", {"m.py::f": "OSError: x"})
    (gate,) = suggest()[1]
    assert (str(gate.torch), str(gate.untested)) == ("<=1.13 or >=2.4", "==2.0 or >=2.2,<=2.3")


def test_a_test_that_both_passes_and_fails_gets_a_gate_that_is_not_strict(save, suggest):
    save("2.4.1", {"m.py::f": CLOSE})
    save("2.5.0", {"m.py::f": "passed"})
    out, gates = suggest()
    assert gates[0].strict and "by chance" in out

    save("2.4.1", {"m.py::f": "passed"}, name="again")
    assert summary(suggest()[1]) == [("torch <=2.4, not strict", "", "m.py::f")]


def test_other_cases_failing_on_each_release_are_not_taken_for_chance(save, suggest):
    for version, failing in {"2.4.1": "a", "2.5.0": "b"}.items():
        save(version, {f"m.py::f[{case}]": CLOSE if case == failing else "passed" for case in "abc"})
    assert summary(suggest()[1]) == [("torch <=2.4", "a", "m.py::f"), ("torch >=2.5", "b", "m.py::f")]


def test_the_hint_that_a_traceback_adds_to_an_error_stays_out_of_the_pattern(save, suggest):
    text = "module 'torch.jit' has no attribute 'script'"
    save("2.4.1", {"m.py::f": "passed"})
    save("2.16.0", {"m.py::f": f"AttributeError: {text}. Did you mean: '_script'?"})
    assert suggest()[1][0].match.fullmatch(text)


def test_a_crash_is_skipped_and_what_no_gate_should_hide_is_listed(save, suggest):
    crash, teardown = (
        Result("failed", "Crashed: SIGSEGV", phase="crash"),
        Result("error", "OSError: t", phase="teardown"),
    )
    save("2.4.1", {"m.py::crash": crash, "m.py::teardown": teardown, "m.py::always": "KeyError: 1"})
    save("2.5.0", {"m.py::crash": "passed", "m.py::teardown": "passed", "m.py::always": "OSError: other"})
    out, gates = suggest()
    assert [(gate.action, *gate.selector.patterns) for gate in gates] == [("skip", "m.py::crash")]
    assert "# Not gated: 1 test failed on every release that ran them." in out
    assert "#     m.py::always\n# Fix them, or leave them out with" in out
    assert "# Not gated, because the error is in a fixture's teardown:\n#   OSError: t\n#     m.py::teardown\n" in out


@pytest.mark.parametrize(
    ("on_old", "advice"),
    [
        (("xfailed", "xfailed"), "narrow the marker for a/b#1 (every torch) to '<=2.4'. Its tests pass on 2.5.0."),
        (("xpassed", "xpassed"), "remove the marker for a/b#1 (every torch). Its tests pass on 2.4.1, 2.5.0."),
        (("xfailed", "xpassed"), "take these out of the marker for a/b#1 (every torch)."),
    ],
)
def test_a_stale_marker_gets_advice(save, suggest, on_old, advice):
    marker = [GateRecord("xfail", "a/b#1", None, "every torch", "")]
    for version, outcomes in {"2.4.1": on_old, "2.5.0": ("xpassed", "xpassed")}.items():
        save(
            version,
            {f"m.py::f[{n}]": Result(outcome, "OSError: x", gates=marker) for n, outcome in enumerate(outcomes)},
        )
    out, gates = suggest()
    assert f"# Edit by hand: {advice}" in out
    assert gates == []


def test_results_that_cannot_show_a_boundary_say_so(save, suggest, torch_compat):
    save("2.4.1", {})
    status, _, err = torch_compat("suggest", "results")
    assert status == 2 and "no run has results of tests" in err

    save("2.5.0", {"m.py::f": "OSError: x"})
    out, gates = suggest()
    assert "Left out, as it has no results: torch 2.4.1" in out and "Run the tests on at least two." in out
    assert gates == []


def test_an_entry_is_named_after_its_error_or_else_after_its_test(save, suggest):
    errors = {"a": "AttributeError: module 'torch.jit' has no attribute 'script'", "test_sum[x]": "assert [1] == [2]"}
    save("2.4.1", {f"m.py::{name}": "passed" for name in errors})
    save("2.5.0", {f"m.py::{name}": error for name, error in errors.items()})
    assert [gate.issue for gate in suggest()[1]] == ["module-torch-jit-has-no-attribute-script", "test-sum-fails"]
