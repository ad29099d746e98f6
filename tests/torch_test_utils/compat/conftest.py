import os
import subprocess
import sys
import textwrap

import pytest

from tests.torch_test_utils.compat import wheelhouse
from tests.torch_test_utils.compat.cells import PYTHON
from torch_test_utils.compat._cli import main


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Work in an empty project, and return a function that writes its files."""
    folder = tmp_path / "my project"
    folder.mkdir()
    monkeypatch.chdir(folder)

    def write(name, text):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")

    # Loading the plugins that happen to be installed would take most of each run's time.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    write("pytest.ini", "[pytest]\naddopts = -p torch_test_utils._plugin\n")
    return write


@pytest.fixture
def torch_compat(capsys):
    """Return a function that runs torch-compat in this process and returns its exit status, stdout and stderr."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    wheelhouse.fill(folder)
    return folder


@pytest.fixture
def user_variables(tmp_path):
    """Yield environment variables for a torch-compat subprocess that creates virtual environments.

    After the test, check that the command left nothing in the temporary folder or the cache folder.
    """
    scratch, caches = tmp_path / "temporary", tmp_path / "caches"
    scratch.mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("UV_", "PIP_", "PYTEST_"))}
    env |= dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(scratch))
    env |= {"XDG_CACHE_HOME": str(caches), "PIP_CONFIG_FILE": os.devnull, "UV_NO_CONFIG": "1"}
    yield env | {"PYTHONDONTWRITEBYTECODE": "", "UV_PYTHON_DOWNLOADS": "never"}
    assert [path for path in scratch.iterdir() if not path.name.endswith(".lock")] == []  # uv leaves lock files
    assert not caches.exists()


@pytest.fixture
def start(project, wheels, user_variables):
    """Return a function that starts torch-compat as a subprocess, with `wheels` as its only source of packages."""
    project("pytest.ini", "[pytest]\n")
    started = []

    def start(command, *arguments, index=("--no-index", "--find-links", wheels), **variables):
        words = [sys.executable, "-m", "torch_test_utils.compat", command, *index]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
        env = {name: value for name, value in (user_variables | variables).items() if value is not None}
        started.append(subprocess.Popen([*words, *arguments], env=env, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.communicate()


@pytest.fixture
def begin(start):
    """Return a function that starts `torch-compat run` on this Python. The fake torch wheels install on any Python."""
    return lambda *arguments, **variables: start("run", "--python", PYTHON, *arguments, **variables)


@pytest.fixture
def run(begin):
    def run(*arguments, **variables):
        process = begin(*arguments, **variables)
        out, err = process.communicate()
        return process.returncode, out, err

    return run
