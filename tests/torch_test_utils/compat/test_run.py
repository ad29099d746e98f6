"""`torch-compat run` in real environments, on small stand-ins for torch."""

import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from tests.torch_test_utils.compat.cells import PROJECT, PYTHON, outcomes, results
from tests.torch_test_utils.compat.sleepers import SLEEPER, are_gone, wait_for_sleepers
from tests.torch_test_utils.compat.wheelhouse import repack
from tools.workspace import ROOT

not_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="a signal cannot be sent to one process there")


def test_a_project_without_a_table_runs_on_both_ends_of_its_range_and_nothing_moves_torch(project, run):
    needs = 'dependencies = ["torch>=2.4,<2.11", "companion"]\noptional-dependencies = { test = ["first-extra"] }'
    project("pyproject.toml", PROJECT + needs)
    project("src/sample.py", "")
    project(
        "tests/test_it.py",
        """
        import companion, first_extra, sample, torch
        def test_companion(): assert (torch.__version__, companion.__version__) != ("2.4.1+cpu", "0.25")
        def test_new(): assert torch.__version__ == "2.10.0+cpu", "not there yet"
        """,
    )
    project("tests/test_module.py", "import torch\nassert torch.__version__ == '2.10.0+cpu'\ndef test_module(): pass")

    status, out, err = run(*(["--torch=2.4", "--torch=2.10"] if sys.version_info >= (3, 13) else []))

    assert status == 1, err
    assert "uv installs the project, extra test" in err
    assert f"[1/2] torch 2.4, Python {PYTHON}" in err and f"[2/2] torch 2.10, Python {PYTHON}" in err
    assert outcomes("2.4") == {"test_companion": "passed", "test_new": "failed", "tests/test_module.py": "error"}
    assert results("2.10").clean and len(results("2.10").tests) == 3
    assert "1 of 2 runs" in out
    assert "test_new" in Path("results/compatibility.html").read_text(encoding="utf-8")


def test_the_table_and_the_command_line_decide_what_is_installed_and_run(project, run):
    project(
        "pyproject.toml",
        """
        [dependency-groups]
        checks = ["first-extra"]

        [tool.torch-compat]
        torch = ["1.13", "2.6"]
        groups = ["checks"]
        requirements = ["-r pinned.txt"]
        pytest-args = "-k 'not left_out'"

        [tool.torch-compat.per-torch.">=2"]
        requirements = ["second-extra"]
        pytest-args = ["--deselect", "test_it.py::test_old"]
        """,
    )
    project("pinned.txt", "numpy\ntorch==2.10.0  # what the developers happen to use\n")
    project(
        "test_it.py",
        """
        import first_extra, numpy, torch
        from importlib.util import find_spec
        def test_left_out(): assert 0
        def test_deselected(): assert 0
        def test_old(): assert numpy.__version__ == "1.26.4" and not find_spec("second_extra")
        def test_either(): assert torch.__version__ == "1.13.1+cpu" or (numpy.__version__ == "2.2.0" and find_spec("second_extra"))
        """,  # noqa: E501
    )

    status, _, err = run("--markdown", "page.md", "--", "--deselect", "test_it.py::test_deselected")

    assert status == 0, err
    assert outcomes("1.13") == {"test_old": "passed", "test_either": "passed"}
    assert outcomes("2.6") == {"test_either": "passed"}
    assert "These pins are ignored" in err and "torch==2.10.0" in err
    assert "1.13.1" in Path("page.md").read_text(encoding="utf-8")


def test_a_release_that_does_not_install_is_a_column_that_says_why_and_the_others_run(project, run):
    project("test_it.py", "def test_it(): pass")

    status, out, err = run("--torch", ">=2.7,<=2.9", "--results", "out")

    assert status == 1, err
    assert "libcudart.so is missing" in results("2.7", folder="out").problems[0]
    assert "torch==2.8" in results("2.8", folder="out").problems[0].replace(">=", "==")
    assert results("2.9", folder="out").clean
    for text in (out, Path("out/compatibility.html").read_text(encoding="utf-8")):
        assert "libcudart.so is missing" in text and "did not install" in text


