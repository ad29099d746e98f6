"""matrix.toml, the nox sessions made from it, and the workflows that name them."""

import json
import re
import shutil
import sys

import pytest
import yaml
from packaging.requirements import Requirement

from tests.tools.repos import run
from tools.errors import ToolError
from tools.matrix import read_matrix
from tools.tomlfile import read_toml
from tools.workspace import ROOT, find_packages
from torch_test_utils._core.versions import dotted
from torch_test_utils.compat._project.releases import OLDEST_TORCH, pythons_with_wheels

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
    repo.write("matrix.toml", (ROOT / "matrix.toml").read_text().replace('"3.15"', '"3.99"'))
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


def test_the_matrix_has_only_pairs_that_torch_compat_knows_to_have_wheels():
    for minor in read_matrix().minors.values():
        assert set(minor.pythons) <= set(pythons_with_wheels(minor.version))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["3.10", ', "[3.10, ", 'torch 2.3 has 3.1. Write a version in quotes, as in "2.10"'),
        ('"2.10" =', "2.10 =", "Write a version in quotes"),
        ("requires", "require", "torch 2.3 must be a table of python, requires"),
        ('torch = ["2.3"', 'torch = ["2.2"', "names 2.2"),
        ("[ci]", "[ci", "is not valid TOML"),
    ],
)
def test_a_malformed_matrix_is_explained(tmp_path, old, new, message):
    (tmp_path / "matrix.toml").write_text((ROOT / "matrix.toml").read_text().replace(old, new))
    with pytest.raises(ToolError, match=message):
        read_matrix(tmp_path / "matrix.toml")


def test_a_matrix_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "matrix.toml").write_text((ROOT / "matrix.toml").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_matrix(tmp_path / "matrix.toml") == read_matrix()


def test_a_package_folder_must_be_complete_and_carry_its_name(repo):
    shutil.copytree(repo.path / "packages/sample-one", repo.path / "packages/copied")
    with pytest.raises(ToolError, match="packages/copied is named 'sample-one'"):
        find_packages(repo.path)
    (repo.path / "packages/copied/pyproject.toml").unlink()
    with pytest.raises(ToolError, match="packages/copied has no pyproject.toml"):
        find_packages(repo.path)
