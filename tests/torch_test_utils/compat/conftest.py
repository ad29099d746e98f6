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
    """Run the command in this process, and return its exit status, standard output and standard error."""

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
    """Variables for a command that makes environments. It may leave nothing in the temporary or the cache folder."""
    scratch, caches = tmp_path / "temporary", tmp_path / "caches"
    scratch.mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("UV_", "PIP_", "PYTEST_"))}
    env |= dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(scratch))
    env |= {"XDG_CACHE_HOME": str(caches), "PIP_CONFIG_FILE": os.devnull, "UV_NO_CONFIG": "1"}
    yield env | {"PYTHONDONTWRITEBYTECODE": "", "UV_PYTHON_DOWNLOADS": "never"}
    assert [path for path in scratch.iterdir() if not path.name.endswith(".lock")] == []  # uv's own
    assert not caches.exists()


@pytest.fixture
def start(project, wheels, user_variables):
    """Return a function that starts a command as a user would, with the wheelhouse as its only source of packages."""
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
    """Start `run` on this Python. The stand-ins install on any, whatever the real releases have wheels for."""
    return lambda *arguments, **variables: start("run", "--python", PYTHON, *arguments, **variables)


@pytest.fixture
def run(begin):
    def run(*arguments, **variables):
        process = begin(*arguments, **variables)
        out, err = process.communicate()
        return process.returncode, out, err

    return run
