"""What `torch-compat run` gives the installer, for the usual ways in which projects declare their needs."""

from pathlib import Path

import pytest

from torch_test_utils._common.project import read_project
from torch_test_utils.compat._envs.venv import Installer
from torch_test_utils.compat._project.settings import read_settings
from torch_test_utils.compat._run.installation import Installation

PACKAGE = '[build-system]\nbuild-backend = "hatchling.build"\n[project]\nname = "a"\ndependencies = ["torch"]\n'
POETRY = """
    [build-system]
    build-backend = "poetry.core.masonry.api"
    [tool.poetry.dependencies]
    python = "^3.10"
    torch = "^2.1"
    [tool.poetry.group.test.dependencies]
    scipy = { version = "^1.9", python = "<3.13" }
    helper = { git = "git@example.invalid:a/helper.git", tag = "v1" }
    """


def installation():
    project = read_project(Path.cwd())
    return Installation(project, read_settings(project), Installer("uv"))


def installed():
    return [[*recipe.arguments, *recipe.lines] for recipe in installation().recipes("2.4", "3.11")]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"pyproject.toml": PACKAGE}, ["--editable=."]),
        ({"pyproject.toml": PACKAGE + "optional-dependencies = { dev = [], docs = [] }"}, ["--editable=.[dev]"]),
        ({"pyproject.toml": PACKAGE + "optional-dependencies = { dev = [], tests = [] }"}, ["--editable=.[tests]"]),
        (
            {"pyproject.toml": PACKAGE + '[dependency-groups]\ndev = ["scipy"]'},
            ["--editable=.", "--group=pyproject.toml:dev"],
        ),
        ({"pyproject.toml": PACKAGE + '[tool.uv]\ndev-dependencies = ["scipy"]'}, ["--editable=.", "scipy"]),
        (
            {"pyproject.toml": PACKAGE + "optional-dependencies.dev = []\n[tool.torch-compat]\nextras = []"},
            ["--editable=."],
        ),
        (
            {"pyproject.toml": PACKAGE + '[tool.hatch.envs.hatch-test]\nfeatures = ["plot"]\ndependencies = ["scipy"]'},
            ["--editable=.[plot]", "scipy"],
        ),
        ({"pyproject.toml": PACKAGE + "[tool.torch-compat]\ninstall = false"}, ["torch"]),
        (
            {"pyproject.toml": PACKAGE + '[tool.uv.sources]\ntorch = { index = "cu128" }'},
            ["--editable=.", "--no-sources-package=torch"],
        ),
        ({"pyproject.toml": PACKAGE, "tests/requirements.txt": "-e .[plot]\nscipy"}, ["--editable=.[plot]", "scipy"]),
        (
            {"pyproject.toml": POETRY},
            [
                "--editable=.",
                "scipy>=1.9,<2 ; python_version < '3.13'",
                "helper @ git+ssh://git@example.invalid/a/helper.git@v1",
            ],
        ),
        ({"setup.py": 'setup(install_requires=["torch"], extras_require={"test": more})'}, ["--editable=.[test]"]),
        (
            {"setup.py": 'extras["dev"] = more\nsetup(packages=find(exclude=["tests"]), extras_require=extras)'},
            ["--editable=.[dev]"],
        ),
        ({"setup.py": 'setup(extras_require={"test": ["pytest<8", "scipy"]})'}, ["--editable=.", "pytest", "scipy"]),
        (
            {"pyproject.toml": PACKAGE + 'optional-dependencies.test = ["torchvision==0.20.1", "scipy<2"]'},
            ["--editable=.", "torchvision", "scipy<2"],
        ),
        (
            {
                "pyproject.toml": PACKAGE
                + '[dependency-groups]\ntest = ["scipy", { include-group = "Deep_Learning" }]\n'
                'deep-learning = ["torch==2.9.1"]'
            },
            ["--editable=.", "scipy", "torch"],
        ),
        (
            {"pyproject.toml": PACKAGE + '[dependency-groups]\ndev = ["ours", "pytest<8"]\n[tool.uv.sources.Ours]'},
            ["--editable=.", "--group=pyproject.toml:dev"],
        ),
        ({"requirements.txt": "scipy", "requirements-dev.txt": "-r requirements.txt\nruff"}, ["scipy", "ruff"]),
        (
            {"requirements.txt": "torch==2.9.1\ntorchvision==0.24.1\ntriton==3.5.1\npytest==7.4\nscipy==1.16"},
            ["torch", "torchvision", "pytest", "scipy==1.16"],
        ),
        ({"requirements.txt": "--index-url https://download.pytorch.org/whl/cu121\nscipy"}, ["scipy"]),
        ({"requirements.txt": "torch>=2.5\ntorch-test-utils==1\npytest>=7"}, ["torch>=2.5", "pytest>=7"]),
    ],
)
def test_the_installer_gets_the_project_and_what_its_tests_need(project, files, expected):
    for name, text in files.items():
        project(name, text)
    assert installed() == [expected]


