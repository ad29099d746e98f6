"""Other libraries' patches survive ours, and ours theirs, whichever is made or undone first."""

import functools
from unittest import mock

import pytest

from frontend_hooks import list_hooks
from frontend_hooks import setup_post_hook_on_method as post
from tests.frontend_hooks.patches import ORDERS, PATCHES, assigned_back, play, proxied
from tests.frontend_hooks.samples import plus1, times2


def test_existing_instance_override(cls):
    """https://github.com/ndif-team/nnsight/pull/723"""
    a = cls()
    a.run = override = functools.partial(lambda self, x: self.k * x + 100, a)
    handle = post(a, "run", plus1)
    assert a.run(1) == 111
    handle.remove()
    assert a.run is override


def test_mock_patch(cls):
    a = cls()
    post(a, "run", plus1)
    with mock.patch.object(a, "run", return_value=0):
        assert a.run(1) == 0
    assert a.run(1) == 11
    with mock.patch.object(cls, "run", return_value=5) as patched:
        assert a.run(1) == 6
    patched.assert_called_once_with(1)


def test_a_mock_under_the_hooks_can_be_set_up_and_questioned(cls):
    a = cls()
    with mock.patch.object(a, "run"):
        post(a, "run", plus1)
        a.run.return_value = 5
        assert a.run(1) == 6
        a.run.assert_called_once_with(1)
    assert a.run(1) == 11


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("patch", PATCHES)
def test_patch_and_hook_in_any_order(cls, patch, order):
    a, function = cls(), cls.run
    play(order, a, "run", patch, lambda: a.run(1))
    assert (a.__class__, cls.run, list_hooks(a)) == (cls, function, [])
    if not order.endswith("-patch"):  # or else the patch may have put back something of ours, which does nothing now
        assert (type(a), a.run.__func__) == (cls, function)


def test_a_later_patch_wraps_the_hooks_until_another_hook_is_added(cls):
    a = cls()
    post(a, "run", plus1)
    inner = a.run
    a.run = patch = lambda x: -inner(x)
    assert (a.run(1), a.run) == (-11, patch)
    post(a, "run", times2)
    assert a.run(1) == -18


@pytest.mark.parametrize("hooked", ["run", "__call__"])
@pytest.mark.parametrize("tool", ["mock", "monkeypatch"])
def test_patch_through_its_type_reaches_the_class_and_ends_cleanly(cls, hooked, tool):
    class Sub(cls):
        def run(self, x):
            return 20

    a, before = Sub(), dict(vars(Sub))
    handle = post(a, hooked, plus1)
    patch = mock.patch.object(type(a), "run", lambda self, x: 5)
    with patch if tool == "mock" else pytest.MonkeyPatch.context() as monkeypatch:
        if tool == "monkeypatch":
            monkeypatch.setattr(type(a), "run", lambda self, x: 5)
        assert (a.run(1), Sub().run(1)) == (5 + (hooked == "run"), 5)
    assert a.run(1) == 20 + (hooked == "run")
    handle.remove()
    assert dict(vars(Sub)) == before


def test_moving_between_unrelated_classes(cls):
    class Other:
        def run(self, x):
            return -x

    a = cls()
    handles = [post(a, "run", times2), post(a, "__call__", times2)]
    a.__class__ = Other
    assert (a.run(1), callable(a)) == (-2, False)
    for new in (5, int):
        with pytest.raises(TypeError):
            a.__class__ = new
    assert a.run(1) == -2
    for handle in handles:
        handle.remove()
    assert type(a) is Other


@pytest.mark.parametrize("patch", [assigned_back, proxied])
def test_patches_on_both_sides_of_a_hook(cls, patch):
    a, log = cls(), []
    patch(a, "run", log)
    with post(a, "run", plus1):
        patch(a, "run", log)
        assert (a.run(1), len(log)) == (11, 2)
    assert (a.run(1), len(log)) == (10, 4)
