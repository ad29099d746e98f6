"""`Table`, which holds all hooks of one object. Every change to an object's hooks or class goes through this module.

A `Site` is the record for one hooked method, and a `Chain` is an immutable snapshot of that method's hooks. While an
object has hooks, its type is a generated subclass of its original class, called a *stand-in*. An *override* is a
callable in the instance's ``__dict__`` that hides a method. docs/internals/frontend-hooks.md has a glossary.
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
"""The type of `_copying.copy_methods`, which returns the methods that give an object's hooks to its copies.

That function is passed in as an argument, because importing `_copying` here would be a circular import.
"""

clock = itertools.count()
"""Numbers each `Table` as it is created. Unpickling uses the number to tell whether an object had hooks before."""

# Hooks on reflected operators such as __radd__ need care. For ``a + b``, Python tries ``b.__radd__`` first if b's class
# is a subclass of a's and overrides that method. A wrapper function on our generated subclass would count as such an
# override, and change the result. So these methods get a descriptor, which returns the original function when it is
# read from the class.
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
_REFLECTED_OPERATORS = frozenset(f"__r{name}__" for name in _OPERATORS.split())


# To decide whether two modules can share a generated subclass, only this many hooks per method are compared. The limit
# keeps adding a hook a constant-time operation.
_COMPARED_HOOKS = 8
_shared_stand_ins: weakref.WeakValueDictionary[object, type] = weakref.WeakValueDictionary()


class Table:
    """All hooked methods of one object, which is called the table's *owner*. `sites` has a record for each method.

    The subclasses `PrivateTable` and `ModuleTable` differ in where the table is stored.
    """

    def __init__(self, obj: object, base: type, copy_methods: CopyMethods) -> None:
        self.base = base
        self.copy_methods = copy_methods
        self.sites: dict[str, Site] = {}
        self.born = next(clock)
        self._owner_id = id(obj)
        self._is_module = _torch.is_module(base)

    def attach(self, obj: object) -> None:
        """Set the type of `obj` to the generated subclass that runs this table's hooks.

        Call this after every change.
        """
        raise NotImplementedError

    def _new_site(self, name: str, slot: str, style: Style, hooks: HookList) -> Site:
        raise NotImplementedError

    def _retire(self, site: Site) -> None:
        raise NotImplementedError

    def chains(self) -> dict[str, Chain]:
        """Return a snapshot of the hooks of each hooked method, by the method's name."""
        with lock:
            return {name: site.hooks.snapshot() for name, site in list(self.sites.items())}

    def owns(self, obj: object) -> bool:
        """Return whether this table was made for `obj`. A clone made without `copy` may share the original's table."""
        return id(obj) == self._owner_id

    def apply(self, obj: object, chains: Mapping[str, Chain]) -> None:
        """Replace all hooks of `obj` with `chains`. Existing method wrappers are reused where possible."""
        for name in self.sites.keys() - chains.keys():
            self.drop(name)
        for name, chain in chains.items():
            self.put(obj, name, HookList(chain), chains.keys())

    def put(self, obj: object, name: str, hooks: HookList, hooked_names: Collection[str]) -> None:
        """Make calls of the method `name` run `hooks`. `hooked_names` are the names of all hooked methods of `obj`."""
        slot, style = self._place(obj, name, hooks.outermost, hooked_names)
        site = self.sites.get(name)
        moves = site is None or (site.slot, site.style) != (slot, style)
        if site is None or moves or (style == "in_dict" and not is_wrapped_in_dict(obj, site)):
            self._install(obj, name, slot, style, hooks)
        else:
            site.hooks = hooks
            site.hooks_changed()

    def drop(self, name: str) -> None:
        """Remove all hooks of the method `name`."""
        self._retire(self.sites.pop(name))

    def close(self) -> None:
        """Drop all hooks. Call this when the hooked object has been freed, or no longer uses this table."""
        self._owner_id = 0
        for name in list(self.sites):
            self.drop(name)

    def _place(self, obj: object, name: str, outermost: bool, hooked_names: Collection[str]) -> tuple[str, Style]:
        """Decide how to hook the method `name`. Return the attribute to replace, and the kind of wrapper to use."""
        if name in _REFLECTED_OPERATORS:
            return name, "descriptor"
        if not outermost:
            redirect = name == "__call__" and self._is_module and _torch.CALL_IMPL not in hooked_names
            return _torch.CALL_IMPL if redirect and _torch.can_hook_call_impl(obj, self.base) else name, "function"
        if not self._is_module or is_async(own_attributes(obj).get(name)):
            return name, "descriptor"
        return name, "in_dict" if is_overridden(obj, name) or is_plain_method(self.base, name) else "descriptor"

    def _install(self, obj: object, name: str, slot: str, style: Style, hooks: HookList) -> None:
        # Install the new wrapper before disabling the old one, because other threads may be calling the method.
        old = self.sites.get(name)
        site = self._new_site(name, slot, style, hooks)
        if style == "in_dict":
            wrap_in_dict(obj, site)
        elif old is not None and old.style == "in_dict":
            unwrap_in_dict(obj, name)
        if old is not None:
            self._retire(old)


