"""The hooks of one object: kept on its stand-in class, and changed only here."""

import contextlib
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _copying, _torch
from ._chain import NO_HOOKS, Chain, is_async
from ._lock import lock
from ._lookup import MISSING, class_attribute, is_overridden, is_plain_method, own_attributes
from ._stand_in import StandIn, frozen_guards, make_stand_in, real_class, remove_attribute, set_attribute, set_class
from ._wrappers import Site, Style, is_wrapped_in_dict, unwrap_in_dict, wrap_in_dict

_WATCHED = ("__setattr__", "__delattr__")

clock = itertools.count()


class Table:
    """The hooked methods of one object."""

    def __init__(self, obj: object, base: type) -> None:
        self.base = base
        self.sites: dict[str, Site] = {}
        self._owner_id = id(obj)
        self._owner: weakref.ref[object] | None = None
        self.born = next(clock)
        self._watching = False
        self._is_module = _torch.is_module(base)
        self._guards = frozen_guards(base)
        attributes = {"__frontend_hooks__": self, **self._guards, **_copying.protocol_for(base)}
        if self._is_module:
            attributes.update(_torch.class_attributes(base), __class__=property(lambda self: type(self), _change_class))
        elif class_attribute(base, "__class__") is vars(object)["__class__"]:
            attributes["__class__"] = property(lambda self: type(self).__base__, _change_class)
        self.cls = make_stand_in(base, attributes)
        # A class is only ever freed by the cycle collector. The hooks, and what they hold, should not wait for that.
        exiting = sys.is_finalizing  # by then this module's globals may be gone
        with contextlib.suppress(TypeError):
            self._owner = weakref.ref(obj, lambda _: None if exiting() else self.close())

    def chains(self) -> dict[str, Chain]:
        """Return the hooks by method name."""
        with lock:
            return {name: site.chain for name, site in list(self.sites.items())}

    def owns(self, obj: object) -> bool:
        """Tell the object that this table was made for from others made by ``object.__new__(type(obj))``."""
        return id(obj) == self._owner_id

    def apply(self, obj: object, chains: Mapping[str, Chain]) -> None:
        """Bring the wrappers in line with these hooks, leaving alone those that are right."""
        for name in self.sites.keys() - chains.keys():
            self._drop(name)
        for name, chain in chains.items():
            slot, style = self._place(obj, name, chains)
            site = self.sites.get(name)
            if site is None or (site.slot, site.style) != (slot, style):
                self._install(obj, name, slot, style, chain)
            elif style == "in_dict" and not is_wrapped_in_dict(obj, site):
                self._install(obj, name, slot, style, chain)  # the old site is left to pass calls on
            else:
                site.update(chain)
        outermost = any(chain.outermost for chain in chains.values())
        self._watch(self._is_module and outermost and chains.keys().isdisjoint(_WATCHED))

    def close(self) -> None:
        """Let go of every hook, since the object has died or has another class now."""
        self._owner_id, self._owner = 0, None
        for name in list(self.sites):
            self._drop(name)

    def wrappers(self) -> dict[str, object]:
        """Return the attributes with which another class would run these same hooks."""
        wrappers = {site.slot: site.wrapper for site in self.sites.values() if site.wrapper is not None}
        return {"__frontend_hooks__": self, **wrappers}

    @contextlib.contextmanager
    def class_patched(self, slot: str) -> Iterator[None]:
        """Keep a method's hooks outside a patch made through ``type(obj)``, which may call our wrapper."""
        with lock:
            before = class_attribute(self.base, slot)
            yield
            for site in list(self.sites.values()):
                if site.slot == slot and site.style == "function" and hasattr(self.base, slot):
                    site.pinned = before
                    self._install(None, site.name, slot, "function", site.chain)

    def _place(self, obj: object, name: str, chains: Mapping[str, Chain]) -> tuple[str, Style]:
        if not chains[name].outermost:
            redirect = name == "__call__" and self._is_module and _torch.CALL_IMPL not in chains
            return _torch.CALL_IMPL if redirect and _torch.can_hook_call_impl(obj, self.base) else name, "function"
        if not self._is_module or not chains.keys().isdisjoint(_WATCHED) or is_async(own_attributes(obj).get(name)):
            return name, "descriptor"
        return name, "in_dict" if is_overridden(obj, name) or is_plain_method(self.base, name) else "descriptor"

    def _install(self, obj: object, name: str, slot: str, style: Style, chain: Chain) -> None:
        # The new wrapper is complete before the old one stands down, since other threads may be calling.
        old, site = self.sites.get(name), Site(self.cls, self.base, name, slot, style)
        site.update(chain)
        self.sites[name] = site
        if site.wrapper is not None:
            set_attribute(self.cls, slot, site.wrapper)
        if style == "in_dict":
            wrap_in_dict(obj, site)
        elif old is not None and old.style == "in_dict":
            unwrap_in_dict(obj, name)
        if old is not None:
            self._retire(old)

    def _drop(self, name: str) -> None:
        self._retire(self.sites.pop(name))

    def _retire(self, site: Site) -> None:
        site.retire()
        if vars(self.cls).get(site.slot, MISSING) is not site.wrapper:
            return
        if site.slot in self._guards:
            set_attribute(self.cls, site.slot, self._guards[site.slot])
        else:
            remove_attribute(self.cls, site.slot)

    def _watch(self, wanted: bool) -> None:
        """While a wrapper belongs in the instance's ``__dict__``, put it back around whatever is assigned there."""
        if wanted != self._watching:
            self._watching = wanted
            for name in _WATCHED:
                if wanted:
                    set_attribute(self.cls, name, _watcher(self, name))
                elif name not in self.sites:
                    remove_attribute(self.cls, name)


