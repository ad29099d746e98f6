"""`torch_xfail` and `torch_skip`, driven through real pytest runs."""

import sys

import pytest

from torch_test_utils._core.build import PLATFORM


@pytest.fixture(autouse=True)
def torch_2_7_1(pretend):
    pretend("2.7.1+cpu")


def outcomes(results):
    return {name.partition("::")[2]: test["outcome"] for name, test in results()["tests"].items()}


def test_only_the_expected_error_on_the_expected_version_is_excused(run, results):
    result = run(
        """
        import pytest, unittest
        def gate(spec="<=2.7", **more): return pytest.mark.torch_xfail(spec, issue="a/b#1", **more)

        @gate()
        def test_assertion(): assert 0
        @gate()
        def test_runtime_error(): raise RuntimeError
        @gate(raises=AssertionError)
        def test_did_not_raise():
            with pytest.raises(ValueError): pass
        @gate()
        def test_import_error(): import no_such_module
        @gate(raises=(KeyError, "json.JSONDecodeError"))
        def test_named(): __import__("json").loads("")
        @gate(raises=KeyError)
        def test_other_kind(): raise RuntimeError
        @gate(match="^hooks")
        def test_match(): raise RuntimeError("hooks are off")
        @gate(match="^hooks")
        def test_other_message(): raise RuntimeError("out of memory")
        @gate("<2.7")
        def test_other_version(): assert 0
        @gate("<2.7", raises="torch.NotInThisRelease")
        def test_fixed(): pass
        @gate(raises=KeyError)
        @gate(raises=OSError)
        @gate(raises=TypeError)
        def test_any_of_several(): raise OSError
        @gate()
        def test_skips_itself(): pytest.skip()

        @pytest.fixture
        def early(): raise RuntimeError
        @pytest.fixture
        def late():
            yield
            raise RuntimeError
        @gate()
        def test_in_setup(early): pass
        @gate()
        def test_in_teardown(late): assert 0
        @gate()
        def test_missing_fixture(nothing): pass
        def test_applied_late(request):
            request.applymarker(gate())
            assert 0

        class TestCase(unittest.TestCase):
            @gate()
            def test_fails(self): self.assertEqual(1, 2)
            @gate()
            def test_passes(self): pass
        """,
        "--torch-results=run.json",
    )
    assert outcomes(results) == {
        "test_assertion": "xfailed",
        "test_runtime_error": "xfailed",
        "test_did_not_raise": "xfailed",
        "test_import_error": "failed",
        "test_named": "xfailed",
        "test_other_kind": "failed",
        "test_match": "xfailed",
        "test_other_message": "failed",
        "test_other_version": "failed",
        "test_fixed": "passed",
        "test_any_of_several": "xfailed",
        "test_skips_itself": "skipped",
        "test_in_setup": "xfailed",
        "test_in_teardown": "error",
        "test_missing_fixture": "error",
        "test_applied_late": "xfailed",
        "TestCase::test_fails": "xfailed",
        "TestCase::test_passes": "xpassed",
    }
    result.assert_outcomes(passed=1, skipped=1, failed=5, errors=2, xfailed=10)
    result.stdout.fnmatch_lines(
        [
            "test_it.py:*: a/b#1 expects KeyError.",
            "This RuntimeError is something else, so the test fails.",
            "test_it.py:*: a/b#1 is gated only on torch <2.7.",
        ]
    )


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        (">=2.4,<=2.9", ['  ">=2.4,<2.7" if 2.7 fixed it', '  ">2.7,<=2.9" if it only broke after 2.7']),
        ("*", ['  "<2.7" if 2.7 fixed it', '  ">2.7" if it only broke after 2.7']),
        ("==2.7", ["Remove the gate at test_it.py:2, or narrow it to the patch releases that fail."]),
    ],
)
def test_an_unexpected_pass_fails_and_says_how_to_narrow_the_gate(run, spec, advice):
    result = run(f"import pytest\n@pytest.mark.torch_xfail({spec!r}, issue='a/b#7')\ndef test_fixed(): pass")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [
            "*XPASS(strict)* a/b#7: passes on torch 2.7.1+cpu, but is expected to fail on *",
            "https://github.com/a/b/issues/7",
            *advice,
            "To find the boundary: torch-compat bisect test_it.py::test_fixed --between OLD NEW",
        ]
    )


