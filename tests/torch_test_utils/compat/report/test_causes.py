"""The report's failures by cause, its new warnings, and the runs that never started."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.torch_test_utils.compat.report.pages import Page
from torch_test_utils._core.problems import Problem
from torch_test_utils._core.results import GateRecord, Result, WarningRecord, unfinished_run, write_run
from torch_test_utils.compat._report.output import summary
from torch_test_utils.compat._report.runs import load_runs


@pytest.fixture
def forms(torch_compat):
    """Return the report of the folder `runs` for a terminal, in Markdown and as a page."""

    def forms():
        status, markdown, err = torch_compat("report", "runs", "--markdown", "-", "--html", "page.html")
        assert (status, err) == (0, "")
        return summary(load_runs([Path("runs")])), markdown, Page(Path("page.html").read_text(encoding="utf-8"))

    return forms


@pytest.mark.parametrize("xdist", [(), ("-p", "xdist.plugin", "-n", "1")], ids=["plain", "xdist"])
def test_real_runs_show_each_cause_once_and_the_project_s_line_of_a_new_warning(project, forms, xdist):
    torch = """
        import warnings
        __version__ = "{}"
        def load(name):
            warnings.warn("always")
            if __version__ == "2.10.0": warnings.warn(f"load will go; it read {{name}} bytes", FutureWarning)
        def pool(dtype, size):
            if __version__ == "2.4.1" and dtype == "float16": raise RuntimeError(f"no Half pool for [{{size}}, 3]")
        """
    project("model.py", "import torch\ndef restore(size):\n    torch.load(size)")
    project("test_new.py", "import torch\nassert torch.__version__ != '2.4.1', 'too old'\ndef test_it(): pass")
    project(
        "test_it.py",
        """
        import model, pytest, torch
        @pytest.mark.parametrize("size", [1, 22, 333])
        @pytest.mark.parametrize("dtype", ["float16", "float32"])
        def test_pool(dtype, size):
            model.restore(size)
            torch.pool(dtype, size)
        def test_broken(): raise KeyError("k")
        """,
    )
    for version in ("2.4.1", "2.10.0"):
        project(f"{version}/site-packages/torch.py", torch.format(version))
        command = [sys.executable, "-m", "pytest", f"-opythonpath={version}/site-packages", *xdist]
        subprocess.run([*command, f"--torch-results=runs/{version}.json", "--continue-on-collection-errors"])

    terminal, markdown, page = forms()

    assert terminal.splitlines()[:15] == [
        "5 tests failed, with 3 causes:",
        "  RuntimeError: no Half pool for [1, 3]",
        "    3 tests on 2.4.1, with dtype=float16",
        "    test_it.py::test_pool[float16-1] and 2 more",
        "  KeyError: 'k'",
        "    1 test on 2.4.1, 2.10.0; not seen to pass on any version",
        "    test_it.py::test_broken",
        "  AssertionError: too old",
        "    1 module could not be collected on 2.4.1",
        "    test_new.py",
        "",
        "1 new warning on torch 2.10.0:",
        "  FutureWarning: load will go; it read 1 bytes",
        "    model.py:3",
        "",
    ]
    assert "- `RuntimeError: no Half pool for [1, 3]`\n  - 3 tests on 2.4.1, with dtype=float16\n" in markdown
    assert "| 2.10.0 | `model.py:3` | FutureWarning: load will go; it read 1 bytes |" in markdown
    assert "3 tests on 2.4.1, with dtype=float16" in page.text
    assert "model.py:3" in page.text
    assert "always" not in terminal + markdown + page.text


def test_a_cause_names_its_versions_and_the_setups_to_which_it_is_confined(save, forms):
    for minor in range(4, 9):
        save(
            f"2.{minor}.0", {"a.py::t": Result("failed", "OSError: x") if minor < 7 else "passed", "b.py::t": "passed"}
        )
    gate = GateRecord("xfail", "a/b#1", None, "torch ==2.8", "")
    save("2.8.0", {"b.py::t": Result("xpassed", gates=[gate])}, platform="windows")
    terminal = forms()[0]
    assert "  OSError: x\n    1 test on 2.4.0 to 2.6.0\n" in terminal
    assert "under the gate a/b#1, torch ==2.8\n    1 test on 2.8.0 (only Python 3.11, windows, cpu)\n" in terminal


def warning(message, place="a.py:1"):
    return WarningRecord("FutureWarning", message, place, 1)


def test_a_warning_is_new_only_at_a_line_that_no_earlier_version_gave_it(save, forms):
    tests = {"a.py::t": "passed"}
    save("2.3.0", tests)  # a file that does not record warnings is no baseline
    save("2.4.0", tests, warnings=[warning("old, for 3 inputs")])
    save("2.5.0", tests, warnings=[])
    save("2.6.0", tests, warnings=[warning("old, for 4 inputs"), warning("old, for 4 inputs", "b.py:10")])
    save("2.7.0", tests, warnings=[warning("new", "b.py:10"), warning("new", "b.py:9")])
    save("2.7.0", tests, python="3.14.0", warnings=[warning("from Python itself")])
    assert forms()[0].splitlines()[:-1] == [
        *("1 new warning on torch 2.6.0:", "  FutureWarning: old, for 4 inputs", "    b.py:10", ""),
        *("1 new warning on torch 2.7.0:", "  FutureWarning: new", "    b.py:9, b.py:10", ""),
    ]


def test_a_release_that_never_started_is_a_column_that_says_why(save, forms):
    save("2.10.0", {"a.py::t": "passed"})
    write_run(
        unfinished_run("2.4", "3.13", Problem("did not install: no wheel"), platform="linux"), Path("runs/dead.json")
    )

    terminal, markdown, page = forms()

    assert terminal == (
        "torch 2.4, Python 3.13, linux, cpu: did not install: no wheel\n1 of 2 runs failed or did not finish.\n"
    )
    assert "| **no results** |" in markdown
    assert "| All tests on torch 2.4, Python 3.13, linux, cpu | **?** | did not install: no wheel |" in markdown
    assert ("td", {"class": "not-run", "title": "2.4: did not run"}) in page.tags


def test_only_the_page_lists_every_cause_and_warning(save, forms):
    words = [first + second for first in "uvwxyz" for second in "ghijk"]
    save("2.4.0", {"a.py::t": "passed"}, warnings=[])
    tests = {f"a.py::{word}": Result("failed", f"OSError: {word}") for word in words}
    save("2.5.0", tests, warnings=[warning(word) for word in words])

    terminal, markdown, page = forms()

    assert "The page has 20 more causes." in terminal and "The page has 27 more." in terminal
    assert "The HTML report has 5 more causes." in markdown and "The HTML report has 5 more warnings." in markdown
    assert all(f"OSError: {word}" in page.text and f"FutureWarning: {word}" in page.text for word in words)


def test_causes_parameters_and_warnings_stay_text(save, forms):
    text = "<img src=x>|`a`[b](c)\x1b[31m"
    other = Result("passed", parameters={text: "other"})
    save("2.4.0", {f"a.py::t[{text}]": "passed"}, warnings=[])
    tests = {f"a.py::t[{text}]": Result("failed", f"OSError: {text}", parameters={text: text}), "a.py::t[b]": other}
    save("2.5.0", tests, warnings=[WarningRecord(text, text, text, 1)])

    terminal, markdown, page = forms()

    assert "\x1b" not in terminal + markdown
    assert terminal.count(text.replace("\x1b", r"\x1b")) == 7
    assert not any(markup in markdown for markup in ("<img", "`a`", "](", ">|"))
    assert f"with {text}={text}" in page.text
    assert "img" not in {tag for tag, _ in page.tags}
