"""The version matrix, the nox sessions made from it, and the workflows that name them."""

import json
import re
import shutil
import sys

import pytest
import yaml
from packaging.requirements import Requirement

from tests.sure_release.repos import run
from tools.errors import ToolError
from tools.matrix import read_matrix
from tools.tomlfile import read_toml
from tools.workspace import ROOT, find_packages
from torch_test_utils._common.releases import OLDEST_TORCH
from torch_test_utils._common.versions import dotted

WORKFLOWS = {file.name: file.read_text(encoding="utf-8") for file in (ROOT / ".github/workflows").glob("*.yml")}


def nox(*arguments, cwd=ROOT, **options):
    return run(sys.executable, "-m", "nox", *arguments, cwd=cwd, **options)


@pytest.fixture(scope="module")
def sessions():
    everything = json.loads(nox("--list", "--json", "--keywords", "not nothing").stdout)
    return {each["session"]: each["python"] for each in everything}


@pytest.fixture(scope="module")
def job_lists():
    lines = (
        line.partition("=") for line in nox("-s", "github-matrix").stdout.splitlines() if not line.startswith("nox >")
    )
    return {name: json.loads(value) for name, _, value in lines}


def test_the_sessions_install_what_torch_compat_would():
    table = read_toml(ROOT / "pyproject.toml")["tool"]["torch-compat"]
    done = run(sys.executable, "-m", "torch_test_utils.compat", "matrix", cwd=ROOT)
    entries = json.loads(done.stdout[done.stdout.index("[\n") :])
    expected = [[line for line in each["requirements"] if line not in table["requirements"]] for each in entries]
    assert [minor.requirements for minor in read_matrix().minors.values()] == expected


def test_valid_pairs_are_sessions_and_others_are_not(sessions):
    assert {"tests-3.11(torch='2.4')", "tests-3.10(torch='2.10')", "tests-3.15(torch='2.16')"} <= sessions.keys()
    assert not {"tests-3.13(torch='2.4')", "tests-3.10(torch='2.16')", "tests-3.11(torch='2.1')"} & sessions.keys()


def test_every_matrix_entry_names_a_session_and_sets_up_its_python(sessions, job_lists):
    for jobs in job_lists.values():
        assert jobs and all(sessions[job["session"]] in (job["python"], None) for job in jobs)
    slugs = [job["slug"] for job in job_lists["cpu"] + job_lists["cuda"]]
    assert len(slugs) == len(set(slugs))


def test_the_job_lists_cover_each_python_platform_and_minor(job_lists):
    matrix = read_matrix()
    assert {job["python"] for job in job_lists["cpu"]} == set(matrix.pythons)
    assert {job["runner"] for job in job_lists["cpu"]} == {"ubuntu-latest", "macos-latest", "windows-latest"}
    assert [job["slug"].rpartition("-")[2] for job in job_lists["upstream"]] == [*matrix.minors, "nightly"]


def test_the_workflows_name_only_sessions_and_lists_that_exist(sessions, job_lists):
    text = "".join(WORKFLOWS.values())
    named = set(re.findall(r"nox -s ([\w-]+)", text))
    named |= set(yaml.safe_load(WORKFLOWS["ci.yml"])["jobs"]["checks"]["strategy"]["matrix"]["session"])
    assert {"lint", "release"} <= named <= sessions.keys()
    assert set(re.findall(r"steps\.lists\.outputs\.(\w+)", text)) == job_lists.keys()


@pytest.mark.parametrize("name", sorted(WORKFLOWS))
def test_workflows_only_call_nox_under_timeouts_and_least_permissions(name):
    workflow = yaml.safe_load(WORKFLOWS[name])
    assert workflow["permissions"] == {}
    for job_name, job in workflow["jobs"].items():
        assert "uses" in job or job["timeout-minutes"]
        assert all(re.fullmatch(r"nox [^\n;&|]+", step["run"]) for step in job.get("steps", []) if "run" in step)
        writes = [scope for scope, level in job["permissions"].items() if level == "write"]
        assert writes == {"publish": ["id-token"], "tag": ["contents"]}.get(job_name, [])


def test_the_summary_job_waits_for_all_others():
    jobs = yaml.safe_load(WORKFLOWS["ci.yml"])["jobs"]
    assert (set(jobs["passed"]["needs"]), jobs["passed"]["if"]) == (jobs.keys() - {"passed"}, "always()")


