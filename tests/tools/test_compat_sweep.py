"""`nox -s compat`, in real environments with tiny stand-ins for torch."""

import sys

import pytest

from tests.sure_release.repos import FIRST_DATE, run
from tests.tools.repos import Repo
from tests.torch_test_utils.compat.wheelhouse import stand_in
from tools.matrix import read_matrix
from tools.suite import compat_arguments

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
TEST = """
import os, importlib.util, torch

def test_example():
    assert importlib.util.find_spec("frontend_hooks") and torch.__version__ != os.environ.get("BROKEN")
"""


def test_the_sweep_goes_on_past_a_failure_and_then_repeats_only_that(tmp_path):
    repo = Repo.with_tools(tmp_path / "repo", packages=["frontend-hooks", "torch-test-utils"])
    old, new = (minor.version for minor in read_matrix().minors_for(PYTHON)[-2:])
    for name, text in {
        "pyproject.toml": f'[tool.torch-compat]\ntorch = ">={old},<={new}"\nrequirements = ["pytest-xdist"]',
        "matrix.toml": f'[ci]\ntorch = []\npython = "{PYTHON}"',
        "tests/test_example.py": TEST,
        "docs/compatibility.md": "",
    }.items():
        repo.write(name, text)
    repo.commit(FIRST_DATE)
    for minor in (old, new):  # later than any real patch, so that the installer prefers them
        stand_in(tmp_path, "torch", f"{minor}.99", f"__version__ = '{minor}.99'")

    def sweep(**variables):
        variables |= {"UV_FIND_LINKS": str(tmp_path), "UV_TORCH_BACKEND": None}
        command = ["-m", "nox", "-R", "-s", "compat", "--", "--", "--numprocesses=0"]
        done = run(sys.executable, *command, cwd=repo.path, check=False, **variables)
        return done.returncode, done.stdout, (repo.path / "docs/compatibility.md").read_text(encoding="utf-8")

    status, output, page = sweep(BROKEN=f"{old}.99")
    assert status == 1 and "test_example" in page.replace("\\", "") and f"{new}.99" in page, output

    status, output, page = sweep()
    assert status == 0 and output.count("passed earlier") == 1, output
    assert f"{old}.99" in page and "test_example" not in page.replace("\\", "")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", "--torch=2.4 --torch=2.5 --markdown=docs/compatibility.md --skip-passed"),
        ("2.5 --device cuda", "--torch=2.5 --device cuda --skip-passed"),
        ("--fresh --torch 2.4", "--fresh --torch 2.4"),
    ],
)
def test_only_a_run_of_every_minor_writes_the_page(given, expected):
    arguments = compat_arguments(given.split(), "3.11", ["2.4", "2.5"], [])
    assert arguments[: arguments.index("--python=3.11")] == expected.split()
