"""What a fresh process imports."""

import subprocess
import sys

import pytest

from torch_test_utils._core.build import Build
from torch_test_utils._core.results import Result, Run, write_run


def heavy_imports(source):
    report = "\nimport sys; print('\\nimported:', *sorted({'pytest', '_pytest', 'torch'} & set(sys.modules)))"
    done = subprocess.run([sys.executable, "-c", source + report], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1].split()[1:]


def test_the_check_sees_an_import_of_pytest():
    assert heavy_imports("import torch_test_utils.gates._plugin") == ["_pytest", "pytest"]


def test_the_core_imports_neither_torch_nor_pytest():
    source = """
import importlib, pkgutil, torch_test_utils._core as core
assert [importlib.import_module(f"{core.__name__}.{found.name}") for found in pkgutil.iter_modules(core.__path__)]
"""
    assert heavy_imports(source) == []


@pytest.mark.parametrize("words", ["--help", "gates --help", "bisect --help", "report run.json --html page.html"])
def test_a_command_that_runs_no_test_does_not_import_pytest(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = Run(Build("2.7.1"), "3.11.0", "linux", "x86_64", "cpu", None, "2025-01-01", [], {"t": Result("passed")})
    write_run(run, tmp_path / "run.json")
    source = f"""
from torch_test_utils.compat._cli import main
try:
    assert main({words.split()}) == 0
except SystemExit as stop:
    assert stop.code == 0
"""
    assert heavy_imports(source) == []
