"""The hooks of one object, which its `Table` holds. Every change to an object's hooks or class goes through here.

A *site* is one hooked method, and a *chain* is a snapshot of its hooks. A *stand-in* is the subclass of an object's
real class that is its type while it is hooked. An *override* is a callable in the instance's ``__dict__`` that hides a
method. docs/internals/frontend-hooks.md has a glossary.
"""

import contextlib
import copy
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

from . import _torch
from ._chain import Chain, Entry, HookList, is_async
from ._lock import lock
from ._lookup import MISSING, class_attribute, is_overridden, is_plain_method, own_attributes
from ._overrides import bypasses_hooks
from ._site import Site, Style
from ._stand_in import StandIn, real_class, set_class
from ._wrapper_set import WrapperSet
from ._wrappers import is_wrapped_in_dict, unwrap_in_dict, wrap_in_dict

CopyMethods = Callable[[type], dict[str, object]]
"""The type of `_copying.copy_methods`, which returns the methods by which a stand-in carries hooks to copies.

Those methods call this module, so the function is passed in, not imported.
"""

clock = itertools.count()
"""Numbers the tables in the order in which they are made, so that unpickling can tell a new table from an old one."""

# For ``a + b``, Python tries ``b.__radd__`` first if b's class is a subclass of a's that overrides the method. A
# descriptor does not count as an override, because on the class it gives the real class's own function.
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
_REFLECTED_OPERATORS = frozenset(f"__r{name}__" for name in _OPERATORS.split())


_COMPARED_HOOKS = 8  # a limit, so that adding a hook takes no longer when there are many
_shared_stand_ins: weakref.WeakValueDictionary[object, type] = weakref.WeakValueDictionary()


class Table:
    """The sites of one object, which is the table's *owner*. The two subclasses differ in where the table is kept."""

    def __init__(self, obj: object, base: type, copy_methods: CopyMethods) -> None:
        self.base = base
        self.copy_methods = copy_methods
        self.sites: dict[str, Site] = {}
        self.born = next(clock)
        self._owner_id = id(obj)
        self._is_module = _torch.is_module(base)

    def attach(self, obj: object) -> None:
        """Give the owner the stand-in that runs this table's hooks. Call this after every change to the sites."""
        raise NotImplementedError

    def _new_site(self, name: str, slot: str, style: Style, hooks: HookList) -> Site:
        raise NotImplementedError

    def _retire(self, site: Site) -> None:
        raise NotImplementedError

    def chains(self) -> dict[str, Chain]:
        """Return the hooks by method name."""
        with lock:
            return {name: site.hooks.snapshot() for name, site in list(self.sites.items())}

    def owns(self, obj: object) -> bool:
        """Tell whether this is the owner. A copy that was made by hand can reach the table too."""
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
            self._install(obj, name, slot, style, hooks)
        else:
            site.hooks = hooks
            site.hooks_changed()

    def drop(self, name: str) -> None:
        """Remove a method's site."""
        self._retire(self.sites.pop(name))

    def close(self) -> None:
        """Let go of every hook, because the owner has died or has another class now."""
        self._owner_id = 0
        for name in list(self.sites):
            self.drop(name)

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

    def _install(self, obj: object, name: str, slot: str, style: Style, hooks: HookList) -> None:
        # Put the new wrapper in place before retiring the old one, since other threads may be calling the method.
        old = self.sites.get(name)
        site = self._new_site(name, slot, style, hooks)
        if style == "in_dict":
            wrap_in_dict(obj, site)
        elif old is not None and old.style == "in_dict":
            unwrap_in_dict(obj, name)
        if old is not None:
            self._retire(old)


class PrivateTable(Table):
    """A table that is kept on a stand-in that only its owner uses. Any object can have this kind."""

    def __init__(self, obj: object, base: type, copy_methods: CopyMethods) -> None:
        super().__init__(obj, base, copy_methods)
        self._wrappers = _new_stand_in(base, copy_methods, self)
        self.sites = self._wrappers.sites
        # Only the cycle collector frees a class. So that hooks do not wait for it, drop them when the owner dies.
        exiting = sys.is_finalizing  # taken now, because at exit this module's globals may be gone
        self._owner: weakref.ref[object] | None = None
        with contextlib.suppress(TypeError):
            self._owner = weakref.ref(obj, lambda _: None if exiting() else _torch.call_without_dynamo(self.close))

    def attach(self, obj: object) -> None:
        if type(obj) is not self._wrappers.cls:
            set_class(obj, self._wrappers.cls)

    def close(self) -> None:
        self._owner = None
        super().close()

    def _new_site(self, name: str, slot: str, style: Style, hooks: HookList) -> Site:
        return self._wrappers.install(name, slot, style, hooks)

    def _retire(self, site: Site) -> None:
        self._wrappers.retire(site)