class PrivateTable(Table):
    """A table of hooks that is stored on a generated subclass which only one object uses. It works for any object."""

    def __init__(self, obj: object, base: type, copy_methods: CopyMethods) -> None:
        super().__init__(obj, base, copy_methods)
        self._wrappers = _new_stand_in(base, copy_methods, self)
        self.sites = self._wrappers.sites
        # The hooks are stored on a class, and only the cycle collector can free a class. So that the hooks are freed
        # promptly, a weakref callback drops them as soon as the hooked object is freed.
        # Bind this function now, because the global `sys` may be gone when the callback runs at interpreter exit.
        exiting = sys.is_finalizing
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
    """A table of hooks that is stored inside a torch module, so that similar modules can share a generated subclass.

    torch.compile reuses a graph only for modules of exactly the same type. If each hooked module had its own subclass,
    the identical layers of a model would each be compiled separately, until the limit on recompilations was reached.
    """

    def attach(self, obj: object) -> None:
        stored = _torch.stored_table(obj)
        if stored is not self:
            _torch.store_table(obj, self, separate=stored is not None and not _may_replace(obj, stored))
        if type(obj) is not (cls := self._stand_in()):
            set_class(obj, cls)

    def _stand_in(self) -> type:
        # Using id(self.base) in the key is safe: the cached subclass keeps its base alive, so the id cannot be reused.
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

        The table is in the module's ``__dict__``, so pickle visits it. But `_copying` pickles the hooks separately.
        """
        return operator.getitem, ((None,), 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleTable | None":
        """Return a copy that belongs to no module yet, for code that deep-copies a module's ``__dict__``."""
        clone = ModuleTable(None, self.base, self.copy_methods)
        for site in list(self.sites.values()):
            chain = site.chain()
            if entries := copy.deepcopy([entry for entry in chain.entries if entry.copied], memo):
                clone._new_site(site.name, site.slot, site.style, HookList(Chain(entries, chain.outermost)))
        return clone if clone.sites else None


def _likeness(site: Site) -> Hashable:
    """Return a key for the hooked method `site`. Two modules share a generated subclass if all their keys are equal."""
    method = class_attribute(site.base, site.slot)  # part of the key because the wrapper copies its signature
    hooks = tuple(_torch.graph_key(entry.hook) for entry in itertools.islice(site.hooks, _COMPARED_HOOKS))
    return site.name, site.slot, site.style, id(method), hooks


