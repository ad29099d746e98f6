"""The hooks of one object. Its `Table` lives on its stand-in class, and every change to hooks goes through here."""

import contextlib
import itertools
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from . import _torch
from ._chain import Chain, Entry, HookList, is_async
from ._lock import lock
from ._lookup import MISSING, class_attribute, is_overridden, is_plain_method, own_attributes
from ._overrides import bypasses_hooks
from ._site import Site, Style
from ._stand_in import StandIn, frozen_guards, make_stand_in, real_class, remove_attribute, set_attribute, set_class
from ._wrappers import is_wrapped_in_dict, make_wrapper, unwrap_in_dict, wrap_in_dict

CopyMethods = Callable[[type], dict[str, object]]
"""Gives the methods by which a stand-in for a class carries hooks to copies. Those methods call this module, so they
are passed in, not imported."""

clock = itertools.count()
"""Numbers the tables in the order in which they are made."""

# For ``a + b``, Python tries ``b.__radd__`` first if b's class is a subclass of a's that overrides the method. A
# descriptor does not count as an override, because on the class it gives the real class's own function.
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
_REFLECTED_OPERATORS = frozenset(f"__r{name}__" for name in _OPERATORS.split())


class Table:
    """The sites of one object, which is the table's *owner*, and the stand-in class that holds their wrappers."""

    def __init__(self, obj: object, base: type, copy_methods: CopyMethods) -> None:
        self.base = base
        self.copy_methods = copy_methods
        self.sites: dict[str, Site] = {}
        self.born = next(clock)
        self._owner_id = id(obj)
        self._owner: weakref.ref[object] | None = None
        self._is_module = _torch.is_module(base)
        self._guards = frozen_guards(base)
        attributes = {"__frontend_hooks__": self, **self._guards, **copy_methods(base)}
        if self._is_module:
            attributes.update(_torch.class_attributes(base), __class__=property(lambda self: type(self), _change_class))
        elif class_attribute(base, "__class__") is vars(object)["__class__"]:
            attributes["__class__"] = property(lambda self: type(self).__base__, _change_class)
        self.cls = make_stand_in(base, attributes, (_Watcher,) if self._is_module else ())
        # Only the cycle collector frees a class. So that hooks do not wait for it, drop them when the owner dies.
        exiting = sys.is_finalizing  # taken now, because at exit this module's globals may be gone
        with contextlib.suppress(TypeError):
            self._owner = weakref.ref(obj, lambda _: None if exiting() else _torch.call_without_dynamo(self.close))

    def chains(self) -> dict[str, Chain]:
        """Return the hooks by method name."""
        with lock:
            return {name: site.hooks.snapshot() for name, site in list(self.sites.items())}

    def owns(self, obj: object) -> bool:
        """Tell whether this is the owner. An object made by ``object.__new__(type(owner))`` only shares its class."""
        return id(obj) == self._owner_id

    def apply(self, obj: object, chains: Mapping[str, Chain]) -> None:
        """Replace all the hooks, and keep those wrappers that are still right."""
        for name in self.sites.keys() - chains.keys():
            self.drop(name)
        for name, chain in chains.items():
            self.put(obj, name, HookList(chain), chains.keys())

    def put(self, obj: object, name: str, hooks: HookList, hooked_names: Collection[str]) -> None:
        """Make calls of one method run these hooks. `hooked_names` are all the object's hooked methods."""
        slot, style = self._place(obj, name, hooks.outermost, hooked_names)
        site = self.sites.get(name)
        moves = site is None or (site.slot, site.style) != (slot, style)
        if site is None or moves or (style == "in_dict" and not is_wrapped_in_dict(obj, site)):
            self._install(obj, Site(self.cls, self.base, name, slot, style, hooks))
        else:
            site.hooks = hooks
            site.hooks_changed()

    def drop(self, name: str) -> None:
        """Remove a method's site, and its wrapper on the class."""
        self._retire(self.sites.pop(name))

    def close(self) -> None:
        """Let go of every hook, because the owner has died or has another class now."""
        self._owner_id, self._owner = 0, None
        for name in list(self.sites):
            self.drop(name)

    def wrappers(self) -> dict[str, object]:
        """Return the attributes with which another class would run these same hooks."""
        wrappers = {site.slot: site.wrapper for site in self.sites.values() if site.wrapper is not None}
        return {"__frontend_hooks__": self, **wrappers}

    @contextlib.contextmanager
    def class_patched(self, slot: str) -> Iterator[None]:
        """Wrap a patch of the real class that is made through ``type(obj)``.

        Such a patch has read our wrapper as the original method, and may call it. So that wrapper is pinned to the
        method from before the patch, and a new one runs the hooks around the patch.
        """
        with lock:
            before = class_attribute(self.base, slot)
            yield
            for site in list(self.sites.values()):
                if site.slot == slot and site.style == "function" and hasattr(self.base, slot):
                    site.pinned = before
                    self._install(None, Site(self.cls, self.base, site.name, slot, "function", site.hooks))

    def _place(self, obj: object, name: str, outermost: bool, hooked_names: Collection[str]) -> tuple[str, Style]:
        """Choose the attribute to wrap and the kind of wrapper."""
        if name in _REFLECTED_OPERATORS:
            return name, "descriptor"
        if not outermost:
            redirect = name == "__call__" and self._is_module and _torch.CALL_IMPL not in hooked_names
            return _torch.CALL_IMPL if redirect and _torch.can_hook_call_impl(obj, self.base) else name, "function"
        if not self._is_module or is_async(own_attributes(obj).get(name)):
            return name, "descriptor"
        return name, "in_dict" if is_overridden(obj, name) or is_plain_method(self.base, name) else "descriptor"

    def _install(self, obj: object, site: Site) -> None:
        # Put the new wrapper in place before retiring the old one, since other threads may be calling the method.
        site.wrapper = make_wrapper(site)
        old, self.sites[site.name] = self.sites.get(site.name), site
        if site.wrapper is not None:
            set_attribute(self.cls, site.slot, site.wrapper)
        if site.style == "in_dict":
            wrap_in_dict(obj, site)
        elif old is not None and old.style == "in_dict":
            unwrap_in_dict(obj, site.name)
        if old is not None:
            self._retire(old)

    def _retire(self, site: Site) -> None:
        site.retire()
        if vars(self.cls).get(site.slot, MISSING) is not site.wrapper:
            return
        if site.slot in self._guards:
            set_attribute(self.cls, site.slot, self._guards[site.slot])
        else:
            remove_attribute(self.cls, site.slot)


