"""How common/ gets into a package."""

import shutil
import subprocess
import sys

import pytest

from tools.workspace import ROOT

INIT = "packages/torch-api-check/src/torch_api_check/_common/__init__.py"


@pytest.fixture
def source(tmp_path):
    """The src folder of a package that has been built once, in a repository with two common modules."""
    for name, content in {
        "common/answer.py": b"TEXT = 'first'",
        "common/gone.py": b"",
        "tools/common_code.py": (ROOT / "tools/common_code.py").read_bytes(),
        "packages/demo/src/demo/_common/__init__.py": (ROOT / INIT).read_bytes(),
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    subprocess.run([sys.executable, tmp_path / "tools/common_code.py"], check=True)
    return tmp_path / "packages/demo/src"


def imported(folder):
    code = "from demo._common.answer import TEXT; print(TEXT)"
    return subprocess.check_output([sys.executable, "-B", "-c", code], cwd=folder, text=True).strip()


def test_a_checkout_sees_an_edit_and_an_installed_package_has_its_own_copy(source, tmp_path):
    installed = shutil.copytree(source, tmp_path / ".venv/Lib/site-packages")
    (tmp_path / "common/answer.py").write_text("TEXT = 'edited'")
    assert (imported(source), imported(installed)) == ("edited", "first")


def test_the_next_build_follows_edits_and_deletions(source, tmp_path):
    (tmp_path / "common/answer.py").write_text("TEXT = 'edited'")
    (tmp_path / "common/gone.py").unlink()
    subprocess.run([sys.executable, tmp_path / "tools/common_code.py"], check=True)
    assert {path.name for path in source.glob("demo/_common/*.py")} == {"__init__.py", "answer.py"}
    assert (source / "demo/_common/answer.py").read_text() == "TEXT = 'edited'"


def test_both_packages_load_the_common_code_alike():
    assert len({path.read_bytes() for path in ROOT.glob("packages/*/src/*/_common/__init__.py")}) == 1
