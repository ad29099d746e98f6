"""The text files that a release wrote or read open whole with today's code."""

import html
import json
import shutil
import subprocess
import sys

import pytest
import torch

from sure_release import read_manifest
from tools.interface import snapshots
from tools.workspace import ROOT

MINOR = ".".join(torch.__version__.split(".")[:2])


@pytest.fixture
def project(pytester, stored):
    """The project that the release's results came from."""
    shutil.copy(stored / "upstream-issues.toml", pytester.path)
    shutil.copy(stored / "suite.txt", pytester.path / "test_suite.py")
    return pytester


def read_json(path):
    return json.loads(path.read_bytes())


def torch_compat(*arguments):
    command = [sys.executable, "-m", "torch_test_utils.compat", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8")


def test_the_registry_and_baselines_give_the_outcomes_that_they_gave_then(project, stored):
    then = read_json(stored / "results-every-outcome.json")
    recorded_on = ".".join(then["torch"]["version"].split(".")[:2])
    baselines = (stored / "torch-memory-baselines.json").read_text().replace(f'"{recorded_on}"', f'"{MINOR}"')
    (project.path / "torch-memory-baselines.json").write_text(baselines)

    project.runpytest_subprocess("--torch-results=now.json")
    now = read_json(project.path / "now.json")
    assert len({test["outcome"] for test in then["tests"].values()}) == 6
    for name, test in then["tests"].items():
        assert now["tests"][name]["outcome"] == test["outcome"], name
        assert [(gate["action"], gate["issue"], gate["url"]) for gate in now["tests"][name].get("gates", [])] == [
            (gate["action"], gate["issue"], gate["url"]) for gate in test["gates"]
        ]


def test_the_releases_own_registry_loads(pytester, stored):
    shutil.copy(stored / "own-upstream-issues.toml", pytester.path / "upstream-issues.toml")
    pytester.makepyfile("""
        import pytest

        @pytest.mark.upstream("pytorch/pytorch#115255")
        def test_leak():
            raise AssertionError("still alive")
    """)
    pytester.runpytest_subprocess().assert_outcomes(xfailed=1)


def test_an_update_keeps_the_stored_baselines(project, stored):
    shutil.copy(stored / "torch-memory-baselines.json", project.path)
    project.runpytest_subprocess("--torch-memory-update", "-k", "whole").assert_outcomes(passed=1)
    expected = read_json(stored / "torch-memory-baselines.json")["baselines"]
    expected["test_suite.py::test_whole"][MINOR] = {"cpu": {"peak": 4000, "retained": 0}}
    assert read_json(project.path / "torch-memory-baselines.json")["baselines"] == expected


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("clean", []),
        ("every-outcome", ["test_fails", "<b>naïve</b>", "no fixture today", "A key gets lost", "owner/project#2"]),
        ("incomplete", ["test_unimportable.py"]),
    ],
)
def test_results_appear_in_a_report(stored, tmp_path, name, shown):
    results = stored / f"results-{name}.json"
    done = torch_compat("report", results, "--html", tmp_path / "page.html")
    assert (done.returncode, done.stderr) == (0, "")
    page = html.unescape((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert [text for text in (read_json(results)["torch"]["version"], *shown) if text not in page] == []


def test_results_with_every_optional_key_appear_in_a_report(stored_with_plans, tmp_path):
    done = torch_compat("report", stored_with_plans / "results-every-phase.json", "--html", tmp_path / "page.html")
    assert (done.returncode, done.stderr) == (0, "")
    page = html.unescape((tmp_path / "page.html").read_text(encoding="utf-8"))
    shown = ["SIGABRT", "cannot close", "A module does not import", "Half precision is missing", "JSONDecodeError"]
    assert [text for text in shown if text not in page] == []


def test_an_entry_still_covers_a_module_that_does_not_import(pytester, stored_with_plans):
    shutil.copy(stored_with_plans / "upstream-issues.toml", pytester.path)
    pytester.makepyfile(test_gated_import="import nothing_of_the_kind", test_other="def test_it(): pass")
    pytester.runpytest_subprocess("--torch-results=now.json").assert_outcomes(passed=1, skipped=1)
    then = read_json(stored_with_plans / "results-every-phase.json")["tests"]["test_gated_import.py"]
    now = read_json(pytester.path / "now.json")["tests"]["test_gated_import.py"]
    assert {key: now[key] for key in then} == then


def test_suggest_compares_stored_results(stored_with_plans, tmp_path):
    """The same stored run stands for a later torch too, on which one failing test passes."""
    run = read_json(stored_with_plans / "results-every-outcome.json")
    (tmp_path / "old.json").write_text(json.dumps(run))
    run["torch"]["version"] = "2.4.1"
    run["tests"]["test_suite.py::test_fails"] |= {"outcome": "passed", "message": ""}
    (tmp_path / "new.json").write_text(json.dumps(run))
    registry = shutil.copy(stored_with_plans / "upstream-issues.toml", tmp_path)
    done = torch_compat("suggest", tmp_path / "old.json", tmp_path / "new.json", "--registry", registry)
    assert done.returncode == 0, done.stderr
    assert 'tests = "test_suite.py::test_fails"' in done.stdout and 'torch = "<=2.3"' in done.stdout


def test_the_snapshots_still_promise_the_released_interface(stored):
    released = {file.stem: snapshots.parse(file.read_text(), file.stem) for file in stored.glob("interface/*.txt")}
    today = {name: snapshots.parse((ROOT / snapshots.snapshot_path(name)).read_text(), name) for name in released}
    assert released and {name: items & today[name] for name, items in released.items()} == released


def test_the_release_manifest(stored):
    (release,) = read_manifest(stored / "dist", "23d666c" + "0" * 33).packages
    assert (release.tag, release.notes) == ("sample-v1.20240715.135107", "- A naïve note.")
    assert (release.long_version, len(release.files)) == ("1.20240715.135107+git.23d666c", 2)
