import psutil  # noqa: F401  pytester would unload it after the isolated run, and it is needed again at exit
import pytest

from tests.torch_test_utils.memory.helpers import T, tensor

HEADER = "import pytest, torch, unittest\nkept = []\n"


def run(pytester, source):
    """The call report of each test, or else its setup report, by name."""
    pytester.makepyfile(test_it=HEADER + source)
    reports = pytester.inline_run("--strict-markers").getreports("pytest_runtest_logreport")
    return {report.head_line: report for report in reports if report.when != "teardown"}


@pytest.fixture
def large():
    return tensor(100)


@pytest.mark.torch_memory(peak=T, retained=0)
def test_fixtures_do_not_count_and_local_variables_are_not_retained(large):
    local = tensor()
    assert local.nbytes < large.nbytes


def test_verdicts(pytester):
    reports = run(
        pytester,
        """
@pytest.mark.torch_memory(peak="4KiB", retained=0)
def test_within(): torch.empty(1024)

@pytest.mark.torch_memory(peak=4095)
def test_peak(): torch.empty(1024)

@pytest.mark.torch_memory(retained=0)
def test_leak(): kept.append(torch.ones(1))

@pytest.mark.torch_memory(peak=0)
def test_own_error(): assert torch.ones(1) == 2

@pytest.mark.torch_memory(peak=0)
def test_skip(): pytest.skip("no")

@pytest.mark.torch_memory(peak="1GiB")
def test_nothing(): pass

@pytest.mark.torch_memory(peak=0)
class TestClass(unittest.TestCase):
    def test_inherits(self): torch.empty(1)

    @pytest.mark.torch_memory(peak=4)
    def test_overrides(self): torch.empty(1)

@pytest.mark.xfail(raises=AssertionError, strict=True)
@pytest.mark.torch_memory(peak=0)
def test_xfail(): torch.empty(1)
""",
    )
    assert {name: report.outcome for name, report in reports.items()} == {
        "test_within": "passed",
        "test_peak": "failed",
        "test_leak": "failed",
        "test_own_error": "failed",
        "test_skip": "skipped",
        "test_nothing": "failed",
        "TestClass.test_inherits": "failed",
        "TestClass.test_overrides": "passed",
        "test_xfail": "skipped",
    }
    assert "limit 4.00 KiB (4,095 B), actual 4.00 KiB (4,096 B)" in reports["test_peak"].longreprtext
    assert len(reports["test_peak"].longreprtext.splitlines()) < 10
    assert "aten::ones at test_it.py:11" in reports["test_leak"].longreprtext
    assert "over budget" not in reports["test_own_error"].longreprtext
    assert "saw no torch op" in reports["test_nothing"].longreprtext


def test_a_wrong_marker_is_an_error_of_its_test(pytester):
    messages = {
        "": "nothing to check",
        "'1MiB'": "as in peak='1MiB'",
        "paek='1MiB'": "unknown argument 'paek'. Did you mean 'peak'?",
        "peak='1 MiBs'": "peak='1 MiBs' is not a size",
        "peak=1, tolerance='5%'": "applies only to a baseline",
        "baseline=True, tolerance=0.05": "a share such as '2%'",
        "peak=1, user_code='nowhere'": "'nowhere' does not exist",
    }
    source = "".join(f"@pytest.mark.torch_memory({a})\ndef test_{i}(): pass\n" for i, a in enumerate(messages))
    for report, message in zip(run(pytester, source).values(), messages.values(), strict=True):
        assert (report.when, report.outcome) == ("setup", "failed")
        assert message in report.longreprtext


def test_a_gate_expects_an_exceeded_budget_but_not_a_check_that_measured_nothing(pytester):
    reports = run(
        pytester,
        """
pytestmark = [pytest.mark.torch_xfail(">=2", issue="pytorch/pytorch#115255"), pytest.mark.torch_memory(peak=4)]
def test_over(): torch.empty(2)
def test_within(): torch.empty(1)
def test_nothing(): pass

@pytest.mark.torch_skip(">=2", reason="not here")
def test_skipped(): pass
""",
    )
    assert [report.outcome for report in reports.values()] == ["skipped", "failed", "failed", "skipped"]
    assert hasattr(reports["test_over"], "wasxfail")
    assert "saw no torch op" in reports["test_nothing"].longreprtext


def test_an_isolated_test_is_measured_in_its_own_process(pytester):
    pytester.makepyfile(
        """
        import pytest

        @pytest.mark.isolated
        @pytest.mark.torch_memory(peak=3, baseline=True)
        def test_it():
            import torch
            torch.empty(1)
        """
    )
    result = pytester.runpytest("--torch-memory-update")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*over budget: limit 3 B, actual 4 B*", "*aten::empty at *.py:7"])
    assert '"peak": 4' in (pytester.path / "torch-memory-baselines.json").read_text()
