"""Copying the containers and ordinary objects around some tensors, without running any of their code.

`copy.deepcopy` would call methods such as `__deepcopy__` and `__getattr__`, which fails for many configuration objects.
"""

import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from ._snapshot import ATOMS, MOST_MEMBERS, holds_resource, is_record, read_slot, slots_of, write_slot

#: Objects that are nested more deeply than this are shared instead of copied.
_DEEPEST = 32
#: Sets are shared instead of copied, because a copy may list its members in another order.
_CONTAINERS = (OrderedDict, dict, list, deque)


class Contents(NamedTuple):
    """What one container or object holds, without what its members hold in turn."""

    #: The members of a list or a deque, or the values of a dict.
    members: list[Any]
    attributes: dict[str, Any]
    slots: list[Any]
    #: The keys of a dict. They are never copied, since that could change their hashes.
    keys: list[Any]
    maxlen: int | None

    @classmethod
    def of(cls, found: Any) -> "Contents":
        kind: Any = type(found)
        base = _base_of(kind)
        keys = [*base.keys(found)] if isinstance(found, dict) else []
        members = [*base.values(found)] if keys else [*base.__iter__(found)] if base in (list, deque) else []
        attributes = {**vars(found)} if kind.__dictoffset__ else {}
        slots = [read_slot(slot, found) for slot in _slots_in(kind)]
        return cls(members, attributes, slots, keys, found.maxlen if base is deque else None)

    def put_into(self, target: Any) -> None:
        kind: Any = type(target)
        base = _base_of(kind)
        if base is list:
            list.__init__(target, self.members)
        elif base is deque:
            deque.__init__(target, self.members, self.maxlen)
        elif issubclass(base, dict):
            base.clear(target)
            for key, member in zip(self.keys, self.members, strict=True):
                base.__setitem__(target, key, member)
        if kind.__dictoffset__:
            for name in vars(target).keys() - self.attributes.keys():  # no `clear`: another thread may read the object
                del vars(target)[name]
            vars(target).update(self.attributes)
        for slot, value in zip(_slots_in(kind), self.slots, strict=True):
            write_slot(slot, target, value)


class Copier:
    """Copies nested containers, tuples and ordinary objects. An object that occurs twice is copied once.

    Args:
        for_tensor: Returns what the copy should hold in place of a tensor. By default that is the tensor itself.
        targets: Maps the id of an object that will be copied to an existing object, which is then filled with the
            copied contents in place of a new one.
    """

    def __init__(
        self, for_tensor: Callable[[Tensor], Tensor] = lambda tensor: tensor, targets: Mapping[int, Any] | None = None
    ) -> None:
        self._for_tensor, self._targets = for_tensor, targets or {}
        #: Each object that was copied and its copy, by the id of the object.
        self.copied: dict[int, tuple[Any, Any]] = {}
        #: The objects that the copies share with the originals, such as tensors and modules.
        self.shared: list[Any] = []

    def copy(self, found: Any, depth: int = 0) -> Any:
        kind: Any = type(found)
        if kind in ATOMS:
            return found
        if id(found) in self.copied:
            return self.copied[id(found)][1]
        if depth == _DEEPEST or not _can_copy(found):
            self.shared.append(found)
            return self._for_tensor(found) if kind is Tensor else found
        inner = functools.partial(self.copy, depth=depth + 1)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, map(inner, found))
        made = self._targets[id(found)] if id(found) in self._targets else kind.__new__(kind)
        self.copied[id(found)] = found, made
        contents = Contents.of(found)
        members, slots = [*map(inner, contents.members)], [*map(inner, contents.slots)]
        attributes = {name: inner(value) for name, value in contents.attributes.items()}
        contents._replace(members=members, attributes=attributes, slots=slots).put_into(made)
        return made


def _can_copy(found: Any) -> bool:
    kind: Any = type(found)
    if issubclass(kind, (tuple, *_CONTAINERS)) and len(found) > MOST_MEMBERS:
        return False
    if issubclass(kind, tuple):
        return kind is tuple or (hasattr(kind, "_fields") and not kind.__dictoffset__)
    if not _is_rebuildable(kind) or not (issubclass(kind, _CONTAINERS) or is_record(found)) or holds_resource(found):
        return False
    # Some dicts with attribute access are their own `__dict__`, which their copy would not be.
    return not (kind.__dictoffset__ and vars(found) is found)


@functools.lru_cache(maxsize=1024)
def _is_rebuildable(kind: Any) -> bool:
    """Return whether `Contents` is all the state of an instance, and whether a blank one can be made and freed."""
    base = _base_of(kind)
    has_contents = base is not object or bool(kind.__dictoffset__ or slots_of(kind))
    return has_contents and kind.__new__ is base.__new__ and not hasattr(kind, "__del__")


@functools.lru_cache(maxsize=1024)
def _base_of(kind: Any) -> Any:
    return next(base for base in (*_CONTAINERS, SimpleNamespace, object) if issubclass(kind, base))


def _slots_in(kind: Any) -> list[Any]:
    return [*slots_of(kind), vars(defaultdict)["default_factory"]] if issubclass(kind, defaultdict) else slots_of(kind)
