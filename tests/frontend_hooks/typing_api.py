"""Calls that a user's type checker must accept or reject.

This file is never run. mypy checks it, and fails if a line that is marked as a type error has no error.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

import frontend_hooks as hooks


class Scale(hooks.ForwardHooksMixin):
    k = 10

    def __call__(self, x: int) -> int:
        return self.k * x

    def named_modules(self) -> Iterator[tuple[str, "Scale"]]:
        yield "", self


def post(obj: Scale, args: tuple[int], kwargs: dict[str, Any], result: int) -> int:
    return result + obj.k


def pre(obj: Scale, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[int], dict[str, Any]]:
    return (args[0] + 1,), kwargs


def pre_without_kwargs(obj: Scale, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int]:
    return (1,)


def torch_style(module: nn.Module, args: tuple[Any, ...], result: Any) -> None: ...


def accepted(scale: Scale, module: nn.Linear) -> None:
    stored: hooks.PostHook[Scale] = post
    before: hooks.PreHook[Scale] = pre
    handle: hooks.RemovableHandle = hooks.setup_post_hook_on_method(scale, "__call__", stored, always_call=True)
    with hooks.setup_pre_hook_on_method(scale, "__call__", before, prepend=True) as inner:
        inner.remove()
    handle.remove()
    hooks.register_forward_hook(module, lambda obj, args, kwargs, result: result / obj.in_features)
    hooks.register_forward_pre_hook(scale, lambda *_: None)
    scale.register_forward_hook(post)
    scale.register_forward_pre_hook(pre)
    with hooks.capture(module, "*", inputs=True) as record, hooks.capture(scale, ""):
        print(record[""][0], record.inputs[""][0].kwargs.keys())
    print(hooks.remove_hooks(scale) + 1, [info.attr.upper() for info in hooks.list_hooks(scale)])


def rejected(scale: Scale, module: nn.Linear) -> None:
    hooks.setup_post_hook_on_method(module, "forward", post)  # type: ignore[arg-type]
    hooks.setup_post_hook_on_method(module, "forward", torch_style)  # type: ignore[arg-type]
    hooks.setup_post_hook_on_method(scale, scale.__call__, post)  # type: ignore[arg-type]
    hooks.setup_post_hook_on_method(scale, "__call__", lambda obj, args, kwargs, result: obj.kk)  # type: ignore[attr-defined]
    hooks.setup_pre_hook_on_method(scale, "__call__", pre_without_kwargs)  # type: ignore[arg-type]
    hooks.setup_pre_hook_on_method(scale, "__call__", pre, always_call=True)  # type: ignore[call-arg]
    hooks.register_forward_hook("not callable", lambda *_: None)  # type: ignore[type-var]
    scale.register_forward_hook(pre)  # type: ignore[arg-type]
    hooks.capture(object(), "*")  # type: ignore[arg-type]
    hooks.capture(module, ["a", "b"])  # type: ignore[arg-type]
