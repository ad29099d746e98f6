"""The hooks on one method, and how a call runs through them."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Entry:
    """One registration. It is known by its identity, which unlike a counter stays unique after unpickling."""

    kind: Literal["pre", "post"]
    hook: Callable[..., Any]
    always_call: bool = False
    copied: bool = True
    """Whether copies and pickles of the object keep this hook."""


class Chain:
    """An immutable list of hooks. A call reads its chain once, so hooks may come and go meanwhile without a lock."""

    def __init__(self, entries: Iterable[Entry] = (), outermost: bool = False) -> None:
        self.entries = tuple(entries)
        # Whether the hooks run around the instance's own attribute, as opposed to around the class's function.
        self.outermost = outermost
        self.pre = tuple(entry.hook for entry in self.entries if entry.kind == "pre")
        self.post = tuple(entry.hook for entry in self.entries if entry.kind == "post")
        self.always = tuple(entry.always_call for entry in self.entries if entry.kind == "post")
        self.post_only = not self.pre and not any(self.always)


NO_HOOKS = Chain()


def is_async(function: object) -> bool:
    """Tell whether calling a function or a callable object is declared to give a coroutine."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def run(chain: Chain, obj: object, method: Callable[..., Any], bind: Args, args: Args, kwargs: Kwargs) -> Any:
    """Call ``method(*bind, *args, **kwargs)`` between the hooks."""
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
    return [chain.post[i] for i in range(started, len(chain.post)) if chain.always[i]]


def _warn_of(failures: list[tuple[str, str]]) -> None:
    # Only once every hook has run, since a filter may turn the warning into an error.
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
