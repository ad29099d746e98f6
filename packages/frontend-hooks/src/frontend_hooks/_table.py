"""The hooks of one object: kept on its stand-in class, and changed only here."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _copying
from ._chain import NO_HOOKS, Chain
from ._lookup import MISSING, class_attribute, is_overridden, is_plain_method
from ._stand_in import StandIn, make_stand_in, real_class, remove_attribute, set_attribute, set_class
from ._wrappers import Site, drop_leftover

# Held to change hooks, never to run them. Re-entrant, since a finalizer may remove a hook at any moment.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Table:
    """The hooked methods of one object."""

    def __init__(self, obj: object, base: type) -> None:
        self.sites: dict[str, Site] = {}
        self._owner_id = id(obj)
        attributes = {"__hooks__": self, **_copying.protocol_for(base)}
        if class_attribute(base, "__class__") is vars(object)["__class__"]:
            attributes["__class__"] = property(lambda _: base, _change_class)
        self.cls = make_stand_in(base, attributes)
        # A class is only ever freed by the cycle collector. The hooks, and what they hold, should not wait for that.
        with contextlib.suppress(TypeError):
            self._owner = weakref.ref(obj, lambda _: self.close())

    def chains(self) -> dict[str, Chain]:
        """Return the hooks by method name."""
        with lock:
            return {name: site.chain for name, site in list(self.sites.items())}

    def owns(self, obj: object) -> bool:
        """Tell the object that this table was made for from others made by ``object.__new__(type(obj))``."""
        return id(obj) == self._owner_id

    def put(self, name: str, chain: Chain) -> None:
        """Make a method run these hooks."""
        old = self.sites.get(name)
        if old is not None and old.chain.outermost == chain.outermost:
            old.update(chain)
        else:
            self._install(name, chain)

    def _install(self, name: str, chain: Chain) -> None:
        old, site = self.sites.get(name), Site(self.cls, name, chain)
        self.sites[name] = site
        set_attribute(self.cls, name, site.wrapper)
        if old is not None:
            old.retire()

    def drop(self, name: str) -> None:
        """Stop hooking a method."""
        remove_attribute(self.cls, name)
        self.sites.pop(name).retire()

    def close(self) -> None:
        """Let go of every hook, since the object has died or has another class now."""
        self._owner_id = 0
        for name in list(self.sites):
            self.drop(name)

    @contextlib.contextmanager
    def class_patched(self, name: str) -> Iterator[None]:
        """Keep a method's hooks outside a patch made through ``type(obj)``, which may call our wrapper."""
        base = real_class(self.cls)
        with lock:
            before = class_attribute(base, name)
            yield
            if (site := self.sites.get(name)) is None:
                return
            if class_attribute(base, name) is MISSING and before is not MISSING:
                self.drop(name)
            else:
                site.pinned = before
                self._install(name, Chain(site.chain.entries, site.chain.outermost or not is_plain_method(base, name)))


def _table_of(obj: object) -> Table | None:
    cls: Any = type(obj)
    return cls.__hooks__ if isinstance(cls, StandIn) else None


def chains_of(obj: object) -> dict[str, Chain]:
    """Return the object's hooks by method name."""
    with lock:
        table = _table_of(obj)
        return {} if table is None else table.chains()


def set_chains(obj: object, chains: Mapping[str, Chain], base: type | None = None) -> None:
    """Give the object exactly these hooks, and if asked another class. With no hooks it has its real class again."""
    with lock:
        table = _table_of(obj)
        owned = table if table is not None and table.owns(obj) else None
        gone = [name for name in chains_of(obj) if name not in chains]
        base = base or real_class(type(obj))
        if not chains:
            if type(obj) is not base:
                set_class(obj, base)
        elif owned is not None and real_class(owned.cls) is base:
            for name in gone:
                owned.drop(name)
            for name, chain in chains.items():
                owned.put(name, chain)
        else:
            _move_to_new_table(obj, base, chains)
        if owned is not None and type(obj) is not owned.cls:
            owned.close()
        for name in gone:
            drop_leftover(obj, name)


def _move_to_new_table(obj: object, base: type, chains: Mapping[str, Chain]) -> None:
    table = Table(obj, base)
    for name, chain in chains.items():
        table.put(name, chain)
    set_class(obj, table.cls)


def edit_chain(obj: object, name: str, edit: Callable[[Chain], Chain]) -> None:
    """Replace the hooks of one method by ``edit(hooks)``."""
    with lock:
        chains = chains_of(obj)
        chains[name] = edit(chains.get(name, NO_HOOKS))
        set_chains(obj, {name: chain for name, chain in chains.items() if chain.entries})


def needs_descriptor(obj: object, base: type, name: str) -> bool:
    """Tell whether a function on the class would miss or garble calls of this method."""
    return is_overridden(obj, name) or not is_plain_method(base, name)


def _change_class(obj: object, cls: Any) -> None:
    """Handle ``obj.__class__ = cls``, as parametrize, FSDP and lazy modules do: the hooks move along."""
    if not isinstance(cls, type):
        raise TypeError(f"__class__ must be set to a class, not {type(cls).__name__!r} object")
    with lock:
        old, new = real_class(type(obj)), real_class(cls)
        chains = {
            name: Chain(chain.entries, chain.outermost or needs_descriptor(obj, new, name))
            for name, chain in chains_of(obj).items()
            if class_attribute(new, name) is not MISSING or class_attribute(old, name) is MISSING
        }
        set_chains(obj, chains, new)
