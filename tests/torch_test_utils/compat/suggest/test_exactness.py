"""On random suites, the suggested gates cover the failures and nothing else, also after the failures change."""

import random

import pytest

from torch_test_utils._common.selector import function_of
from torch_test_utils._common.versions import release_of
from torch_test_utils._core.causes import split_message
from torch_test_utils._core.results import Result, Selected

VERSIONS = ["1.13.1", "2.4.0", "2.4.1", "2.7.1", "2.10.0"]
MODULES = ["t/a/test_x.py", "t/a/test_y.py", "t/b/test[z].py", "test_top.py"]
FUNCTIONS = ["TestA::test_f", "TestA::test_f2", "test_g"]
CASES = [(dtype, op) for dtype in ("float16", "bfloat16") for op in ("*", "-1", "a::b/c]")]
ERRORS = ["RuntimeError: no kernel for size [{0}, 3]", "KeyError: 'k'", "assert {0} == 0", "ValueError"]


def random_suite(rng, setups):
    """Return each test's result in each setup."""
    tests = {f"{module}::test_plain": None for module in MODULES}
    for module in MODULES:
        for function in FUNCTIONS:
            tests |= {f"{module}::{function}[{dtype}-{op}]": {"dtype": dtype, "op": op} for dtype, op in CASES}
    named = rng.random() < 0.5
    suite = {setup: {} for setup in setups}
    faults = []
    for _ in range(rng.randint(1, 4)):
        words = rng.sample(["t/a", "test_x", "TestA", "test_f[", "[float16", "-*]", "test_g"], rng.randint(1, 2))
        hit = {test for test in tests if all(word in test for word in words)} ^ set(rng.sample(list(tests), 2))
        versions = rng.sample(VERSIONS, rng.randint(1, 4))
        where = [setup for setup in setups if setup[0] in versions and rng.random() < 0.9]
        faults.append((hit, where, rng.choice([*ERRORS, "skipped"])))
    for setup in setups:
        broken = [module for module in MODULES if rng.random() < 0.08]
        suite[setup] |= dict.fromkeys(broken, Result("error", "ImportError: no module", phase="collect"))
        for test, parameters in tests.items():
            if test.partition("::")[0] not in broken:
                error = next((error for hit, where, error in faults if test in hit and setup in where), "passed")
                outcome = error if error in ("passed", "skipped") else "failed"
                message = error.format(rng.randint(1, 99)) if outcome == "failed" else ""
                suite[setup][test] = Result(outcome, message, parameters=parameters if named else None)
    return suite


def expects(gate, message):
    name, text = split_message(message)
    return gate.action == "skip" or (name in gate.raised_names and (not gate.match or gate.match.search(text)))


def check(suite, gates, fresh):
    passes = {test for tests in suite.values() for test, result in tests.items() if result.outcome == "passed"}
    passes |= {test.partition("::")[0] for tests in suite.values() for test in tests if "::" in test}
    for (version, python), tests in suite.items():
        here = [g for g in gates if g.torch.matches(release_of(version)) and g.fits(release_of(python), "linux", "cpu")]
        for test, result in tests.items():
            own = [gate for gate in here if gate.selector.selects(test, result.parameters)]
            if result.outcome == "passed" or (fresh and result.outcome != "skipped" and test not in passes):
                assert not own, (test, version, python)
            elif result.outcome != "skipped" and test in passes:
                expecting = [gate for gate in own if expects(gate, result.message)]
                assert expecting, (test, version, python)


@pytest.mark.parametrize("seed", [*range(6), 17, 21, 23])
def test_gates_cover_exactly_the_failures(save, suggest, seed):
    rng = random.Random(seed)
    setups = [(version, python) for version in VERSIONS for python in ("3.10.1", "3.12.1")[: 1 + seed % 2]]
    for attempt in range(3):
        suite = random_suite(rng, setups)
        for (version, python), tests in suite.items():
            save(version, tests, python=python)
        check(suite, suggest()[1], fresh=attempt == 0)


@pytest.mark.parametrize("seed", range(24))
def test_a_further_failure_is_caught_unless_the_same_test_failed_in_the_same_way(save, suggest, seed):
    """The runs see only a part of the suite, and some tests crash. Every possible further failure is then tried."""
    rng = random.Random(seed)
    suite = random_suite(rng, [(version, "3.11.7") for version in VERSIONS])
    everything = {test: result.parameters for run in suite.values() for test, result in run.items() if "::" in test}
    word = rng.choice(["no test has this", "t/b", "test_g", "bfloat16", "-1]", "test_x.py::TestA"])
    left_out = {test for test in everything if word in test}
    selected = Selected(["*"], [], sorted(set(map(function_of, left_out))))
    seen = set()
    for (version, _), run in suite.items():
        tests = {test: result for test, result in run.items() if test not in left_out}
        for test, result in tests.items():
            result.phase = "crash" if seed % 3 == 0 and "KeyError" in result.message else result.phase
            if result.outcome in ("failed", "error"):
                seen.add((test, "anything" if result.phase == "crash" else result.cause))
        save(version, tests, selected=selected)
        suite[version, "3.11.7"] = tests

    gates = suggest()[1]

    check({setup: {t: r for t, r in run.items() if r.phase != "crash"} for setup, run in suite.items()}, gates, False)
    for message in [
        *(error.format(7) for error in ERRORS),
        "ValueError: with a text",
        "AssertionError: not close\nassert 1 == 0",
    ]:
        cause = Result("failed", message).cause
        for gate in (gate for gate in gates if expects(gate, message)):
            for test in (test for test, values in everything.items() if gate.selector.selects(test, values)):
                assert {(test, cause), (test, "anything")} & seen, (test, message, gate)
