"""Each kind of method can be hooked, and what cannot is refused and left alone."""

import asyncio
import collections
import datetime
import functools
import inspect
import types

import pytest

from frontend_hooks import list_hooks, register_forward_hook
from frontend_hooks import setup_post_hook_on_method as post
from tests.frontend_hooks.samples import logger, plus1, times2


def test_two_instances_hooked_and_a_third_not(cls):
    a, b, c = cls(), cls(), cls()
    handle = post(a, "__call__", plus1)
    post(b, "__call__", times2)
    assert (a(1), b(1), c(1)) == (11, 20, 10)
    handle.remove()
    assert (a(1), b(1), c(1)) == (10, 20, 10)


def test_subclass_that_calls_super_fires_once(cls):
    class Sub(cls):
        def __call__(self, x):
            return super().__call__(x) + 100

    base, sub = cls(), Sub()
    post(base, "__call__", plus1)
    post(sub, "__call__", times2)
    assert (sub(1), Sub()(1), base(1)) == (220, 110, 11)


def test_operators():
    """https://github.com/pytest-dev/pytest-mock/issues/325"""

    class Data:
        def __getitem__(self, i):
            return i

        def __len__(self):
            return 3

        def __radd__(self, other):
            return other

        def __enter__(self):
            return 7

        def __exit__(self, *exc_info):
            pass

    a, b = Data(), Data()
    for name in ("__getitem__", "__len__", "__radd__", "__enter__"):
        post(a, name, times2)
    with a as x, b as y:
        assert (a[1], len(a), 4 + a, x) == (2, 6, 8, 14)
        assert (b[1], len(b), 4 + b, y) == (1, 3, 4, 7)


def test_methods_inherited_from_object(cls):
    a, log = cls(), []
    before = hash(a)
    for name in ("__eq__", "__setattr__", "__delattr__"):
        post(a, name, logger(log, name))
    post(a, "__repr__", lambda *_: "mine")
    a.x = a == a
    del a.x
    assert log == ["__eq__", "__setattr__", "__delattr__"]
    assert (repr(a), hash(a)) == ("mine", before)


def test_attribute_lookup_itself(cls):
    a = cls()
    with post(a, "__getattribute__", lambda obj, args, kwargs, result: 7 if args == ("k",) else None):
        with post(a, "run", plus1):
            assert a.run(1) == 8
    assert a.run(1) == 10


def test_class_and_static_methods():
    class C:
        @classmethod
        def name(cls):
            return [cls is C]

        @staticmethod
        def same(x):
            return x

    a = C()
    post(a, "name", times2)
    post(a, "same", plus1)
    assert (a.name(), a.same(1), C.name(), C().same(1)) == ([True, True], 2, [True], 1)
    assert (type(a).name(), type(a).same(1)) == ([True], 1)


class Kinds:
    def plain(self, x: int, /, *, bias: int = 0) -> int:
        """Plain."""
        return 10 * x + bias

    @staticmethod
    def static(x, *, bias=0):
        """Static."""
        return 10 * x + bias

    @classmethod
    def of_class(cls, x, *, bias=0):
        """Of the class."""
        return 10 * x + bias

    @functools.lru_cache  # noqa: B019
    def cached(self, x):
        """Cached."""
        return 10 * x

    @functools.singledispatchmethod
    def dispatched(self, x):
        return 10 * x

    partial = functools.partialmethod(plain, bias=0)
    builtin = functools.partial(pow, 10).__call__

    def __init__(self):
        self.own = lambda x: 10 * x

    def __getattr__(self, name):
        if name == "delegated":
            return self.plain
        raise AttributeError(name)


@pytest.mark.parametrize(
    "attr", ["plain", "static", "of_class", "cached", "dispatched", "partial", "builtin", "own", "delegated"]
)
def test_every_kind_of_method_keeps_its_signature_name_and_doc(attr):
    """https://github.com/huggingface/diffusers/pull/14143"""

    def looks(method):
        return inspect.signature(method), getattr(method, "__name__", None), method.__doc__

    a = Kinds()
    before, attributes = looks(getattr(a, attr)), dict(vars(a))
    with post(a, attr, plus1):
        assert (getattr(a, attr)(1), getattr(Kinds(), attr)(1)) == (11, 10)
        assert looks(getattr(a, attr)) == before
        assert vars(a) == attributes
    assert getattr(a, attr)(1) == 10


@pytest.mark.parametrize("attr", ["plain", "static", "own"])
def test_hooked_methods_compare_as_bound_methods_do(attr):
    a, b = Kinds(), Kinds()
    post(a, attr, plus1)
    post(b, attr, plus1)
    assert len({getattr(a, attr), getattr(a, attr), getattr(b, attr)}) == 2


