"""`WrapperSet`, which creates the generated subclass of a hooked object and manages the method wrappers on it."""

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
    """Manages one generated subclass (`cls`) and its method wrappers. It is stored as ``cls.__frontend_hooks__``.

    If the subclass belongs to one object, `table` is that object's table of hooks, and the records in `sites` hold the
    hooks. If several torch modules share the subclass, `table` is None and `sites` holds no hooks. Each wrapper then
    looks up the hooks in the module that it is called on.
    """

    def __init__(self, base: type, attributes: dict[str, object], more_bases: tuple[type, ...], table: Any) -> None:
        self.base = base
        self.table = table
        self.sites: dict[str, Site] = {}
        self._guards = frozen_guards(base)
        self.cls = make_stand_in(base, {"__frontend_hooks__": self, **self._guards, **attributes}, more_bases)

    def install(self, name: str, slot: str, style: Style, hooks: HookList) -> Site:
        """Put a wrapper for the method `name` on the subclass, and return the new `Site` that records it.

        If the method was wrapped before, the caller must pass the old `Site` to `retire`.
        """
        site = Site(self.cls, self.base, name, slot, style, hooks, is_shared=self.table is None)
        site.wrapper = make_wrapper(site)
        self.sites[name] = site
        if site.wrapper is not None:
            set_attribute(self.cls, slot, site.wrapper)
        return site

    def retire(self, site: Site) -> None:
        """Drop the hooks of `site`, and remove its wrapper from the subclass unless a newer wrapper has replaced it."""
        site.retire()
        if vars(self.cls).get(site.slot, MISSING) is not site.wrapper:
            return
        if site.slot in self._guards:
            set_attribute(self.cls, site.slot, self._guards[site.slot])
        else:
            remove_attribute(self.cls, site.slot)

    def attributes(self) -> dict[str, object]:
        """Return the class attributes that another class needs in order to run the same hooks as `self.cls`."""
        wrappers = {site.slot: site.wrapper for site in self.sites.values() if site.wrapper is not None}
        return {"__frontend_hooks__": self, **wrappers}

    @contextlib.contextmanager
    def class_patched(self, slot: str) -> Iterator[None]:
        """Keep the hooks working while ``type(obj).method = patch`` is forwarded to the original class.

        The patch has probably saved our wrapper as "the original method", and will call it. So from now on the old
        wrapper calls the method from before the patch, without hooks. A new wrapper runs the hooks around the patch.
        """
        with lock:
            before = class_attribute(self.base, slot)
            yield
            for site in list(self.sites.values()):
                if site.slot == slot and site.style == "function" and hasattr(self.base, slot):
                    site.pinned = before
                    self.install(site.name, slot, "function", site.hooks)
                    self.retire(site)