def test_gates_on_modules_classes_and_parameters_with_limits(run, results):
    other = "linux" if PLATFORM == "windows" else "win32"
    result = run(
        f"""
        import pytest, sys
        from pytest import mark, param
        pytestmark = mark.torch_skip("<2.3", reason="too old")

        @mark.torch_xfail("==2.7", issue="a/b#1")
        class TestFails:
            def test_a(self): assert 0
            @mark.torch_skip(">=2.7.1", reason="hangs", issue="https://example.org/9")
            def test_skip_wins(self): raise SystemExit

        class TestInherits(TestFails): pass

        @mark.parametrize("x", [
            param(1, marks=mark.torch_skip("*", reason="r", device="cpu", platform=sys.platform), id="here"),
            param(1, marks=mark.torch_skip("*", reason="r", device="cuda"), id="other device"),
            param(1, marks=mark.torch_skip("*", reason="r", platform=[{other!r}]), id="other platform"),
            param(0, marks=mark.torch_xfail(spec="*", issue="a/b#2", device=("cpu", "cuda")), id="fails"),
        ])
        def test_p(x): assert x
        """,
        "--torch-results=run.json",
        "-rs",
    )
    assert outcomes(results) == {
        "TestFails::test_a": "xfailed",
        "TestFails::test_skip_wins": "skipped",
        "TestInherits::test_a": "xfailed",
        "TestInherits::test_skip_wins": "skipped",
        "test_p[here]": "skipped",
        "test_p[other device]": "passed",
        "test_p[other platform]": "passed",
        "test_p[fails]": "xfailed",
    }
    result.stdout.fnmatch_lines(
        [
            "*= torch gates =*",
            "a/b#1, torch ==2.7: 2 failed as expected",
            "    https://github.com/a/b/issues/1",
            "a/b#2, every torch on cpu or cuda: 1 failed as expected",
            "https://example.org/9, torch >=2.7.1: 2 skipped",
            "    hangs",
            "SKIPPED * test_it.py:*: hangs *",
        ]
    )
    result.stdout.no_fnmatch_line("*too old*")


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_a_gate_holds_if_any_subtest_fails_as_expected(run, results):
    run(
        """
        import pytest
        @pytest.mark.torch_xfail("*", issue="a/b#1")
        @pytest.mark.parametrize("error", [None, RuntimeError, KeyError])
        def test_it(subtests, error):
            with subtests.test(): pass
            with subtests.test():
                if error: raise error
        """,
        "--torch-results=run.json",
    )
    expected = {"test_it[None]": "xpassed", "test_it[RuntimeError]": "xfailed", "test_it[KeyError]": "failed"}
    assert outcomes(results) == expected


def test_a_lenient_xfail_marker_does_not_excuse_an_unexpected_pass(run):
    result = run("import pytest\n@pytest.mark.xfail\n@pytest.mark.torch_xfail('*', issue='i')\ndef test_it(): pass")
    assert result.ret == pytest.ExitCode.TESTS_FAILED


