"""A hooked object of any kind goes on behaving as an instance of its class, and the class notices nothing."""

import abc
import collections
import ctypes
import dataclasses
import enum
import fractions
import functools
import gc
import pathlib
import typing
import weakref
from unittest import mock

import pytest

from frontend_hooks import list_hooks
from frontend_hooks import setup_post_hook_on_method as post
from tests.frontend_hooks.processes import run_python
from tests.frontend_hooks.samples import plus1, times2


def test_removing_the_last_hook_restores_everything(cls):
    a = cls()
    before = dict(vars(a)), dict(vars(cls)), dir(a)
    with post(a, "run", plus1), post(a, "__call__", plus1):
        assert (dict(vars(a)), dict(vars(cls)), dir(a)) == before
    assert (dict(vars(a)), dict(vars(cls)), dir(a)) == before
    assert (type(a), weakref.getweakrefcount(a)) == (cls, 0)
    gc.collect()
    assert cls.__subclasses__() == []


def test_it_looks_like_an_instance_of_its_class(cls):
    a = cls()
    before = repr(a), repr(type(a)), hash(a)
    post(a, "run", plus1)
    assert (repr(a), repr(type(a)), hash(a)) == before
    assert a.__class__ is cls
    assert isinstance(cls(), type(a)) and issubclass(cls, type(a)) and not isinstance(5, type(a))


def test_slots():
    class C:
        __slots__ = ("k",)

        def run(self):
            return 10

        @staticmethod
        def static():
            return 10

    a, b = C(), C()
    with post(a, "run", plus1), post(a, "static", plus1):
        assert (a.run(), a.static(), b.run(), a.__slots__) == (11, 11, 10, ("k",))
        for name in ("other", "static"):
            with pytest.raises(AttributeError):
                setattr(a, name, 1)
    assert (a.run(), type(a)) == (10, C)


@pytest.mark.parametrize("slots", [False, True])
def test_frozen_dataclass(slots):
    @dataclasses.dataclass(frozen=True, order=True, slots=slots)
    class Point:
        x: int

        def get(self):
            return self.x

    a = Point(10)
    with post(a, "get", plus1):
        assert a.get() == 11
        assert a == Point(10) == a < Point(11)
        assert (repr(a), hash(a), dataclasses.asdict(a)) == (repr(Point(10)), hash(Point(10)), {"x": 10})
        assert dataclasses.replace(a, x=5).get() == 5
        with pytest.raises(dataclasses.FrozenInstanceError):
            a.x = 1
    assert type(a) is Point


def test_frozen_dataclass_takes_no_new_attributes():
    @dataclasses.dataclass(frozen=True)
    class Point:
        def get(self):
            return 10

    class Thawed(Point):
        pass

    a, b = Point(), Thawed()
    for obj in (a, b):
        post(obj, "get", plus1)
    post(a, "__setattr__", plus1).remove()
    with pytest.raises(dataclasses.FrozenInstanceError, match="cannot assign to field 'new'"):
        a.new = 1
    with pytest.raises(dataclasses.FrozenInstanceError, match="cannot delete field 'new'"):
        del a.new
    b.new = 1
    assert (vars(a), vars(b)) == ({}, {"new": 1})


def test_namedtuple():
    Pair = collections.namedtuple("Pair", "x y")
    a = Pair(1, 1)
    post(a, "count", plus1)
    assert (a.count(1), a, repr(a)) == (3, Pair(1, 1), "Pair(x=1, y=1)")
    assert type(a._replace(y=2)) is Pair


@pytest.mark.parametrize("base", [enum.Enum, enum.IntEnum, enum.Flag])
def test_enum_member(base):
    class Level(base):
        LOW = 1
        HIGH = 2

        def number(self):
            return self.value

    before = repr(Level.LOW)
    with post(Level.LOW, "number", times2):
        assert [level.number() for level in Level] == [2, 2]
        assert (repr(Level.LOW), Level(1), type(Level.LOW)(2)) == (before, Level.LOW, Level.HIGH)
    assert type(Level.LOW) is Level


def test_generic_abstract_and_protocol_bases():
    T = typing.TypeVar("T")

    @typing.runtime_checkable
    class Gettable(typing.Protocol):
        def get(self): ...

    class Base(abc.ABC, typing.Generic[T]):
        @abc.abstractmethod
        def get(self): ...

    class Box(Base[T], Gettable):
        def get(self):
            return 10

    a = Box[int]()
    post(a, "get", plus1)
    assert (a.get(), a.__orig_class__) == (11, Box[int])
    assert isinstance(a, Base) and isinstance(a, Gettable)
    assert not isinstance(5, Base) and not isinstance(5, Box) and not isinstance(5, Gettable)


