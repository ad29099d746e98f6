"""Copies and pickles keep the hooks, act on their own state, and are hooked independently from then on."""

import copy
import copyreg
import dataclasses
import enum
import functools
import pickle

import pytest

from frontend_hooks import list_hooks, remove_hooks
from frontend_hooks import setup_post_hook_on_method as post
from frontend_hooks import setup_pre_hook_on_method as pre
from tests.frontend_hooks.processes import run_python
from tests.frontend_hooks.samples import Scale, next_argument, plus1, plus_k, times2


def repickle(obj, protocol=None):
    return pickle.loads(pickle.dumps(obj, protocol))


deep = pytest.mark.parametrize("clone", [copy.deepcopy, repickle])
any_way = pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, repickle])


class Slotted:
    __slots__ = ("k",)
    __init__, run = Scale.__init__, Scale.run


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    k: int = 10
    run = Scale.run


class WithState(Scale):
    def __getstate__(self):
        return [self.k]

    def __setstate__(self, state):
        (self.k,) = state


class WithReduce(Scale):
    def __reduce__(self):
        return type(self), (self.k,)


class WithNewArgs(Scale):
    def __new__(cls, *, required=None):
        return super().__new__(cls)

    def __getnewargs_ex__(self):
        return (), {"required": 1}


class WithCopy(Scale):
    def __copy__(self):
        return type(self)(self.k)

    def __deepcopy__(self, memo):
        clone = type(self).__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone


class Registered(Scale):
    def __reduce__(self):
        raise AssertionError("copyreg comes first")


copyreg.pickle(Registered, lambda obj: (Registered, (obj.k,)))


class Items(Scale, list):
    pass


class Pairs(Scale, dict):
    pass


@any_way
@pytest.mark.parametrize(
    "kind", [Scale, Slotted, Frozen, WithState, WithReduce, WithNewArgs, WithCopy, Registered, Items, Pairs]
)
def test_a_copy_has_its_own_state_and_hooks(kind, clone):
    """https://github.com/huggingface/accelerate/issues/1835, https://github.com/CASIA-LMC-Lab/FLAP/issues/9"""
    a = kind()
    object.__setattr__(a, "k", 20)
    handle = post(a, "run", plus_k)
    b = clone(a)
    assert b.run(1) == 40
    object.__setattr__(b, "k", 50)
    assert (a.run(1), b.run(1)) == (40, 100)
    post(b, "run", plus1)
    assert (a.run(1), b.run(1)) == (40, 101)
    handle.remove()
    assert (a.run(1), b.run(1)) == (20, 101)
    assert (remove_hooks(b), type(a), type(b)) == (2, kind, kind)


@any_way
def test_contents_of_containers(clone):
    items, pairs = Items(), Pairs()
    items.append(1)
    pairs[1] = 2
    post(items, "run", plus1)
    post(pairs, "run", plus1)
    assert (clone(items), clone(pairs)) == ([1], {1: 2})


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol(protocol):
    a = Scale()
    post(a, "__call__", plus1, always_call=True)
    pre(a, "run", next_argument)
    b = repickle(a, protocol)
    assert (b(1), b.run(1), list_hooks(b), vars(b)) == (11, 20, list_hooks(a), vars(a))
    assert not hasattr(b, "__setstate__")


def test_pickle_into_a_fresh_process(tmp_path):
    a = Scale()
    post(a, "__call__", plus1)
    (tmp_path / "a").write_bytes(pickle.dumps(a))
    source = """
        import pickle, sys
        a = pickle.load(open(sys.argv[1], "rb"))
        from frontend_hooks import register_forward_hook
        with register_forward_hook(a, lambda obj, args, kwargs, result: 2 * result):
            print(a(1))
        print(a(1))
    """
    assert run_python(source, tmp_path / "a").split() == ["22", "11"]


def test_pickle_does_not_need_this_package_once_the_hooks_are_gone():
    a = Scale()
    with post(a, "run", plus1):
        assert b"frontend_hooks._" in pickle.dumps(a)
    assert pickle.dumps(a) == pickle.dumps(Scale())