def test_a_pair_without_a_wheel_says_so(project, start):
    project("test_it.py", "def test_it(): pass")
    process = start("run", "--torch", "2.2", "--python", "3.14")
    out, _ = process.communicate()
    assert process.returncode == 1
    assert "torch 2.2 has no wheel for Python 3.14, only for 3.10 to 3.12 on " in out


def test_a_project_that_rules_a_release_out_does_not_get_another_torch(project, run):
    project("pyproject.toml", PROJECT + 'dependencies = ["torch>=2.5"]')
    project("test_it.py", "def test_it(): pass")
    status, out, _ = run("--torch", "2.4")
    assert (status, results("2.4").tests) == (1, {})
    assert "depends on torch>=2.5" in out


def test_setuptools_does_not_take_the_results_folder_for_a_package(project, run, tmp_path):
    repack(tmp_path, metadata.distribution("setuptools"))
    project("pyproject.toml", '[build-system]\nrequires = ["setuptools"]\n[project]\nname = "flat"\nversion = "7"')
    project("flat/__init__.py", "")
    project("tests/test_it.py", "from importlib.metadata import version\ndef test_it(): assert version('flat') == '7'")
    status, _, err = run("--torch=2.4", "--find-links", tmp_path)
    assert (status, 'add include = ["flat*"]' in err) == (0, True), err


def test_a_missing_package_comes_with_its_remedy(project, run):
    project("conftest.py", "import scipy")
    status, out, err = run("--torch=2.4")
    assert (status, "pytest could not start: ModuleNotFoundError" in out) == (1, True), out
    assert "The tests import scipy, which the environment lacks. To install more, give --with NAME" in err


def test_another_torch_on_the_path_gives_no_results(project, run):
    project("pytest.ini", "[pytest]\npythonpath = vendor")
    project("vendor/torch.py", "__version__ = '2.9.0'")
    project("test_it.py", "import torch\ndef test_it(): pass")
    status, out, _ = run("--torch", "2.4")
    assert (status, results("2.4").tests) == (1, {})
    assert "asked for torch 2.4, but pytest found torch 2.9.0" in out


def test_a_kept_environment_is_reused_until_what_it_should_hold_changes(project, run):
    project("pyproject.toml", PROJECT)
    project("src/sample.py", "VALUE = 1")
    project("test_it.py", "import sample\ndef test_it(): assert sample.VALUE == 20")
    assert run("--torch=2.4", "--keep")[0] == 1

    project("src/sample.py", "VALUE = 20")
    status, _, err = run("--torch=2.4", "--keep")
    assert (status, "kept environment" in err) == (0, True), err

    status, _, err = run("--torch=2.4", "--keep", "--skip-passed")
    assert (status, "passed earlier" in err) == (0, True), err

    project("pyproject.toml", PROJECT + 'dependencies = ["first-extra"]')
    project("test_it.py", "import first_extra\ndef test_it(): pass")
    status, _, err = run("--torch=2.4", "--keep", "--skip-passed")
    assert (status, "kept environment" in err, "passed earlier" in err) == (0, False, False), err


def test_a_kept_nightly_build_leaves_no_download_of_an_earlier_one(project, run):
    project("test_it.py", "def test_it(): pass")
    project(f".torch-compat/torch-nightly-py{PYTHON}/cache/yesterday", "")
    status, _, err = run("--torch=nightly", "--keep")
    assert (status, results("nightly").torch.version) == (0, "2.11.0.dev1"), err
    assert not Path(".torch-compat/.cache").exists() and not list(Path(".torch-compat").glob("*/cache/yesterday"))


