"""The list of hooks on one method, and the functions that call the method with those hooks around it."""

import inspect
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Entry:
    """One registration of a hook, with its options.

    Entries compare by identity, so a handle can tell two registrations of the same function apart. A numeric id would
    not work: the counter restarts in a new process, and could collide with the ids of unpickled hooks.
    """

    kind: Literal["pre", "post"]
    hook: Callable[..., Any]
    always_call: bool = False
    copied: bool = True
    """Whether copies and pickles of the object keep this hook."""


class Chain:
    """An immutable snapshot of one method's hooks.

    A call runs a snapshot, so hooks can be added or removed meanwhile.
    """

    def __init__(self, entries: Iterable[Entry] = (), outermost: bool = False) -> None:
        self.entries = tuple(entries)
        # This matters if the instance's __dict__ has a patch under the method's name, as after `obj.forward = patch`.
        # If True, the hooks run around that patch. If False, they run around the class's function, which the patch
        # calls.
        self.outermost = outermost
        self.pre = tuple(entry.hook for entry in self.entries if entry.kind == "pre")
        self.post = tuple(entry.hook for entry in self.entries if entry.kind == "post")
        self.always = tuple(entry.always_call for entry in self.entries if entry.kind == "post")
        self.post_only = not self.pre and not any(self.always)


NO_HOOKS = Chain()


class HookList:
    """The mutable list of one method's hooks, with constant-time add and remove. Hold `_lock.lock` while using it."""

    def __init__(self, chain: Chain | None = None) -> None:
        chain = chain or NO_HOOKS
        self.outermost = chain.outermost
        self._entries = OrderedDict.fromkeys(chain.entries)
        self._snapshot: Chain | None = chain

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._entries

    def add(self, entry: Entry, prepend: bool, outermost: bool) -> None:
        self._entries[entry] = None
        self._entries.move_to_end(entry, last=not prepend)
        self.outermost = self.outermost or outermost
        self._snapshot = None

    def remove(self, entry: Entry) -> None:
        del self._entries[entry]
        self._snapshot = None

    def snapshot(self) -> Chain:
        if self._snapshot is None:
            self._snapshot = Chain(self._entries, self.outermost)
        return self._snapshot


def is_async(function: object) -> bool:
    """Return whether `function`, or its ``__call__`` if it is a callable object, is defined with ``async def``."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def run(chain: Chain, obj: object, method: Callable[..., Any], bind: Args, args: Args, kwargs: Kwargs) -> Any:
    """Run the pre hooks of `chain`, then ``method(*bind, *args, **kwargs)``, then the post hooks.

    `bind` is ``(obj,)`` if `method` is an unbound function, and otherwise empty.
    """
    result, started = None, 0
    try:
        for hook in chain.pre:
            changed = hook(obj, args, kwargs)
            if changed is not None:
                args, kwargs = _checked(hook, changed)
        result = method(*bind, *args, **kwargs)
        for hook in chain.post:
            started += 1
            changed = hook(obj, args, kwargs, result)
            if changed is not None:
                result = changed
    except BaseException:
        failures = []
        for hook in _still_due(chain, started):
            try:
                hook(obj, args, kwargs, result)
            except Exception as error:
                failures.append((name_of(hook), repr(error)))
        _warn_of(failures)
        raise
    return result


async def run_async(
    chain: Chain, obj: object, method: Callable[..., Any], bind: Args, args: Args, kwargs: Kwargs
) -> Any:
    """The async version of `run`. It awaits the method, and any hook that returns a coroutine."""
    result, started = None, 0
    try:
        for hook in chain.pre:
            changed = await _finish(hook, obj, args, kwargs)
            if changed is not None:
                args, kwargs = _checked(hook, changed)
        result = method(*bind, *args, **kwargs)
        if inspect.isawaitable(result):  # someone may have patched the async method with a plain function
            pending, result = result, None
            result = await pending
        for hook in chain.post:
            started += 1
            changed = await _finish(hook, obj, args, kwargs, result)
            if changed is not None:
                result = changed
    except BaseException:
        failures = []
        for hook in _still_due(chain, started):
            try:
                await _finish(hook, obj, args, kwargs, result)
            except Exception as error:
                failures.append((name_of(hook), repr(error)))
        _warn_of(failures)
        raise
    return result


async def _finish(hook: Callable[..., Any], *arguments: object) -> Any:
    outcome = hook(*arguments)
    return await outcome if inspect.iscoroutine(outcome) else outcome


def _checked(hook: object, changed: Any) -> tuple[Args, Kwargs]:
    if isinstance(changed, tuple) and len(changed) == 2:
        args, kwargs = changed
        if isinstance(args, (tuple, list)) and isinstance(kwargs, dict):
            return tuple(args), kwargs
    got = f"({', '.join(type(x).__name__ for x in changed)})" if isinstance(changed, tuple) else type(changed).__name__
    raise TypeError(
        f"The pre hook {name_of(hook)} returned {got}. Return None to keep the arguments, "
        "or (args, kwargs), a tuple and a dict, to replace them."
    )


def _still_due(chain: Chain, started: int) -> list[Callable[..., Any]]:
    """Return the `always_call` hooks that still have to run after an exception.

    `started` is the number of post hooks that had been started when the exception was raised.
    """
    return [chain.post[i] for i in range(started, len(chain.post)) if chain.always[i]]


def _warn_of(failures: list[tuple[str, str]]) -> None:
    # `run` collects the failures and calls this only after every hook has run. Warning sooner could skip a hook,
    # because a warnings filter may turn the warning into an exception.
    for hook, error in failures:
        warnings.warn(
            f"The always_call hook {hook} raised {error} after the call had already failed. "
            "The first error is the one that the caller gets.",
            RuntimeWarning,
            stacklevel=4,
        )


def name_of(hook: object) -> str:
    """Return a name for `hook` to use in error messages."""
    return str(getattr(hook, "__qualname__", type(hook).__qualname__))
