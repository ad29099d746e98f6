"""Isolation beside the real plugins that people run with it."""

import json
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.torch_test_utils.isolation.conftest import PRELUDE

MODULES = {
    "cov": "pytest_cov.plugin",
    "forked": "pytest_forked",
    "randomly": "pytest_randomly",
    "reruns": "pytest_rerunfailures",
    "timeout": "pytest_timeout",
    "xdist": "xdist.plugin",
}
HELPERS = """
import random

def attempt(name):
    with open(name, "a") as file:
        print(os.getpid(), file=file)
    return len(Path(name).read_text().split())
"""


@pytest.fixture
def run_with(pytester, monkeypatch):
    """Runs a test file in a new process, with only the named plugins, loaded in that order."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run_with(plugins, source, *args):
        monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
        options = ["-p", "torch_test_utils._plugin", "--strict-markers"]
        for name in plugins.split():
            if find_spec(MODULES[name].partition(".")[0]) is None or (name, sys.platform) == ("forked", "win32"):
                pytest.skip(f"needs {MODULES[name]}")
            # pytest-rerunfailures and pytest-randomly look for xdist under the name of its entry point.
            options += ["-p", "xdist" if name == "xdist" else MODULES[name]]
        pytester.makepyfile(test_sample=PRELUDE + HELPERS + textwrap.dedent(source))
        return pytester.runpytest_subprocess(*options, *args, timeout=240)

    return run_with


def pids(name):
    return Path(name).read_text().split()


@pytest.mark.parametrize(("mark", "args"), [("", ["--forked"]), ("pytestmark = pytest.mark.forked", [])])
def test_forked_leaves_an_isolated_test_to_its_fresh_interpreter(run_with, mark, args):
    source = f"""
        {mark}
        IMPORTED_BY = os.getpid()

        @pytest.mark.isolated
        @pytest.mark.xfail(raises=Crashed, strict=True)
        def test_isolated():
            assert os.getpid() == IMPORTED_BY
            segfault()
    """
    run_with("forked", source, *args).assert_outcomes(xfailed=1)


@pytest.mark.parametrize("method", ["thread", "signal"] if sys.platform != "win32" else ["thread"])
def test_a_timeout_fails_the_test_with_its_stack_and_the_run_goes_on(run_with, method):
    """https://github.com/pytest-dev/pytest-forked/issues/21"""
    source = """
        @pytest.mark.isolated(waits=QUICK)
        @pytest.mark.timeout(1)
        def test_hangs(): time.sleep(600)

        def test_next(): pass
    """
    result = run_with("timeout", source, f"--timeout-method={method}")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*Hung: *timeout of 1 s during the test*", "*pytest-timeout*", "*in test_hangs"])


def test_a_timeout_counts_neither_the_start_of_the_child_nor_with_func_only_the_fixtures(run_with):
    source = """
        if attempt("imports") == 2:
            time.sleep(1.2)

        @pytest.fixture
        def slow():
            time.sleep(1.2)

        @pytest.mark.isolated
        def test_slow_start(): pass

        @pytest.mark.isolated(waits=QUICK)
        @pytest.mark.timeout(1, func_only=True)
        def test_slow_fixture(slow): time.sleep(600)
    """
    result = run_with("timeout", source, "--timeout=1", "--timeout-method=thread")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*timeout of 1 s during the test*"])


def test_each_rerun_gets_a_fresh_interpreter(run_with):
    """https://github.com/pytest-dev/pytest-rerunfailures/issues/163"""
    source = """
        @pytest.mark.isolated
        def test_crashes_then_fails_then_passes(request):
            number = attempt("pids")
            assert request.node.execution_count == number
            if number == 1:
                segfault()
            assert number == 3
    """
    assert run_with("reruns", source, "--reruns=5").parseoutcomes() == {"passed": 1, "rerun": 2}
    assert len(set(pids("pids"))) == 3


def test_the_filters_of_reruns_see_crashes_and_the_tests_own_errors(run_with):
    source = """
        pytestmark = pytest.mark.isolated

        class Unpicklable(Exception):
            def __init__(self, first, second): super().__init__(first)

        @pytest.mark.flaky(reruns=1, only_rerun="SIGSEGV")
        def test_crash(): attempt("crash"), segfault()

        @pytest.mark.flaky(reruns=1, only_rerun="SIGSEGV")
        def test_other(): attempt("other"), {}["key"]

        @pytest.mark.flaky(reruns=1, only_rerun="Unpicklable: busy")
        def test_unpicklable(): raise Unpicklable("busy", attempt("unpicklable"))

        @pytest.mark.flaky(reruns=1)
        @pytest.mark.xfail(raises=Crashed)
        def test_expected(): attempt("expected"), segfault()
    """
    assert run_with("reruns", source).parseoutcomes() == {"failed": 3, "rerun": 2, "xfailed": 1}
    assert [len(pids(name)) for name in ("crash", "other", "unpicklable", "expected")] == [2, 1, 2, 1]


def test_the_seed_that_a_run_prints_repeats_an_isolated_test(run_with):
    source = """
        @pytest.mark.isolated
        def test_draw(pytestconfig):
            with open("draws", "a") as file:
                print(pytestconfig.getoption("randomly_seed"), random.random(), file=file)
    """
    output = run_with("randomly", source).stdout.str()
    run_with("randomly", source.replace("@pytest.mark.isolated", ""), "--randomly-seed=last")
    isolated, in_process = Path("draws").read_text().splitlines()
    assert isolated == in_process
    assert f"--randomly-seed={isolated.split()[0]}\n" in output


def test_coverage_includes_isolated_tests_and_is_reported_by_the_parent_alone(run_with, pytester):
    pytester.makepyfile(product="def here():\n    return 1\ndef there():\n    return 2\n")
    pytester.makefile("", **{".coveragerc": "[run]\ndata_file = data/lines"})
    source = """
        import product

        def test_here(): product.here()

        @pytest.mark.isolated
        def test_there(): product.there()

        def test_no_report_yet(): assert not Path("coverage.json").exists()
    """
    result = run_with("cov", source, "--cov=product", "--cov-report=json", "--cov-fail-under=100")
    result.assert_outcomes(passed=3)
    assert result.ret == 0
    assert [path.name for path in Path("data").iterdir()] == ["lines"]


def test_all_of_them_together_under_xdist(run_with, pytester):
    pytester.makepyfile(product="def there():\n    return 2\n")
    source = """
        import product

        @pytest.mark.isolated(waits=QUICK)
        @pytest.mark.timeout(1, method="thread")
        def test_hangs_then_crashes_then_passes(pytestconfig):
            number = attempt("pids")
            if number == 1:
                time.sleep(600)
            if number == 2:
                segfault()
            product.there()
            Path("seed").write_text(str(pytestconfig.getoption("randomly_seed")))
    """
    options = ("-n1", "--forked", "--reruns=2", "--cov=product", "--cov-report=json")
    result = run_with("xdist cov forked randomly reruns timeout", source, *options)
    assert result.parseoutcomes() == {"passed": 1, "rerun": 2}
    assert f"--randomly-seed={Path('seed').read_text()}\n" in result.stdout.str()
    assert json.loads(Path("coverage.json").read_text())["totals"]["percent_covered"] == 100
