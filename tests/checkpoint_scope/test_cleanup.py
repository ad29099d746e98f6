"""A scope leaves torch as it found it: no hooks or modes on, no marks on tensors, and Dynamo not imported."""

import copy
import io
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.autograd.graph import saved_tensors_hooks

from checkpoint_scope import gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import (
    CountOps,
    hooks_are_on,
    leaves,
    modes_are_on,
)


def make_result():
    with gradient_checkpoint_scope():
        return leaves(1)[0].exp()


def test_hooks_go_with_the_last_result():
    first, second = make_result(), make_result()
    del first
    assert hooks_are_on()
    del second
    assert not hooks_are_on()


def test_hooks_go_from_under_those_entered_later():
    seen, x = [], make_result()
    with saved_tensors_hooks(lambda t: seen.append("theirs"), lambda t: t):
        del x
        leaves(1)[0].sin()
    assert seen == ["theirs"]
    assert not hooks_are_on()


def test_enclosing_hooks_get_their_slot_back_and_leave_nothing():
    seen = []
    with saved_tensors_hooks(lambda t: seen.append("outer"), lambda t: t):
        with saved_tensors_hooks(lambda t: None, lambda t: t):
            survivor = make_result()
        leaves(1)[0].sin()
        del survivor
        leaves(1)[0].sin()
    assert seen == ["outer", "outer"]
    assert not hooks_are_on()


def test_hooks_go_when_backward_ends_even_if_a_result_lives_on():
    x = make_result()
    x.sum().backward()
    assert not hooks_are_on()
    assert torch.equal(torch.func.grad(torch.sum)(x.detach()), torch.ones(6, 6))


def test_hooks_go_after_backward_in_another_thread():
    x = make_result()
    worker = threading.Thread(target=x.sum().backward)
    worker.start()
    worker.join()
    del x
    assert not hooks_are_on()


def test_result_outlives_its_thread():
    with ThreadPoolExecutor(1) as pool:
        x = pool.submit(make_result).result()
    assert not hooks_are_on()
    (slope,) = torch.autograd.grad(x.square().sum(), x)
    assert torch.equal(slope, 2 * x)


def test_scopes_closed_out_of_order():
    first, second, ops = gradient_checkpoint_scope(), gradient_checkpoint_scope(), CountOps()
    first.__enter__()
    second.__enter__()
    with ops:
        first.__exit__(None, None, None)
        second.__exit__(None, None, None)
        torch.ones(1)
    assert ops.counts["ones"] == 1
    assert not modes_are_on()
    assert not hooks_are_on()


def test_results_are_plain_tensors():
    x, file = make_result(), io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    assert type(x) is torch.Tensor
    assert vars(x) == {}
    assert torch.equal(torch.load(file, weights_only=True), x)
    assert torch.equal(copy.deepcopy(x.detach()), x)


def test_first_use_does_not_import_dynamo():
    program = """
import sys, torch, checkpoint_scope
layer = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout(), torch.nn.Tanh())
checkpoint_scope.apply(layer, torch.nn.Sequential, keep="expensive")
with checkpoint_scope.report():
    layer(torch.ones(2)).square().sum().backward()
survivor = layer(torch.ones(2))  # the hooks are still on at exit
print("torch._dynamo" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False"]
    assert "Traceback" not in done.stderr
