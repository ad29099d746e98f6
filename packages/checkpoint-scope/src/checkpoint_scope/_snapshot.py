"""Saving the Python state of some objects, such as modules, and restoring it later.

A snapshot starts at some root objects and follows their attributes and containers. It notes which object each attribute
and container holds. It does not copy tensors. It only lists them, and the caller decides what to do about their
contents.

A snapshot does not look inside these objects, unless they are roots:

- Modules. The caller passes each module that it wants as a root.
- Iterators, and objects that hold a file, lock, thread or the like. Their attributes describe state outside Python, and
  restoring the attributes would not restore that state.
- Objects from torch and the standard library, other than containers, data sets, distributions and random generators.
  They are caches and bookkeeping, often for state in C++.
"""

import functools
import io
import pickle
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from functools import partial
from operator import is_
from types import MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.utils.data import Dataset

from ._variables import is_library

#: A container with more members than this is likely a data set. It is restored, but its members are not searched for
#: further state.
MOST_MEMBERS = 10_000
ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_PLAIN_RECORDS = {"SimpleNamespace", "Namespace", "UserDict", "UserList"}
_RESOURCES = {
    "_thread",
    "threading",
    "queue",
    "_queue",
    "socket",
    "multiprocessing",
    "subprocess",
    "asyncio",
    "sqlite3",
}
_UNSET = object()


class Snapshot:
    """The saved state of some objects, and of everything that they hold.

    Args:
        roots: Objects whose state is always saved.
        others: Objects whose state is saved unless they are of a kind that this module's docstring excludes.
        left_out: Objects whose state is never saved, even if another object holds them.
        longest_list: The members of a longer list or deque are not searched for further state.
    """

    def __init__(
        self,
        roots: Iterable[object],
        others: Iterable[object] = (),
        left_out: Iterable[object] = (),
        longest_list: int = MOST_MEMBERS,
    ) -> None:
        self._longest_list = longest_list
        self.tensors: list[Tensor] = []
        #: The classes of the objects whose attributes were saved.
        self.classes: set[type] = set()
        #: The objects that the snapshot met and did not look inside, such as modules, functions and iterators.
        self.not_entered: list[Any] = []
        #: Each container that was found, with a list of its members. For a dict, that is its keys followed by its
        #: values.
        self._containers: list[tuple[Any, list[Any]]] = []
        #: A (getter, setter, saved state) triple for each random generator, numpy array and `__slots__` attribute.
        self._states: list[tuple[Callable[[], Any], Callable[[Any], object], Any]] = []
        self._has_arrays_or_generators = False
        roots = list(roots)
        seen = {*map(id, roots), *map(id, left_out)}
        pending = [*others, *(member for root in roots for member in self._enter(root))]
        while pending:
            found = pending.pop()
            if type(found) not in ATOMS and id(found) not in seen:
                seen.add(id(found))
                pending += self._visit(found)
        #: The ids of the objects that the snapshot met or was told to leave out.
        self.met = seen

    def restore(self, *, logs: bool = True) -> None:
        """Restore the saved state. With `logs=False`, lists and deques keep their current contents.

        If Ctrl-C interrupts this method, it is safe to call it again.
        """
        for container, members in self._containers:
            if (logs or not isinstance(container, (list, deque))) and not _are_same(_members(container), members):
                _refill(container, members)
        for _, write, state in self._states:
            write(state)

    def holds_numbers(self) -> bool:
        """Return whether the snapshot found a tensor, a numpy array or a random generator."""
        return bool(self.tensors) or self._has_arrays_or_generators

    def again(self) -> "Snapshot":
        """Return a new snapshot of the same attributes and containers, with their current contents."""
        now = Snapshot(())
        now._containers = [(container, _members(container)) for container, _ in self._containers]
        now._states = [(read, write, read()) for read, write, _ in self._states]
        return now

    def is_changed(self) -> bool:
        """Return whether any attribute or container holds different objects than when the snapshot was taken."""
        return any(not _are_same(_members(container), members) for container, members in self._containers)

    def differs(self) -> bool:
        """Like `is_changed`, but also return True if a slot, a numpy array or a random generator has changed."""
        return self.is_changed() or not all(_is_same_state(read, state) for read, _, state in self._states)

    def logs(self) -> list[list[Any]]:
        """Return the saved members of the containers that look like logs: deques, and lists that have grown since."""
        lists = ((now, members) for now, members in self._containers if members and isinstance(now, (list, deque)))
        return [members for now, members in lists if len(now) > len(members) or isinstance(now, deque)]

    def replace_tensors(self, replacement: Callable[[Tensor], Tensor]) -> None:
        """Have `restore` put `replacement(tensor)` into the containers, in place of each tensor that they held."""
        new = {id(tensor): replacement(tensor) for tensor in self.tensors}
        self.tensors = list(new.values())
        for _, members in self._containers:
            members[:] = [new.get(id(member), member) for member in members]

    def has_replaced_tensor(self) -> bool:
        """Return whether a tensor in an attribute or a dict has been added, removed or replaced since the snapshot."""
        for container, members in self._containers:
            if isinstance(container, dict):
                before = _as_dict(members)
                pairs = ((before.get(key), container.get(key)) for key in before.keys() | container.keys())
                if any(old is not new and Tensor in (*type(old).__mro__, *type(new).__mro__) for old, new in pairs):
                    return True
        return False

    def _visit(self, found: Any) -> Iterable[object]:
        """Save the state of the object `found`, and return the objects that it holds, to be visited next."""
        kind: Any = type(found)
        if issubclass(kind, (dict, list, set, deque)):
            members = _members(found)
            self._containers.append((found, members))
            if len(members) <= (self._longest_list if issubclass(kind, (list, deque)) else MOST_MEMBERS):
                return members
        elif issubclass(kind, tuple):
            if len(found) <= MOST_MEMBERS:
                return list(found)
        elif issubclass(kind, Tensor):
            self.tensors.append(found)
            return [vars(found)] if kind in (Tensor, nn.Parameter) else ()
        elif kind is MethodType:
            self.not_entered.append(found)  # the method's function is not searched, although its object is
            return [found.__self__]
        elif (access := _access_to_state(found)) is not None:
            self._states.append((*access, access[0]()))
            self._has_arrays_or_generators = True
        elif is_record(found) and not holds_resource(found):
            return self._enter(found)
        self.not_entered.append(found)
        return ()

    def _enter(self, instance: Any) -> list[object]:
        kind: Any = type(instance)
        self.classes.add(kind)
        held: list[object] = [vars(instance)] if kind.__dictoffset__ else []
        for slot in slots_of(kind):
            read = partial(read_slot, slot, instance)
            self._states.append((read, partial(write_slot, slot, instance), read()))
            held.append(read())
        return held


