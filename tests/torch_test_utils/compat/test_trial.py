"""What counts as a result when bisect runs the test, and what does not."""

import sys

import pytest

from torch_test_utils.compat._bisect.trial import outcome_of
from torch_test_utils.compat._envs.venv import Installer, Venv
from torch_test_utils.compat._errors import CommandError, NoResult
from torch_test_utils.compat._project.cells import RUNNING_PYTHON, Cell
from torch_test_utils.compat._run import tester
from torch_test_utils.compat._run.environments import Environment
from torch_test_utils.compat._run.progress import Selection


@pytest.fixture
def trial(project, tmp_path, monkeypatch):
    """Run a module's tests with this interpreter, which saves making an environment."""
    monkeypatch.setattr(Venv, "python", sys.executable)
    monkeypatch.setattr(Venv, "activated", lambda self, variables: dict(variables))
    project("torch.py", "__version__ = '2.7.0'")
    environment = Environment(Venv(Installer("uv"), sys.executable, tmp_path), tmp_path / "my project", False)

    def trial(source, timeout=300):
        project("test_it.py", "import os, pytest\n" + source)
        cell = Cell("2.7", RUNNING_PYTHON)
        runner = tester.Tester(
            cell, environment, tmp_path, tmp_path / "log", ["--torch-ignore-gates"], {}, None, timeout, False
        )
        return outcome_of(runner.run(Selection(start="test_it.py"), tmp_path / "cache"), runner.notes)

    return trial


def test_errors_are_named_as_a_gate_can_name_them(trial):
    outcome = trial(
        "import json\n"
        "class Own(KeyError): pass\n"
        "def test_own(): raise Own\n"
        "def test_library(): json.loads('')\n"
        "def test_fail(): pytest.fail('no')\n"
        "def test_lost_module(): raise ModuleNotFoundError(name='torch._deploy')\n"
        "@pytest.mark.isolated\n"
        "def test_crash(): os.abort()\n"
        "def test_skipped(): pytest.skip()\n"
    )
    expected = ("KeyError", "json.JSONDecodeError", "AssertionError", "ModuleNotFoundError", "torch_test_utils.Crashed")
    assert (set(outcome.errors), outcome.needs_isolation) == (set(expected), False)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", "test_it.py could not be imported"),
        ("def test_it(): import no_such_module", "an import failed in the test"),
        ("def test_it(no_such_fixture): pass", "a fixture is missing"),
        ("@pytest.fixture(scope='module')\ndef big(tmp_path): pass\ndef test_it(big): pass", "as it is written"),
        ("def test_it(): pytest.skip('not today')", "the test was skipped: not today"),
        ("def test_it(): pytest.exit('enough')", "pytest stopped early"),
        ("os.abort()", "pytest ran no test"),
    ],
)
def test_a_run_that_proves_nothing(trial, source, message):
    with pytest.raises(NoResult, match=message):
        trial(source)


def test_tests_that_disagree_are_listed(trial):
    with pytest.raises(CommandError, match=r"name one of them:\n +test_it.py::test_it\[0\] fails .*\n.*\[1\] passes"):
        trial("@pytest.mark.parametrize('x', [0, 1])\ndef test_it(x): assert x")


def test_a_hang_is_a_failure(trial):
    for timeout in (2, 8, 32, 128):  # on a loaded machine, the time can run out before the test starts
        try:
            outcome = trial("def test_it(): __import__('time').sleep(600)", timeout)
            break
        except NoResult as problem:
            assert "pytest was stopped" in str(problem)
    assert (outcome.errors, outcome.needs_isolation) == (("torch_test_utils.Hung",), True)


@pytest.mark.parametrize(
    ("marker", "table"),
    [
        ("upstream('a/b#1')", '["a/b#1"]'),
        ("upstream('a/b#1', case='under vmap')", '["a/b#1".cases."under vmap"]'),
        ("torch_xfail('*', issue='a/b#1')", None),
    ],
)
def test_the_registry_table_to_edit_is_that_of_the_case(trial, marker, table):
    outcome = trial(f"@pytest.mark.{marker}\ndef test_it(): pass")
    assert (outcome.issue, outcome.table) == ("a/b#1", table)
