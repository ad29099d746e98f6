import textwrap

import pytest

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