def test_a_run_that_ends_early_says_how(project, run):
    project(
        "test_it.py",
        """
        import os
        def test_exit(): os._exit(9)
        """,
    )
    project("wrong.py", "import pytest\n@pytest.mark.torch_xfail('<2')\ndef test_it(): pass")
    for arguments, reason in [
        (["--", "-k", "exit"], "exited with status 9 during test_it.py::test_exit"),
        (["--", "-n2"], "pytest could not start: unrecognized arguments: -n2"),
        (["--", "-k", "nothing"], "no test"),
        (["--", "wrong.py"], "refused to run the tests: wrong.py:2: torch_xfail on test_it: issue is missing"),
    ]:
        status, out, err = run("--torch=2.4", "--keep", *arguments)
        assert (status, reason in out) == (1, True), out + err
        assert ("need pytest-xdist" in err) == ("-n2" in arguments)


def test_a_crash_costs_no_other_result_and_suggest_can_gate_it(project, run, torch_compat):
    project("pytest.ini", "[pytest]\naddopts = -x")
    project(
        "test_it.py",
        """
        import os, pytest, torch
        def test_before(): pass
        @pytest.mark.parametrize("size", [1, 2, 3, 4])
        def test_crash(size): size > 1 and torch.__version__ == "2.4.1+cpu" and os.abort()
        def test_after(): pass
        """,
    )
    status, _, err = run("--torch=2.4", "--torch=2.5", "--keep")
    assert (status, err.count("starting again"), results("2.4").problems) == (1, 2, []), err
    assert list(outcomes("2.4").values()) == ["passed", "passed", "passed", "failed", "failed", "failed"]

    torch_compat("suggest", "results", "--write")
    status, _, err = run("--torch=2.4", "--keep")
    assert (status, results("2.4").totals) == (0, {"passed": 3, "skipped": 3}), err


def test_a_crash_that_needs_an_earlier_test_is_not_hidden_by_the_second_try(project, run):
    project("test_it.py", "import os\nseen = []\ndef test_a(): seen.append(1)\ndef test_b(): seen and os.abort()")
    status, out, _ = run("--torch=2.4")
    assert (status, "test_it.py::test_b, which does not crash alone" in out) == (1, True), out


def test_a_package_that_names_torch_only_in_an_extra_still_comes_in_a_version_that_suits_it(project, run):
    project("test_it.py", "import models\ndef test_it(): assert 0, models.__version__")
    run("--torch=2.4", "--torch=2.6", "--with=models")
    run("--torch=2.5", "--with=models>=5")
    messages = [results(torch).tests["test_it.py::test_it"].message for torch in ("2.4", "2.5", "2.6")]
    assert [message.splitlines()[0] for message in messages] == [f"AssertionError: {version}" for version in "455"]


def test_a_torchvision_from_years_before_is_no_substitute_for_the_right_one(project, run):
    status, out, _ = run("--torch=2.4", "--with=torchvision")
    assert (status, "did not install" in out, "torchvision>=0.14" in out) == (1, True, True), out


@pytest.mark.skipif(sys.platform == "win32", reason="pyenv does not run there")
def test_bytecode_stays_out_of_a_project_that_wants_none_and_a_python_of_pyenv_is_found(project, start, tmp_path):
    launcher = tmp_path / "pyenv/versions/3.99.1/bin/python"
    launcher.parent.mkdir(parents=True)
    launcher.symlink_to(Path(sys.executable).resolve())
    project("test_it.py", "import torch, os\ndef test_it(): assert os.path.exists(torch.__cached__)")
    variables = {"PYTHONDONTWRITEBYTECODE": "1", "PYENV_ROOT": str(tmp_path / "pyenv")}
    process = start("run", "--torch=2.4", "--python=3.99", **variables)
    _, err = process.communicate()
    assert (process.returncode, list(Path().rglob("*.pyc"))) == (0, []), err


def test_shards_divide_the_tests(project, run):
    project("test_it.py", "def test_a(): pass\ndef test_b(): pass\ndef test_c(): pass")
    for shard in ("1/2", "2/2", "4/4"):  # the last is empty
        status, _, err = run("--torch=2.4", "--keep", "--shard", shard)
        assert status == 0, err
    assert (list(outcomes("2.4", "-1of2")), list(outcomes("2.4", "-2of2"))) == (["test_a", "test_c"], ["test_b"])
    assert "Left off the page" not in err


