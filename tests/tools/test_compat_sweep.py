"""The sweep over torch minors, in real environments with tiny stand-ins for torch."""

import sys
import zipfile

from tests.tools.repos import FIRST_DATE, Repo, run

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
MATRIX = f"""
[torch]
"90.1" = {{ python = ["{PYTHON}"] }}
"90.2" = {{ python = ["{PYTHON}"] }}
"90.3" = {{ python = ["{PYTHON}"] }}

[ci]
torch = ["90.1"]
python = "{PYTHON}"
nightly-index = "unused"
"""
TEST = """
import os, torch

def test_example():
    assert torch.__version__ != os.environ.get("BROKEN")
"""


def write_torch(folder, version):
    info = f"torch-{version}.dist-info"
    with zipfile.ZipFile(folder / f"torch-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("torch/__init__.py", f"__version__ = {version!r}\n")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


def test_the_sweep_goes_on_past_failures_resumes_and_cleans_up(tmp_path):
    repo, wheels, scratch = Repo.create(tmp_path / "repo", real_packages=True), tmp_path / "wheels", tmp_path / "tmp"
    for name, text in {
        "matrix.toml": MATRIX,
        "tools/requirements/tests.txt": "pytest-xdist\n",
        "tests/test_example.py": TEST,
        "docs/compatibility.md": "",
    }.items():
        repo.write(name, text)
    repo.commit(FIRST_DATE)
    wheels.mkdir()
    scratch.mkdir()

    def sweep(*minors, **variables):
        variables |= {"UV_FIND_LINKS": str(wheels), "UV_TORCH_BACKEND": None, "TMPDIR": str(scratch)}
        done = run(sys.executable, "-m", "tools.compat", *minors, cwd=repo.path, check=False, **variables)
        assert list(scratch.glob("environment-*")) == []
        return done.returncode, done.stdout, (repo.path / "docs/compatibility.md").read_text(encoding="utf-8")

    write_torch(wheels, "90.2.0")
    write_torch(wheels, "90.3.1")
    status, output, page = sweep(BROKEN="90.2.0")
    assert status == 1 and "did not pass on torch 90.1, 90.2." in output
    assert "No results for torch 90.1." in page and "test_example" in page.replace("\\", "") and "90.3.1" in page

    write_torch(wheels, "90.1.0")
    status, output, page = sweep()
    assert status == 0 and output.count("passed earlier") == 1 and "90.3: passed earlier" in output
    assert "No results" not in page and "test_example" not in page.replace("\\", "")

    repo.write("tests/test_example.py", TEST + "# changed\n")
    status, output, after_one_minor = sweep("90.3")
    assert status == 0 and "passed earlier" not in output and after_one_minor == page
