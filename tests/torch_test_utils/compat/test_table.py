"""The [tool.torch-compat] table, and the cells that `torch-compat matrix` makes of it."""

import json
from pathlib import Path

import pytest

from torch_test_utils._common.project import read_project
from torch_test_utils._common.releases import platform_name
from torch_test_utils._core.results import read_run
from torch_test_utils.compat._project.cells import choose_cells
from torch_test_utils.compat._project.settings import read_settings

HEAD = """\
[project]
name = "sample"
optional-dependencies = { test = ["numpy"] }
[dependency-groups]
lint = ["ruff"]
[tool.torch-compat]
"""


def cells(running="3.11"):
    project = read_project(Path.cwd())
    return [f"{cell.torch}/{cell.python}" for cell in choose_cells(project, read_settings(project), running=running)]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ('torch = ["2.10", "2.4", "2.4"]', "2.4/3.11 2.10/3.11"),
        ('torch = "2.4.0"', "2.4.0/3.11"),
        ('torch = ">=2.8,<=2.10"', "2.8/3.11 2.9/3.11 2.10/3.11"),
        ('torch = ["<2.1", "nightly"]', "1.13/3.11 2.0/3.11 nightly/3.11"),
        ('torch = ">=2.4,<=2.6,!=2.5"', "2.4/3.11 2.6/3.11"),
        ('torch = "2.40"', "2.40/3.11"),
        ('torch = "2.4"\npython = ["3.12", "3.10"]', "2.4/3.10 2.4/3.12"),
        (
            'torch = ["2.0", "2.9"]\npython = "3.13"\n[tool.torch-compat.per-torch."<2.5"]\npython = "3.10"',
            "2.0/3.10 2.9/3.13",
        ),
    ],
)
def test_the_table_names_the_cells(project, table, expected):
    project("pyproject.toml", HEAD + table)
    assert cells() == expected.split()


