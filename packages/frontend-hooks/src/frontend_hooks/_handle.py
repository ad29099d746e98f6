"""`RemovableHandle`, which the functions that add a hook return."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ._chain import Entry
from ._lock import lock
from ._table import remove_entry

_Handle = TypeVar("_Handle", bound="RemovableHandle")


class RemovableHandle:
    """Removes one hook, by `remove()` or at the end of a ``with`` block. Dropping a handle leaves its hook in place.

    A handle does not keep the hook alive. Nor does it keep the hooked object alive, unless that object does not support
    weak references. If a handle is deep-copied or pickled together with its object, the new handle removes the hook
    from the new object.
    """

    def __init__(self) -> None:
        self._target: tuple[Callable[[], object], str, weakref.ref[Entry]] | None = None

    def remove(self) -> None:
        """Remove the hook, if it is still registered. A call of the method that is in progress still runs the hook."""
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
    """Return a handle that removes the hook `entry` from the method `name` of `obj`.

    Pickles refer to this function by name, so it must not be moved or renamed.
    """
    handle = RemovableHandle()
    try:
        handle._target = weakref.ref(obj), name, weakref.ref(entry)
    except TypeError:
        handle._target = lambda: obj, name, weakref.ref(entry)
    return handle
