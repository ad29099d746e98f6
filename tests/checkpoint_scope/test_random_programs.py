"""Random programs give the same bits with and without the scope, and the comparison notices a scope that is wrong."""

import contextlib
import sys
from collections import Counter

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

from tests.checkpoint_scope.program_generator import generate, render
from tests.checkpoint_scope.program_runtime import FILENAME, no_scope
from tests.checkpoint_scope.random_programs import judge, reproducer, survey


@pytest.mark.parametrize("first_seed", range(0, 60, 20))
def test_random_programs_match_plain_autograd(first_seed):
    counts = Counter()
    if reports := list(survey(range(first_seed, first_seed + 20), counts)):
        pytest.fail("\n".join(reports), pytrace=False)
    # A scope that stored everything would pass the comparison.
    assert counts["recomputed"] >= 5, counts


def test_a_seed_always_gives_the_same_program():
    assert render(generate(5)) == render(generate(5)) != render(generate(6))


def rounds_saved_tensors(**options):
    return saved_tensors_hooks(lambda t: t.detach().bfloat16().to(t.dtype), lambda t: t)


def skips_the_version_check(**options):
    return saved_tensors_hooks(lambda t: t.detach(), lambda t: t)


@contextlib.contextmanager
def draws_a_number(**options):
    yield
    torch.rand(1)


@contextlib.contextmanager
def leaves_hooks_on(**options):
    skips_the_version_check().__enter__()
    yield


def makes_cycles(**options):
    def pack(tensor):
        cycle = [tensor.detach()]
        cycle.append(cycle)
        return cycle

    return saved_tensors_hooks(pack, lambda cycle: cycle[0])


def refusing(message):
    def unpack(_):
        raise RuntimeError(message)

    return lambda **options: saved_tensors_hooks(lambda t: None, unpack)


PROGRAM = """\
def program():
    with scope():
        v1 = watch(p0 + data)
        v2 = v1.sin()
        {inside}
    {after}
    del v1
    backward(v2.sum())
"""
REFUSES = refusing(f"an input of the scope at {FILENAME}:2 was changed")


def refuses_late(**options):
    return REFUSES() if sys._getframe(1).f_globals["run"] == 3 else no_scope()


@pytest.mark.parametrize(
    ("scope", "inside", "after", "verdict"),
    [
        (no_scope, "", "", "stored"),
        (None, "", "", "recomputed"),
        (rounds_saved_tensors, "", "", "different value"),
        (draws_a_number, "", "", "different value"),
        (skips_the_version_check, "", "v1.add_(1)", "missing error"),
        (leaves_hooks_on, "", "", "hooks left"),
        (makes_cycles, "", "", "leak"),
        (None, "", "data.add_(1)", "recomputed"),
        (None, "", "if run == 3: data.add_(1)", "refused"),
        (REFUSES, "", "if run == 3: data.add_(1)", "needless refusal"),
        (REFUSES, "", "", "needless refusal"),
        (refuses_late, "if run: data.add_(1)", "", "needless refusal"),
        (refuses_late, "", "if run: buffer.add_(1)", "needless refusal"),
        (refuses_late, "", "data.add_(1)", "needless refusal"),
        (refusing("this names no scope"), "", "data.add_(1)", "different error"),
    ],
)
def test_each_kind_of_fault_is_noticed(scope, inside, after, verdict):
    assert judge(PROGRAM.format(inside=inside, after=after), scope).kind == verdict


def test_a_failure_shrinks_to_a_short_script(monkeypatch):
    statements = generate(1)
    verdict = judge(render(statements), draws_a_number)
    script = reproducer(1, statements, verdict, draws_a_number)
    assert "def program():\n    with scope():\n        pass\n'''" in script
    exec(script, {})
    monkeypatch.setattr("checkpoint_scope.gradient_checkpoint_scope", draws_a_number)
    with pytest.raises(AssertionError, match="different value"):
        exec(script, {})