def test_an_application_that_cannot_be_built_falls_back_on_its_dependencies(project):
    project("pyproject.toml", '[project]\nname = "a"\ndependencies = ["torch", "scipy"]')
    assert installed() == [["--editable=."], ["torch", "scipy"]]


def test_an_extension_is_built_against_the_environments_torch(project):
    project("pyproject.toml", '[build-system]\nrequires = ["torch", "ninja"]')
    project("setup.py", "from torch.utils import cpp_extension")
    (recipe,) = installation().recipes("2.4", "3.11")
    assert (recipe.build_requirements, recipe.is_compiled) == (("ninja",), True)


@pytest.mark.parametrize(("script", "is_compiled"), [("setup(ext_modules=[op])", True), ("setup()", False)])
def test_any_extension_is_built_outside_the_source_tree(project, script, is_compiled):
    project("setup.py", script)
    assert installation().recipes("2.4", "3.11")[0].is_compiled == is_compiled


def test_uv_gets_the_projects_settings_less_those_that_hold_torch_back(project):
    project(
        "pyproject.toml",
        PACKAGE
        + """
[tool.uv]
required-version = "==0.1"
exclude-newer = "2024-01-01"
constraint-dependencies = ["Torch<2.5", "torchvision<0.20", "triton<3", "pytest<8", "scipy<2"]
override-dependencies = ["torch; sys_platform == 'never'"]
find-links = ["wheels", "https://download.pytorch.org/whl/torch_stable.html"]
index = [{ name = "gpu", url = "https://gpu.invalid" }, { url = "https://ours.invalid" }]
sources.torch = [{ index = "gpu", marker = "sys_platform == 'linux'" }]
pip = { index-url = "https://mirror.invalid/whl/cu121", torch-backend = "cu121", system = true }
""",
    )
    assert installation().recipes("2.4", "3.11")[0].uv_settings == {
        "constraint-dependencies": ["scipy<2"],
        "find-links": [str(Path("wheels").absolute())],
        "index": [{"url": "https://ours.invalid"}],
    }


@pytest.mark.parametrize(
    ("name", "text", "same"),
    [
        ("a/model.py", "changed = True", True),
        ("upstream-issues.toml", "format = 2", True),
        ("pyproject.toml", PACKAGE + '[tool.torch-compat]\npytest-args = ["-x"]', True),
        ("pyproject.toml", PACKAGE + 'scripts.a = "a:main"', False),
        ("requirements-test.txt", "scipy", False),
        ("csrc/op.cu", "", False),
        ("pyproject.toml", PACKAGE + '[tool.torch-compat.per-torch."<2.5"]\nenv.CXX = "g++-11"', False),
        ("uv.toml", "offline = true", False),
    ],
)
def test_an_environment_stays_good_while_nothing_that_it_was_made_from_changes(project, name, text, same):
    def key():
        return installation().key(installation().recipes("2.4", "3.11")[0])

    project("pyproject.toml", PACKAGE)
    before = key()
    project(name, text)
    assert (key() == before) == same