def holds_resource(found: object) -> bool:
    """Return whether an attribute of `found` is an iterator, a file, a lock or the like."""
    return any(map(_is_resource, map(type, vars(found).values()))) if type(found).__dictoffset__ else False


def random_states() -> Callable[[], None]:
    """Save the states of the global generators of torch, Python and numpy, and return a function that restores them."""
    rewinds: list[Callable[[], object]] = [
        partial(torch.set_rng_state, torch.get_rng_state()),
        partial(random.setstate, random.getstate()),
    ]
    if (numpy := sys.modules.get("numpy")) is not None:
        rewinds.append(partial(numpy.random.set_state, numpy.random.get_state()))
    for name in ("cuda", "xpu", torch._C._get_privateuse1_backend_name()):
        backend: Any = getattr(torch, name, None)
        if hasattr(backend, "get_rng_state") and getattr(backend, "is_initialized", lambda: True)():
            states = ((index, backend.get_rng_state(index)) for index in range(backend.device_count()))
            rewinds += [partial(backend.set_rng_state, state, index) for index, state in states]
    if torch.backends.mps.is_available():
        rewinds.append(partial(torch.mps.set_rng_state, torch.mps.get_rng_state()))

    def rewind() -> None:
        for each in rewinds:
            each()

    return rewind


def _members(container: Any) -> list[Any]:
    if not isinstance(container, dict):
        return [*container]
    # Bypass a subclass's methods. A lazy dict, such as transformers' table of models, would load all its values.
    base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
    return [*base.keys(container), *base.values(container)]


def _as_dict(members: list[Any]) -> dict[Any, Any]:
    half = len(members) // 2
    return dict(zip(members[:half], members[half:], strict=True))


def _are_same(members: list[Any], others: list[Any]) -> bool:
    return len(members) == len(others) and all(map(is_, members, others))


def _is_same_state(read: Callable[[], Any], state: object) -> bool:
    now = read()
    if getattr(read, "func", None) is read_slot:
        return now is state
    # The state of a numpy generator is a dict with arrays in it, which `==` cannot compare.
    return torch.equal(now, state) if isinstance(state, Tensor) else pickle.dumps(now) == pickle.dumps(state)


def _refill(container: Any, members: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in _as_dict(members).items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(members)


def _access_to_state(found: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """If `found` is a random generator or a numpy array, return a getter and a setter for its state. Otherwise None."""
    kind = type(found)
    if kind is random.Random:
        return found.getstate, found.setstate
    if kind is torch.Generator:
        return found.get_state, found.set_state
    if (numpy := sys.modules.get("numpy")) is not None:
        if kind is numpy.random.RandomState:
            return partial(found.get_state, legacy=False), found.set_state
        if kind is numpy.random.Generator:
            return partial(getattr, found.bit_generator, "state"), partial(setattr, found.bit_generator, "state")
        if kind is numpy.ndarray and found.flags.writeable and found.flags.owndata:
            return found.copy, partial(numpy.copyto, found)
    return None


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def is_record(found: object) -> bool:
    """Return whether a `Snapshot` looks inside the object `found`, provided that it holds no lock or the like."""
    kind: Any = type(found)
    return _is_record_class(kind)


@functools.lru_cache(maxsize=1024)
def _is_record_class(kind: Any) -> bool:
    is_data = kind.__name__ in _PLAIN_RECORDS or issubclass(kind, (Dataset, Distribution))
    is_excluded = issubclass(kind, (nn.Module, type, ModuleType)) or _is_resource(kind)
    return (is_data or not is_library(kind.__module__)) and not is_excluded


@functools.lru_cache(maxsize=1024)
def _is_resource(kind: type) -> bool:
    is_stream = issubclass(kind, io.IOBase) or hasattr(kind, "__next__")
    return is_stream or any(_package_of(base) in _RESOURCES for base in kind.__mro__)


@functools.lru_cache(maxsize=1024)
def slots_of(kind: type) -> list[MemberDescriptorType]:
    declaring = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [slot for members in declaring for slot in members.values() if type(slot) is MemberDescriptorType]


def read_slot(slot: MemberDescriptorType, instance: object) -> object:
    try:
        return slot.__get__(instance)
    except AttributeError:
        return _UNSET


def write_slot(slot: MemberDescriptorType, instance: object, value: object) -> None:
    if value is not read_slot(slot, instance):
        slot.__delete__(instance) if value is _UNSET else slot.__set__(instance, value)
