"""`torch-compat run` ends with status 0 only if this project's tests ran on that torch."""

import os
from pathlib import Path

from tests.torch_test_utils.compat.cells import PROJECT, PYTHON, outcomes, results
from torch_test_utils._common.registry import load_registry
from torch_test_utils._core.problems import Kind

BOTH = ("--torch=2.4", "--torch=2.5", "--keep")
HEAD = "import os, pytest, time, torch\nOLD = torch.__version__ < '2.5'\n"


def test_each_cell_remembers_its_own_failures_and_a_partly_repeated_matrix_is_not_compared(project, run, torch_compat):
    project("test_it.py", HEAD + "def test_old(): assert not OLD\ndef test_new(): assert OLD")
    run(*BOTH)
    project("test_it.py", HEAD + "def test_old(): assert not OLD\ndef test_new(): pass")
    assert run("--torch=2.4", "--keep", "--", "--lf")[0] == 1
    assert outcomes("2.4") == {"test_old": "failed"}
    status, _, err = torch_compat("suggest", "results")
    assert status == 2 and f"differs in test_it.py\n    torch-compat run --torch 2.5 --python {PYTHON}\n" in err


def test_an_old_copy_of_the_project_on_the_path_gives_no_results(project, run):
    project("pyproject.toml", PROJECT)
    project("src/sample.py", "WORKS = False")
    project("../old/sample.py", "WORKS = True")
    project("test_it.py", "import sample\ndef test_it(): assert sample.WORKS")
    status, out, _ = run("--torch=2.4", "--keep", PYTHONPATH=os.path.abspath("../old"))
    assert (status, results("2.4").tests, "not from the project; take it off PYTHONPATH" in out) == (1, {}, True)
    run("--torch=2.4", "--keep", PYTHONPATH="src")
    assert outcomes("2.4") == {"test_it": "failed"}


def test_a_cell_is_skipped_only_while_nothing_that_it_used_has_changed(project, run, tmp_path):
    def again():
        status, _, err = run("--torch=2.4", "--keep", "--skip-passed", UV_CACHE_DIR=str(tmp_path / "cache"))
        return status, "passed earlier" in err

    project("pyproject.toml", PROJECT + 'dependencies = ["helper"]\n[tool.uv.sources]\nhelper.path = "../helper"')
    project("../helper/pyproject.toml", PROJECT.replace("sample", "helper"))
    project("../helper/src/helper.py", "WORKS = True")
    project("test_it.py", "import helper, os\ndef test_it(): assert helper.WORKS and not os.path.exists('results/bad')")
    assert [again(), again()] == [(0, False), (0, True)]
    project("results/bad", "")
    assert again() == (1, False)
    os.remove("results/bad")
    assert again() == (0, False)
    (file,) = Path("results").glob("*.json")
    file.write_text(file.read_text().replace("2.4.1", "2.5.1"))
    assert again() == (0, False)
    project("../helper/src/helper.py", "WORKS = False")
    assert again() == (1, False)


def test_a_timeout_keeps_the_results_so_far_and_names_the_test(project, run):
    tests = "def test_a(): pass\ndef test_b(): assert 0, 'bad'\ndef test_c(): time.sleep(600)\ndef test_d(): pass"
    project("test_it.py", HEAD + tests)
    for seconds in (3, 12, 48):  # on a loaded machine, the time can run out before the test starts
        status, out, _ = run("--torch=2.4", "--keep", f"--timeout={seconds}")
        if "during test_it.py::test_c" in out:
            break
    assert (status, results("2.4").problems[0].kind) == (1, Kind.TIMEOUT)
    assert outcomes("2.4") == {"test_a": "passed", "test_b": "failed", "test_c": "not run", "test_d": "not run"}
    assert "AssertionError: bad" in out and f"stopped after {seconds} s during test_it.py::test_c" in out


def test_repeats_tell_a_flaky_test_from_one_that_always_fails(project, run, torch_compat, tmp_path):
    """Case 0 passes at first on 2.4, where only its failure on 2.5 gets it repeated."""
    source = f"""
@pytest.mark.parametrize("case", [0, 1])
def test_random(case):
    with open({str(tmp_path)!r} + f"/count-{{OLD}}-{{case}}", "a") as file:
        file.write("x")
        assert case or file.tell() % 2 == OLD, "not close"
def test_always(): assert OLD, "new"
"""
    project("test_it.py", HEAD + source)
    status, out, _ = run(*BOTH, "--repeat-failures=1")
    assert (status, "1 only some of the time" in out) == (1, True), out
    torch_compat("suggest", "results", "--write")
    gates = load_registry(Path("upstream-issues.toml"), "").gates
    assert {gate.reason: gate.scope for gate in gates} == {"not close": "every torch, not strict", "new": "torch >=2.5"}
    assert not any(gate.selector.selects("test_it.py::test_random[1]", {"case": "1"}) for gate in gates)
