"""How hooks follow an object into its copies and pickles.

The object is copied by its class's own rules, and the copy then gets a stand-in class of its own. This module and
`_table` need each other, as a stand-in's methods make further stand-ins; each uses the other only at call time.

Pickles name `rebuild`, `State` and `Entry`, so those must stay where they are.
"""

import copy
import copyreg
import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, SupportsIndex

from . import _table
from ._chain import Chain, Entry
from ._lookup import MISSING, class_attribute, inherited, is_plain_method, own_attributes
from ._stand_in import StandIn, real_class, remove_attribute, set_attribute

_FORMAT = 1

Hooks = dict[str, tuple[tuple[Entry, ...], bool]]


@dataclass
class State:
    """The object's own state and its hooks. Hooks go here, not in `rebuild`'s arguments, as they may refer to it."""

    state: Any
    setter: Callable[[Any, Any], object] | None
    hooks: Hooks


def protocol_for(base: type) -> dict[str, object]:
    """Return the methods that a stand-in for `base` needs."""

    def __new__(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        # ``self.__new__(type(self))`` starts a clone by hand, as in DataParallel's replicas.
        clone = base.__new__(real_class(cls), *args, **kwargs)
        if isinstance(cls, StandIn) and type(clone) is base:
            _table.set_chains(clone, cls.__frontend_hooks__.chains())
        return clone

    def __copy__(self: object) -> Any:
        return _adopt(self, inherited(self, base, "__copy__")(), _hooks_of(self))

    def __deepcopy__(self: object, memo: dict[int, Any]) -> Any:
        clone = inherited(self, base, "__deepcopy__")(memo)
        if clone is self:
            return clone
        memo.setdefault(id(self), clone)
        return _adopt(self, clone, copy.deepcopy(_hooks_of(self), memo))

    def __reduce_ex__(self: object, protocol: SupportsIndex) -> Any:
        return _reduce(self, base, protocol)

    methods: dict[str, object] = {"__new__": __new__, "__reduce_ex__": __reduce_ex__}
    for method in (__copy__, __deepcopy__):
        if class_attribute(base, method.__name__) not in (MISSING, None):
            methods[method.__name__] = method
    return methods


def _hooks_of(obj: object) -> Hooks:
    chains = _table.chains_of(obj).items()
    hooks = {name: (tuple(entry for entry in chain.entries if entry.copied), chain.outermost) for name, chain in chains}
    return {name: value for name, value in hooks.items() if value[0]}


def _set_hooks(obj: object, hooks: Hooks) -> None:
    base = real_class(type(obj))  # which may have changed since the hooks were saved
    chains = {
        name: Chain(entries, outermost or not is_plain_method(base, name))
        for name, (entries, outermost) in hooks.items()
    }
    _table.set_chains(obj, chains)


def _is_same_kind(clone: object, base: type) -> bool:
    # Not just isinstance: some objects, such as torch.fx's GraphModule, make a fresh class for each copy.
    return isinstance(clone, base) or type(clone).__qualname__ == base.__qualname__


def _adopt(original: object, clone: Any, hooks: Hooks) -> Any:
    if clone is not original and _is_same_kind(clone, real_class(type(original))):
        _set_hooks(clone, hooks)
    return clone


def _reduce(obj: object, base: type, protocol: SupportsIndex) -> Any:
    registered = copyreg.dispatch_table.get(base)
    reduced = registered(obj) if registered else inherited(obj, base, "__reduce_ex__")(protocol)
    if isinstance(reduced, str):  # a global, pickled by name
        return reduced
    state, items, pairs, setter = (*reduced[2:], None, None, None, None)[:4]
    create, args = real_class(reduced[0]), tuple(map(real_class, reduced[1]))
    hooks = _hooks_of(obj)
    if not hooks or (isinstance(create, type) and not issubclass(create, base)):  # or it turns into something else
        # The partial keeps pickle from checking the class to be made against __class__, where that is the stand-in.
        return create if obj.__class__ is base else functools.partial(create), args, *reduced[2:]
    modes = {name: outermost for name, (_, outermost) in hooks.items()}
    return rebuild, (_FORMAT, create, args, modes), State(state, setter, hooks), items, pairs


def rebuild(version: int, create: Callable[..., Any], args: tuple[Any, ...], modes: dict[str, bool]) -> Any:
    """Make the object of a copy or a pickle, ready to take a `State`."""
    if version > _FORMAT:
        raise pickle.UnpicklingError(
            f"This object's hooks were saved in format {version}, and this frontend-hooks reads up to format "
            f"{_FORMAT}. Upgrade frontend-hooks to load it."
        )
    started = next(_table.clock)
    obj = create(*args)
    table = _table.table_of(obj)
    # A singleton that is hooked already, such as an enum member, keeps the hooks that its handles know.
    is_new = table is None or table.born > started or not table.sites
    if is_new:
        # The wrappers come first, since the state may hold bound methods, which are pickled as getattr(obj, name).
        _set_hooks(obj, {name: ((), outermost) for name, outermost in modes.items()})

    def __setstate__(self: Any, saved: State) -> None:
        remove_attribute(type(self), "__setstate__")
        if saved.state is not None:
            (saved.setter or _set_state)(self, saved.state)
        if is_new:
            _set_hooks(self, saved.hooks)

    set_attribute(type(obj), "__setstate__", __setstate__)
    return obj


def _set_state(obj: Any, state: Any) -> None:
    if hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    own_attributes(obj).update(attributes or {})
    for name, value in (slots or {}).items():
        setattr(obj, name, value)
