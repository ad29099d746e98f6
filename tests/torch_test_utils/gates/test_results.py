"""The results file never reads as clean unless the run was."""

import platform

import pytest

from torch_test_utils._core.build import PLATFORM

OPTION = "--torch-results=run.json"


def test_a_clean_run(run, pretend, results):
    pretend("2.7.1+cpu")
    run(
        """
        import pytest
        def test_a(torch_device): pass
        @pytest.mark.torch_xfail("<=2.7", issue="a/b#1", reason="why")
        def test_b(): raise RuntimeError("boom")
        def test_deselected(): pass
        """,
        OPTION,
        "-knot deselected",
    )
    written = results()
    assert written.pop("started").endswith("+00:00")
    assert list(written.pop("sources")) == ["test_it.py"]
    url = "https://github.com/a/b/issues/1"
    gate = {"action": "xfail", "issue": "a/b#1", "url": url, "scope": "torch <=2.7", "reason": "why"}
    assert written == {
        "kind": "torch-test-utils results",
        "format": 1,
        "clean": True,
        "torch": {"version": "2.7.1+cpu", "cuda": None, "hip": None, "commit": "0123456789"},
        "python": platform.python_version(),
        "platform": PLATFORM,
        "machine": platform.machine(),
        "device": "cpu",
        "gpu": None,
        "problems": [],
        "warnings": [],
        "selected": {"paths": ["*"], "filters": ["-k not deselected"], "left_out": ["test_it.py::test_deselected"]},
        "tests": {
            "test_it.py::test_a": {"outcome": "passed", "message": "", "device": "cpu", "gates": []},
            "test_it.py::test_b": {
                "outcome": "xfailed",
                "message": "RuntimeError: boom",
                "device": None,
                "gates": [gate],
            },
        },
    }


@pytest.mark.parametrize(
    ("body", "options", "problem"),
    [
        ("raise KeyboardInterrupt", [], "the run was interrupted"),
        ("pytest.exit('enough', returncode=0)", [], "2 tests did not run"),
        ("assert 0", ["-x"], "1 test did not run"),
        ("pass", ["--collect-only"], "2 tests did not run"),
        ("pass", ["-k", "nothing"], "no tests were collected"),
        ("pass", ["missing.py"], "pytest stopped on an error (exit status 4)"),
        ("pass\nimport no_such_module", [], "test_it.py could not be collected"),
        ("pass\nimport no_such_module", ["--continue-on-collection-errors"], "test_it.py could not be collected"),
    ],
)
def test_a_run_that_stops_short(pytester, run, results, body, options, problem):
    pytester.makepyfile(test_it=f"import pytest\ndef test_a(): {body}\ndef test_b(): pass")
    pytester.inline_run("-p", "torch_test_utils._plugin", OPTION, *options, no_reraise_ctrlc=True)
    assert problem in results()["problems"]
    assert not results()["clean"]


def test_another_plugin_that_fails_the_run(pytester, run, results):
    pytester.makeconftest("def pytest_sessionfinish(session): session.exitstatus = 1")
    run("def test_a(): pass", OPTION)
    assert results()["problems"] == ["pytest ended with exit status 1"]


def test_a_crash_does_not_leave_the_last_run_standing(run, results):
    run("def test_a(): pass", OPTION)
    assert results()["clean"]
    run("import os\ndef test_a(): os._exit(0)", OPTION, subprocess=True)
    assert not results()["clean"]
    assert "did not finish" in results()["problems"][0]


def test_a_forgotten_value_does_not_overwrite_a_test(pytester, run):
    result = run("def test_a(): pass", "--torch-results", "test_it.py")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert (pytester.path / "test_it.py").read_text() == "def test_a(): pass"


def test_a_place_that_cannot_be_written_stops_the_run_at_once(run):
    result = run("def test_a(): pass", "--torch-results=test_it.py/run.json")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*--torch-results: cannot write *"])


@pytest.mark.parametrize(
    ("source", "problems"),
    [
        ("def test_a(): pytest.skip('no data')", ["every test was skipped: no data"]),
        ("pytest.skip('no data', allow_module_level=True)", ["every test was skipped: no data"]),
        (
            "@pytest.mark.xfail(run=False)\ndef test_a(): pass",
            ["every test was skipped: _pytest.outcomes.XFailed: [NOTRUN]"],
        ),
        (
            "def setup_function(): pytest.xfail('no data')\ndef test_a(): pass",
            ["every test was skipped: _pytest.outcomes.XFailed: no data"],
        ),
        ("def test_a(): pytest.skip('no data')\ndef test_b(): pass", []),
        ("@pytest.mark.torch_skip('*', reason='asked for')\ndef test_a(): pass", []),
    ],
)
def test_a_run_in_which_every_test_was_skipped_is_clean_only_if_gates_asked_for_that(
    run, pretend, results, source, problems
):
    pretend()
    run(f"import pytest\n{source}", OPTION)
    assert results()["problems"] == problems


@pytest.mark.parametrize(
    "conftest",
    ["def pytest_sessionfinish(session): session.exitstatus = 0", "def pytest_collection(): pytest.exit('no GPU', 0)"],
)
def test_a_run_without_tests_is_not_clean_even_if_a_hook_makes_its_status_0(pytester, run, pretend, results, conftest):
    pretend()
    pytester.makeconftest(f"import pytest\n{conftest}")
    assert run("def helper(): pass", OPTION).ret == 0
    assert results()["problems"] == ["no tests were collected"]


def test_another_programs_json_is_not_overwritten(pytester, run):
    (pytester.path / "run.json").write_text('{"mine": 1}')
    assert run("def test_a(): pass", OPTION).ret == pytest.ExitCode.USAGE_ERROR
