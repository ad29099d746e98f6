"""How hooks follow an object into its copies and pickles.

The object is copied by its real class's own rules. The copy then gets a `Table` of its own, with the same hooks. The
*real class* is the one that the object has without hooks. While it is hooked, its type is a subclass of that, the
*stand-in*.

Pickles name `rebuild`, `State` and `Entry`, so those must keep their names and modules.
"""

import copy
import copyreg
import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, SupportsIndex

from ._chain import Chain, Entry
from ._lookup import MISSING, class_attribute, inherited, is_plain_method, own_attributes
from ._stand_in import StandIn, real_class, remove_attribute, set_attribute, set_class
from ._table import chains_of, clock, set_chains, table_of

_FORMAT = 1

Hooks = dict[str, tuple[tuple[Entry, ...], bool]]
"""The stored form of an object's chains: for each method, `Chain.entries` and `Chain.outermost`."""


@dataclass
class State:
    """What a pickle stores of a hooked object: its own state and its hooks.

    A hook may refer to the object. So hooks belong to the state, which pickle loads once the object exists, and not to
    the arguments of `rebuild`.
    """

    state: Any
    setter: Callable[[Any, Any], object] | None
    hooks: Hooks


def copy_methods(base: type) -> dict[str, object]:
    """Return the methods by which a stand-in for `base` hands its hooks to copies and pickles."""

    def __new__(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        # Code that copies by hand begins with ``self.__new__(type(self))``, as DataParallel does for its replicas.
        clone = base.__new__(real_class(cls), *args, **kwargs)
        if isinstance(cls, StandIn) and type(clone) is base:
            if (table := cls.__frontend_hooks__.table) is not None:
                set_chains(clone, table.chains(), copy_methods)
            else:  # a shared stand-in: the hooks will come with the attributes that the clone is about to be given
                set_class(clone, cls)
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
    chains = chains_of(obj).items()
    hooks = {name: (tuple(entry for entry in chain.entries if entry.copied), chain.outermost) for name, chain in chains}
    return {name: value for name, value in hooks.items() if value[0]}


def _set_hooks(obj: object, hooks: Hooks, private: bool = False) -> None:
    base = real_class(type(obj))  # its methods may have changed since the hooks were saved
    chains = {
        name: Chain(entries, outermost or not is_plain_method(base, name))
        for name, (entries, outermost) in hooks.items()
    }
    set_chains(obj, chains, copy_methods, private=private)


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
    turns_into_something_else = isinstance(create, type) and not issubclass(create, base)
    if not hooks or turns_into_something_else:
        # pickle checks that copyreg.__newobj__ makes an instance of obj.__class__, which for a torch module is the
        # stand-in. Inside a partial, pickle does not recognise that function.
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
    started = next(clock)
    obj = create(*args)
    table = table_of(obj)
    # `create` may return an existing object, such as an enum member. If that object has hooks, they are kept instead of
    # the saved ones, because existing handles refer to them.
    is_new = table is None or table.born > started or not table.sites
    # Until the state is set, the stand-in must be private: it is given a __setstate__, and the state would replace a
    # table that is kept inside a module.
    if not is_new:
        set_chains(obj, chains_of(obj), copy_methods, private=True)
    else:
        # The wrappers come first, since the state may hold bound methods, which are pickled as getattr(obj, name).
        try:
            _set_hooks(obj, {name: ((), outermost) for name, outermost in modes.items()}, private=True)
        except TypeError as error:
            raise TypeError(
                f"Cannot copy this hooked object: its __reduce__ turns it into a {type(obj).__name__}, which cannot "
                "have hooks. Call frontend_hooks.remove_hooks() on it first."
            ) from error

    def __setstate__(self: Any, saved: State) -> None:
        remove_attribute(type(self), "__setstate__")
        if saved.state is not None:
            (saved.setter or _set_state)(self, saved.state)
        if is_new:
            _set_hooks(self, saved.hooks)
        else:
            set_chains(self, chains_of(self), copy_methods)

    set_attribute(type(obj), "__setstate__", __setstate__)
    return obj


def _set_state(obj: Any, state: Any) -> None:
    """Restore the object's own state, as pickle would."""
    if hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    own_attributes(obj).update(attributes or {})
    for name, value in (slots or {}).items():
        setattr(obj, name, value)
