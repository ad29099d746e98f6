"""The package installs without torch, so each memory check says in one line that it needs it."""

import sys

import pytest

import torch_test_utils as utils

MESSAGE = "the memory checks need torch, which is not installed: pip install torch"


@pytest.fixture(autouse=True)
def no_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)


@pytest.mark.parametrize(
    "check",
    [
        lambda: utils.measure_memory().__enter__(),
        lambda: utils.memory_budget(peak=0, device="cuda").__enter__(),
        lambda: utils.assert_no_growth(list),
        lambda: utils.assert_same_with_less_memory(list, list, params=()),
        lambda: utils.report_profile(None),
    ],
)
def test_each_function_says_so(check):
    with pytest.raises(utils.MeasurementError, match=f"^{MESSAGE}$"):
        check()


def test_the_marker_says_so(pytester):
    pytester.makepyfile("import pytest\n@pytest.mark.torch_memory(peak=0)\ndef test_it(): pass")
    result = pytester.runpytest()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*ERROR at setup*", f"torch_memory: {MESSAGE}", "=*"], consecutive=True)
