"""Hooks may be added and removed at any moment, from anywhere."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from frontend_hooks import list_hooks, remove_hooks
from frontend_hooks import setup_post_hook_on_method as post
from frontend_hooks import setup_pre_hook_on_method as pre
from tests.frontend_hooks.samples import plus1, times2


def test_hook_removes_itself(cls):
    """https://github.com/pytorch/pytorch/pull/60517"""
    a = cls()

    def once(obj, args, kwargs, result):
        handle.remove()
        return result + 1

    handle = post(a, "run", once)
    post(a, "run", times2)
    assert (a.run(1), a.run(1)) == (22, 20)


def test_a_call_runs_the_hooks_that_it_began_with(cls):
    a = cls()

    def swap(obj, args, kwargs):
        remove_hooks(obj)
        post(obj, "run", times2)

    pre(a, "run", swap)
    post(a, "run", plus1)
    assert (a.run(1), a.run(1)) == (11, 20)


def test_method_that_removes_the_last_hook_and_calls_super(cls):
    class Sub(cls):
        def run(self, x):
            remove_hooks(self)
            return super().run(x)

    a = Sub()
    post(a, "run", plus1)
    assert (a.run(1), a.run(1)) == (11, 10)


def test_no_lock_is_held_while_hooks_run(cls):
    a = cls()

    def wait_for_other_thread(obj, args, kwargs, result):
        thread = threading.Thread(target=post, args=(a, "run", times2), daemon=True)
        thread.start()
        thread.join(30)
        assert not thread.is_alive()

    post(a, "run", wait_for_other_thread)
    post(a, "run", plus1)
    assert a.run(1) == 11
    assert len(list_hooks(a)) == 3


@pytest.mark.parametrize("permanent", [False, True])
def test_threads_that_add_call_and_remove(cls, permanent):
    a = cls()
    if permanent:
        post(a, "run", lambda *_: None)

    def work(attr):
        def mine(obj, args, kwargs, result):
            if threading.get_ident() == me:
                return result + 1

        me = threading.get_ident()
        for _ in range(100):
            with post(a, attr, mine):
                assert getattr(a, attr)(1) == 11
            assert getattr(a, attr)(1) == 10

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, ["run", "__call__"] * 2))
    finally:
        sys.setswitchinterval(interval)
    assert len(list_hooks(a)) == permanent
    assert (type(a) is cls) != permanent


def test_removal_in_the_middle_of_another_change_is_not_lost():
    """A finalizer can run at any allocation. An attribute that is read during the change stands in for one."""
    pending = []

    class Meta(type):
        def __getattribute__(cls, name):
            if name == "other" and pending:
                pending.pop().remove()
            return super().__getattribute__(name)

    class C(metaclass=Meta):
        def other(self):
            return 10

        def run(self):
            return 10

    a = C()
    pending.append(post(a, "run", plus1))
    post(a, "other", times2)
    assert not pending
    assert (a.run(), a.other()) == (10, 20)
