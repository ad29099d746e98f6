"""With `keep=`, a scope holds the smaller of a kept result and what autograd saved of it."""

import pytest
from torch.autograd.graph import save_on_cpu

import checkpoint_scope
from checkpoint_scope import gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import CountOps, check, finish, leaves

FREED = {
    "smaller": lambda h: h.sum(0).exp() + 1,
    "written in place": lambda h: (h[:3] + 1).relu_() + 1,
    "read twice": lambda h: h[:2].exp().sum() + h[3:].tanh().sum(),
}
HELD = {
    "saved anyway": lambda h: h * h.sigmoid(),
    "two saved tensors come from it": lambda h: h.exp() + h.tanh(),
    "a larger one comes from it": lambda h: h.repeat(2, 1).exp() + 1,
}


def program_for(use, verdict, passes=1):
    def program(scope, probe):
        a, b = leaves(2)
        with scope():
            y = use(probe.watch(a @ b))
        getattr(probe, verdict)()
        for _ in range(passes - 1):
            y.sum().backward(retain_graph=True)
        return finish(y, a, b)

    return program


@pytest.mark.parametrize("use", FREED.values(), ids=FREED)
@pytest.mark.parametrize("passes", [1, 2])
def test_kept_result_is_freed_if_that_saves_memory(use, passes):
    check(program_for(use, "expect_released", passes), keep="expensive")


def test_attention_weights_that_the_block_returns_are_stored_in_place_of_the_scores():
    def program(scope, probe):
        q, k, v = leaves(3)
        with scope():
            weights = (probe.watch(q @ k) / 8).softmax(-1)
            y = weights @ v + q
        del weights
        probe.expect_released()
        return finish(y, q, k, v)

    check(program, keep="expensive")


@pytest.mark.parametrize("use", HELD.values(), ids=HELD)
def test_kept_result_is_held_if_that_saves_memory(use):
    a, b = leaves(2)
    with checkpoint_scope.report() as report, gradient_checkpoint_scope(keep="expensive"):
        use(a @ b)
    assert report.net >= a.nbytes


@pytest.mark.parametrize(("still_there", "runs"), [(True, 1), (False, 2)])
def test_report_names_the_reason_and_no_op_runs_a_third_time(still_there, runs):
    a, b = leaves(2)
    with CountOps() as ops:
        with checkpoint_scope.report() as report, gradient_checkpoint_scope(keep="expensive"):
            y = (a @ b)[:3].softmax(-1)
            y = y if still_there else y.sum()
        y.sum().backward()
    (scope,) = report.scopes
    assert (scope.dropped, scope.pinned) == (0, 0)
    assert scope.stored == {"recomputing it would hold a kept result that is at least as large": a.nbytes // 2}
    assert (ops.counts["_softmax"], ops.counts["mm"]) == (runs, 3)


def test_kept_result_that_the_program_still_has_may_be_saved_later():
    def program(scope, probe):
        a, b = leaves(2)
        with scope():
            h = a @ b
            gate = h.sigmoid()
        y = h * probe.watch(gate)
        del h, gate
        probe.expect_dropped()
        return finish(y, a, b)

    with CountOps() as ops:
        check(program, keep="expensive")
    assert ops.counts["sigmoid"] == 5  # once without the scope, and twice in each of two runs with it


def test_offloaded_inputs_are_not_fetched_in_forward():
    a, b = leaves(2)
    with CountOps() as ops, save_on_cpu(), gradient_checkpoint_scope(keep="expensive"):
        loss = (a @ b)[:3].softmax(-1).sum()
    assert ops.counts["_softmax"] == 1
    loss.backward()


def test_nothing_is_replayed_when_an_error_ends_the_scope():
    a, b = leaves(2)
    with CountOps() as ops, pytest.raises(MemoryError), gradient_checkpoint_scope(keep="expensive"):
        loss = (a @ b)[:3].softmax(-1).sum()
        raise MemoryError(loss)
    assert ops.counts["_softmax"] == 1
