"""The text files that a release wrote or read open whole with today's code."""

import html
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tools.interface import snapshots
from tools.release.manifest import read_manifest
from tools.workspace import ROOT

MINOR = ".".join(torch.__version__.split(".")[:2])


@pytest.fixture
def project(pytester, stored):
    """The project that the release's results came from."""
    shutil.copy(stored / "upstream-issues.toml", pytester.path)
    shutil.copy(Path(__file__).with_name("suite.txt"), pytester.path / "test_suite.py")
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


def test_the_snapshots_still_promise_the_released_interface(stored):
    released = {file.stem: snapshots.parse(file.read_text(), file.stem) for file in stored.glob("interface/*.txt")}
    today = {name: snapshots.parse((ROOT / snapshots.snapshot_path(name)).read_text(), name) for name in released}
    assert released and {name: items & today[name] for name, items in released.items()} == released


def test_the_release_manifest(stored):
    (release,) = read_manifest(stored / "dist", "23d666c" + "0" * 33)
    assert (release.tag, release.notes) == ("sample-v1.20240715.135107", "- A naïve note.")
    assert (release.long_version, len(release.files)) == ("1.20240715.135107+git.23d666c", 2)
