"""Earlier results are not reused or compared after a change to documentation or data that the tests read."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from torch_test_utils._core import sources
from torch_test_utils._core.problems import Problem
from torch_test_utils._core.results import Result, unfinished_run
from torch_test_utils.compat._run.state import locked_state
from torch_test_utils.compat._suggest.staleness import changed_files


def test_a_change_to_ignored_data_is_tested_and_a_dash_prints_the_markdown(project, run):
    def again():
        status, out, err = run("--torch=2.4", "--keep", "--skip-passed", "--markdown", "-")
        assert out.startswith("# PyTorch compatibility") and not Path("-").exists(), err
        return status, "passed earlier" in err

    project(".gitignore", "data\n")
    project("data/input", "good")
    project(
        "test_it.py",
        "def test_it():\n open('data/output', 'a').write('x')\n assert open('data/input').read() == 'good'",
    )
    subprocess.run(["git", "init", "--quiet"], check=True)
    assert [again(), again()] == [(0, False), (0, True)]
    project("data/input", "bad")
    assert again() == (1, False)


@pytest.fixture
def is_reused(project):
    """Return a function that records a job, calls `during` before its end and `after` later, and asks to reuse it."""
    root, folder = Path.cwd(), Path.cwd() / "results"
    project(".gitignore", "data\n.idea\nenv\n")
    for name in ("README.md", "expected.json", "data/input", "env/pyvenv.cfg"):
        project(name, "old")
    subprocess.run("git init --quiet && git add expected.json", shell=True, check=True)
    installation = SimpleNamespace(
        project=SimpleNamespace(root=root),
        outputs=[folder],
        stamps=lambda: sources.stamps(root, [folder]),
        built_from=str,
    )
    job = SimpleNamespace(name="job", cell="The cell", key="key", results=folder / "job.json", outside_inputs=[])

    def is_reused(during=None, after=None):
        with locked_state(folder, installation) as state:
            if during:
                project(during, "edited")
            state.record(job)
        if after:
            project(after, "edited")
        with locked_state(folder, installation) as state:
            return state.is_done(job)

    return is_reused


@pytest.mark.parametrize(
    ("when", "name", "expected"),
    [
        ("after", "README.md", False),
        ("after", "data/input", False),
        ("after", "data/new/input", False),
        ("after", ".idea/workspace.xml", True),
        ("after", "env/lib/module.py", True),
        ("during", "README.md", False),
        ("during", "expected.json", False),
        ("during", "coverage.xml", True),
        ("during", "data/generated.py", True),
    ],
)
def test_which_edits_make_a_job_run_again(is_reused, when, name, expected):
    assert is_reused(**{when: name}) == expected


def test_nothing_is_reused_if_the_ignored_files_are_too_many_to_check(is_reused, monkeypatch, capsys):
    monkeypatch.setattr(sources, "MAX_IGNORED_FILES", 0)
    assert not is_reused()
    assert "too many to check" in capsys.readouterr().err


def test_a_changed_page_is_other_source_only_if_the_tests_use_it():
    pages = ["README.md", "docs/doctest.rst", "docs/example.md", "docs/other.html", "tests/expected.html"]
    old, new = (unfinished_run("2.4", "3.11", Problem("")) for _ in range(2))
    old.sources, new.sources = dict.fromkeys(pages, "old"), dict.fromkeys(pages, "new")
    new.tests = {"docs/doctest.rst::doctest.rst": Result(), "test_docs.py::test_page[docs/example.md]": Result()}
    assert changed_files(old, new) == ["docs/doctest.rst", "docs/example.md", "tests/expected.html"]
