"""`torch-compat run` in projects with settings for uv, a private index or a compiled extension."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.torch_test_utils.compat.cells import PROJECT, results
from tests.torch_test_utils.compat.index import PASSWORD, serving
from torch_test_utils._common.secrets import without_secrets


@pytest.fixture(scope="module")
def index(wheels):
    with serving(wheels) as address:
        yield address


def test_the_settings_of_a_uv_workspace_apply_but_not_to_torch(project, run, index, wheels, tmp_path):
    (tmp_path / "old").mkdir()
    shutil.copy(wheels / "torch-2.4.1-py3-none-any.whl", tmp_path / "old")
    project(
        "../pyproject.toml",
        """
        [tool.uv]
        workspace.members = ["my project"]
        required-version = "==0.1"
        constraint-dependencies = ["torch<2.5", "numpy<2"]
        override-dependencies = ["Torch==2.4.1"]
        index = [{ url = "old", format = "flat" }]
        """,
    )
    project("pyproject.toml", PROJECT + 'dependencies = ["torch", "numpy"]')
    project("test_it.py", "import numpy\ndef test_it(): assert numpy.__version__ == '1.26.4'")
    status, _, err = run("--torch=2.10", "--keep", index=("--index-url", index), UV_NO_CONFIG=None)
    assert (status, results("2.10").torch.version) == (0, "2.10.0+cpu"), err


def test_a_named_index_wins_over_uvs_torch_backend(project, run, index):
    project("test_it.py", "def test_it(): pass")
    # The proxy is this test's own server, so that a request for any other index fails there.
    variables = {"UV_TORCH_BACKEND": "cpu", "HTTPS_PROXY": index.removesuffix("/simple"), "https_proxy": None}
    project("pyproject.toml", '[tool.torch-compat]\nenv = { UV_TORCH_BACKEND = "cpu" }')
    status, _, err = run("--torch=nightly", "--torch=2.10", index=("--index-url", index), **variables)
    assert (status, results("nightly").torch.version) == (0, "2.11.0.dev1"), err


def test_pips_index_can_be_used_and_no_password_is_printed_or_saved(project, run, index, torch_compat):
    wheel = index.replace("simple", "first_extra-1-py3-none-any.whl")
    gone = index.replace("simple", f"gone-1-py3-none-any.whl?token={PASSWORD}")
    project("test_it.py", "import os, first_extra\ndef test_it(): raise OSError(os.environ['PIP_INDEX_URL'])")
    project("pyproject.toml", f'[tool.torch-compat.per-torch."2.5"]\nrequirements = ["gone @ {gone}"]')

    options = ["--torch=2.4", "--torch=2.5", "--keep", "-v", "--installer=pip", f"--with=first-extra @ {wheel}"]
    _, out, err = run(*options, index=(), PIP_INDEX_URL=index, UV_DEFAULT_INDEX=None)

    assert results("2.4").tests["test_it.py::test_it"].message.startswith("OSError: http://****@127.0.0.1"), err
    assert "gone" in results("2.5").problems[0]
    saved = [
        *Path("results").glob("*.*"),
        *Path(".torch-compat").glob("*/*.txt"),
        *Path(".torch-compat").glob("*/inputs/*"),
    ]
    texts = [out, err, *(path.read_text() for path in saved if path.is_file())]
    texts += torch_compat("matrix", "--torch=2.5")[1:] + torch_compat("run", "--wit", gone)[1:]
    texts += torch_compat("run", f"--with=no such {gone}")[1:]
    assert [text for text in texts if PASSWORD in text] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://ghp_token@host/a.git", "https://****@host/a.git"),
        ("https://me:a/b@host/a.git@v1", "https://****@host/a.git@v1"),
        ("`https://host/a?X-Amz-Signature=1&b=2`", "`https://host/a?X-Amz-Signature=****&b=2`"),
        ("url (https://pypi.fury.io/2Bx9Qe-k3LmZ7pWc4RtY8vNd1)", "url (https://pypi.fury.io/****)"),
        ("https://host/x7Kp2mQv9RtZ4bWn/a-1-py3-none-any.whl", "https://host/****/a-1-py3-none-any.whl"),
        ("https://host/t/ab-1f0c9e2a-77b3-4c1d-9a5e-03d2b6c8e4f1/a", "https://host/t/****/a"),
        ("https://host/KQZWXHPLMVTRabcd/python/simple/torch/", "https://host/****/python/simple/torch/"),
        ("https://host/company-pytorch-cu121/simple/ https://host/StableDiffusion3Pipeline/a", None),
        (f"https://host/a/archive/{'1f0c9e2a' * 5}/a.zip https://host/packages/1f/0c/{'9e2a' * 15}/a.whl", None),
        ("file:///tmp/x7Kp2mQv9RtZ4bWn/a.whl", None),
        ("git+https://host:8443/a.git@v1", None),
        ("git+ssh://git@host/a.git@v1 file:///a@b", None),
        ("https://me:${TOKEN}@host/?key=${KEY}", None),
    ],
)
def test_what_counts_as_a_secret(text, expected):
    assert without_secrets(text) == (expected or text)


def test_each_cell_builds_in_its_own_copy_and_again_only_when_its_sources_change(project, run, tmp_path):
    builds = tmp_path / "builds"
    table = '[tool.torch-compat]\nenv.FLAG = "plain"\nper-torch."<2.5".env.FLAG = "old"'
    needs = 'dependencies = ["helper"]\n[tool.uv.sources]\nhelper.path = "../helper"\n'
    project("pyproject.toml", PROJECT.replace('["tiny-backend"]', '["tiny-backend", "torch"]') + needs + table)
    project("../helper/pyproject.toml", PROJECT.replace("sample", "helper"))
    project(
        "setup.py",
        f"""
        import os, pathlib, torch
        built = [torch.__version__, os.environ["FLAG"], pathlib.Path("op.cpp").read_text()]
        pathlib.Path("src/op.so").write_text(" ".join(built))
        open({str(builds)!r}, "a").write("x")
        """,
    )
    project("op.cpp", "one")
    project(".gitignore", "data\n")
    project("data/input", "")
    project("src/op.so", "the user's own build")
    project("src/sample.py", "import pathlib\nBUILT = pathlib.Path(__file__).with_name('op.so').read_text()")
    project("test_it.py", "import os, sample\ndef test_it(): open('data/input').close(); raise OSError(sample.BUILT)")
    subprocess.run(["git", "init", "--quiet"], check=True)

    def built(*versions):
        _, _, err = run("--keep", *(f"--torch={version}" for version in versions))
        assert results(versions[0]).tests, err
        messages = [results(version).tests["test_it.py::test_it"].message for version in versions]
        return [message.removeprefix("OSError: ") for message in messages], builds.stat().st_size

    messages, count = built("2.4", "2.5")
    assert messages == ["2.4.1+cpu old one", "2.5.1+cpu plain one"]
    project("src/sample.py", Path("src/sample.py").read_text() + " + '!'")
    assert built("2.4") == (["2.4.1+cpu old one!"], count)
    project("op.cpp", "two")
    assert built("2.4")[0] == ["2.4.1+cpu old two!"]
    assert Path("src/op.so").read_text() == "the user's own build"


def test_the_matrix_lists_the_variables_of_each_cell(project, torch_compat):
    project("pyproject.toml", '[tool.torch-compat]\nenv = { A = "1", B = 2 }\nper-torch."<2.5".env.A = "old"')
    cells = json.loads(torch_compat("matrix", "--torch=2.4", "--torch=2.16")[1])
    assert [cell["env"] for cell in cells] == [{"A": "old", "B": "2"}, {"A": "1", "B": "2"}]
