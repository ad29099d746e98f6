"""What `suggest` must not gate: tests that did not run, the project's own regressions, and a broken library."""

import json
from pathlib import Path

import pytest

from tests.torch_test_utils.compat.suggest.test_real_runs import run_pytest
from torch_test_utils._core.results import LibraryUse, Result, Selected, read_run

ERROR = "RuntimeError: no kernel"


@pytest.mark.parametrize(
    ("selections", "patterns"),
    [
        ([Selected(["t"], [], [])], ("t",)),
        ([Selected(["t/a.py", "t/b.py::f"], [], [])], ("t/a.py::f", "t/b.py::f")),
        ([Selected(["t"], [], ["t/c.py"])], ("t/a.py::f", "t/b.py::f")),
        ([Selected(["t"], ["-k 1"], ["t/b.py::f"])], ("t/a.py::f", "t/b.py::f[1]")),
        ([Selected(["t"], ["--lf"], ["*"])], ("t/a.py::f[1]", "t/b.py::f[1]")),
        ([Selected(["t"], [], ["t/a.py::f"]), Selected(["t"], [], ["t/b.py::f"])], ("t",)),
    ],
    ids=["whole", "paths", "ignored", "deselected", "last failed", "shards"],
)
def test_a_pattern_reaches_only_as_far_as_the_runs_did(save, suggest, selections, patterns):
    for number, selected in enumerate(selections):
        for version, outcome in {"2.4.1": ERROR, "2.5.0": "passed"}.items():
            tests = dict.fromkeys(["t/a.py::f[1]", "t/b.py::f[1]"], outcome)
            save(version, tests, selected=selected, name=f"{version}-{number}")
    assert [gate.selector.patterns for gate in suggest()[1]] == [patterns]


@pytest.mark.parametrize("failure", [Result("failed", "Crashed", phase="crash"), Result("failed", "assert 1 == 2")])
def test_a_skip_or_a_failed_assertion_does_not_cover_tests_that_are_added_later(save, suggest, failure):
    for version, outcome in {"2.4.1": failure, "2.5.0": "passed"}.items():
        save(version, dict.fromkeys(["t/a.py::f", "t/a.py::g"], outcome))
    assert [gate.selector.patterns for gate in suggest()[1]] == [("t/a.py::f", "t/a.py::g")]


def test_a_gate_is_not_widened_over_a_test_that_did_not_run_there(save, suggest):
    for version, outcome in {"2.4.1": ERROR, "2.9.0": "passed"}.items():
        save(version, dict.fromkeys(["a.py::f", "a.py::g"], outcome))
    suggest()
    save("2.5.0", {"a.py::f": ERROR, "a.py::g": "skipped"})
    assert [gate.selector.patterns for gate in suggest()[1] if gate.torch.matches((2, 5, 0))] == [("a.py::f",)]


@pytest.mark.parametrize("is_later", [False, True], ids=["together", "added to an entry"])
def test_a_skip_does_not_spread_to_a_release_on_which_the_test_was_left_out(save, suggest, is_later):
    crash = Result("failed", "Crashed", phase="crash")
    for version, outcome in {"2.4.1": crash, "2.5.0": "passed", "2.6.0": crash}.items():
        save(version, {"a.py::f": outcome, "a.py::other": "passed"})
    if is_later:
        suggest()
    for version, outcome in {"2.4.1": crash, "2.5.0": "passed"}.items():
        save(version, {"a.py::g": outcome}, name=f"g-{version}")
    skips = [gate for gate in suggest()[1] if gate.selector.selects("a.py::g")]
    assert [str(gate.torch) for gate in skips] == ["<=2.4"]


def test_runs_of_different_source_are_refused_with_the_command_to_run_again(save, torch_compat):
    save("2.4.1", {"a.py::f": "passed"}, sources={"a.py": "1", "out.txt": "1"}, name="torch-2.4-py3.11-cuda-1of2")
    save("2.5.0", {"a.py::f": ERROR}, sources={"a.py": "2", "out.txt": None}, name="torch-2.5-py3.11")
    Path("results/torch-2.5-py3.11.json").touch()
    status, _, err = torch_compat("suggest", "results", "--write")
    assert (status, Path("upstream-issues.toml").exists()) == (2, False)
    assert "differs in a.py\n    torch-compat run --torch 2.4 --python 3.11 --device cuda --shard 1/2\n" in err
    assert ">=2.5" in torch_compat("suggest", "results", "--ignore-source-changes")[1]


def test_other_programs_files_in_the_folder_are_passed_over(project, save, torch_compat):
    save("2.4.1", {"a.py::f": ERROR})
    save("2.5.0", {"a.py::f": "passed"})
    for name, text in {"lines": '{"a": 1}\n{"a": 2}', "empty": "", "list": "[1]", "deep": "[" * 100}.items():
        project(f"results/{name}.json", text)
    status, out, err = torch_compat("suggest", "results")
    assert (status, '"<=2.4"' in out, "remove" in err) == (0, True, False)