def test_registries_do_not_hear_of_it():
    log = []

    class Meta(type):
        def __new__(mcs, name, bases, namespace, **kwargs):
            log.append(("new", name))
            return super().__new__(mcs, name, bases, namespace, **kwargs)

        def __init__(cls, name, bases, namespace, **kwargs):
            log.append(("init", name))

        def __setattr__(cls, name, value):
            raise AttributeError("sealed")

    class Base(metaclass=Meta):
        def __init_subclass__(cls, *, key):
            log.append(("subclass", key))

    class Plugin(Base, key="plugin"):
        def run(self):
            return 10

    a = Plugin()
    log.clear()
    with post(a, "run", plus1):
        assert a.run() == 11
        assert type(a).__mro__[1:] == Plugin.__mro__
    assert log == []


def test_objects_made_from_its_type_are_ordinary(cls):
    class Node(cls):
        made = 0

        def __init__(self, k):
            self.k = k
            type(self).made += 1

        def relatives(self):
            return type(self)(1), self.__class__(2), self.make(3)

        @classmethod
        def make(cls, k):
            assert cls is Node
            return cls(k)

    a = Node(10)
    post(a, "run", plus1)
    assert [(type(x), x.run(1)) for x in a.relatives()] == [(Node, 1), (Node, 2), (Node, 3)]
    assert Node.made == 4

    class Derived(type(a)):
        def run(self, x):
            return super().run(x)

    assert (Derived.__bases__, type(Derived), Derived(5).run(1)) == ((Node,), type, 5)


@pytest.mark.parametrize(
    ("base", "args", "attr"),
    [
        (list, ([1],), "__len__"),
        (dict, ({1: 1},), "__len__"),
        (str, ("a",), "__len__"),
        (bytes, (b"a",), "__len__"),
        (int, (1,), "bit_length"),
        (set, ({1},), "__len__"),
        (collections.OrderedDict, ({1: 1},), "__len__"),
        (collections.deque, ([1],), "__len__"),
        (fractions.Fraction, (1,), "__floor__"),
    ],
)
def test_subclass_of_a_builtin_type(base, args, attr):
    Sub = type("Sub", (base,), {})
    a = Sub(*args)
    with post(a, attr, plus1):
        assert (getattr(a, attr)(), getattr(Sub(*args), attr)()) == (2, 1)
    assert (type(a), a) == (Sub, base(*args))


def test_metaclass_written_in_c():
    class Point(ctypes.Structure):
        _fields_ = [("x", ctypes.c_int)]

        def get(self):
            return self.x

    a = Point(10)
    with post(a, "get", plus1):
        assert (a.get(), ctypes.sizeof(a)) == (11, ctypes.sizeof(Point))
    assert a.get() == 10


def test_path():
    a = pathlib.PurePosixPath("/a/b")
    with post(a, "as_posix", times2):
        assert (a.as_posix(), (a / "c").as_posix(), a.parent.as_posix()) == ("/a/b/a/b", "/a/b/c", "/a")


def test_custom_attribute_access_is_not_disturbed(cls):
    log = []

    class Watchful(cls):
        def __setattr__(self, name, value):
            log.append(name)
            super().__setattr__(name, value)

        def __getattr__(self, name):
            log.append(name)
            return 42

    a = Watchful()
    with post(a, "run", plus1):
        assert (a.run(1), a.anything, len(list_hooks(a))) == (11, 42, 1)
    assert log == ["k", "anything"]


def test_object_that_claims_another_class(cls):
    a = mock.MagicMock(spec=cls, return_value=10)
    with post(a, "__call__", plus1):
        assert (a(1), a.__class__) == (11, cls)


@pytest.mark.parametrize("override", [False, True])
def test_object_and_hook_are_freed_without_the_collector(cls, no_gc, override):
    """https://github.com/facebookresearch/fairscale/pull/424"""
    a, hook = cls(), functools.partial(plus1)
    if override:
        a.run = lambda x: 10
    handle = post(a, "run", hook)
    assert a.run(1) == 11
    references = weakref.ref(a), weakref.ref(hook)
    del a, hook
    assert [reference() for reference in references] == [None, None]
    handle.remove()


def test_removed_hook_is_freed_without_the_collector(cls, no_gc):
    a, hook = cls(), functools.partial(plus1)
    handle, reference = post(a, "run", hook), weakref.ref(hook)
    del hook
    handle.remove()
    assert reference() is None


def test_hook_that_refers_to_its_object_leaks_nothing():
    def hooked():
        class C:
            def run(self, *_):
                pass

        a = C()
        post(a, "__eq__", a.run)
        return weakref.ref(a), weakref.ref(C)

    references = hooked()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_importing_needs_only_the_standard_library_and_exit_is_quiet():
    output = run_python(
        """
        import sys
        before = set(sys.modules)
        import frontend_hooks
        print({name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)

        class C:
            def __call__(self): ...

        sys.survivor = C()
        frontend_hooks.register_forward_hook(sys.survivor, print)
        """
    )
    assert output == "{'frontend_hooks'}\n"