class _Watcher:
    """The second base of a torch module's stand-in. It notices when a patch is assigned over a hooked method.

    As the last class before ``object``, it is reached through ``Module.__setattr__``. The stand-in must not override
    that method itself: some releases of torch.compile then read a buffer's old value after ``self.buffer = new``
    (upstream:dynamo-setattr-override).
    """

    __slots__ = ()

    def __setattr__(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
        # DataParallel assigns a replica's whole __dict__, which brings along the wrappers of the original.
        if name == "__dict__" or _has_site(type(self), name):
            _follow_assignment(self)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        if _has_site(type(self), name):
            _follow_assignment(self)


@_torch.constant_while_tracing  # torch.compile on 2.3 cannot trace this, and a compiled forward may assign attributes
def _has_site(cls: Any, name: str) -> bool:
    return isinstance(cls, StandIn) and name in cls.__frontend_hooks__.sites


def _follow_assignment(obj: object) -> None:
    with lock:
        if (table := table_of(obj)) is not None:
            chains = {
                name: Chain(chain.entries, chain.outermost or bypasses_hooks(obj, name))
                for name, chain in table.chains().items()
            }
            set_chains(obj, chains, table.copy_methods)


def table_of(obj: object) -> Table | None:
    """Return the table of the object's stand-in class, if it has one."""
    cls: Any = type(obj)
    return cls.__frontend_hooks__ if isinstance(cls, StandIn) else None


def chains_of(obj: object) -> dict[str, Chain]:
    """Return the object's hooks by method name."""
    with lock:
        table = table_of(obj)
        return {} if table is None else table.chains()


def set_chains(obj: object, chains: Mapping[str, Chain], copy_methods: CopyMethods, base: type | None = None) -> None:
    """Give the object exactly these hooks and, with `base`, another real class. With no hooks it has no stand-in."""
    with lock:
        table = table_of(obj)
        owned = table if table is not None and table.owns(obj) else None
        # This keeps the old hooks alive until the work is done. Freeing one may run a finalizer that changes hooks.
        before = chains_of(obj)
        base = base or real_class(type(obj))
        if not chains:
            if type(obj) is not base:
                set_class(obj, base)
        elif owned is not None and owned.base is base:
            owned.apply(obj, chains)
        else:
            table = Table(obj, base, copy_methods)
            table.apply(obj, chains)
            set_class(obj, table.cls)
        if owned is not None and type(obj) is not owned.cls:
            owned.close()
        for name in before.keys() - chains.keys():
            unwrap_in_dict(obj, name)
        _torch.note_change(obj)


def add_entry(obj: object, name: str, entry: Entry, prepend: bool, copy_methods: CopyMethods) -> None:
    """Add one hook, in a time that does not grow with the number of hooks that the object has."""
    with lock:
        table = table_of(obj)
        outermost = _needs_outermost(obj, real_class(type(obj)), name)
        if table is not None and table.owns(obj) and (name in table.sites or not _moves_other_wrappers(name)):
            hooks = table.sites[name].hooks if name in table.sites else HookList()
            hooks.add(entry, prepend, outermost)
            table.put(obj, name, hooks, table.sites.keys())
            _torch.note_change(obj)
        else:
            chains = chains_of(obj)
            hooks = HookList(chains.get(name))
            hooks.add(entry, prepend, outermost)
            set_chains(obj, chains | {name: hooks.snapshot()}, copy_methods)


def remove_entry(obj: object, name: str, entry: Entry) -> None:
    """Remove one hook if the object has it, in a time that does not grow with the number of its hooks."""
    with lock:
        table = table_of(obj)
        if table is None or name not in table.sites or entry not in (hooks := table.sites[name].hooks):
            return
        if table.owns(obj) and len(hooks) > 1:
            hooks.remove(entry)
            table.put(obj, name, hooks, table.sites.keys())
        elif table.owns(obj) and len(table.sites) > 1 and not _moves_other_wrappers(name):
            table.drop(name)
            unwrap_in_dict(obj, name)
        else:
            hooks = HookList(hooks.snapshot())
            hooks.remove(entry)
            chains = chains_of(obj) | {name: hooks.snapshot()}
            set_chains(obj, {name: chain for name, chain in chains.items() if chain.entries}, table.copy_methods)
        _torch.note_change(obj)


def _moves_other_wrappers(name: str) -> bool:
    """Tell whether this method's first or last hook can change the place of another's wrapper: that of __call__."""
    return name == _torch.CALL_IMPL


def _needs_outermost(obj: object, base: type, name: str) -> bool:
    """Tell whether a plain function on the class would miss calls of this method, or pass it wrong arguments."""
    return is_overridden(obj, name) or not is_plain_method(base, name)


def _change_class(obj: object, cls: Any) -> None:
    """Handle ``obj.__class__ = cls``, as parametrize, FSDP and lazy modules do: the hooks move along."""
    if not isinstance(cls, type):
        raise TypeError(f"__class__ must be set to a class, not {type(cls).__name__!r} object")
    with lock:
        table = table_of(obj)
        if table is None:  # another thread has just removed the last hook
            set_class(obj, real_class(cls))
            return
        old, new = real_class(type(obj)), real_class(cls)
        chains = {
            name: Chain(chain.entries, chain.outermost or _needs_outermost(obj, new, name))
            for name, chain in table.chains().items()
            if class_attribute(new, name) is not MISSING or class_attribute(old, name) is MISSING
        }
        set_chains(obj, chains, table.copy_methods, new)
