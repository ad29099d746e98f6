"""`torch-compat bisect` in real environments, on small stand-ins for torch."""

import re
import signal
import subprocess
import sys

import pytest

from tests.torch_test_utils.compat.sleepers import SLEEPER, are_gone, wait_for_sleepers


@pytest.fixture
def bisect(start):
    def bisect(*arguments):
        process = start("bisect", *arguments)
        out, err = process.communicate()
        return process.returncode, out, err

    return bisect


def installs(err):
    return re.findall(r"^\[\d+\] torch (\S+)$", err, re.MULTILINE)


def test_it_finds_a_fix_despite_the_gates_and_the_gate_it_prints_holds(project, bisect):
    source = """
        import pytest, torch, first_extra, second_extra
        from torch_test_utils import torch_matches

        {gates}
        def test_it():
            if torch_matches("<2.5"):
                raise NotImplementedError("not yet")
        """
    gates = "@pytest.mark.torch_skip('*', reason='stale', issue='a/b#1')\n        @pytest.mark.xfail"
    project("test_it.py", source.format(gates=gates))
    project("more.txt", "second-extra")
    project("pyproject.toml", '[tool.torch-compat]\nrequirements = ["first-extra"]\npytest-args = ["other"]')
    project("other/test_other.py", "def test_other(): assert 0")
    extras = ["-r", "more.txt"]

    status, out, err = bisect("test_it.py::test_it", "--between", "2.3", "2.6", *extras)

    assert (status, out) == (0, '@pytest.mark.torch_xfail("<=2.4", issue="a/b#1", raises=NotImplementedError)\n'), err
    assert "between torch 2.4.1 and 2.5.0:\n  2.4.1 fails (NotImplementedError: not yet)\n  2.5.0 passes" in err
    assert installs(err) == ["2.3.*", "2.6.*", "2.5.*", "2.4.*", "2.5.0"]

    project("test_it.py", source.format(gates=out.strip()))
    for version, summary in [("2.4.1", "1 xfailed"), ("2.5.0", "1 passed")]:
        for module in ("torch", "first_extra", "second_extra"):
            project(f"{version}/{module}.py", f"__version__ = '{version}'")
        command = [sys.executable, "-m", "pytest", "-p", "torch_test_utils._plugin", f"-opythonpath={version}"]
        command.append("test_it.py")
        assert summary in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_it_finds_a_crash_that_came_with_a_patch(project, bisect):
    project("test_it.py", "import os, torch\ndef test_it():\n    if torch.__version__ != '2.4.0+cpu': os.abort()")
    status, out, err = bisect("test_it.py", "--between", "2.4", "2.4.0", "--issue", "a/b#2")
    assert status == 0, err
    assert out.splitlines() == [
        "@pytest.mark.isolated",
        '@pytest.mark.torch_xfail(">=2.4.1", issue="a/b#2", raises="torch_test_utils.Crashed")',
    ]


def test_releases_that_do_not_install_or_import_are_not_results(project, bisect):
    project("test_it.py", "import torch\ndef test_it(): assert torch.__version__ == '2.6.0+cpu'")
    status, out, err = bisect("test_it.py", "--between", "2.6", "2.9")
    assert (status, out) == (
        3,
        '@pytest.mark.torch_xfail(">=2.9", issue="pytorch/pytorch#NUMBER", raises=AssertionError)\n',
    )
    assert "left out: the install failed" in err
    assert "left out: it was installed, but `import torch` failed" in err
    assert "The boundary is not exact: 2.7, 2.8 gave no result" in err


def test_it_says_so_when_both_ends_agree_and_fills_a_cache_that_was_chosen(project, bisect, tmp_path):
    project("test_it.py", "def test_it(): pass\ndef test_other(): assert 0")
    cache = tmp_path / "chosen"
    status, out, err = bisect("test_it.py", "--between", "2.9", "2.10", "--cache-dir", cache, "--", "-k", "not other")
    assert (status, out) == (1, "")
    assert "Both ends agree: the test passes on torch 2.9.0 and on 2.10.0." in err
    assert any(cache.iterdir())


def test_an_end_without_a_result_is_an_error(project, bisect):
    project("test_it.py", "def test_it(): pass")
    status, out, err = bisect("test_it.py", "--between", "2.3", "2.10", "--with", "no-such-wheel")
    assert (status, out, installs(err)) == (2, "", ["2.3.*"])
    assert "no result for torch 2.3, an end of the range: the install failed" in err
    assert "no-such-wheel" in err


def test_another_torch_on_the_path_is_noticed(project, bisect):
    project("test_it.py", "def test_it(): pass")
    project("torch.py", "__version__ = '2.9.0'")
    status, _, err = bisect("test_it.py", "--between", "2.3", "2.10")
    assert status == 2
    assert "asked for torch 2.3, but `import torch` gives 2.9.0" in err


@pytest.mark.skipif(sys.platform == "win32", reason="Ctrl-C cannot be sent to one process on Windows")
@pytest.mark.parametrize(("during", "number"), [("test", signal.SIGINT), ("install", signal.SIGTERM)])
def test_an_interrupt_leaves_no_process_and_no_environment(project, start, tmp_path, during, number):
    ready = tmp_path / "ready"
    project("test_it.py", SLEEPER.format(ready=str(ready)))
    if during == "install":
        project("pyproject.toml", '[build-system]\nrequires = []\nbuild-backend = "test_it"\nbackend-path = ["."]')
    process = start("bisect", "test_it.py", "--between", "2.3", "2.6")
    sleepers = wait_for_sleepers(ready, process)
    assert list((tmp_path / "temporary").glob("*/venv"))

    process.send_signal(number)
    out, err = process.communicate()

    assert (process.returncode, out) == (128 + number, "")
    assert err.endswith("torch-compat: interrupted\n")
    assert are_gone(sleepers)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("test_it.py --between 2.3 latest", "expected a release such as 2.7"),
        ("test_it.py --between 2.3 2.3", "two different versions"),
        ("test_it.py --between 2.3 3.1", "bisect each major apart"),
        ("test_it.py --between 2.3 2.4 --timeout 0", "seconds above 0"),
        ("test_it.py --between 2.3 2.4 -r gone.txt", "there is no file gone.txt"),
        ("test_it.py --between 2.3 2.4 --python no-such-python", "cannot run no-such-python"),
        ("gone.py::test_it --between 2.3 2.4", "there is no gone.py"),
    ],
)
def test_bad_arguments_are_refused_before_any_install(project, torch_compat, arguments, message):
    project("test_it.py", "def test_it(): pass")
    status, out, err = torch_compat("bisect", "--no-index", *arguments.split())
    assert (status, out) == (2, "")
    assert message in err
