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
"""The type of a post hook: ``hook(obj, args, kwargs, result)``, which returns a new result or None.

In ``PostHook[Cls]``, ``Cls`` is the type of ``obj``.
"""

PreHook: TypeAlias = Callable[[_T, tuple[Any, ...], dict[str, Any]], _Arguments | Awaitable[_Arguments | None] | None]
"""The type of a pre hook: ``hook(obj, args, kwargs)``, which returns new ``(args, kwargs)`` or None.

In ``PreHook[Cls]``, ``Cls`` is the type of ``obj``.
"""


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

    If the hook returns anything but None, that value replaces the method's result. On an ``async`` method the hook gets
    the awaited result, and may be ``async`` itself.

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
        prepend: Run this hook before the method's other post hooks, not after them.
        always_call: Run this hook even if the method or an earlier hook raises. `result` is None if the method did not
            return.

    Raises:
        AttributeError: If `obj` has no such method.
        TypeError: If the attribute cannot be hooked, as with a property or an instance of a built-in type. Also if
            `hook` is not callable, or is ``async`` while the method is not.
    """
    return add_hook(obj, attr, Entry("post", hook, bool(always_call)), prepend)


def setup_pre_hook_on_method(obj: _T, attr: str, hook: PreHook[_T], *, prepend: bool = False) -> RemovableHandle:
    """Run ``hook(obj, args, kwargs)`` before each call of the method `attr` of this one object.

    The hook may return new ``(args, kwargs)``, which the method and all later hooks then get. With `prepend`, the hook
    runs before the method's other pre hooks. The errors are those of `setup_post_hook_on_method`.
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
    """A mixin that adds the methods `register_forward_hook` and `register_forward_pre_hook` to a callable class.

    It has no state, so the class does not need to call its ``__init__``.
    """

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
    """List the hooks of `obj`, or only those of its method `attr`. Each method's hooks are in running order."""
    return [
        HookInfo(name, entry.kind, entry.hook, entry.always_call, handle_for(obj, name, entry))
        for name, chain in chains_of(obj).items()
        if attr in (None, name)
        for entry in sorted(chain.entries, key=lambda entry: entry.kind == "post")
    ]


def remove_hooks(obj: object, attr: str | None = None) -> int:
    """Remove all hooks of `obj`, or only those of its method `attr`. Return how many were removed."""
    with lock:
        count = len(list_hooks(obj, attr))
        kept = {name: chain for name, chain in chains_of(obj).items() if attr not in (None, name)}
        set_chains(obj, kept, copy_methods)
    return count


def add_hook(obj: object, attr: str, entry: Entry, prepend: bool = False) -> RemovableHandle:
    """Validate the method `attr` and the hook in `entry`, add the hook to `obj`, and return its handle."""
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
