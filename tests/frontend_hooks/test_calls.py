"""What hooks get, what they may return, and the order in which they run."""

import asyncio
import inspect

import pytest

from frontend_hooks import (
    ForwardHooksMixin,
    RemovableHandle,
    list_hooks,
    register_forward_hook,
    register_forward_pre_hook,
    remove_hooks,
)
from frontend_hooks import setup_post_hook_on_method as post
from frontend_hooks import setup_pre_hook_on_method as pre
from tests.frontend_hooks.samples import logger, next_argument, plus1, times2


def fail(*_):
    raise KeyError("from a hook")


def test_arguments_and_isolation(cls):
    a, b, seen = cls(), cls(), []
    post(a, "run", lambda *got: seen.append(got) or got[3] + 1)
    assert (a.run(2, bias=3), b.run(2)) == (24, 20)
    assert seen == [(a, (2,), {"bias": 3}, 23)]


@pytest.mark.parametrize("args", [(), (1,), (1, 2), (1, 2, 3)])
@pytest.mark.parametrize("keyword", [None, "self", "obj", "cls", "args", "kwargs", "name", "method", "func", "site"])
@pytest.mark.parametrize("attr", ["plain", "static", "__call__"])
def test_any_arguments_reach_the_method(attr, keyword, args):
    class Echo:
        def plain(self, /, *args, **kwargs):
            return args, kwargs

        __call__ = plain
        static = staticmethod(lambda *args, **kwargs: (args, kwargs))

    a, kwargs = Echo(), {keyword: 5} if keyword else {}
    post(a, attr, lambda obj, args, kwargs, result: (args, kwargs, result))
    assert getattr(a, attr)(*args, **kwargs) == (args, kwargs, (args, kwargs))
    pre(a, attr, lambda *_: None)
    assert getattr(a, attr)(*args, **kwargs) == (args, kwargs, (args, kwargs))


def test_order_prepend_and_double_remove(cls):
    a = cls()
    last = post(a, "__call__", plus1)
    post(a, "__call__", times2, prepend=True)
    assert a(1) == a.__call__(1) == 21
    last.remove()
    last.remove()
    assert a(1) == 20


def test_pre_hooks_run_first_and_in_order(cls):
    a, log = cls(), []
    post(a, "run", logger(log, "post"))
    pre(a, "run", logger(log, "second"))
    pre(a, "run", logger(log, "third"))
    pre(a, "run", logger(log, "first"), prepend=True)
    assert a.run(1) == 10
    assert log == ["first", "second", "third", "post"]


def test_none_keeps_the_result_and_a_falsy_value_replaces_it(cls):
    a = cls()
    post(a, "run", lambda *_: None)
    assert a.run(1) == 10
    post(a, "run", lambda *_: 0)
    assert a.run(1) == 0


def test_new_arguments_reach_the_method_and_later_hooks(cls):
    a, seen = cls(), []
    pre(a, "run", next_argument)
    pre(a, "run", lambda obj, args, kwargs: kwargs.update(bias=args[0]))
    post(a, "run", lambda obj, *got: seen.append(got))
    assert a.run(1) == 22
    assert seen == [((2,), {"bias": 2}, 22)]


@pytest.mark.parametrize(("returned", "shown"), [(5, "int"), ((5,), r"\(int\)"), ((5, {}), r"\(int, dict\)")])
def test_pre_hook_that_returns_something_else(cls, returned, shown):
    a = cls()
    pre(a, "run", lambda *_: returned)
    with pytest.raises(TypeError, match=rf"<lambda> returned {shown}\. Return None .* or \(args, kwargs\)"):
        a.run(1)


def test_the_same_hook_twice_is_two_hooks(cls):
    a = cls()
    first = post(a, "run", plus1)
    post(a, "run", times2)
    post(a, "run", plus1)
    assert a.run(1) == 23
    first.remove()
    assert a.run(1) == 21