def interrupt(project, begin, tmp_path, number):
    """Stop a run of two releases during the second. Return the command's exit status and standard error."""
    ready = tmp_path / "ready"
    project("sleeper.py", SLEEPER.format(ready=str(ready)))
    project(
        "test_it.py",
        f"""
        import os, sleeper, torch
        def test_it():
            if torch.__version__ == "2.5.1+cpu" and not os.path.exists({str(ready)!r}):
                sleeper.sleep()
        """,
    )
    process = begin("--torch=2.4", "--torch=2.5")
    sleepers = wait_for_sleepers(ready, process)
    assert len(list((tmp_path / "temporary").glob("*/venv"))) == 1
    process.send_signal(number)
    _, err = process.communicate()
    assert are_gone(sleepers, timeout=60)
    assert results("2.4").clean and not results("2.5").clean
    return process.returncode, err


@not_on_windows
def test_ctrl_c_leaves_no_process_and_the_next_run_resumes(project, begin, run, tmp_path):
    status, err = interrupt(project, begin, tmp_path, signal.SIGINT)
    assert (status, "again to resume" in err) == (130, True)
    assert not list((tmp_path / "temporary").glob("*/venv"))

    status, _, err = run("--torch=2.4", "--torch=2.5")

    assert (status, err.count("installing")) == (0, 1), err
    assert f"torch 2.4, Python {PYTHON}: passed earlier" in err


@not_on_windows
def test_after_a_kill_the_next_run_cleans_up_and_a_changed_file_rules_out_resuming(project, begin, run, tmp_path):
    interrupt(project, begin, tmp_path, signal.SIGKILL)
    project("test_it.py", "def test_it(): assert 0")

    status, _, err = run("--torch=2.4")

    assert (status, outcomes("2.4")) == (1, {"test_it": "failed"})
    assert "test_it.py has changed since" in err
    assert f"may have changed after they ran: torch-2.5-py{PYTHON}.json" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "does not say which torch it needs; give --torch VERSION"),
        ("--torch latest", "'latest' is not a torch version"),
        ("--torch 1.12", "torch 1.12 is too old; name 1.13 or later"),
        ("--torch 2.4 --python 3.9", "Python 3.9 is too old"),
        ("--torch 2.4 --python no-such-python", "cannot run no-such-python"),
        ("--torch 2.4 --shard 3/2", "from 1/3 to 3/3"),
        ("--torch 2.4 --with torch==2.5", "would choose torch"),
        ("--torch 2.4 -r gone.txt", "there is no file gone.txt"),
        ("--torch 2.4 --results .", "names the project's own folder"),
        ("--torch 2.4 --results pytest.ini", "pytest.ini"),
        ("--torch 2.4 --markdown results.json", "looks like a results file"),
        ("--torch 2.4 --markdown pytest.ini", "pytest.ini exists and is not a page that torch-compat wrote"),
        ("--torch 2.4 --repeat-failures 0", "a whole number from 1"),
    ],
)
def test_bad_arguments_are_refused_before_any_install(project, torch_compat, arguments, message):
    status, out, err = torch_compat("run", "--no-index", *arguments.split())
    assert (status, out, "installing\n" in err) == (2, "", False)
    assert message in err


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="the stand-ins are for releases with no wheel for this Python")
def test_the_manuals_noxfile_makes_a_session_of_each_cell(project, wheels, user_variables):
    page = (ROOT / "docs/ci.md").read_text(encoding="utf-8")
    project("noxfile.py", page.partition("```py\n")[2].partition("```")[0])
    project("pyproject.toml", f'[tool.torch-compat]\ntorch = ["2.9", "2.10"]\npython = "{PYTHON}"')
    project("pytest.ini", "[pytest]")
    project("test_it.py", "def test_it(): pass")
    nox = [sys.executable, "-m", "nox", "-s", f"tests(torch-2.10-py{PYTHON})"]
    subprocess.run([*nox, "--", "--no-index", "--find-links", wheels], env=user_variables, check=True)
    assert results("2.10").clean and len(list(Path("results").glob("*.json"))) == 1