def test_without_a_python_each_release_gets_the_nearest_that_it_has_a_wheel_for(project):
    project("pyproject.toml", HEAD + 'torch = ["1.13", "2.4", "2.9", "2.16"]')
    assert cells(running="3.13") == ["1.13/3.11", "2.4/3.12", "2.9/3.13", "2.16/3.13"]
    assert cells(running="3.10") == ["1.13/3.10", "2.4/3.10", "2.9/3.10", "2.16/3.11"]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("pyproject.toml", '[project]\ndependencies = ["torch>=2.0.0,<2.9"]', "2.0/3.11 2.8/3.11"),
        ("pyproject.toml", '[project]\ndependencies = ["Torch >= 1.8, <= 2.7"]', "1.13/3.11 2.7.0/3.11"),
        ("pyproject.toml", '[project]\ndependencies = ["torch==2.4.1+cpu"]', "2.4.1/3.11"),
        ("pyproject.toml", '[project]\ndependencies = ["torch<2.6"]\nrequires-python = ">=3.12"', "2.2/3.12 2.5/3.12"),
        ("pyproject.toml", '[project]\noptional-dependencies.pt = ["torch>=2.2,<2.4"]', "2.2/3.11 2.3/3.11"),
        ("pyproject.toml", '[tool.poetry.dependencies]\ntorch = "~2.5.0"', "2.5/3.11"),
        ("requirements.txt", "torchvision>=0.10.0,<0.20", "1.13/3.10 2.4/3.11"),
        ("requirements.txt", "torchvision==0.19.1", "2.4.1/3.11"),
        ("setup.py", 'setup(install_requires=["torch>=2.1,<2.3", "numpy"])', "2.1/3.11 2.2/3.11"),
        ("setup.cfg", "[options]\ninstall_requires =\n  torch>=2.1,<2.3  # why", "2.1/3.11 2.2/3.11"),
        ("requirements.txt", "# models\ntorch>=2.1, \\\n  <2.3\n", "2.1/3.11 2.2/3.11"),
    ],
)
def test_without_a_table_the_cells_are_the_ends_of_what_the_project_declares(project, name, text, expected):
    project(name, text)
    assert cells() == expected.split()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('torch = ["2.4", 2.10]', "[tool.torch-compat] torch: 2.10 is a number"),
        ("torch = 2.10", 'put it in quotes: "2.10"'),
        ('python = [3.10]\ntorch = "2.4"', "[tool.torch-compat] python: 3.10 is a number"),
        ("torch = [2.4.1]", 'line 7, column 13); versions need quotes, as in "2.4.1"'),
        ("torch = >=2.4", "versions need quotes"),
        ('torch =\u00a0"2.4"', "(at line 7, column 8); it has a no-break space there"),
        ("torch = \u201c2.4\u201d", "it has a left double quotation mark there"),
        ('torch = ["2.4" "2.5"]', """; correct 'torch = ["2.4" "2.5"]'"""),
        ("torch = []", 'torch: the list is empty; write torch = ["2.4", "2.10"]'),
        ('torch = "2.4, 2.10"', "torch: '2.4, 2.10' is not a torch version; write one release such as"),
        ('torch = ">=9"', "torch: '>=9' matches none of torch 1.13 to"),
        ('python = ">=3.10"', "python: '>=3.10' is not a Python version; write one such as"),
        ('pytest_args = ["-x"]', "pytest_args: unknown key (did you mean pytest-args?)"),
        ('pytest-args = "-k \'a"', 'pytest-args: "-k \'a" has a quote that is not closed'),
        ('pytest-args = ["--dtype half"]', "pytest-args: '--dtype half' would be one argument; write \"--dtype\","),
        ('extras = ["tests"]', "extras: the project has no extra tests (did you mean test?)"),
        ('extras = ["lint"]', "it is one of its groups, so move it to that key"),
        ('groups = "lint,docs"', "groups: 'lint,docs' is not a name; give each group a string of its own"),
        ('requirements = ["torch==2.4"]', "requirements: 'torch==2.4' would choose torch; remove it"),
        ('requirements = ["-r gone.txt"]', "requirements: there is no file gone.txt; give its path from"),
        ('requirements = ["numpy scipy"]', "requirements: 'numpy scipy' is not a requirement"),
        ('env = ["A=1"]', "this is not a table; write env = {"),
        ("env.A = 8.0", "the value of A is not plain text; put it in quotes"),
        ('requirements = ["--pre"]', "is an installer's option; give it on the command line"),
        ('requirements = { "2.4" = ["numpy"] }', 'for some releases only, use [tool.torch-compat.per-torch."<2.5"]'),
        ('install = "no"', "install: 'no' is neither true nor false"),
        ("[tool.torch-compat.per-torch.2.4]", 'TOML splits 2.4 at the dot; put it in quotes: "2.4"'),
        ('[tool.torch-compat.per-torch."<2.5"]\nextras = []', 'per-torch."<2.5"] extras: this key cannot differ'),
        ('[tool.torch-compat.per-torch.">2.5,<2.4"]', "no version matches '>2.5,<2.4'"),
        ("[tool.torch_compat]", "[tool.torch_compat] is not read; rename the table to [tool.torch-compat]"),
    ],
)
def test_a_mistake_is_told_with_file_key_and_remedy(project, torch_compat, table, message):
    project("pyproject.toml", HEAD + table)
    status, out, err = torch_compat("run", "--no-index")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "pyproject.toml" in err and message in err


