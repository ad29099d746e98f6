"""`suggest --narrow`, in real environments with stand-ins for torch."""

import sys
from pathlib import Path

from torch_test_utils._common.registry import load_registry
from torch_test_utils._core.build import PLATFORM

TESTS = """
    import torch
    MINOR = int(torch.__version__.split(".")[1])
    def test_early(): assert MINOR > 4, "early"
    def test_middle(): assert MINOR > 5, "middle"
    def test_late(): assert MINOR < 9, "late"
    def test_other(): open("ran", "w").close()
    """
REGISTRY = """
    [middle]  # written by an earlier suggest
    title = "middle"
    torch = "<=2.4"
    untested = ">=2.5,<=2.8"
    match = "middle"
    tests = "test_it.py::test_middle"
    """


def test_each_environment_answers_for_every_gate_and_a_release_without_a_result_stays_untested(
    project, save, start, suggest
):
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    project("pyproject.toml", f'[tool.torch-compat]\npython = ["{python}"]')
    project("test_it.py", TESTS)
    project("upstream-issues.toml", REGISTRY)
    for version, failing in {"2.4.1": ("early", "middle"), "2.9.0": ("late",)}.items():
        outcomes = dict.fromkeys(("early", "middle", "late", "other"), "passed")
        outcomes |= {name: f"AssertionError: {name}" for name in failing}
        save(version, {f"test_it.py::test_{n}": outcome for n, outcome in outcomes.items()}, platform=PLATFORM)

    process = start("suggest", "results", "--narrow", "--write")
    _, err = process.communicate()

    assert process.returncode == 0, err
    gates = load_registry(Path("upstream-issues.toml"), "").gates
    assert {gate.reason: (str(gate.torch), str(gate.untested)) for gate in gates} == {
        "early": ("<=2.4", "None"),
        "middle": ("<=2.5", "None"),
        "late": (">=2.9", ">=2.7,<=2.8"),  # 2.7 does not import, and there is no 2.8
    }
    assert (err.count("trying 3 tests"), err.count("no result, so it stays untested")) == (4, 2)
    assert not Path("ran").exists()
    assert "Nothing to change" in suggest()[0]
