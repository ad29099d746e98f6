"""Adding, listing and removing hooks."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar

from ._chain import Entry, is_async, name_of
from ._copying import copy_methods
from ._handle import RemovableHandle, handle_for
from ._lock import lock
from ._lookup import hookable_method
from ._stand_in import real_class
from ._table import add_entry, chains_of, set_chains

_T = TypeVar("_T")
_Callable = TypeVar("_Callable", bound=Callable[..., Any])
_Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]

PostHook: TypeAlias = Callable[[_T, tuple[Any, ...], dict[str, Any], Any], object]
"""``hook(obj, args, kwargs, result)``, which returns a new result or None. ``PostHook[Cls]`` is one for a ``Cls``."""

PreHook: TypeAlias = Callable[[_T, tuple[Any, ...], dict[str, Any]], _Arguments | Awaitable[_Arguments | None] | None]
"""``hook(obj, args, kwargs)``, which returns new ``(args, kwargs)`` or None. ``PreHook[Cls]`` is one for a ``Cls``."""


@dataclass(frozen=True)
class HookInfo:
    """One hook, as `list_hooks` reports it."""

    attr: str
    kind: Literal["pre", "post"]
    hook: Callable[..., Any]
    always_call: bool
    handle: RemovableHandle = field(compare=False, repr=False)


def setup_post_hook_on_method(
    obj: _T, attr: str, hook: PostHook[_T], *, prepend: bool = False, always_call: bool = False
) -> RemovableHandle:
    """Run ``hook(obj, args, kwargs, result)`` after each call of the method `attr` of this one object.

    What the hook returns replaces the result, unless it is None. On an ``async`` method the hook gets the awaited
    result, and may be ``async`` itself.

    >>> class Greeter:
    ...     def greet(self, name):
    ...         return f"hello, {name}"
    >>> greeter = Greeter()
    >>> with setup_post_hook_on_method(greeter, "greet", lambda obj, args, kwargs, result: result.upper()):
    ...     greeter.greet("you"), Greeter().greet("you")
    ('HELLO, YOU', 'hello, you')

    Args:
        obj: The object. Other instances of its class are not affected.
        attr: The name of the method.
        hook: The function to run.
        prepend: Run before the method's other post hooks, not after them.
        always_call: Run also when the method or an earlier hook raises. `result` is None if the method gave none.

    Raises:
        AttributeError: There is no such method.
        TypeError: It cannot be hooked, as with a property or an instance of a built-in type, or `hook` is unsuitable.
    """
    return add_hook(obj, attr, Entry("post", hook, bool(always_call)), prepend)


def setup_pre_hook_on_method(obj: _T, attr: str, hook: PreHook[_T], *, prepend: bool = False) -> RemovableHandle:
    """Run ``hook(obj, args, kwargs)`` before each call of the method `attr` of this one object.

    The hook may return new ``(args, kwargs)``, which the method and all later hooks get. `prepend` and the errors are
    as in `setup_post_hook_on_method`.
    """
    return add_hook(obj, attr, Entry("pre", hook), prepend)


def register_forward_hook(
    obj: _Callable, hook: PostHook[_Callable], *, prepend: bool = False, always_call: bool = False
) -> RemovableHandle:
    """Run ``hook(obj, args, kwargs, result)`` after each ``obj(...)``. See `setup_post_hook_on_method`."""
    return setup_post_hook_on_method(obj, "__call__", hook, prepend=prepend, always_call=always_call)


def register_forward_pre_hook(obj: _Callable, hook: PreHook[_Callable], *, prepend: bool = False) -> RemovableHandle:
    """Run ``hook(obj, args, kwargs)`` before each ``obj(...)``. See `setup_pre_hook_on_method`."""
    return setup_pre_hook_on_method(obj, "__call__", hook, prepend=prepend)


class ForwardHooksMixin:
    """Gives a class with a ``__call__`` the two ``register_forward_*`` functions as methods. It has no state."""

    __slots__ = ()

    def register_forward_hook(
        self: _T, hook: PostHook[_T], *, prepend: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """Run ``hook(self, args, kwargs, result)`` after each ``self(...)``. See `setup_post_hook_on_method`."""
        return setup_post_hook_on_method(self, "__call__", hook, prepend=prepend, always_call=always_call)

    def register_forward_pre_hook(self: _T, hook: PreHook[_T], *, prepend: bool = False) -> RemovableHandle:
        """Run ``hook(self, args, kwargs)`` before each ``self(...)``. See `setup_pre_hook_on_method`."""
        return setup_pre_hook_on_method(self, "__call__", hook, prepend=prepend)


def list_hooks(obj: object, attr: str | None = None) -> list[HookInfo]:
    """List the object's hooks, or those of its method `attr`: method by method, in the order in which they run."""
    return [
        HookInfo(name, entry.kind, entry.hook, entry.always_call, handle_for(obj, name, entry))
        for name, chain in chains_of(obj).items()
        if attr in (None, name)
        for entry in sorted(chain.entries, key=lambda entry: entry.kind == "post")
    ]


def remove_hooks(obj: object, attr: str | None = None) -> int:
    """Remove the object's hooks, or those of its method `attr`, and return how many there were."""
    with lock:
        count = len(list_hooks(obj, attr))
        kept = {name: chain for name, chain in chains_of(obj).items() if attr not in (None, name)}
        set_chains(obj, kept, copy_methods)
    return count


def add_hook(obj: object, attr: str, entry: Entry, prepend: bool = False) -> RemovableHandle:
    """Check that the hook and the method are suitable, add the hook, and return its handle."""
    if not isinstance(attr, str):
        raise TypeError(f"attr must be the name of a method, such as 'forward', not a {type(attr).__name__} object.")
    if not callable(entry.hook):
        raise TypeError(f"The hook must be callable, but it is of type {type(entry.hook).__name__}.")
    base = real_class(type(obj))
    if not is_async(hookable_method(obj, base, attr)) and is_async(entry.hook):
        raise TypeError(
            f"The hook {name_of(entry.hook)} is async, but {base.__name__}.{attr} is not, so nothing would await it. "
            "Use a plain function."
        )
    try:
        add_entry(obj, attr, entry, prepend, copy_methods)
    except TypeError as error:
        raise TypeError(
            f"Cannot hook {base.__name__}.{attr}: the object cannot be given a subclass of its type ({error}). "
            "Hook an object that wraps it instead."
        ) from error
    return handle_for(obj, attr, entry)
