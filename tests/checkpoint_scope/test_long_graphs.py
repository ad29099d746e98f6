"""No chain of recipes or of autograd's nodes is freed by recursion, which would overflow the C stack."""

import threading

import pytest
import torch

from checkpoint_scope import gradient_checkpoint_scope

LENGTH = 3000
#: Recursion overflows this within 2,000 links.
STACK_BYTES = 128 * 1024


def one_scope(x, op=torch.sin):
    with gradient_checkpoint_scope():
        for _ in range(LENGTH):
            x = op(x)
    return x


def in_place(x):
    return one_scope(x + 1, lambda t: t.add_(1) if t._version else (t + 1).add_(1))


def many_scopes(x):
    for _ in range(LENGTH):
        with gradient_checkpoint_scope():
            x = x.sin()
    return x


def under_autocast(x):
    with torch.autocast("cpu"):
        return one_scope(x, lambda t: 1 + t)


def run_backward(loss):
    loss.backward()


def run_backward_and_retain(loss):
    loss.backward(retain_graph=True)


@pytest.mark.isolated
def test_long_graphs_can_be_freed_on_a_small_stack():
    cases = [(one_scope, run_backward), (one_scope, run_backward_and_retain), (many_scopes, run_backward)]
    cases += [(build, None) for build in (one_scope, in_place, many_scopes, under_autocast)]
    finished = []

    def work():
        for build, use in cases:
            a = torch.ones(2, requires_grad=True)
            loss = (build(a) * a).sum()
            if use is not None:
                use(loss)
            del loss
            finished.append((build, use))

    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert finished == cases