@pytest.mark.parametrize(
    ("results", "passes"),
    [
        ({"cpu": "success", "cuda": "skipped"}, True),
        ({"cpu": "success", "cuda": "failure"}, False),
        ({"cpu": "skipped", "cuda": "success"}, False),
        ({"cpu": "cancelled"}, False),
        ({}, False),
    ],
)
def test_the_verdict_lets_only_cuda_be_skipped(results, passes):
    needs = json.dumps({name: {"result": result} for name, result in results.items()})
    assert (nox("-s", "github-verdict", check=False, NEEDS=needs).returncode == 0) == passes


def test_a_missing_interpreter_is_an_error(repo):
    table = '[tool.torch-compat.per-torch."2.16"]\npython = "3.99"\n'
    repo.write("pyproject.toml", (ROOT / "pyproject.toml").read_text() + table)
    done = nox("-s", "tests-3.99(torch='2.16')", cwd=repo.path, check=False, CI="")
    assert done.returncode and "3.99 not found" in done.stdout


@pytest.mark.parametrize(
    ("wanted", "installed", "passes"),
    [
        ("2.1", "2.1.2+cpu", True),
        ("2.1", "2.10.0", False),
        ("nightly", "2.17.0.dev20261224+cpu", True),
        ("nightly", "2.16.0", False),
    ],
)
def test_the_torch_that_imports_must_be_the_one_asked_for(tmp_path, wanted, installed, passes):
    (tmp_path / "torch.py").write_text(f"__version__ = {installed!r}")
    done = run(sys.executable, "-m", "tools.suite", wanted, cwd=ROOT, check=False, PYTHONPATH=str(tmp_path))
    assert (done.returncode == 0, f"asked for torch {wanted}" not in done.stdout) == (passes, passes)


def test_package_metadata_admits_the_whole_matrix_and_nothing_older():
    matrix = read_matrix()
    for package in find_packages():
        assert read_toml(package.path / "pyproject.toml")["project"]["requires-python"] == f">={matrix.pythons[0]}"
        # Gates and results serve other projects' matrices, so they go back as far as `torch-compat run` does.
        oldest = dotted(OLDEST_TORCH) if package.name == "torch-test-utils" else next(iter(matrix.minors))
        for requirement in map(Requirement, package.dependencies):
            assert requirement.name != "torch" or requirement.specifier == f">={oldest}"


def test_the_table_gives_old_minors_their_requirements():
    minors = read_matrix().minors
    assert minors["2.5"].requirements == ["torch==2.5.*", "transformers<5"]
    assert minors["2.6"].requirements == ["torch==2.6.*"]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("matrix.toml", '"3.11"', "3.11", 'python has 3.11. Write one of "3.10", .* with the quotes'),
        ("matrix.toml", 'torch = ["2.3"', 'torch = ["2.2"', "torch has '2.2'. Write one of \"2.3\""),
        ("matrix.toml", "python =", "pythons =", "must hold one table"),
        ("matrix.toml", "[ci]", "[ci", "cannot be read: Expected"),
        ("pyproject.toml", '">=2.3"', "2.10", "must be a string .* not 2.10"),
    ],
)
def test_a_malformed_matrix_is_explained(repo, name, old, new, message):
    repo.write(name, (ROOT / name).read_text().replace(old, new))
    with pytest.raises(ToolError, match=message):
        read_matrix(repo.path)


def test_a_matrix_saved_on_windows_reads_the_same(repo):
    for name in ("matrix.toml", "pyproject.toml"):
        (repo.path / name).write_text((ROOT / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_matrix(repo.path) == read_matrix()


def test_the_noxfile_needs_nothing_but_what_nox_brings():
    others = "'psutil', 'filelock', 'pytest', 'yaml', 'tomlkit'"
    run(sys.executable, "-c", f"import sys; sys.modules |= dict.fromkeys([{others}]); import noxfile", cwd=ROOT)


def test_a_package_folder_must_be_complete_and_carry_its_name(repo):
    shutil.copytree(repo.path / "packages/sample-one", repo.path / "packages/copied")
    with pytest.raises(ToolError, match="packages/copied is named 'sample-one'"):
        find_packages(repo.path)
    (repo.path / "packages/copied/pyproject.toml").unlink()
    with pytest.raises(ToolError, match="packages/copied has no pyproject.toml"):
        find_packages(repo.path)