def test_a_run_below_the_projects_folder_does_not_ignore_the_table(project, torch_compat, monkeypatch):
    project("pyproject.toml", HEAD + 'torch = "2.4"')
    project("tests/test_it.py", "")
    monkeypatch.chdir("tests")
    status, _, err = torch_compat("matrix", "--torch", "2.5")
    assert (status, "run the command in that folder" in err) == (2, True)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_files_saved_on_windows_read_the_same(project, encoding, newline):
    Path("pyproject.toml").write_text('[tool.torch-compat]\npython = "3.10"  # é\n', encoding, newline=newline)
    Path("requirements.txt").write_text("torch>=2.1,<2.3\nnumpy\n", encoding, newline=newline)
    assert cells() == ["2.1/3.10", "2.2/3.10"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (lambda: {"pyproject.toml": "#" * 5_000_000}, "pyproject.toml: it is larger than 4 MiB"),
        (lambda: {"pyproject.toml": "a = " + "[" * 5000 + "]" * 5000}, "nested more than 64 levels"),
        (lambda: {"requirements.txt": "#" * 5_000_000}, "requirements.txt: it is larger than 4 MiB"),
        (lambda: {"setup.py": "#" * 5_000_000}, "setup.py: it is larger than 4 MiB"),
        (
            lambda: {"requirements.txt": "-r 0.txt", **{f"{n}.txt": f"-r {n + 1}.txt" for n in range(20)}},
            "-r is nested more than 16 files deep",
        ),
        (lambda: {"pyproject.toml": '[project]\ndependencies = "torch"'}, "has a value of the wrong type"),
        (lambda: {"pyproject.toml": "tool = 1"}, "has a value of the wrong type"),
    ],
)
def test_a_file_past_a_limit_or_of_the_wrong_shape_gets_one_line(project, torch_compat, files, message):
    for name, text in files().items():
        project(name, text)
    status, _, err = torch_compat("matrix")
    assert (status, err.count("\n"), message in err) == (2, 1, True), err


def test_matrix_prints_what_another_tool_needs_and_leaves_out_pairs_without_a_wheel(project, torch_compat):
    table = """
        torch = ["2.2", "2.9"]
        python = ["3.12", "3.14"]
        requirements = ["scipy"]
        pytest-args = "-m 'not slow'"
        per-torch."2.2" = { requirements = ["transformers<5"], pytest-args = ["-x"] }
        """
    project("pyproject.toml", HEAD + table)
    status, out, err = torch_compat("matrix")
    entries = json.loads(out)
    assert (status, [entry["name"] for entry in entries[1:]]) == (0, ["torch-2.9-py3.12", "torch-2.9-py3.14"])
    assert entries[0] == {
        "name": "torch-2.2-py3.12",
        "torch": "2.2",
        "python": "3.12",
        "device": "cpu",
        "shard": "1/1",
        "requirements": ["torch==2.2.*", "scipy", "numpy<2", "transformers<5"],
        "pytest-args": ["-m", "not slow", "-x"],
    }
    assert err.splitlines() == [
        f"Left out: torch 2.2 has no wheel for Python 3.14, only for 3.10 to 3.12 on {platform_name()}.",
        "The torch releases come from [tool.torch-compat] in pyproject.toml.",
    ]


def test_matrix_marks_the_jobs_that_left_no_results(project, torch_compat):
    project("pyproject.toml", HEAD + 'torch = ["2.4", "nightly"]\npython = "3.11"')
    project("out/artifact/torch-2.4-py3.11-cuda-1of2.json", "whatever the job wrote")
    assert torch_compat("matrix", "--device=cuda", "--shards=2", "--mark-missing=out")[:2] == (0, "")
    (marked,) = Path("out").glob("*.json")
    run = read_run(marked)
    assert (marked.name, run.device, run.clean) == ("torch-2.4-py3.11-cuda-2of2.json", "cuda", False)
    assert run.problems[0].startswith("shard 2/2 has no results")


@pytest.mark.parametrize(
    ("platform", "expected"),
    [
        ("linux-x86_64", [("1.13", "3.11"), ("2.16", "3.11")]),
        ("windows-x86_64", [("1.13", "3.10"), ("2.16", "3.11")]),
        ("macos-x86_64", [("1.13", "3.10"), ("2.2", "3.11")]),
        ("linux-riscv64", [("1.13", "3.11"), ("2.16", "3.11")]),
    ],
)
def test_the_cells_are_those_that_have_a_wheel_for_the_platform(project, platform, expected):
    project("pyproject.toml", '[project]\nname = "a"\ndependencies = ["torch<2.17"]')
    declared = read_project(Path.cwd())
    cells = choose_cells(declared, read_settings(declared), running="3.11", platform=platform)
    assert [(cell.torch, cell.python) for cell in cells] == expected
