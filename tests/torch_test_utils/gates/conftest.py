import json
import sys
import types

import pytest


@pytest.fixture
def run(pytester, monkeypatch):
    """Return a function that runs pytest on the test module `source`, with only our plugin and any given by `-p`."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(source, *arguments, subprocess=False):
        if source is not None:
            pytester.makepyfile(test_it=source)
        runner = pytester.runpytest_subprocess if subprocess else pytester.runpytest_inprocess
        return runner("-p", "torch_test_utils._plugin", "--strict-markers", *arguments)

    return run


@pytest.fixture
def pretend(monkeypatch):
    """Return a function that replaces `torch` with a fake module of the given version and number of GPUs."""

    def pretend(version="2.7.1+cpu", *, gpus=0, cuda=None, hip=None):
        torch = types.ModuleType("torch")
        torch.__version__ = version
        torch.version = types.SimpleNamespace(cuda=cuda, hip=hip, git_version="0123456789")
        torch.cuda = types.SimpleNamespace(
            is_available=lambda: gpus > 0,
            device_count=lambda: gpus,
            current_device=lambda: 0,
            get_device_name=lambda: "Pretend 100",
        )
        torch.device = lambda *parts: parts
        torch.ones = lambda size, device: types.SimpleNamespace(sum=lambda: types.SimpleNamespace(item=lambda: 1.0))
        monkeypatch.setitem(sys.modules, "torch", torch)
        return torch

    return pretend


@pytest.fixture
def results(pytester):
    """Read the file that `--torch-results=run.json` wrote."""
    return lambda: json.loads((pytester.path / "run.json").read_text(encoding="utf-8"))
