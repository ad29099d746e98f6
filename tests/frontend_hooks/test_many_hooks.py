"""Adding or removing a hook takes the same work however many there are, and long lists behave like short ones."""

import copy
import sys

import pytest

from frontend_hooks import list_hooks
from frontend_hooks import setup_post_hook_on_method as post
from frontend_hooks import setup_pre_hook_on_method as pre
from tests.frontend_hooks.samples import logger, plus1


class Anything:
    def run(self):
        return 0

    def __getattr__(self, name):
        if not name.startswith("method"):
            raise AttributeError(name)
        return self.run


def steps_of(work):
    """Count the lines of Python that run, which unlike a time does not depend on the machine."""
    steps, previous = 0, sys.gettrace()

    def trace(frame, event, arg):
        nonlocal steps
        steps += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return steps


@pytest.mark.parametrize(
    "add",
    [
        pytest.param(lambda obj, i: post(obj, "run", plus1), id="post"),
        pytest.param(lambda obj, i: pre(obj, "run", print, prepend=True), id="pre, prepended"),
        pytest.param(lambda obj, i: post(obj, "method", plus1), id="descriptor"),
        pytest.param(lambda obj, i: post(obj, f"method{i}", plus1), id="one for each method"),
    ],
)
@pytest.mark.parametrize("order", [list, reversed])
def test_ten_times_the_hooks_take_ten_times_the_work(add, order):
    def work(count):
        obj = Anything()
        for handle in order([add(obj, i) for i in range(count)]):
            handle.remove()
        assert type(obj) is Anything

    assert steps_of(lambda: work(500)) <= 11 * steps_of(lambda: work(50))


def test_a_long_list_runs_in_order_and_follows_each_change(cls):
    a, log = cls(), []
    handles = [post(a, "run", logger(log, i), prepend=i < 0) for i in (*range(100), -1)]
    for gone in range(0, 100, 9):
        for handle in handles[:gone]:
            handle.remove()
        log.clear()
        a.run(1)
        assert log == [-1, *range(gone, 100)]


def test_a_call_runs_the_long_list_that_it_began_with(cls):
    a = cls()
    handles = [post(a, "run", plus1) for _ in range(100)]
    pre(a, "run", lambda *_: [handle.remove() for handle in handles] and None)
    b = copy.copy(a)
    assert (a.run(0), a.run(0), len(list_hooks(b))) == (100, 0, 101)