@pytest.mark.parametrize("attr", ["plain", "static", "own"])
def test_a_method_kept_in_a_variable_follows_the_hooks(attr):
    a = Kinds()
    with post(a, attr, plus1):
        kept = getattr(a, attr)
        with post(a, attr, times2):
            assert kept(1) == 22
    assert kept(1) == 10
    with post(a, attr, times2):
        assert kept(1) == 20


def test_a_decorated_method_keeps_its_attributes():
    a = Kinds()
    post(a, "cached", plus1)
    a.cached.cache_clear()
    assert (a.cached(1), a.cached(1), a.cached.cache_info().hits) == (11, 11, 1)


def test_signature_of_a_callable_object(cls):
    a = cls()
    register_forward_hook(a, plus1)
    assert inspect.signature(a) == inspect.signature(cls())


def test_generators_reach_the_hook_unconsumed():
    class C:
        def items(self):
            yield from (1, 2)

        async def stream(self):
            yield 1

    async def collect():
        return [x async for x in a.stream()]

    a = C()
    post(a, "items", lambda obj, args, kwargs, result: (x + 1 for x in result))
    post(a, "stream", lambda obj, args, kwargs, result: (x + 1 async for x in result))
    assert (list(a.items()), asyncio.run(collect())) == ([2, 3], [2])


def test_function_of_a_python_module():
    module = types.ModuleType("sample")
    module.double = lambda x: 2 * x
    with post(module, "double", plus1):
        assert module.double(5) == 11
    assert type(module) is types.ModuleType


class Unhookable:
    __slots__ = ("__dict__", "slot")
    number = 5
    Nested = dict

    @property
    def prop(self):
        raise AssertionError("must not be evaluated")

    @functools.cached_property
    def cached(self):
        raise AssertionError("must not be evaluated")

    def forward(self):
        pass

    def __deepcopy__(self, memo):
        pass


@pytest.mark.parametrize(
    ("attr", "error", "message"),
    [
        ("prop", TypeError, "Unhookable.prop: it is a property, not a method"),
        ("cached", TypeError, "it is a property"),
        ("slot", TypeError, "it is a slot"),
        ("number", TypeError, "it is of type int, not a method"),
        ("Nested", TypeError, "it is a class"),
        ("forwrad", AttributeError, "Unhookable.forwrad: .* no such method. Did you mean 'forward'"),
        ("__call__", AttributeError, "no such method"),
        ("__new__", TypeError, "acts on the class"),
        ("__deepcopy__", TypeError, "Hook __getstate__ or __reduce__ instead"),
        (Unhookable.forward, TypeError, "attr must be the name of a method"),
    ],
)
def test_attribute_that_cannot_be_hooked(attr, error, message):
    a = Unhookable()
    with pytest.raises(error, match=message):
        post(a, attr, plus1)
    assert (type(a), vars(a), Unhookable.__subclasses__()) == (Unhookable, {}, [])


@pytest.mark.parametrize(
    ("obj", "attr"),
    [
        ([], "append"),
        ("text", "upper"),
        (None, "__bool__"),
        (len, "__call__"),
        (plus1, "__call__"),
        (collections.deque(), "pop"),
        (datetime.date.min, "weekday"),
        (functools.partial(len), "__call__"),
    ],
)
def test_builtin_object(obj, attr):
    with pytest.raises(TypeError, match=rf"Cannot hook {type(obj).__name__}\.{attr}: .*built-in.*Python subclass"):
        post(obj, attr, plus1)
    assert list_hooks(obj) == []


def test_class_in_place_of_an_instance(cls):
    with pytest.raises(TypeError, match="pass an instance"):
        post(cls, "run", plus1)


def test_unsuitable_hook(cls):
    async def later(*_):
        pass

    a = cls()
    with pytest.raises(TypeError, match="must be callable, but it is of type NoneType"):
        post(a, "run", None)
    with pytest.raises(TypeError, match="later is async, but Scale.run is not"):
        post(a, "run", later)
    assert type(a) is cls


def test_a_hook_on_a_reflected_operator_does_not_change_which_operand_is_asked():
    class Operand:
        def __sub__(self, other):
            return "left"

        def __rsub__(self, other):
            return "right"

    hooked = Operand()
    post(hooked, "__rsub__", lambda obj, args, kwargs, result: result.upper())
    assert (Operand() - hooked, 1 - hooked, hooked.__rsub__(Operand())) == ("left", "RIGHT", "RIGHT")