def _watcher(table: Table, method: str) -> Callable[..., None]:
    base = table.base

    def watch(self: object, name: str, /, *value: object) -> None:
        getattr(base, method)(self, name, *value)
        if name in table.sites or name == "__dict__":  # a DataParallel replica gets the original's wrappers that way
            with lock:
                set_chains(self, chains_of(self))

    return watch


def table_of(obj: object) -> Table | None:
    cls: Any = type(obj)
    return cls.__frontend_hooks__ if isinstance(cls, StandIn) else None


def chains_of(obj: object) -> dict[str, Chain]:
    """Return the object's hooks by method name."""
    with lock:
        table = table_of(obj)
        return {} if table is None else table.chains()


def set_chains(obj: object, chains: Mapping[str, Chain], base: type | None = None) -> None:
    """Give the object exactly these hooks, and if asked another class. With no hooks it has its real class again."""
    with lock:
        table = table_of(obj)
        owned = table if table is not None and table.owns(obj) else None
        # Held to the end: freeing a hook may run a finalizer that changes hooks, which must find the work done.
        before = chains_of(obj)
        base = base or real_class(type(obj))
        if not chains:
            if type(obj) is not base:
                set_class(obj, base)
        elif owned is not None and owned.base is base:
            owned.apply(obj, chains)
        else:
            table = Table(obj, base)
            table.apply(obj, chains)
            set_class(obj, table.cls)
        if owned is not None and type(obj) is not owned.cls:
            owned.close()
        for name in before.keys() - chains.keys():
            unwrap_in_dict(obj, name)
        if _torch.is_module(base):
            _torch.note_change(obj)


def edit_chain(obj: object, name: str, edit: Callable[[Chain], Chain]) -> None:
    """Replace the hooks of one method by ``edit(hooks)``."""
    with lock:
        chains = chains_of(obj)
        chains[name] = edit(chains.get(name, NO_HOOKS))
        set_chains(obj, {name: chain for name, chain in chains.items() if chain.entries})


def needs_outermost(obj: object, base: type, name: str) -> bool:
    """Tell whether a function on the class would miss or garble calls of this method."""
    return is_overridden(obj, name) or not is_plain_method(base, name)


def _change_class(obj: object, cls: Any) -> None:
    """Handle ``obj.__class__ = cls``, as parametrize, FSDP and lazy modules do: the hooks move along."""
    if not isinstance(cls, type):
        raise TypeError(f"__class__ must be set to a class, not {type(cls).__name__!r} object")
    with lock:
        old, new = real_class(type(obj)), real_class(cls)
        chains = {
            name: Chain(chain.entries, chain.outermost or needs_outermost(obj, new, name))
            for name, chain in chains_of(obj).items()
            if class_attribute(new, name) is not MISSING or class_attribute(old, name) is MISSING
        }
        set_chains(obj, chains, new)
