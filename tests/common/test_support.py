"""Which torch a project supports."""

import json

import pytest

from common.errors import ProjectError
from common.releases import MINORS
from common.versions import release_of
from torch_api_check import check
from torch_api_check._data.archive import SHIPPED, Archive
from torch_test_utils.compat._cli import main

PROJECT = '[project]\nname = "demo"\n'
POETRY = '[tool.poetry.dependencies]\npython = "^3.10"\n'
HATCH = '[build-system]\nbuild-backend = "hatchling.build"\n' + PROJECT + 'dynamic = ["dependencies"]\n'
WHEEL = "https://example.invalid/torch-2.4.1%2Bcpu-cp311-cp311-linux_x86_64.whl"


def requiring(*lines, more=""):
    return {"pyproject.toml": f"{PROJECT}dependencies = {json.dumps(lines)}\n{more}"}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["torch>2.4"], "2.4.1 to"),
        (["torch>2.6"], "2.7.0 to"),
        (["Torch[opt-einsum] (>=2.4, <=2.7)"], "2.4.0 to 2.7.0"),
        (["torch>=2.5", "torch<2.9"], "2.5.0 to 2.8.0"),
        (["torch==2.4"], "2.4.0 to 2.4.0"),
        (["torch===2.4.1+cpu"], "2.4.1 to 2.4.1"),
        (["torch~=2.4.0"], "2.4.0 to 2.4.1"),
        (["torch>=2.4,!=2.4,<2.6rc1"], "2.4.1 to 2.5.1"),
        (["torch>=2.5.0.dev20240801"], "2.5.0 to"),
        (["torch>=2.4.0.post1"], "2.4.1 to"),
        (["torch>=2.2", "torchvision>=0.20"], "2.5.0 to"),
        (["torchaudio>=2.3,<2.6"], "2.3.0 to 2.5.1"),
        (["torch>=2.12", "torchaudio==2.11.0"], "2.12.0 to"),
        (["torchvision==0.29.0"], "2.14.0 to 2.14.0"),
        (["torchvision>=0.28,<0.30"], "2.13.0 to"),
        (["torchvision==0.15.2"], "2.0.1 to 2.0.1"),
        (["torch>=2.2,<2.3; sys_platform == 'darwin'", "torch>=2.5; sys_platform != 'darwin'"], "2.2.0 to"),
        (["torch>=2.4", "torch<2.3; sys_platform == 'darwin' and platform_machine == 'x86_64'"], "2.4.0 to"),
        ([f"torch @ {WHEEL}"], "2.4.1 to 2.4.1"),
        (["torchmetrics>=1", "pytorch-lightning"], None),
    ],
)
def test_a_requirement_means_what_pip_would_install(ends, lines, expected):
    assert ends(requiring(*lines)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("torch>=2.4,\\\n  <2.8\n", "2.4.0 to 2.7.1"),
        ("torch==2.4.1+cpu -f https://example.invalid/wheels.html", "2.4.1 to 2.4.1"),
        ("--index-url https://example.invalid\n-e .\ntorch>=2.4  # why", "2.4.0 to"),
        (f"{WHEEL} ; sys_platform == 'linux'", "2.4.1 to 2.4.1"),
        ("-c limits.txt\ntorch>=2.4", "2.4.0 to 2.5.1"),
        ("-c limits.txt\nnumpy", None),
        ("-c outer.txt\ntorch>=2.4", "2.4.0 to 2.5.1"),
        ("-c https://example.invalid/a.txt\nnumpy", None),
        (f"{WHEEL}?download=a/b", "2.4.1 to 2.4.1"),
        (f"{WHEEL} --hash=sha256:00", "2.4.1 to 2.4.1"),
        (r".\wheels\torch-2.4.1-cp311-cp311-win_amd64.whl[optree]", "2.4.1 to 2.4.1"),
    ],
)
def test_a_requirements_file(ends, text, expected):
    constraints = {"limits.txt": "torch<2.6\ntorchvision==0.16", "outer.txt": "-c limits.txt\n-c outer.txt"}
    assert ends({"requirements.txt": text} | constraints) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ('"2.6.0 || 2.4.1"', "2.4.1 to 2.6.0"),
        ('{ version = "^2.4.1+cu121", source = "x" }', "2.4.1 to"),
        ('"~2.4"', "2.4.0 to 2.4.1"),
        ('"~=2"', "2.0.0 to"),
        ('"2.5.x"', "2.5.0 to 2.5.1"),
        ('">= 2.1 < 2.5"', "2.1.0 to 2.4.1"),
        ('[{ version = "2.0.1", python = "<3.10" }, { version = ">=2.3", python = ">=3.10" }]', "2.3.0 to"),
        (f'{{ url = "{WHEEL}" }}', "2.4.1 to 2.4.1"),
        ('{ version = ">=2.3", optional = true }\n[tool.poetry.extras]\npt = ["torch"]', "2.3.0 to"),
    ],
)
def test_poetry(ends, value, expected):
    assert ends({"pyproject.toml": f"{POETRY}torch = {value}"}) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (requiring("torch", more='optional-dependencies.fast = ["torch>=2.6"]'), "1.13.0 to"),
        (requiring(more='optional-dependencies = { a = ["torch==2.4.1"], b = ["torch==2.8.0"] }'), "2.4.1 to 2.8.0"),
        (requiring(more='optional-dependencies = { a = ["torch>=2.2"], b = ["torchvision"] }'), "2.2.0 to"),
        (requiring(more='optional-dependencies = { a = ["torch>=2.2"], b = ["demo[a]", "torch<2.9"] }'), "2.2.0 to"),
        (requiring("torch>=2.0", more='requires-python = ">=3.12"'), "2.2.0 to"),
        (requiring(more='[tool.torch-compat]\ntorch = ["2.5", "2.8"]'), "2.5.0 to 2.8.0"),
        (requiring(more='[dependency-groups]\na = ["torch>=2.2"]\nb = [{ include-group = "a" }]'), "2.2.0 to"),
        (requiring() | {"setup.py": 'setup(extras_require={"a": ["torch>=2.6"]})'}, None),
        ({"pyproject.toml": PROJECT, "setup.cfg": "[options]\ninstall_requires = torch>=2.6"}, None),
        ({"setup.cfg": "[options]\ninstall_requires = numpy; torch>=2.6"}, "2.6.0 to"),
        (
            {"setup.cfg": "[options]\ninstall_requires = file: a, b", "a": "torch>=2.6", "b": "torch<2.8"},
            "2.6.0 to 2.7.1",
        ),
        (
            {"setup.cfg": "[options]\ninstall_requires = torch", "setup.py": "setup(install_requires='torch>2.6')"},
            "2.7.0 to",
        ),
        (
            {
                "pyproject.toml": HATCH + '[tool.hatch.metadata.hooks.requirements_txt]\nfiles = ["a"]',
                "a": "torch>=2.6",
            },
            "2.6.0 to",
        ),
        ({"pyproject.toml": HATCH, "PKG-INFO": "Name: demo\nRequires-Dist: torch>=2.6\n"}, "2.6.0 to"),
        ({"pyproject.toml": HATCH + '[tool.torch-api]\ntorch = ">2.5"'}, "2.6.0 to"),
        ({"pyproject.toml": '[tool.flit.metadata]\nrequires = ["torch (>=2.6)"]'}, "2.6.0 to"),
        ({"requirements.in": "torch>=2.3", "requirements.txt": "torch==2.8.0"}, "2.3.0 to"),
    ],
)
def test_the_place_that_the_build_reads_decides(ends, files, expected):
    assert ends(files) == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pyproject.toml": HATCH, "requirements.txt": "torch"}, "pyproject.toml computes its dependencies .* --torch"),
        ({"setup.py": "\nprint 'of Python 2'"}, "cannot read setup.py: Missing parentheses .* line 2"),
        ({"requirements.txt": "torch=2.4"}, "requirements.txt: 'torch=2.4' is not a requirement"),
        ({"requirements.txt": "torch==${VERSION}"}, "is not a requirement"),
        ({"requirements.txt": "-r https://example.invalid/a.txt"}, "is not a file of the project"),
        ({"requirements.txt": "torch\n-c https://example.invalid/a.txt"}, "is not a file of the project"),
        ({"requirements.txt": "git+https://example.invalid/a#subdirectory=b&egg=Torch"}, "does not tell which version"),
        (requiring("torch @ git+https://example.invalid/pytorch"), "does not tell which version"),
        ({"pyproject.toml": POETRY + 'torch = "latest"'}, "'latest' is not a version constraint"),
        ({"pyproject.toml": '[dependency-groups]\na = [{ include-group = "a" }]'}, "dependency-groups.*Cyclic"),
    ],
)
def test_what_is_not_certain_is_refused(ends, files, message):
    with pytest.raises(ProjectError, match=message):
        ends(files)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("requirements.txt", "torch @ git+URL"),
        ("requirements.txt", "torch = URL"),
        ("requirements.txt", "-r URL"),
        ("pyproject.toml", PROJECT + 'dependencies = "a @ URL"'),
        ("pyproject.toml", PROJECT + 'dependencies = ["a @ URL" "b"]'),
        ("pyproject.toml", POETRY + 'torch = "URL"'),
        ("pyproject.toml", '[dependency-groups]\na = [{ url = "URL" }]'),
    ],
)
def test_a_refusal_shows_no_part_of_a_long_token(ends, name, text):
    with pytest.raises(ProjectError) as refusal:
        ends({name: text.replace("URL", f"https://me:{'hunter2' * 15}@example.invalid/a")})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("files", "origin", "checked", "tested"),
    [
        (requiring("torch>2.4", "torch<2.6"), "torch>2.4 and torch<2.6, from pyproject.toml", "2.4 2.5", "2.4 2.5"),
        ({"pyproject.toml": POETRY + 'torch = "2.4.1 || 2.6.0"'}, "from pyproject.toml", "2.4 2.6", "2.4.1 2.6.0"),
        ({"requirements.txt": "torchvision~=0.20.0"}, "torchvision~=0.20.0, from requirements.txt", "2.5", "2.5"),
        (
            requiring("torch==2.1.*; python_version < '3.11'", "torch==2.8.*; python_version >= '3.11'"),
            "from pyproject.toml",
            "2.1 2.8",
            "2.1 2.8",
        ),
    ],
)
def test_both_commands_agree_and_name_the_source(write, capsys, files, origin, checked, tested):
    write(files | {"use.py": "import torch\ntorch.no_such_name\n"})
    report = check()
    assert main(["matrix"]) == 0
    out, err = capsys.readouterr()
    assert origin in report.scope and origin in err
    assert report.findings[0].versions == tuple(checked.split())
    assert [cell["torch"] for cell in json.loads(out)] == tested.split()


@pytest.mark.parametrize(
    ("files", "entry", "is_gated"),
    [
        ({}, 'tests = "./tests/test_a.py"', True),
        ({}, 'tests = "tests/test_a.py"\ndevice = "cuda"', False),
        ({"pytest.ini": "[pytest]\ntorch_registry = other.toml", "other.toml": ""}, 'tests = "tests"', False),
        ({"pytest.ini": "", "setup.cfg": "[tool:pytest]\ntorch_registry = other.toml"}, 'tests = "tests"', True),
    ],
)
def test_the_checker_reads_the_registry_as_the_plugin_does(write, files, entry, is_gated):
    write(requiring("torch>=2.4") | files | {"tests/test_a.py": "import torch\ndef test_a(): torch.nn.Buffer\n"})
    write({"upstream-issues.toml": f'[buffer]\ntitle = "Buffer is new"\ntorch = "<=2.4"\n{entry}\n'})
    assert check().exit_status == (not is_gated)


def test_the_known_releases_are_those_that_the_checker_has_recorded():
    recorded = [release_of(release.version) for release in Archive(SHIPPED).releases]
    assert recorded == [(*minor, known.last_patch) for minor, known in MINORS.items()]
