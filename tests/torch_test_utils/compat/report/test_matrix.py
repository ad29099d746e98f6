"""The matrix of `torch-compat report`, in Markdown and HTML, and the files that it reads."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.torch_test_utils.compat.report.pages import Page
from torch_test_utils._core.results import GateRecord, Result

GATE = GateRecord("xfail", "a/b#1", "https://github.com/a/b/issues/1", "torch ==2.9", "Leaks")


def test_real_runs_on_two_versions(project, torch_compat):
    project(
        "test_it.py",
        """
        import pytest, torch
        def test_plain(): pass
        @pytest.mark.torch_xfail("==2.9", issue="a/b#1", reason="Leaks")
        @pytest.mark.parametrize("x", [1, 2])
        def test_gated(x): assert torch.__version__ != "2.9.1+cpu"
        def test_broken(): assert torch.__version__ != "2.10.0+cpu", "new"
        """,
    )
    for version in ("2.10.0+cpu", "2.9.1+cpu"):
        project(f"{version}/torch.py", f"__version__ = '{version}'")
        command = [sys.executable, "-m", "pytest", f"-opythonpath={version}", f"--torch-results=runs/{version}.json"]
        subprocess.run(command, capture_output=True)

    status, out, _ = torch_compat("report", "runs")

    assert status == 0
    lines = out.splitlines()
    assert lines[2].startswith("**1 of 2 runs failed or did not finish.** 4 tests in 2 runs on torch 2.9.1 to 2.10.0,")
    assert lines[2].endswith("No test ran on a GPU.")
    assert [(line.split(" | ")[0], line.split(" | ", 3)[3]) for line in lines[8:10]] == [
        ("| 2.9.1+cpu", "cpu | 2 | 2 | 0 | 0 | 0 | ok |"),
        ("| 2.10.0+cpu", "cpu | 3 | 0 | 0 | 1 | 0 | **failed** |"),
    ]
    assert lines[-4:] == [
        "| Test | 2.9.1 | 2.10.0 | Notes |",
        "| --- | :-: | :-: | --- |",
        "| `test_it.py::test_broken` | ✓ | **F** | `AssertionError: new` |",
        f"| `test_it.py::test_gated[…]` (2 cases) | x | ✓ | [a/b#1]({GATE.url}), torch ==2.9: Leaks |",
    ]
    assert torch_compat("report", "runs", "--check")[0] == 1
    assert torch_compat("report", "runs/2.9.1+cpu.json", "--check")[0] == 0


def test_setups_share_a_column_and_do_not_pass_for_changes_in_torch(save, torch_compat):
    cpu = {"t::posix": "passed", "t::gpu": "skipped", "t::fixed": "passed", "t::always_skipped": "skipped"}
    save("2.10.0.dev20250101", cpu)
    save("2.9.0+cpu", cpu | {"t::fixed": Result("xfailed", gates=[GATE])})
    save("2.10.0+cpu", cpu)
    save("2.10.0", cpu | {"t::posix": Result("skipped", "no fork")}, platform="windows")
    save("2.10.0+cu128", cpu | {"t::gpu": Result("passed", device="cuda")}, device="cuda")
    save(None, {"t::packaging": "passed"})

    _, out, _ = torch_compat("report", "runs", "--markdown", "-", "--html", "out/page.html")

    assert "**No failure and no unexpected pass.**" in out
    assert "| cuda (1 test on L4) |" in out
    assert "| no torch | 3.11.7 |" in out
    assert out.splitlines()[-5] == "| Test | 2.9.0 | 2.10.0.dev20250101 | 2.10.0 | Notes |"
    assert out.splitlines()[-2:] == [
        "| `t::gpu` | s | s | ✓ s | skipped on cpu |",
        "| `t::posix` | ✓ | ✓ | ✓ s | skipped on windows; no fork |",
    ]
    page = Page(Path("out/page.html").read_text(encoding="utf-8"))
    changed = [cell["title"] for tag, cell in page.tags if tag == "td" and "changed" in cell.get("class", "")]
    assert changed == ["2.10.0.dev20250101: passed"]
    assert "t::fixed failed as expected → passed" in page.text
    assert "t::packaging" in page.text


def test_a_cuda_run_in_which_no_test_used_the_gpu_does_not_claim_one(save, torch_compat):
    _, out, _ = torch_compat("report", save("2.9.0", {"t::a": "passed"}, device="cuda"))
    assert "No test ran on a GPU." in out
    assert "| cpu (no test ran on cuda) |" in out


def test_shards_are_joined_and_the_worse_outcome_stands(save, torch_compat):
    save("2.9.0", {"t::a": "failed", "t::b": "passed"})
    save("2.9.0", {"t::a": "passed", "t::c": "passed"})
    assert "| cpu | 2 | 0 | 0 | 1 | 0 | **failed** |" in torch_compat("report", "runs")[1]


def test_an_unfinished_run_is_never_clean(save, torch_compat):
    save("2.8.0", {"t.py::a": "passed"})
    save("2.9.0", {"t.py::a": "not run"}, problems=["the run was interrupted"])
    save("2.10.0", {"t.py": Result("error", "ImportError: x")}, problems=["t.py could not be collected"])
    status, out, _ = torch_compat("report", "runs", "--check")
    assert status == 1
    assert "**2 of 3 runs failed or did not finish.**" in out
    assert "- torch 2.9.0, Python 3.11, linux, cpu: the run was interrupted" in out
    assert out.endswith("| `t.py` | **E** | `ImportError: x` |\n")


def test_markdown_stays_short_when_everything_fails(save, torch_compat):
    save("2.9.0", {f"t::test_{number}": "failed" for number in range(1000)})
    _, out, _ = torch_compat("report", "runs")
    assert len(out.splitlines()) < 200
    assert out.endswith("The HTML report has 850 more rows.\n")


def test_names_and_reasons_stay_text(save, torch_compat):
    text = '<script>x</script>"|`a`*b*[c](d)\n# e &amp; \\|'
    gates = [GateRecord("skip", text, "javascript:x", text, text), GateRecord("skip", "i", 'https://a/"onx="', "", "")]
    tests = {f"t::a[{text}]": Result("failed", text, gates=gates), f"t{text}::b": Result("skipped", text)}
    save("2.9.0" + text, tests, platform="linux", python=text, problems=[text])
    save("2.8.0", {f"t::a[{text}]": "passed"})

    _, out, _ = torch_compat("report", "runs", "--markdown", "-", "--html", "page.html")

    header, _, row = out.splitlines()[-3:]
    assert row.count("|") == header.count("|") == 5
    assert not any(markup in out for markup in ("<script", "`a`", "*b*", "](", "\n# e", "\\"))
    assert " ".join(text.split()) in Page(row).text
    page = Page(Path("page.html").read_text(encoding="utf-8"))
    assert f"a[{text}]" in page.text
    assert not {"script", "link", "img"} & {tag for tag, _ in page.tags}
    assert all(attributes["href"].startswith("#") for tag, attributes in page.tags if tag == "a")
    assert {name for tag, attributes in page.tags if tag == "td" for name in attributes} == {"class", "title"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "it has format 2, newer than 1: upgrade torch-test-utils"),
        ({"kind": None}, "it was not written by pytest --torch-results"),
        ({"problems": None}, "problems is missing"),
        ({"python": 3.1}, "python is malformed: 3.1"),
        ({"tests": {"t": {"outcome": "fine", "message": "", "gates": []}}}, "t has the unknown outcome 'fine'"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused(save, torch_compat, change, message):
    path = save("2.9.0", {})
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert torch_compat("report", path) == (2, "", f"torch-compat: error: cannot read {path}: {message}\n")


def test_a_folder_may_hold_other_json_but_nothing_damaged(project, save, torch_compat):
    project("runs/coverage.json", "[1]")
    assert "there are no results in runs" in torch_compat("report", "runs")[2]
    path = save("2.9.0", {"t::a": "passed"})
    path.write_bytes(path.read_text().encode("utf-16"))
    assert "1 test in 1 run" in torch_compat("report", "runs", path)[1]
    assert "looks like a results file" in torch_compat("report", "runs", "--html", path)[2]
    project("runs/cut.json", '{"kind": "torch-test-utils res')
    assert torch_compat("report", "runs")[:2] == (2, "")
    assert "there is no gone" in torch_compat("report", "gone")[2]


@pytest.mark.parametrize("command", ["report", "suggest"])
def test_a_file_past_a_limit_gets_one_line(project, torch_compat, command):
    project("deep.json", "[" * 100_000)
    with open("large.json", "wb") as file:
        file.truncate(256 * 2**20 + 1)
    for name, limit in {"deep.json": "nested more than 64 levels deep", "large.json": "larger than 256 MiB"}.items():
        status, _, err = torch_compat(command, name)
        assert (status, err.count("\n")) == (2, 1)
        assert f"cannot read {name}: it is {limit}" in err


@pytest.mark.parametrize("option", ["--html", "--markdown"])
def test_a_page_replaces_only_a_page_or_an_empty_file(project, save, torch_compat, option):
    save("2.9.0", {"t::a": "failed"})
    project("page", "")
    assert [torch_compat("report", "runs", option, "page")[0] for _ in range(2)] == [0, 0]
    project("README.md", "# PyTorch compatibility\n\n**Mine.**")
    status, _, err = torch_compat("report", "runs", option, "README.md")
    assert (status, "is not a page that torch-compat wrote" in err) == (2, True)
    assert Path("README.md").read_text().endswith("**Mine.**")