def test_newer_format_is_refused():
    a = Scale()
    post(a, "run", plus1)
    rebuild, (version, *rest), *_ = a.__reduce_ex__(4)
    with pytest.raises(pickle.UnpicklingError, match="format 2.*Upgrade frontend-hooks"):
        rebuild(version + 1, *rest)


def test_unpicklable_hook_is_an_error_and_not_dropped():
    a = Scale()
    post(a, "run", lambda *_: None)
    with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
        pickle.dumps(a)


class SelfHooking(Scale):
    def __init__(self, k=10):
        super().__init__(k)
        self.handle = post(self, "run", self.add_k)

    def add_k(self, obj, args, kwargs, result):
        return result + self.k


class SelfHookingWithReduce(SelfHooking):
    def __reduce__(self):
        return type(self), (), vars(self)


@deep
@pytest.mark.parametrize("kind", [SelfHooking, SelfHookingWithReduce])
def test_hooks_and_handles_that_belong_to_the_object(kind, clone):
    a = kind()
    b = clone(a)
    b.k = 50
    assert (a.run(1), b.run(1)) == (20, 100)
    b.handle.remove()
    assert (a.run(1), b.run(1), type(b)) == (20, 50, kind)


@deep
def test_a_spent_handle_is_copied_as_one(clone):
    a = SelfHooking()
    a.handle.remove()
    b = clone(a)
    post(b, "run", plus1)
    b.handle.remove()
    assert b.run(1) == 11


@deep
def test_objects_in_a_cycle(clone):
    a = Scale()
    a.friend = Scale(5)
    a.friend.friend = a
    post(a, "run", plus1)
    post(a.friend, "run", times2)
    b = clone(a)
    assert (b.run(1), b.friend.run(1)) == (11, 10)
    assert b.friend.friend is b


def test_its_type_is_pickled_as_the_real_class():
    a = Scale()
    post(a, "run", plus1)
    assert repickle(type(a)) is Scale


class Level(enum.Enum):
    LOW = 1

    def run(self):
        return 10


@any_way
def test_a_singleton_keeps_its_one_set_of_hooks(clone):
    with post(Level.LOW, "run", plus1):
        assert clone(Level.LOW) is Level.LOW
        assert Level.LOW.run() == 11
    assert type(Level.LOW) is Level


class BecomesText(Scale):
    def __reduce__(self):
        return str, (self.k,)


@any_way
def test_object_that_is_copied_as_something_else(clone):
    a = BecomesText()
    post(a, "run", plus1)
    assert clone(a) == "10"


def add_100(obj, x):
    return obj.old_run(x) + 100


@deep
@pytest.mark.parametrize("steps", ["patch hook", "hook patch", "hook patch hook"])
def test_copy_of_an_object_that_another_library_has_patched(steps, clone):
    a = Scale()
    for step in steps.split():
        if step == "hook":
            post(a, "run", times2)
        else:
            a.old_run, a.run = a.run, functools.partial(add_100, a)
    b = clone(a)
    a.k = b.k = 50
    expected = a.run(1)
    a.k = 0
    remove_hooks(a)
    assert b.run(1) == expected == {"patch hook": 300, "hook patch": 200, "hook patch hook": 600}[steps]
    remove_hooks(b)
    assert b.run(1) == 150


@pytest.mark.parametrize("new", [lambda a: a.__new__(type(a)), lambda a: object.__new__(type(a))])
def test_clone_made_by_hand(new):
    a = Scale()
    post(a, "run", plus_k)
    b = new(a)
    b.k = 50
    assert b.run(1) == 100
    post(b, "run", plus1)
    assert (a.run(1), b.run(1)) == (20, 101)
    remove_hooks(b)
    assert (a.run(1), b.run(1)) == (20, 50)


def test_an_object_whose_copy_is_of_a_built_in_type_says_why_it_cannot_be_copied():
    class Sorted(Scale):
        def __reduce__(self):
            return sorted, ([2, 1],)

    obj = Sorted()
    with post(obj, "run", plus1), pytest.raises(TypeError, match="__reduce__ turns it into a list.*remove_hooks"):
        copy.copy(obj)
    assert copy.copy(obj) == [1, 2]
