"""torch-api record, and the shipped database.

Recording a real torch takes a minute, so the torch here is a miniature. tests/upstream/test_api_database.py compares
the shipped recordings with the real one.
"""

import json
import os
import subprocess
import sys
import time
import venv
import zipfile

import pytest

from tools.matrix import read_matrix
from torch_api_check import check
from torch_api_check._data.archive import SHIPPED, Archive

MINIATURE = {
    "torch/__init__.py": """
        from . import _C, _jit_internal
        __version__ = "2.99.0.dev1+vendor"
        class Tensor(_C.TensorBase): ...
        def novelty(x, *, fast=True): ...
        def relic():
            import warnings
            warnings.warn("relic is deprecated. Use torch.novelty instead.")
        if False:
            def on_other_builds(): ...
    """,
    "torch/_C.py": "class TensorBase: ...\n_VariableFunctions = None",
    "torch/_jit_internal.py": "",
    "torch/include/ATen/novelty.h": "",
    "torchaudio/__init__.py": "__version__ = '2.99'\ndef listen(path): ...",
    "torchvision/__init__.py": "from . import ops\nraise RuntimeError('built for another torch')",
    "torchvision/ops.py": "",
    "torch/needs_more.py": "import a_package_that_is_not_installed",
    "torch/crashes.py": "import os\nos._exit(1)",
}


@pytest.fixture
def python(tmp_path_factory):
    """An interpreter with no packages."""
    folder = tmp_path_factory.mktemp("environment")
    builder = venv.EnvBuilder()
    builder.create(folder)
    return builder.ensure_directories(folder).env_exe


def test_record_and_check_against_it(project, cli, python, tmp_path, monkeypatch):
    project({f"site-packages/{name}": text for name, text in MINIATURE.items()})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    assert cli("record", "own.zip", "--python", python).status == 0

    uses = "relu", "novelty(1, slow=1)", "relic()", "on_other_builds", "needs_more.thing", "crashes.thing"
    project({"a.py": "import torch\n" + "\n".join(f"torch.{use}" for use in uses)})
    own = [f for f in check(recordings=["own.zip"]).findings if "2.99.0.dev1+vendor" in f.versions]
    assert [(f.rule, f.name) for f in own] == [
        ("missing-name", "torch.relu"),
        ("missing-argument", "torch.novelty"),
        ("deprecated", "torch.relic"),
    ]
    project({"b.py": "import torchaudio, torchvision\ntorchaudio.listen(1, 2), torchvision.models"})
    project({"c.cpp": "#include <ATen/novelty.h>\n#include <ATen/ATen.h>"})
    own = [f for f in check(["b.py", "c.cpp"], recordings=["own.zip"]).findings if "2.99.0.dev1+vendor" in f.versions]
    assert [(f.rule, f.name) for f in own] == [
        ("missing-argument", "torchaudio.listen"),
        ("missing-name", "ATen/ATen.h"),
    ]
    assert "is in torch 2.99.0.dev1+vendor" in cli("history", "novelty", "--recording", "own.zip").out
    assert "torch.novelty: added" in cli("diff", "2.16", "2.99.0.dev1+vendor", "--recording", "own.zip").out


def start_recording(python, site):
    command = [sys.executable, "-m", "torch_api_check", "record", "own.zip", "--python", python]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(site)}, stdout=subprocess.DEVNULL)


def test_two_recordings_at_once_are_both_kept(write, python, tmp_path):
    for version, other in (("2.98", "2.99"), ("2.99", "2.98")):
        write({f"{version}/{name}": text.replace("2.99", version) for name, text in MINIATURE.items()})
        # Each waits for the other, so that both have started before either writes.
        ours, theirs = (repr(str(tmp_path / name / "started")) for name in (version, other))
        waits = f"import os, time\nopen({ours}, 'w')\nwhile not os.path.exists({theirs}): time.sleep(0.01)"
        write({f"{version}/torch/waits.py": waits})
    with start_recording(python, tmp_path / "2.98") as first, start_recording(python, tmp_path / "2.99") as second:
        assert (first.wait(), second.wait()) == (0, 0)
    assert [release.label[:4] for release in Archive(tmp_path / "own.zip").releases] == ["2.98", "2.99"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_sigterm_leaves_no_child(write, python, tmp_path):
    pid = tmp_path / "pid"
    write({"site/torch.py": f"import os, time\nos.symlink(str(os.getpid()), {str(pid)!r})\ntime.sleep(60)"})
    with start_recording(python, tmp_path / "site") as command:
        while not pid.is_symlink() and command.poll() is None:
            time.sleep(0.01)
        command.terminate()
    assert command.returncode == 143
    with pytest.raises(ProcessLookupError):
        os.kill(int(os.readlink(pid)), 0)


def test_record_without_torch(write, cli, python, tmp_path):
    run = cli("record", "own.zip", "--python", python)
    assert run.status == 2 and "No module named 'torch'" in run.err
    assert not (tmp_path / "own.zip").exists()


def test_record_leaves_another_kind_of_file_alone(write, cli, tmp_path):
    write({"notes.txt": "mine"})
    assert "not a readable recording" in cli("record", "notes.txt").err
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_recording_of_a_later_format(write, cli):
    with zipfile.ZipFile("new.zip", "w") as archive:
        archive.writestr("index.json", json.dumps({"format": 2}))
    assert "Upgrade torch-api-check" in cli("history", "relu", "--recording", "new.zip").err


def test_the_database_is_small_and_has_every_minor():
    labels = [release.label for release in Archive(SHIPPED).releases]
    assert labels == ["1.13", *(f"2.{minor}" for minor in range(len(labels) - 1))]
    assert set(read_matrix().minors) <= set(labels)
    assert SHIPPED.stat().st_size < 3_000_000
