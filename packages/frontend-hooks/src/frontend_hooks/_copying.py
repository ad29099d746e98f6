"""Making copies and pickles of a hooked object keep its hooks.

While an object has hooks, its type is a generated subclass (the *stand-in*) of its original class (the *real class*).
The generated subclass gets the copy and pickle methods that are defined here. They copy the object as the original
class would, and then add the same hooks to the copy.

Pickles refer to `rebuild`, `State` and `Entry`, so those must keep their names and modules.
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
"""An object's hooks as they are pickled: for each method name, `Chain.entries` and `Chain.outermost`."""


@dataclass
class State:
    """The pickled state of a hooked object: the object's own state, and its hooks.

    The hooks are stored here instead of in the arguments of `rebuild`, because a hook may refer back to the object.
    pickle can resolve such a cycle only in the state, which it loads after it has created the object.
    """

    state: Any
    setter: Callable[[Any, Any], object] | None
    hooks: Hooks


def copy_methods(base: type) -> dict[str, object]:
    """Return the copy and pickle methods for the generated subclass of `base` that a hooked object has as its type.

    These methods give the object's hooks to its copies.
    """

    def __new__(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        # Some code copies an object by hand, starting with ``self.__new__(type(self))``. DataParallel does that for its
        # replicas. Such a clone should have the hooks too.
        clone = base.__new__(real_class(cls), *args, **kwargs)
        if isinstance(cls, StandIn) and type(clone) is base:
            if (table := cls.__frontend_hooks__.table) is not None:
                set_chains(clone, table.chains(), copy_methods)
            else:
                # `cls` is shared by several torch modules and holds no hooks. The clone gets the hooks when the caller
                # copies the original's __dict__ into it.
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
    # Check each method against the class as it is now, because the class may have changed since the hooks were pickled.
    base = real_class(type(obj))
    chains = {
        name: Chain(entries, outermost or not is_plain_method(base, name))
        for name, (entries, outermost) in hooks.items()
    }
    set_chains(obj, chains, copy_methods, private=private)


def _is_same_kind(clone: object, base: type) -> bool:
    # isinstance is not enough: some objects, such as torch.fx's GraphModule, create a new class for each copy.
    return isinstance(clone, base) or type(clone).__qualname__ == base.__qualname__


def _adopt(original: object, clone: Any, hooks: Hooks) -> Any:
    if clone is not original and _is_same_kind(clone, real_class(type(original))):
        _set_hooks(clone, hooks)
    return clone


def _reduce(obj: object, base: type, protocol: SupportsIndex) -> Any:
    registered = copyreg.dispatch_table.get(base)
    reduced = registered(obj) if registered else inherited(obj, base, "__reduce_ex__")(protocol)
    if isinstance(reduced, str):  # a string tells pickle to store the object by its global name
        return reduced
    state, items, pairs, setter = (*reduced[2:], None, None, None, None)[:4]
    create, args = real_class(reduced[0]), tuple(map(real_class, reduced[1]))
    hooks = _hooks_of(obj)
    turns_into_something_else = isinstance(create, type) and not issubclass(create, base)
    if not hooks or turns_into_something_else:
        # If `create` is copyreg.__newobj__, pickle checks that its class argument is obj.__class__. That check would
        # fail for a hooked torch module, whose __class__ is our generated subclass. Wrapping `create` in a partial
        # makes pickle skip the check.
        return create if obj.__class__ is base else functools.partial(create), args, *reduced[2:]
    modes = {name: outermost for name, (_, outermost) in hooks.items()}
    return rebuild, (_FORMAT, create, args, modes), State(state, setter, hooks), items, pairs


def rebuild(version: int, create: Callable[..., Any], args: tuple[Any, ...], modes: dict[str, bool]) -> Any:
    """Create the object when a hooked object is copied or unpickled, and prepare it to receive its `State`."""
    if version > _FORMAT:
        raise pickle.UnpicklingError(
            f"This object's hooks were saved in format {version}, and this frontend-hooks reads up to format "
            f"{_FORMAT}. Upgrade frontend-hooks to load it."
        )
    started = next(clock)
    obj = create(*args)
    table = table_of(obj)
    # `create` may return an existing object, such as an enum member. If that object already has hooks, keep them and
    # ignore the pickled hooks, because existing handles refer to the current ones.
    is_new = table is None or table.born > started or not table.sites
    # Until its state is set, the object needs a generated subclass that no other object shares (`private=True`), for
    # two reasons. A temporary __setstate__ is put on that class below. And with a shared class, a torch module keeps
    # its hooks in its __dict__, which the state would overwrite.
    if not is_new:
        set_chains(obj, chains_of(obj), copy_methods, private=True)
    else:
        # Wrap the hooked methods now, still without hooks. The state may contain bound methods of the object, which
        # pickle restores with getattr(obj, name), and those must be the wrapped methods.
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
    """Restore the object's own attributes from `state`, as pickle would."""
    if hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    own_attributes(obj).update(attributes or {})
    for name, value in (slots or {}).items():
        setattr(obj, name, value)
