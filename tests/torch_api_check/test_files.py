"""Which files are read, in which encodings, and what happens to those that cannot be."""

import subprocess
import sys

import pytest

from torch_api_check import CheckError, check

BROKEN = "import torch\ntorch.char\n"


def paths(report):
    return [finding.place.path.name for finding in report.findings]


def test_environments_and_ignored_files_are_skipped(project):
    subprocess.run(["git", "init", "--quiet"], check=True)
    project({".gitignore": "build/\n*_generated.py\n", "any name/pyvenv.cfg": "", "conda/conda-meta/history": ""})
    project(dict.fromkeys(["kept.py", "build/a.py", "b_generated.py", "any name/c.py", "conda/d.py"], BROKEN))
    assert paths(check()) == ["kept.py"]
    assert paths(check(["build", "b_generated.py"])) == ["b_generated.py", "a.py"]


def test_a_single_file_sees_the_projects_helpers_and_callers(project):
    project(
        {
            "src/demo/__init__.py": "from .compat import NEW\nif NEW:\n    from . import modern\n",
            "src/demo/compat.py": "import torch\nNEW = torch.__version__ >= '2.5'\ntorch.char\n",
            "src/demo/modern.py": "import torch\ntorch.nn.Buffer\n",
            "tests/test_it.py": "import torch\nfrom demo.compat import NEW\nNEW and torch.accelerator\n",
        }
    )
    report = check(["src/demo/modern.py", "tests/test_it.py"])
    assert [(finding.name, finding.versions) for finding in report.findings] == [("torch.accelerator", ("2.5",))]


def test_below_the_range_a_single_files_minimum_is_its_own(project):
    guard = "import torch\nif torch.__version__ >= '2.3':\n    "
    project({"demo/__init__.py": f"{guard}from . import modern\n", "demo/modern.py": "import torch\ntorch.uint16\n"})
    assert check(["demo"]).minimum == "1.13"
    assert check(["demo/modern.py"]).minimum == "2.3"
    assert check(["demo/modern.py"], torch=">=2.0").minimum == "1.13"
    project({"demo/modern.py": f"def _use():\n    torch.uint16\n{guard}_use()\n"})
    assert check(["demo/modern.py"]).minimum == "1.13"


@pytest.mark.parametrize(
    ("encoding", "first_line"),
    [("utf-8", ""), ("utf-8-sig", ""), ("latin-1", "# coding: latin-1"), ("cp1252", "# -*- coding: cp1252 -*-")],
)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(project, encoding, first_line, end):
    project({"a.py": end.join([first_line, "import torch", "\f", 'x = "é", torch.char']).encode(encoding)})
    report = check()
    assert report.failures == {}
    assert [(f.place.line, f.place.column, f.place.source) for f in report.findings] == [(4, 10, 'x = "é", torch.char')]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("bad.py", "def f(:\n", "does not parse: line 1"),
        ("bad.py", b"x = 1\0", "does not parse"),
        ("bad.py", b"x = '\xe9'", "cannot be decoded"),
        ("bad.py", "x = 1".encode("utf-16"), "Save it as UTF-8"),
        ("bad.py", b"#" * (6 << 20), "too large"),
        ("bad.py", "x = " + "(" * 500 + ")" * 500, "too many nested"),
        ("bad.py", "x = " + "-" * 20_000 + "1", "nests too deeply"),
        ("bad.py", "x = a" + " + a" * 20_000, "nests too deeply"),
        ("bad.ipynb", "{", "Jupyter notebook"),
        ("bad.ipynb", "[" * 200_000, "nests too deeply"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_an_unreadable_file_is_named_and_the_rest_are_checked(project, cli, name, content, cause):
    project({name: content, "good.py": BROKEN})
    run = cli("check")
    assert run.status == 2
    assert f"{name} was not checked" in run.err and cause in run.err
    assert "good.py:2:1" in run.out


def test_a_long_chain_of_elif(project):
    project({"a.py": "import torch\nif x == 0: pass\n" + "elif x == 1: pass\n" * 400 + "else: torch.char\n"})
    assert paths(check()) == ["a.py"]


def test_finding_no_files_is_an_error(project):
    with pytest.raises(CheckError, match="no Python files or notebooks"):
        check()
    with pytest.raises(CheckError, match="missing.py is not a file or a folder"):
        check("missing.py")


def test_several_processes_find_the_same(project):
    padding = "#" * 2**20
    project({f"{name}.py": f"{BROKEN}torch.nn.Buffer\n{padding}" for name in "abcde"} | {"f.py": "("})
    alone = check(jobs=1)
    assert len(alone.findings) == 10 and check(jobs=2) == alone


def test_neither_torch_nor_pytest_is_imported(project):
    project({"a.py": BROKEN, "torch.py": "", "pytest.py": ""})
    done = subprocess.run([sys.executable, "-v", "-m", "torch_api_check", "check"], capture_output=True, text=True)
    assert done.returncode == 1 and "import 'torch_api_check'" in done.stderr
    assert "import 'torch'" not in done.stderr and "import 'pytest'" not in done.stderr


def test_a_place_covers_all_the_lines_of_its_expression(project):
    project({"a.py": "import torch\nx = ('é', torch\n  .nn.Buffer)\n"})
    (finding,) = check().findings
    assert (finding.place.line, finding.place.column, finding.place.end) == (2, 11, (3, 13))