def test_hook_fires_again_after_it_raised(cls):
    a = cls()
    post(a, "__call__", lambda obj, args, kwargs, result: result // args[0])
    with pytest.raises(ZeroDivisionError):
        a(0)
    assert a(2) == 10


def test_each_level_of_a_recursive_method_is_hooked():
    class Counter:
        def down(self, n):
            return n and self.down(n - 1)

    a = Counter()
    post(a, "down", plus1)
    assert a.down(3) == 4


@pytest.mark.parametrize("error", [ValueError("x"), KeyboardInterrupt()])
def test_always_call_when_the_method_raises(error):
    class Broken:
        def run(self):
            raise error

    a, log = Broken(), []
    post(a, "run", logger(log, "ordinary"))
    post(a, "run", lambda *got: log.append(got) or "cannot undo the error", always_call=True)
    with pytest.raises(type(error)) as caught:
        a.run()
    assert caught.value is error
    assert log == [(a, (), {}, None)]


def test_always_call_runs_once_when_another_hook_raises(cls):
    a, log = cls(), []
    post(a, "run", logger(log, "before"), always_call=True)
    post(a, "run", fail, always_call=True)
    post(a, "run", logger(log, "ordinary"))
    post(a, "run", lambda *got: log.append(got[3]), always_call=True)
    with pytest.raises(KeyError):
        a.run(1)
    assert log == ["before", 10]


def test_a_second_error_is_a_warning_and_the_first_is_raised(cls):
    a, log = cls(), []
    pre(a, "run", lambda *_: 1 / 0)
    post(a, "run", fail, always_call=True)
    post(a, "run", logger(log, "last"), always_call=True)
    with pytest.warns(RuntimeWarning, match="fail raised KeyError") as caught, pytest.raises(ZeroDivisionError):
        a.run(1)
    assert log == ["last"]
    assert caught[0].filename == __file__


class Remote:
    async def get(self, x):
        await asyncio.sleep(x)
        return 10 + x

    @staticmethod
    async def static(x):
        await asyncio.sleep(x)
        return 10 + x

    __call__ = get


@pytest.mark.parametrize("attr", ["get", "static", "__call__"])
class TestAsync:
    def test_hooks_see_the_awaited_value_and_may_be_async(self, attr):
        async def zero(obj, args, kwargs):
            return (0,), {}

        async def triple(obj, args, kwargs, result):
            await asyncio.sleep(0)
            return 3 * result

        a = Remote()
        pre(a, attr, zero)
        post(a, attr, plus1)
        post(a, attr, triple)
        assert inspect.iscoroutinefunction(getattr(a, attr))
        assert asyncio.run(getattr(a, attr)(60)) == 33

    def test_always_call_when_cancelled(self, attr):
        a, results = Remote(), []
        post(a, attr, lambda *got: results.append(got[3]), always_call=True)

        async def main():
            task = asyncio.create_task(getattr(a, attr)(60))
            await asyncio.sleep(0)
            task.cancel()
            await task

        with pytest.raises(asyncio.CancelledError):
            asyncio.run(main())
        assert results == [None]


@pytest.mark.filterwarnings("error")
def test_a_warning_that_is_an_error_stops_no_always_call_hook(cls):
    a, log = cls(), []
    post(a, "run", lambda *_: 1 / 0, always_call=True)
    post(a, "run", logger(log, "cleanup"), always_call=True)
    with pytest.raises(RuntimeWarning, match="ZeroDivisionError"):
        a.run(None)
    assert log == ["cleanup"]


def test_forward_hooks_as_functions_and_as_a_mixin():
    class Module(ForwardHooksMixin):
        __slots__ = ()

        def __call__(self, x):
            return 10 * x

    a, b, log = Module(), Module(), []
    with register_forward_hook(a, plus1), register_forward_pre_hook(a, next_argument) as handle:
        assert isinstance(handle, RemovableHandle)
        a.register_forward_hook(times2, prepend=True)
        with a.register_forward_pre_hook(lambda obj, args, kwargs: ((args[0] * 5,), {}), prepend=True):
            assert (a(1), b(1)) == (121, 10)
    assert a(1) == 20
    b.register_forward_hook(logger(log, "always"), always_call=True)
    with pytest.raises(TypeError):
        b(None)
    assert log == ["always"]


def test_a_with_block_removes_its_hook_on_an_error(cls):
    a = cls()
    with pytest.raises(KeyError), post(a, "run", fail):
        a.run(1)
    assert a.run(1) == 10


def test_hooks_can_be_listed_and_removed_without_their_handles(cls):
    a = cls()
    assert (list_hooks(a), remove_hooks(a), list_hooks(5), remove_hooks(5)) == ([], 0, [], 0)
    lost = post(a, "run", plus1)
    post(a, "__call__", times2, always_call=True)
    post(a, "run", times2)
    pre(a, "run", next_argument)
    assert [(h.attr, h.kind, h.hook, h.always_call) for h in list_hooks(a)] == [
        ("run", "pre", next_argument, False),
        ("run", "post", plus1, False),
        ("run", "post", times2, False),
        ("__call__", "post", times2, True),
    ]
    list_hooks(a, "run")[2].handle.remove()
    assert a.run(1) == 21
    assert (remove_hooks(a, "run"), a.run(1), a(1)) == (2, 10, 20)
    post(a, "run", plus1)
    lost.remove()
    assert a.run(1) == 11
    assert (remove_hooks(a), type(a)) == (2, cls)