def _may_replace(obj: object, stored: Table) -> bool:
    """Return whether `stored`, the table found in the module `obj`, may be replaced without affecting another module.

    That is so if the table belongs to `obj` or to no module. A shallow copy may hold the table of its original.
    """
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
    """A mixin for the generated subclass of a hooked torch module.

    It notices assignments such as ``m.forward = patch``.

    It is the last class before ``object`` in the MRO, so ``Module.__setattr__`` reaches it through ``super()``. The
    generated subclass must not define ``__setattr__`` itself: some releases of torch.compile then read a buffer's old
    value after ``self.buffer = new`` (upstream:dynamo-setattr-override).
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


# A compiled forward may assign attributes, which calls this function, and torch.compile on 2.3 cannot trace it.
@_torch.constant_while_tracing
def _has_site(cls: Any, name: str) -> bool:
    return isinstance(cls, StandIn) and name in cls.__frontend_hooks__.sites


def _replace_store(obj: object, name: str, value: object) -> None:
    """Assign ``__dict__`` or `_torch.STORE` on a module.

    The module's table of hooks is stored inside those two dicts.

    A module that has hooks keeps them. A module without hooks takes over the hooks in `value`. That is how
    DataParallel's replicas get theirs: it makes an empty module and assigns it a copy of the original's ``__dict__``.
    """
    with lock:
        before = table_of(obj)
        object.__setattr__(obj, name, value)
        _follow_assignment(obj, before or table_of(obj))


def _follow_assignment(obj: object, table: Table | None) -> None:
    """Reinstall the hooks of `table` on `obj` after one of its attributes was assigned or deleted.

    If a hooked method was replaced by a patch that would never call the hooks, they are moved to run around the patch.
    """
    with lock:
        if table is not None:
            chains = {
                name: Chain(chain.entries, chain.outermost or bypasses_hooks(obj, name))
                for name, chain in table.chains().items()
            }
            set_chains(obj, chains, table.copy_methods, private=isinstance(table, PrivateTable))


def table_of(obj: object) -> Table | None:
    """Return the `Table` that holds the hooks of `obj`, or None if `obj` is not hooked."""
    cls: Any = type(obj)
    if not isinstance(cls, StandIn):
        return None
    return cls.__frontend_hooks__.table or _torch.stored_table(obj)  # type: ignore[no-any-return]


def chains_of(obj: object) -> dict[str, Chain]:
    """Return a snapshot of the hooks of each hooked method of `obj`, by the method's name."""
    with lock:
        table = table_of(obj)
        return {} if table is None else table.chains()


def set_chains(
    obj: object, chains: Mapping[str, Chain], copy_methods: CopyMethods, base: type | None = None, private: bool = False
) -> None:
    """Replace all hooks of `obj` with `chains`. If `chains` is empty, the object gets its original class back.

    Args:
        base: A class to replace the object's original class, as after ``obj.__class__ = base``.
        private: Generate a subclass for this object alone, even if it is a torch module that could share one.
    """
    with lock:
        old = table_of(obj)
        owned = old if old is not None and old.owns(obj) else None
        # `before` keeps the old hooks alive until this function returns. Freeing a hook sooner could run a finalizer
        # that adds or removes hooks in the middle of this change.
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
    """Add the hook `entry` to the method `name` of `obj`. The time does not grow with the number of existing hooks."""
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
    """Remove the hook `entry` from `obj` if it is there. The time does not grow with the number of other hooks."""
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
    """Return whether hooking or unhooking the method `name` can change how the object's other methods are wrapped.

    Hooks on a module's ``__call__`` normally wrap ``_call_impl``, and have to move if ``_call_impl`` itself is hooked.
    A module with a hook on ``__getattribute__`` cannot share its generated subclass with other modules.
    """
    return name in (_torch.CALL_IMPL, "__getattribute__")


def _needs_outermost(obj: object, base: type, name: str) -> bool:
    """Return whether the method `name` cannot be hooked simply by defining a wrapper function in a subclass.

    Such a function would be hidden by an attribute in the instance's ``__dict__``. And it would pass the wrong
    arguments to anything but an ordinary method, such as a staticmethod.
    """
    return is_overridden(obj, name) or not is_plain_method(base, name)


def _change_class(obj: object, cls: Any) -> None:
    """Handle ``obj.__class__ = cls`` on a hooked object, and keep its hooks.

    torch's parametrize, FSDP and lazy modules make such assignments.
    """
    if not isinstance(cls, type):
        raise TypeError(f"__class__ must be set to a class, not {type(cls).__name__!r} object")
    with lock:
        table = table_of(obj)
        if table is None:  # for example, another thread has just removed the last hook
            set_class(obj, real_class(cls))
            return
        old, new = real_class(type(obj)), real_class(cls)
        chains = {
            name: Chain(chain.entries, chain.outermost or _needs_outermost(obj, new, name))
            for name, chain in table.chains().items()
            if class_attribute(new, name) is not MISSING or class_attribute(old, name) is MISSING
        }
        set_chains(obj, chains, table.copy_methods, new)