class ModuleTable(Table):
    """A table that is kept inside a torch module, so that modules with similar hooks can share one stand-in.

    torch.compile reuses a graph only for modules of the very same type. With a stand-in each, the identical blocks of a
    model would be compiled one by one, until the compiler gave up.
    """

    def attach(self, obj: object) -> None:
        stored = _torch.stored_table(obj)
        if stored is not self:
            _torch.store_table(obj, self, separate=stored is not None and not _may_replace(obj, stored))
        if type(obj) is not (cls := self._stand_in()):
            set_class(obj, cls)

    def _stand_in(self) -> type:
        # The stand-in keeps its base alive, so that id is not reused while the entry exists.
        key = id(self.base), frozenset(map(_likeness, self.sites.values()))
        cls = _shared_stand_ins.get(key)
        if cls is None:
            wrappers = _new_stand_in(self.base, self.copy_methods, None)
            for site in self.sites.values():
                wrappers.install(site.name, site.slot, site.style, HookList())
            cls = _shared_stand_ins[key] = wrappers.cls
        return cls

    def _new_site(self, name: str, slot: str, style: Style, hooks: HookList) -> Site:
        site = self.sites[name] = Site(None, self.base, name, slot, style, hooks)
        return site

    def _retire(self, site: Site) -> None:
        site.retire()

    def __reduce__(self) -> tuple[Any, ...]:
        """Make the table unpickle as None.

        The module's state contains this table, but `_copying` stores the hooks apart from that.
        """
        return operator.getitem, ((None,), 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleTable | None":
        """Return a table without an owner, for code that copies a module by copying its ``__dict__``."""
        clone = ModuleTable(None, self.base, self.copy_methods)
        for site in list(self.sites.values()):
            chain = site.chain()
            if entries := copy.deepcopy([entry for entry in chain.entries if entry.copied], memo):
                clone._new_site(site.name, site.slot, site.style, HookList(Chain(entries, chain.outermost)))
        return clone if clone.sites else None


def _likeness(site: Site) -> Hashable:
    """Return what must be equal in the sites of two modules for them to share a stand-in."""
    method = class_attribute(site.base, site.slot)  # whose signature the wrapper copies
    hooks = tuple(_torch.graph_key(entry.hook) for entry in itertools.islice(site.hooks, _COMPARED_HOOKS))
    return site.name, site.slot, site.style, id(method), hooks


def _may_replace(obj: object, stored: Table) -> bool:
    """Tell whether the table that a module holds is its own or has no owner, and so may be replaced."""
    return stored.owns(obj) or stored.owns(None)


def _new_stand_in(base: type, copy_methods: CopyMethods, table: Table | None) -> WrapperSet:
    attributes = copy_methods(base)
    if _torch.is_module(base):
        attributes.update(_torch.class_attributes(base), __class__=property(lambda self: type(self), _change_class))
        return WrapperSet(base, attributes, (_Watcher,), table)
    if class_attribute(base, "__class__") is vars(object)["__class__"]:
        attributes["__class__"] = property(lambda self: type(self).__base__, _change_class)
    return WrapperSet(base, attributes, (), table)


class _Watcher:
    """The second base of a torch module's stand-in. It notices when a patch is assigned over a hooked method.

    As the last class before ``object``, it is reached through ``Module.__setattr__``. The stand-in must not override
    that method itself: some releases of torch.compile then read a buffer's old value after ``self.buffer = new``
    (upstream:dynamo-setattr-override).
    """

    __slots__ = ()

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("__dict__", _torch.STORE):
            _replace_store(self, name, value)
            return
        object.__setattr__(self, name, value)
        if _has_site(type(self), name):
            _follow_assignment(self, table_of(self))

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        if _has_site(type(self), name):
            _follow_assignment(self, table_of(self))


@_torch.constant_while_tracing  # torch.compile on 2.3 cannot trace this, and a compiled forward may assign attributes
def _has_site(cls: Any, name: str) -> bool:
    return isinstance(cls, StandIn) and name in cls.__frontend_hooks__.sites


def _replace_store(obj: object, name: str, value: object) -> None:
    """Assign an attribute that may contain the module's table.

    A module that has hooks keeps them. A module without hooks takes over those in `value`, which is how DataParallel's
    replicas get theirs: it makes an empty module and assigns it a copy of the original's ``__dict__``.
    """
    with lock:
        before = table_of(obj)
        object.__setattr__(obj, name, value)
        _follow_assignment(obj, before or table_of(obj))


def _follow_assignment(obj: object, table: Table | None) -> None:
    """Give the object the hooks of `table`, moving them outside any new override that would never call them."""
    with lock:
        if table is not None:
            chains = {
                name: Chain(chain.entries, chain.outermost or bypasses_hooks(obj, name))
                for name, chain in table.chains().items()
            }
            set_chains(obj, chains, table.copy_methods, private=isinstance(table, PrivateTable))


def table_of(obj: object) -> Table | None:
    """Return the table whose hooks the object runs, if there is one."""
    cls: Any = type(obj)
    if not isinstance(cls, StandIn):
        return None
    return cls.__frontend_hooks__.table or _torch.stored_table(obj)  # type: ignore[no-any-return]


def chains_of(obj: object) -> dict[str, Chain]:
    """Return the object's hooks by method name."""
    with lock:
        table = table_of(obj)
        return {} if table is None else table.chains()


def set_chains(
    obj: object, chains: Mapping[str, Chain], copy_methods: CopyMethods, base: type | None = None, private: bool = False
) -> None:
    """Give the object exactly these hooks. With no hooks it has no stand-in.

    Args:
        base: A new real class for the object.
        private: Give it a stand-in of its own, even if it is a module that could share one.
    """
    with lock:
        old = table_of(obj)
        owned = old if old is not None and old.owns(obj) else None
        # This keeps the old hooks alive until the work is done. Freeing one may run a finalizer that changes hooks.
        before = chains_of(obj)
        base = base or real_class(type(obj))
        kind = ModuleTable if not private and _torch.can_store_table(obj, base, chains) else PrivateTable
        new: Table | None = None
        if chains:
            new = owned if type(owned) is kind and owned.base is base else kind(obj, base, copy_methods)
            new.apply(obj, chains)
            new.attach(obj)
        elif type(obj) is not base:
            set_class(obj, base)
        if isinstance(old, ModuleTable) and not isinstance(new, ModuleTable) and _may_replace(obj, old):
            _torch.discard_table(obj)
        if owned is not None and owned is not new:
            owned.close()
        for name in before.keys() - chains.keys():
            unwrap_in_dict(obj, name)
        _torch.note_change(obj)


def add_entry(obj: object, name: str, entry: Entry, prepend: bool, copy_methods: CopyMethods) -> None:
    """Add one hook, in a time that does not grow with the number of hooks that the object has."""
    with lock:
        table = table_of(obj)
        outermost = _needs_outermost(obj, real_class(type(obj)), name)
        if table is not None and table.owns(obj) and (name in table.sites or not _affects_other_methods(name)):
            hooks = table.sites[name].hooks if name in table.sites else HookList()
            hooks.add(entry, prepend, outermost)
            table.put(obj, name, hooks, table.sites.keys())
            table.attach(obj)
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
            table.attach(obj)
        elif table.owns(obj) and len(table.sites) > 1 and not _affects_other_methods(name):
            table.drop(name)
            table.attach(obj)
            unwrap_in_dict(obj, name)
        else:
            hooks = HookList(hooks.snapshot())
            hooks.remove(entry)
            chains = chains_of(obj) | {name: hooks.snapshot()}
            set_chains(obj, {name: chain for name, chain in chains.items() if chain.entries}, table.copy_methods)
        _torch.note_change(obj)


def _affects_other_methods(name: str) -> bool:
    """Tell whether this method's first or last hook can change how the object's other methods are wrapped.

    A hook on ``_call_impl`` moves the wrapper of ``__call__``. One on ``__getattribute__`` needs a private stand-in.
    """
    return name in (_torch.CALL_IMPL, "__getattribute__")


def _needs_outermost(obj: object, base: type, name: str) -> bool:
    """Tell whether a plain function on the class would miss calls of this method, or pass it wrong arguments."""
    return is_overridden(obj, name) or not is_plain_method(base, name)


def _change_class(obj: object, cls: Any) -> None:
    """Handle ``obj.__class__ = cls``, as parametrize, FSDP and lazy modules do: the hooks move along."""
    if not isinstance(cls, type):
        raise TypeError(f"__class__ must be set to a class, not {type(cls).__name__!r} object")
    with lock:
        table = table_of(obj)
        if table is None:  # for example because another thread has just removed the last hook
            set_class(obj, real_class(cls))
            return
        old, new = real_class(type(obj)), real_class(cls)
        chains = {
            name: Chain(chain.entries, chain.outermost or _needs_outermost(obj, new, name))
            for name, chain in table.chains().items()
            if class_attribute(new, name) is not MISSING or class_attribute(old, name) is MISSING
        }
        set_chains(obj, chains, table.copy_methods, new)
