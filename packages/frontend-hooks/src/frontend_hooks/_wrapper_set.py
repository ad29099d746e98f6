"""A stand-in class together with the wrappers on it.

A *stand-in* is the subclass that an object has as its type while it is hooked. A *site* is one hooked method.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from ._chain import HookList
from ._lock import lock
from ._lookup import MISSING, class_attribute
from ._site import Site, Style
from ._stand_in import frozen_guards, make_stand_in, remove_attribute, set_attribute
from ._wrappers import make_wrapper


class WrapperSet:
    """The wrappers of one stand-in, which has this object as its ``__frontend_hooks__``.

    A *private* stand-in is the class of one object: `table` is that object's table, and the sites here hold its hooks.
    A *shared* stand-in is the class of many torch modules: `table` is None, and the sites here hold no hooks. Each
    wrapper then finds the hooks in the module that it is called on.
    """

    def __init__(self, base: type, attributes: dict[str, object], more_bases: tuple[type, ...], table: Any) -> None:
        self.base = base
        self.table = table
        self.sites: dict[str, Site] = {}
        self._guards = frozen_guards(base)
        self.cls = make_stand_in(base, {"__frontend_hooks__": self, **self._guards, **attributes}, more_bases)

    def install(self, name: str, slot: str, style: Style, hooks: HookList) -> Site:
        """Put a wrapper on the class. If the method had a site before, the caller must `retire` that one."""
        site = Site(self.cls, self.base, name, slot, style, hooks, is_shared=self.table is None)
        site.wrapper = make_wrapper(site)
        self.sites[name] = site
        if site.wrapper is not None:
            set_attribute(self.cls, slot, site.wrapper)
        return site

    def retire(self, site: Site) -> None:
        """Let go of a site's hooks, and take its wrapper off the class unless a newer one has replaced it."""
        site.retire()
        if vars(self.cls).get(site.slot, MISSING) is not site.wrapper:
            return
        if site.slot in self._guards:
            set_attribute(self.cls, site.slot, self._guards[site.slot])
        else:
            remove_attribute(self.cls, site.slot)

    def attributes(self) -> dict[str, object]:
        """Return the attributes with which another class would run the same hooks as this one."""
        wrappers = {site.slot: site.wrapper for site in self.sites.values() if site.wrapper is not None}
        return {"__frontend_hooks__": self, **wrappers}

    @contextlib.contextmanager
    def class_patched(self, slot: str) -> Iterator[None]:
        """Keep the hooks working while someone patches the real class by assigning to ``type(obj)``.

        Such a patch has read our wrapper as the original method, and may call it. So that wrapper is pinned to the
        method from before the patch, and a new one runs the hooks around the patch.
        """
        with lock:
            before = class_attribute(self.base, slot)
            yield
            for site in list(self.sites.values()):
                if site.slot == slot and site.style == "function" and hasattr(self.base, slot):
                    site.pinned = before
                    self.install(site.name, slot, "function", site.hooks)
                    self.retire(site)