def test_without_torch_no_gate_applies(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    result = run(
        """
        import pytest
        @pytest.mark.torch_xfail("*", issue="i")
        def test_gated(): pytest.importorskip("torch")
        @pytest.mark.requires_cuda
        def test_cuda(): pass
        """
    )
    result.assert_outcomes(skipped=2)
    result.stdout.fnmatch_lines(["torch: not installed, device: cpu"])


def test_gates_can_be_switched_off(run):
    source = """
        import pytest
        @pytest.mark.torch_xfail("*", issue="a/b#1")
        def test_a(): assert 0
        @pytest.mark.torch_skip("*", reason="r")
        def test_b(): pass
        """
    run(source, "--runxfail").assert_outcomes(failed=1, skipped=1)
    run(source, "--torch-ignore-gates").assert_outcomes(failed=1, passed=1)


BAD_MARKERS = {
    'torch_xfail("2.4", issue="i")': "bad torch specifier '2.4'",
    'torch_xfail(2.10, issue="i")': "2.10 would be read as 2.1",
    'torch_xfail("==2.3,==2.4", issue="i")': 'a comma means "and"',
    'torch_xfail("<2.4")': "issue is missing",
    'torch_xfail("<2.4", "i")': "only spec may be given without its name",
    'torch_xfail("<2.4", issue=12)': '"pytorch/pytorch#12"',
    'torch_xfail("<2.4", issue="i", raise_=KeyError)': "did you mean raises?",
    'torch_xfail("<2.4", issue="i", raises=KeyError())': "not an exception class",
    'torch_xfail("<2.4", issue="i", match="(")': "match: missing )",
    'torch_xfail("*", issue="i", raises="json.Nothing")': "cannot import json.Nothing",
    "torch_xfail": "spec is missing",
    'torch_skip("<2.4")': "reason is missing",
    'torch_skip("<2.4", reason="r", device="gpu")': "expected one of cpu, cuda, mps, xpu, got 'gpu'",
    'torch_skip("<2.4", reason="r", platform="osx")': "expected one of linux, macos, windows",
    'upstream("a/b#1")': "there is no upstream-issues.toml",
    "requires_gpus": "as in requires_gpus(2)",
    "requires_gpus(0)": "as in requires_gpus(2)",
    "requires_cuda(2)": "use requires_gpus(n)",
}


def test_every_bad_marker_stops_the_run_and_is_named_even_if_deselected(run):
    tests = [f"@pytest.mark.{marker}\ndef test_{n}(): pass\n" for n, marker in enumerate(BAD_MARKERS)]
    result = run("import pytest\n" + "".join(tests) + "def test_good(): pass", "-k", "good")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.assert_outcomes(deselected=len(tests))
    lines = [line for line in result.errlines if line]
    for n, (line, advice) in enumerate(zip(lines, BAD_MARKERS.values(), strict=True)):
        assert f"test_it.py:{2 * n + 2}: " in line
        assert advice in line


def test_a_bad_marker_on_a_class_is_named_once(run):
    result = run(
        """
        import pytest
        @pytest.mark.torch_skip("new", reason="r")
        class TestIt:
            def test_a(self): pass
            def test_b(self): pass
        """
    )
    (line,) = filter(None, result.errlines)
    assert "test_it.py:2: torch_skip on TestIt: spec: bad torch specifier 'new'" in line


def test_a_test_that_pytest_refuses_is_not_the_expected_failure(run, pretend, results):
    pretend()
    run(
        """
        import pytest
        pytestmark = pytest.mark.torch_xfail("*", issue="i")
        @pytest.fixture(scope="module")
        def model(torch_device): pass

        def test_scope_mismatch(model): pass
        def test_fixture_called(): model(None)
        def test_own_failure(): pytest.fail("wrong", pytrace=False)
        def test_did_not_raise():
            with pytest.raises(KeyError): pass
        def test_did_not_warn():
            with pytest.warns(UserWarning): pass
        """,
        "--torch-results=run.json",
    )
    assert {name.partition("::test_")[2]: test["outcome"] for name, test in results()["tests"].items()} == {
        "scope_mismatch": "error",
        "fixture_called": "failed",
        "own_failure": "xfailed",
        "did_not_raise": "xfailed",
        "did_not_warn": "xfailed",
    }


def test_an_error_from_a_package_with_lazy_attributes_is_an_ordinary_failure(run, pytester):
    sources = {
        "lazy/__init__": "def __getattr__(name): raise ImportError(name)",
        "lazy/errors": "class Moved(OSError): ...",
    }
    pytester.makepyfile(**sources)
    result = run("from lazy.errors import Moved\ndef test_a(): raise Moved\ndef test_b(): pass")
    result.assert_outcomes(failed=1, passed=1)
