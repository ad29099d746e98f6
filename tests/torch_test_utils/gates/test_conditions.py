"""Gates that depend on more than one range of torch, gates that are not strict, and the advice after a pass."""

import subprocess
import sys

import pytest

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def outcomes(results):
    return {test.partition("::")[2]: result["outcome"] for test, result in results()["tests"].items()}


def test_lists_of_ranges_and_python_versions(run, pretend, results):
    pretend("2.7.1")
    source = f"""
        from pytest import mark, param
        def case(name, spec, **more): return param(name, marks=mark.torch_xfail(spec, issue="i", **more))
        @mark.parametrize("name", [
            case("in_second_range", ["<2.4", "==2.7"]),
            case("between_ranges", ["<2.4", ">2.7"]),
            case("this_python", "*", python="=={PYTHON}"),
            case("other_pythons", "*", python=["<{PYTHON}", ">{PYTHON}"]),
            case("other_devices", "*", device=["mps", "xpu"]),
            param("skipped", marks=mark.torch_skip("*", reason="r", python=">={PYTHON}")),
        ])
        def test(name): assert False
        """
    run(source, "--torch-results=run.json")
    assert outcomes(results) == {
        "test[in_second_range]": "xfailed",
        "test[between_ranges]": "failed",
        "test[this_python]": "xfailed",
        "test[other_pythons]": "failed",
        "test[other_devices]": "failed",
        "test[skipped]": "skipped",
    }


def test_a_python_version_without_quotes_is_refused(run):
    result = run("import pytest\n@pytest.mark.torch_xfail('*', issue='i', python=3.10)\ndef test(): pass")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*python: a Python specifier must be a string*"])


@pytest.mark.parametrize("by_marker", [True, False], ids=["marker", "registry"])
def test_a_gate_that_is_not_strict_allows_a_pass_but_no_other_error(run, pretend, pytester, results, by_marker):
    pretend()
    marker = "pytestmark = pytest.mark.torch_xfail('*', issue='i', raises=KeyError, strict=False)" * by_marker
    entry = "[flaky]\ntitle = 't'\ntorch = '*'\nraises = 'KeyError'\nstrict = false\ntests = 'test_it.py'"
    pytester.makefile(".toml", **{"upstream-issues": "" if by_marker else entry})
    source = f"import pytest\n{marker}\ndef test_pass(): pass\ndef test_fail(): {{}}[0]\ndef test_other(): 1 / 0"

    assert run(source, "-knot other", "--torch-results=run.json").ret == 0
    assert (results()["clean"], outcomes(results)) == (True, {"test_pass": "passed", "test_fail": "xfailed"})
    run(None, "-kother").assert_outcomes(failed=1)


def test_when_only_some_parameters_pass_the_advice_points_at_them(run, pretend):
    pretend()
    source = """
        import pytest
        @pytest.mark.torch_xfail("*", issue="a/b#1")
        @pytest.mark.parametrize("dtype", ["float32", "float16"])
        def test_it(dtype): assert dtype == "float32"
        """
    out = run(source).stdout.str()
    assert "other parameters, which fail as expected: float16.\nPut the marker on only those, with pytest.param" in out
    assert "To narrow the gate" not in out


UNITTEST = """
    import unittest, pytest
    from torch_test_utils import torch_matches
    class Case(unittest.TestCase):
        @pytest.mark.torch_xfail("*", issue="i")
        def test_marked(self): self.fail()
        def test_selected(self): self.assertEqual(1, 2)
        @unittest.skipIf(torch_matches("<2.8"), "too old")
        def test_skipped(self): self.fail()
    """


def test_unittest_classes_are_gated_under_pytest_and_only_by_torch_matches_without_it(run, pretend, pytester, results):
    pretend("2.7.1")
    pytester.makefile(".toml", **{"upstream-issues": "[e]\ntitle = 't'\ntorch = '*'\ntests = '*::test_selected'"})
    run(UNITTEST).assert_outcomes(xfailed=2, skipped=1)

    pytester.makepyfile(torch="__version__ = '2.7.1'")
    done = subprocess.run([sys.executable, "-m", "unittest", "test_it"], capture_output=True, text=True)
    assert done.stderr.endswith("FAILED (failures=2, skipped=1)\n")