TORCH = """
OLD = __version__ < "2.5"
class Tensor: pass
def op(x, **keywords): return _op(x, **keywords)
def _op(x): pass
if not OLD:
    def added(): pass
    def _op(x, fast=False): pass
    Tensor.method = added
import typing_extensions
retired = typing_extensions.deprecated("use op", category=PendingDeprecationWarning)(_op)
"""
LIBRARY = """
    import torch
    def name(): torch.added()
    def method(): torch.Tensor.method()
    def keyword(): torch.op(1, fast=True)
    def imported(): from torch import added
    def wrapped():
        try: torch.added
        except AttributeError as error: raise RuntimeError("cannot") from error
    from .wrapper import forward
    def other(): return (None if torch.OLD else "").strip()
    def deprecated(): torch.retired(1, fast=True)
    """
TESTS = """
    import pytest, torch, lib, helpers
    @pytest.mark.parametrize("name", ["name", "method", "keyword", "imported", "wrapped", "other", "deprecated"])
    def test_library(name): getattr(lib, name)()
    def test_own_use(): torch.added()
    def test_helper(): helpers.use()
    def test_own_keyword(): lib.forward(torch.op, fast=True)
    """


def test_the_librarys_own_use_of_a_missing_name_is_gated_only_on_request(project, suggest, torch_compat):
    project("lib/__init__.py", LIBRARY)
    project("lib/wrapper.py", "def forward(function, **keywords): return function(1, **keywords)")
    project("lib/jit.py", "import torch\nscript = torch.added")
    project("tests/helpers.py", "import torch\ndef use(): torch.added()")
    project("tests/test_it.py", TESTS)
    project("tests/test_module.py", "import lib.jit\ndef test_it(): pass")
    assert [run_pytest(version, source=TORCH).returncode for version in ("2.4.1", "2.5.0")] == [1, 0]
    tests = read_run(Path("results/2.4.1.json")).tests
    assert {test.rpartition("::")[2]: result.library_use for test, result in tests.items() if result.library_use} == {
        "test_library[name]": LibraryUse("lib/__init__.py:2", "torch.added"),
        "test_library[method]": LibraryUse("lib/__init__.py:3", "method"),
        "test_library[keyword]": LibraryUse("lib/__init__.py:4", "fast"),
        "test_library[imported]": LibraryUse("lib/__init__.py:5", "torch.added"),
        "test_library[wrapped]": LibraryUse("lib/__init__.py:7", "torch.added"),
        "test_library[deprecated]": LibraryUse("lib/__init__.py:11", "fast"),
        "tests/test_module.py": LibraryUse("lib/jit.py:2", "torch.added"),
    }

    assert "#   lib/__init__.py:4: `fast` is missing in torch 2.4.1.\n" in suggest()[0]
    assert "6 failed, 4 xfailed, 2 errors" in run_pytest("2.4.1", "-Wignore", source=TORCH).stdout
    torch_compat("suggest", "results", "--write", "--gate-library")
    assert run_pytest("2.4.1", source=TORCH).returncode == 0


def test_the_checker_gives_the_exact_boundary(project, save, torch_compat):
    project("lib.py", "import torch\ndef f(x):\n    return torch.nn.Buffer(x)")
    use = LibraryUse("lib.py:3", "torch.nn.Buffer")
    save("2.3.1", {"a.py::f": Result("failed", "AttributeError: no Buffer", library_use=use)})
    save("2.10.0", {"a.py::f": "passed"})
    out = torch_compat("suggest", "results", "--gate-library")[1]
    assert "2.5" in out.partition("is missing in torch 2.3.1.\n")[2].splitlines()[0]
    assert 'torch = "<=2.4"\nraises' in out


@pytest.mark.parametrize("xdist", [(), ("-p", "xdist.plugin", "-n", "1")], ids=["plain", "xdist"])
def test_results_say_what_was_left_out(project, xdist):
    project("conftest.py", "def pytest_collection_modifyitems(items): items[:] = items[1:]")
    project("tests/test_a.py", "def test_dropped(): pass\ndef test_kept(): pass\ndef test_slow(): pass")
    project("tests/test_b.py", "def test_it(): pass")
    run_pytest("2.4.1", "-k", "not slow", "--ignore=tests/test_b.py", *xdist)
    assert json.loads(Path("results/2.4.1.json").read_bytes())["selected"] == {
        "paths": ["tests"],
        "filters": ["-k not slow"],
        "left_out": ["tests/test_a.py::test_dropped", "tests/test_a.py::test_slow", "tests/test_b.py"],
    }


def test_a_run_whose_workers_all_died_does_not_claim_to_have_seen_every_test(project):
    project("tests/test_a.py", "import os\ndef test_crash(): os._exit(1)\ndef test_other(): pass")
    run_pytest("2.4.1", "-k", "crash", "-p", "xdist.plugin", "-n", "1", "--max-worker-restart=0")
    assert read_run(Path("results/2.4.1.json")).selected.left_out == ["*"]
