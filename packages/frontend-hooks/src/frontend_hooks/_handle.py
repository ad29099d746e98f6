"""The handle by which a hook is removed."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ._chain import Entry
from ._lock import lock
from ._table import remove_entry

_Handle = TypeVar("_Handle", bound="RemovableHandle")


class RemovableHandle:
    """Removes one hook, by `remove()` or at the end of a ``with`` block. Dropping a handle leaves its hook in place.

    It keeps neither the hook nor the object alive, unless the object cannot be weakly referenced. A handle that is
    deep-copied or pickled together with its object removes the hook from the copy.
    """

    def __init__(self) -> None:
        self._target: tuple[Callable[[], object], str, weakref.ref[Entry]] | None = None

    def remove(self) -> None:
        """Remove the hook, if it is still there. A call that has already begun still runs it."""
        found, self._target = self._resolve(), None
        if found is not None:
            lock.when_free(lambda: remove_entry(*found))

    def __enter__(self: _Handle) -> _Handle:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        found = self._resolve()
        return (RemovableHandle, ()) if found is None else (handle_for, found)

    def _resolve(self) -> tuple[object, str, Entry] | None:
        target = self._target
        if target is None:
            return None
        obj, name, entry = target[0](), target[1], target[2]()
        return None if obj is None or entry is None else (obj, name, entry)


def handle_for(obj: object, name: str, entry: Entry) -> RemovableHandle:
    """Make the handle of a registration. Pickles refer to this function by name, so it must not move."""
    handle = RemovableHandle()
    try:
        handle._target = weakref.ref(obj), name, weakref.ref(entry)
    except TypeError:
        handle._target = lambda: obj, name, weakref.ref(entry)
    return handle
