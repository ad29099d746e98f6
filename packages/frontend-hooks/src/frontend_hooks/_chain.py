"""The hooks on one method, and how a call runs through them."""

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
    """One registration of a hook. Entries compare by identity, since a counter would restart after unpickling."""

    kind: Literal["pre", "post"]
    hook: Callable[..., Any]
    always_call: bool = False
    copied: bool = True
    """Whether copies and pickles of the object keep this hook."""


class Chain:
    """A method's hooks at one moment. It never changes, so a call can run it while hooks come and go."""

    def __init__(self, entries: Iterable[Entry] = (), outermost: bool = False) -> None:
        self.entries = tuple(entries)
        # True if the hooks run around whatever the instance has in its __dict__ under the method's name. False if they
        # run around the class's function, and so inside a patch on the instance.
        self.outermost = outermost
        self.pre = tuple(entry.hook for entry in self.entries if entry.kind == "pre")
        self.post = tuple(entry.hook for entry in self.entries if entry.kind == "post")
        self.always = tuple(entry.always_call for entry in self.entries if entry.kind == "post")
        self.post_only = not self.pre and not any(self.always)


NO_HOOKS = Chain()


class HookList:
    """A method's hooks in a form that is quick to change. Use it only under the lock."""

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
    """Tell whether calling a function or a callable object is declared to give a coroutine."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def run(chain: Chain, obj: object, method: Callable[..., Any], bind: Args, args: Args, kwargs: Kwargs) -> Any:
    """Call ``method(*bind, *args, **kwargs)`` between the hooks. `bind` is ``(obj,)`` for an unbound method."""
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
    """Await ``method(*bind, *args, **kwargs)`` between the hooks, by the rules of `run`."""
    result, started = None, 0
    try:
        for hook in chain.pre:
            changed = await _finish(hook, obj, args, kwargs)
            if changed is not None:
                args, kwargs = _checked(hook, changed)
        result = method(*bind, *args, **kwargs)
        if inspect.isawaitable(result):  # a patch may have put a plain function in the method's place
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
    """Return the always_call hooks that have not run, if the call failed after `started` post hooks had begun."""
    return [chain.post[i] for i in range(started, len(chain.post)) if chain.always[i]]


def _warn_of(failures: list[tuple[str, str]]) -> None:
    # The callers warn only after every hook has run, because a warnings filter may turn the warning into an error.
    for hook, error in failures:
        warnings.warn(
            f"The always_call hook {hook} raised {error} after the call had already failed. "
            "The first error is the one that the caller gets.",
            RuntimeWarning,
            stacklevel=4,
        )


def name_of(hook: object) -> str:
    """Name a hook for a message."""
    return str(getattr(hook, "__qualname__", type(hook).__qualname__))
