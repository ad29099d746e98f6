"""`Site`, the record for one hooked method of one object. It decides which hooks a call of that method runs.

While an object has hooks, its type is a generated subclass of its original class. A *wrapper* on that subclass replaces
the method and runs the hooks.

A wrapper can be called when it is out of date. Other libraries save ``obj.method`` and call it from their own patch,
perhaps long after the hooks were removed, or on a copy of the object. An outdated wrapper still calls the method. It
also runs the hooks that the object has now, unless a newer wrapper further up the call stack is already running them.
"""

import weakref
from collections.abc import Callable
from typing import Any, Literal

from . import _torch
from ._chain import NO_HOOKS, Args, Chain, HookList
from ._lock import lock
from ._lookup import MISSING, bind, inherited, is_plain_method

Style = Literal["function", "descriptor", "in_dict"]
"""The kinds of wrapper that can replace a hooked method. The docstring of `_wrappers.py` says when each is used."""

# Taking a snapshot (`Chain`) of a method's hooks takes linear time, so doing it at every change would make adding many
# hooks quadratic. If a method has more hooks than this, the snapshot is taken lazily, at its next call.
_LONG = 32


class Site:
    """The record for one hooked method: the original method, the wrapper that replaces it, and its hooks.

    Only a `Table` changes a `Site`, and it holds the lock while it does. Wrappers only read the `Site`.

    Usually a hooked object has a generated subclass to itself, and one `Site` has both the wrapper and the hooks. But
    several torch modules can share a generated subclass. Then there are two `Site`s for a method: the class's has the
    wrapper and ``is_shared=True``, and each module's own has the hooks and ``cls=None``.
    """

    def __init__(
        self, cls: type | None, base: type, name: str, slot: str, style: Style, hooks: HookList, is_shared: bool = False
    ) -> None:
        self.cls = cls  # the generated subclass that holds the wrapper
        self.is_shared = is_shared
        self.base = base  # the object's original class
        self.name = name
        # The attribute that the wrapper replaces. It is `name`, except that hooks on a torch module's __call__ usually
        # wrap _call_impl.
        self.slot = slot
        self.style = style
        self.hooks = hooks
        self.wrapper: object = None  # the function or descriptor that was set on `cls`, if any
        self.is_retired = False
        # Remember the original class's function, to detect later whether someone has patched the class. If the method
        # is not a plain function, `original` is MISSING. The method then always counts as patched, so each call looks
        # it up again.
        original = self.original = getattr(base, slot) if is_plain_method(base, slot) else MISSING
        self.is_patched = _torch.constant_while_tracing(lambda: getattr(base, slot) is not original)
        # If someone patches the original class and the patch calls our wrapper as "the original method", the wrapper
        # must not look the method up again: it would find the patch and recurse forever. In that case `pinned` is set
        # to the method from before the patch, and the wrapper calls that.
        self.pinned: Any = None
        # True if the wrapper can take its fast path and just run this method's hooks around `original`. If False, the
        # wrapper calls `resolve` to find the hooks and the method.
        self.is_simple = style == "function"
        # The post hooks, if there are no pre hooks and no always_call hooks. The wrapper then runs them inline, which
        # is faster than `_chain.run`. Otherwise this is None.
        self.only_post: tuple[Callable[..., Any], ...] | None = None
        self._chain: Chain | None = None
        self._is_long = False
        # Taking a snapshot of the hooks needs the lock, which torch.compile cannot trace. So mark the function that
        # does it as one that the compiler must call instead of tracing. The weak proxy avoids a reference cycle.
        site = weakref.proxy(self)
        self._prepare_chain = _torch.constant_while_tracing(lambda: bool(site._chain or site._make_chain()))
        self.hooks_changed()

    def hooks_changed(self) -> None:
        """Refresh the cached snapshot of `self.hooks`, so that the next call of the method runs the current hooks."""
        self._is_long = len(self.hooks) > _LONG
        self._chain = chain = None if self._is_long else self.hooks.snapshot()
        self.only_post = chain.post if chain is not None and chain.post_only else None

    def retire(self) -> None:
        """Mark this record as outdated and drop its hooks. Call this when its wrapper has been removed or replaced."""
        self.is_retired, self.is_simple = True, False
        self.hooks = HookList()
        self.hooks_changed()

    def chain(self) -> Chain:
        """Return a snapshot of the method's current hooks, for a call that is about to start."""
        if self._is_long:
            self._prepare_chain()
        chain = self._chain  # None only if another thread changed the hooks after `_prepare_chain`
        return self._make_chain() if chain is None else chain

    def _make_chain(self) -> Chain:
        with lock:
            self._chain = chain = self.hooks.snapshot()
            return chain

    def resolve(self, obj: object) -> tuple[Chain, Any, Args]:
        """Work out what a call of the wrapper on `obj` has to run, when the wrapper cannot take its fast path.

        Return the hooks, the method, and the arguments to put before the caller's: ``(obj,)`` if the method is unbound.
        """
        if self.pinned is not None:
            return NO_HOOKS, bind(self.pinned, obj, self.base), ()
        chain = self._hooks_due(obj)
        if getattr(self.base, self.slot) is self.original or not self.is_patched():
            return chain, self.original, (obj,)
        return chain, inherited(obj, self.base, self.slot), ()

    def _hooks_due(self, obj: object) -> Chain:
        """Return the hooks that this wrapper must run for `obj`. There are none if another wrapper is running them."""
        is_current = type(obj) is self.cls and not self.is_retired and not self.is_shared
        now = self if is_current else current_site(obj, self.name)
        if now is None or now.slot != self.slot or now.style == "descriptor":
            return NO_HOOKS
        if now.style == "in_dict" and self.name in obj.__dict__:
            return NO_HOOKS
        if now.base is not self.base and getattr(now.base, self.slot) is not getattr(self.base, self.slot):
            # The object's class has changed, and the new class overrides the method. The hooks already run around that
            # override, which is now calling this old wrapper.
            return NO_HOOKS
        return now.chain()


def current_site(obj: object, name: str) -> Site | None:
    """Return the `Site` that currently holds the hooks of the method `name` of `obj`, or None if it is not hooked."""
    wrappers = getattr(type(obj), "__frontend_hooks__", None)
    if wrappers is None:
        return None
    table = _torch.stored_table(obj) if wrappers.table is None else wrappers.table
    return None if table is None else table.sites.get(name)
