"""Ctrl-C in our code leaves torch as it was, and the next step exact."""

import contextlib
import gc
import linecache
import os
import re
import sys

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

import checkpoint_scope
from checkpoint_scope import gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import hooks_are_on, modes_are_on

PACKAGE = os.path.dirname(checkpoint_scope.__file__)
#: Every line of these modules is tried, and to save time a sample of the others.
CHANGES_THREAD_STATE = re.compile(
    r"(session|hook_stack|tracker|modes|_calls|_scope|_interrupts|rng|settings|replay|masks|gaps)\.py"
)


def in_torchs_own_with(frame):
    """Up to 2.7, entering and leaving torch's own hooks calls us. An interrupt there leaves them on without us too."""
    while frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return frame.f_code in (saved_tensors_hooks.__enter__.__code__, saved_tensors_hooks.__exit__.__code__)


def leaves_no_torch_function(frame):
    """Tracing reports a `with` line again just before its `__exit__`. This one is in C, so no signal can land there."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return line.endswith(" no_torch_function():\n") and not torch._C._is_torch_function_enabled()


class Interrupter:
    """Raises KeyboardInterrupt on reaching the package's line number `at`, counted in the order of running."""

    def __init__(self, at=None):
        self.at, self.lines = at, []

    def __call__(self, frame, event, arg):
        if event == "call" and (not frame.f_code.co_filename.startswith(PACKAGE) or in_torchs_own_with(frame)):
            return None
        if event == "line" and not leaves_no_torch_function(frame):
            self.lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            if len(self.lines) - 1 == self.at:
                raise KeyboardInterrupt
        return self

    def run(self, step):
        before = sys.gettrace()
        sys.settrace(self)
        try:
            step(gradient_checkpoint_scope)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)


def nested_scopes(scope):
    a, state = torch.ones(4, requires_grad=True), torch.ones(4)
    with scope(keep="expensive"):
        x = torch.native_dropout((a[:, None] @ a[None]).sum(0).exp() + state, 0.5, True)[0].add_(1)
        with scope():
            state.mul_(2)
            x = x.sin() + torch.rand(4)
    loss = (x.bfloat16() * a).sum()
    del x
    return torch.autograd.grad(loss, a)


def under_other_hooks(scope):
    a = torch.ones(4, requires_grad=True)
    with saved_tensors_hooks(torch.clone, torch.clone):
        with scope():
            x = a.sin()
        loss = (x * a).sum()
        del x
    return torch.autograd.grad(loss, a, retain_graph=True)


def applied(scope):
    model = nn.Sequential(nn.Tanh(), nn.Sigmoid())
    a = torch.ones(4, requires_grad=True)
    if scope is gradient_checkpoint_scope:
        checkpoint_scope.apply(model, nn.Tanh)
    return torch.autograd.grad(model(a).sum(), a)


def thread_state():
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return str(keys), modes_are_on(), torch.is_grad_enabled(), torch._C._is_torch_function_enabled()


def seeded(step, scope):
    torch.manual_seed(0)
    return step(scope)[0].tolist(), torch.rand(1).item()


def first_and_last_visits(lines):
    last = {line: index for index, line in enumerate(lines)}
    first = {line: index for index, line in reversed(list(enumerate(lines)))}
    visits = sorted({*first.values(), *last.values()})
    return [at for count, at in enumerate(visits) if count % 8 == 0 or CHANGES_THREAD_STATE.search(lines[at])]


@pytest.mark.parametrize("step", [nested_scopes, under_other_hooks, applied])
def test_interrupt_at_each_line(step, monkeypatch):
    ignored = []  # Python prints and drops an interrupt that arrives in a finalizer
    monkeypatch.setattr(sys, "unraisablehook", lambda event: ignored.append(event.exc_type))
    want, before = seeded(step, lambda **_: contextlib.nullcontext()), thread_state()
    assert seeded(step, gradient_checkpoint_scope) == want
    gc.collect()  # the finalizers of earlier tests would add lines to the survey
    survey = Interrupter()
    survey.run(step)
    assert len(survey.lines) > 500
    for count, at in enumerate(first_and_last_visits(survey.lines)):
        ignored.clear()
        Interrupter(at).run(step)
        gc.collect(1)
        assert set(ignored) <= {KeyboardInterrupt}, survey.lines[at]
        if ignored:  # the hooks then come off when the next tensor is saved
            hooks_are_on()
        assert thread_state() == before, survey.lines[at]
        assert not hooks_are_on(), survey.lines[at]
        if count % 8 == 0:
            assert seeded(step, gradient_checkpoint_scope) == want, survey.lines[at]


def test_interrupted_replay_restores_the_generator_and_the_settings(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", lambda event: None)

    def interrupted_backward(interrupter):
        a = torch.ones(4, requires_grad=True)
        with gradient_checkpoint_scope():
            loss = torch.native_dropout(a, 0.5, True)[0].sin().sum()
        state = torch.get_rng_state()
        torch.set_default_dtype(torch.float64)
        try:
            interrupter.run(lambda _: loss.backward())
            return torch.get_default_dtype() == torch.float64 and torch.equal(torch.get_rng_state(), state)
        finally:
            torch.set_default_dtype(torch.float32)

    survey = Interrupter()
    assert interrupted_backward(survey)
    assert any("rng.py" in line for line in survey.lines)
    visits = first_and_last_visits(survey.lines)
    assert [survey.lines[at] for at in visits if not interrupted_backward(Interrupter(at))] == []
    hooks_are_on()  # takes them off, if the last interrupt came in a finalizer
