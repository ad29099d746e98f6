"""A *site* is one hooked method of one object: where its wrapper sits, and which hooks a call has to run.

The *wrapper* takes the method's place and runs the hooks. It usually sits on the *stand-in*, the subclass of the
object's real class that is the object's type while it is hooked. A *chain* is a snapshot of a method's hooks.

Other libraries keep the ``obj.method`` that they found and call it from their own patch, perhaps long after the hooks
have gone, or on a copy. So a wrapper can be called when it is out of date. It then still calls the method, and runs the
hooks that its object has now, unless a newer wrapper further out is running them already.
"""

import weakref
from collections.abc import Callable
from typing import Any, Literal

from . import _torch
from ._chain import NO_HOOKS, Args, Chain, HookList
from ._lock import lock
from ._lookup import MISSING, bind, inherited, is_plain_method

Style = Literal["function", "descriptor", "in_dict"]
"""The kinds of wrapper. `_wrappers.py` says when each is used."""

# Making a chain takes time in proportion to its length. Doing that at every change would make adding many hooks
# quadratic, so a list longer than this gets its chain at the next call instead.
_LONG = 32


class Site:
    """One hooked method. Tables change a site, under the lock; wrappers only read it.

    On a private stand-in, which belongs to one object, one site has both the wrapper and the hooks. For a torch module
    with a shared stand-in these are two sites: the stand-in's has the wrapper and `is_shared`, and the module's own has
    the hooks and no `cls`.
    """

    def __init__(
        self, cls: type | None, base: type, name: str, slot: str, style: Style, hooks: HookList, is_shared: bool = False
    ) -> None:
        self.cls = cls  # the stand-in class
        self.is_shared = is_shared
        self.base = base  # the real class
        self.name = name
        self.slot = slot  # the attribute that is wrapped: `name`, except for a torch module's __call__
        self.style = style
        self.hooks = hooks
        self.wrapper: object = None  # what the table has put on the stand-in class, if anything
        self.is_retired = False
        # The real class's function when the site was made. If the class has no plain function there, this is MISSING.
        # The method then always counts as patched, and each call looks it up anew.
        original = self.original = getattr(base, slot) if is_plain_method(base, slot) else MISSING
        self.is_patched = _torch.constant_while_tracing(lambda: getattr(base, slot) is not original)
        # Set if a patch on the real class has saved our wrapper as the method that it calls. From then on the wrapper
        # calls `pinned`, the method from before the patch. Looking the method up would find the patch and never end.
        self.pinned: Any = None
        # Whether a call only has to run this site's hooks around `original`. If not, the wrapper asks `resolve`.
        self.is_simple = style == "function"
        # The post hooks, if there is no pre hook and none is always_call. The wrapper runs these by itself.
        self.only_post: tuple[Callable[..., Any], ...] | None = None
        self._chain: Chain | None = None
        self._is_long = False
        # torch.compile cannot trace taking a lock, so it has to call this function instead of tracing it. The proxy
        # avoids a reference cycle.
        site = weakref.proxy(self)
        self._prepare_chain = _torch.constant_while_tracing(lambda: bool(site._chain or site._make_chain()))
        self.hooks_changed()

    def hooks_changed(self) -> None:
        """Make the next call run what `hooks` holds now."""
        self._is_long = len(self.hooks) > _LONG
        self._chain = chain = None if self._is_long else self.hooks.snapshot()
        self.only_post = chain.post if chain is not None and chain.post_only else None

    def retire(self) -> None:
        """Let go of the hooks, because the wrapper has been removed or replaced."""
        self.is_retired, self.is_simple = True, False
        self.hooks = HookList()
        self.hooks_changed()

    def chain(self) -> Chain:
        """Return the hooks for a call that is starting."""
        if self._is_long:
            self._prepare_chain()
        chain = self._chain  # None only if another thread has changed the hooks since the line above
        return self._make_chain() if chain is None else chain

    def _make_chain(self) -> Chain:
        with lock:
            self._chain = chain = self.hooks.snapshot()
            return chain

    def resolve(self, obj: object) -> tuple[Chain, Any, Args]:
        """Return the hooks, the method and its leading arguments, for a call of this site's function."""
        if self.pinned is not None:
            return NO_HOOKS, bind(self.pinned, obj, self.base), ()
        chain = self._hooks_due(obj)
        if getattr(self.base, self.slot) is self.original or not self.is_patched():
            return chain, self.original, (obj,)
        return chain, inherited(obj, self.base, self.slot), ()

    def _hooks_due(self, obj: object) -> Chain:
        """Return the object's hooks, or none if it is another wrapper's job to run them."""
        is_current = type(obj) is self.cls and not self.is_retired and not self.is_shared
        now = self if is_current else current_site(obj, self.name)
        if now is None or now.slot != self.slot or now.style == "descriptor":
            return NO_HOOKS
        if now.style == "in_dict" and self.name in obj.__dict__:
            return NO_HOOKS
        if now.base is not self.base and getattr(now.base, self.slot) is not getattr(self.base, self.slot):
            return NO_HOOKS  # the object has a new class, whose own version of the method is calling this wrapper
        return now.chain()


def current_site(obj: object, name: str) -> Site | None:
    """Return the site that runs the hooks of ``obj.name`` now."""
    wrappers = getattr(type(obj), "__frontend_hooks__", None)
    if wrappers is None:
        return None
    table = _torch.stored_table(obj) if wrappers.table is None else wrappers.table
    return None if table is None else table.sites.get(name)
