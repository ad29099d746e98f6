"""The plugin in a fresh interpreter, under xdist and with isolated tests, on the installed torch."""

import pytest
import torch

XDIST = ("-p", "xdist.plugin", "-n", "2")


def test_header_and_gates_need_no_import_of_torch(run):
    result = run(
        """
        import sys, pytest
        @pytest.mark.torch_xfail(">=1.13", issue="a/b#1")
        def test_gated(): assert 0
        def test_not_imported(): assert "torch" not in sys.modules and "torch_test_utils.gates" in sys.modules
        """,
        "-Werror",
        subprocess=True,
    )
    result.assert_outcomes(passed=1, xfailed=1)
    result.stdout.fnmatch_lines([f"torch: {torch.__version__} (*git {torch.version.git_version[:7]}), device: cpu"])


def test_gates_summary_and_results_under_xdist(run, results):
    result = run(
        """
        import os, pytest
        gate = pytest.mark.torch_xfail(">=1.13", issue="a/b#1")
        @gate
        @pytest.mark.parametrize("ok", [0, 1])
        def test_gated(ok): assert ok
        @pytest.mark.torch_skip("*", reason="slow")
        def test_skipped(): pass
        @pytest.mark.isolated
        @pytest.mark.torch_xfail("*", issue="a/b#2", raises="torch_test_utils.Crashed")
        def test_crash(): os.abort()
        def test_kills_its_worker(): os._exit(1)
        """,
        *XDIST,
        *("--device", "cpu", "--torch-results=run.json"),
        subprocess=True,
    )
    result.stdout.fnmatch_lines(
        [
            "torch: 2.*, device: cpu",
            "a/b#1, torch >=1.13: 1 PASSED UNEXPECTEDLY, 1 failed as expected",
            "    https://github.com/a/b/issues/1",
            "a/b#2, every torch: 1 failed as expected",
            "every torch: 1 skipped",
        ]
    )
    assert {name.partition("::")[2]: test["outcome"] for name, test in results()["tests"].items()} == {
        "test_gated[0]": "xfailed",
        "test_gated[1]": "xpassed",
        "test_skipped": "skipped",
        "test_crash": "xfailed",
        "test_kills_its_worker": "failed",
    }


def test_a_bad_marker_stops_an_xdist_run_in_the_same_way(run, results):
    source = "import pytest\n@pytest.mark.torch_skip('2.4', reason='r')\ndef test_a(): pass\ndef test_b(): pass"
    result = run(source, *XDIST, "--torch-results=run.json", subprocess=True)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["ERROR: test_it.py:2: torch_skip on test_a: spec: bad torch specifier '2.4'*"])
    result.stdout.no_fnmatch_line("*INTERNALERROR*")
    assert (results()["clean"], results()["tests"]) == (False, {})
