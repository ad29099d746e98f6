"""Scoping chosen submodules of a model without editing it.

This uses forward hooks, not a wrapper or a subclass. They are told which module they run on, so copies and
DataParallel replicas work, and they leave the class to parametrize and FSDP2, which both replace it.
"""

import difflib
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from . import _compat, _scope
from ._options import Keep, Options, Through, accepts, as_tuple, caller_location

#: A class, a glob for the names of `named_modules()`, or a predicate `to(module)` or `to(name, module)`.
Selector = type[nn.Module] | str | Callable[..., Any]


class ApplyHandle:
    """What `apply` returns. As a context manager, it calls `remove` on exit."""

    def __init__(self, names: tuple[str, ...], hooks: list[RemovableHandle], modules: Iterable[nn.Module] = ()) -> None:
        #: The names of the chosen submodules.
        self.names = names
        self._hooks = hooks
        self._modules = [weakref.ref(module) for module in modules]

    def remove(self) -> None:
        """Take the scopes off. Calling it again does nothing. Copies of the model keep theirs."""
        while self._hooks:
            self._hooks.pop().remove()
        while self._modules:
            if (module := self._modules.pop()()) is not None:
                for table in _compat.empty_hook_tables(module):
                    if type(getattr(module, table)) is _TrainingHooks:  # a pickle would still need this package
                        setattr(module, table, OrderedDict())

    def __enter__(self) -> "ApplyHandle":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.remove()


def apply(
    model: nn.Module,
    to: Selector | Iterable[Selector],
    *,
    enabled: bool = True,
    keep: Keep = None,
    name: str | None = None,
    verify: bool = False,
    through: Through = None,
) -> ApplyHandle:
    """Run the forward of each chosen submodule in a `gradient_checkpoint_scope`.

        handle = checkpoint_scope.apply(model, LlamaDecoderLayer, keep="expensive")

    Args:
        model: It is changed in place. Its classes, `state_dict` and copies work as before.
        to: A class; a glob such as `"model.layers.*"` for the names of `named_modules()`; a predicate `to(module)`
            or `to(name, module)`; or a list of these. Modules within a chosen one share its scope.
        name: A prefix for the scopes' names, which are otherwise those of the submodules.
        enabled, keep, verify, through: As for `gradient_checkpoint_scope`.

    Raises:
        ValueError: If anything in `to` matches no submodule. The model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"apply takes the model first, an nn.Module, not {model!r}")
    options = Options(caller_location(), keep, name, verify, through)
    chosen = _choose(model, as_tuple(to))
    hooks = []
    fused = {m for layer in model.modules() if isinstance(layer, nn.TransformerEncoderLayer) for m in layer.modules()}
    if enabled:
        for path, module in chosen.items():
            if module in fused:
                for table in _compat.empty_hook_tables(module):
                    setattr(module, table, _TrainingHooks())
            named = options.named(":".join(filter(None, [name, path or type(module).__name__])))
            # Innermost, so that other hooks, such as FSDP's gather and release, stay outside the scope.
            hooks.append(module.register_forward_pre_hook(partial(_before_forward, named)))
            hooks.append(module.register_forward_hook(partial(_after_forward, named), prepend=True, always_call=True))
    return ApplyHandle(tuple(chosen), hooks, [m for m in chosen.values() if m in fused])


def _choose(model: nn.Module, selectors: tuple[Any, ...]) -> dict[str, nn.Module]:
    if not selectors:
        raise ValueError("apply was given nothing to match: pass a class, a name glob or a predicate as `to`")
    modules = dict(model.named_modules(remove_duplicate=False))
    matched: set[str] = set()
    for selector in selectors:
        matches = _matcher(selector)
        paths = {path for path, module in modules.items() if matches(path, module)}
        if not paths:
            raise ValueError(_no_match(selector, modules))
        matched |= paths
    chosen: dict[nn.Module, str] = {}
    within: tuple[str, ...] = ()
    for path, module in modules.items():
        # A container is never called, so it would hide its children and do nothing itself.
        callable_match = path in matched and type(module).forward is not nn.Module.forward
        if callable_match and not path.startswith(within):
            chosen.setdefault(module, path)
            within = (f"{path}." if path else "",)  # descendants follow their ancestor directly
    if not chosen:
        first = next(path for path in modules if path in matched)
        children = f"{first}.*" if first else "*"
        raise ValueError(f"{first!r} has no forward to put in a scope. To choose the modules in it, use {children!r}")
    return {path: module for module, path in chosen.items()}


def _matcher(selector: Any) -> Callable[[str, nn.Module], Any]:
    if isinstance(selector, str):
        return lambda path, module: fnmatchcase(path, selector) and (path != "" or selector == "")
    if isinstance(selector, type):
        return lambda path, module: isinstance(module, selector)
    if callable(selector) and not isinstance(selector, nn.Module):
        if accepts(selector, 1):
            return lambda path, module: selector(module)
        if accepts(selector, 2):
            return selector  # type: ignore[no-any-return]
    shown = f"an instance of {type(selector).__name__}" if isinstance(selector, nn.Module) else repr(selector)
    raise TypeError(f"`to` takes a class, a name glob, or a predicate of (module) or (name, module), not {shown}")


def _no_match(selector: Any, modules: dict[str, nn.Module]) -> str:
    classes = list(dict.fromkeys(type(module).__name__ for module in modules.values()))
    paths = [path for path in modules if path]
    wanted = selector if isinstance(selector, str) else getattr(selector, "__name__", repr(selector))
    globs = [".".join("*" if part.isdigit() else part for part in path.split(".")) for path in paths]
    names = list(dict.fromkeys(globs if "*" in wanted else paths))
    near = [repr(path) for path in names if path.endswith(f".{wanted}")][:3]
    near = near or [repr(path) for path in difflib.get_close_matches(wanted, names)]
    near += [f"the class {name}" for name in difflib.get_close_matches(wanted, classes)]
    if near:
        hint = f"Did you mean {' or '.join(near)}?"
    else:
        hint = f"It has the classes {', '.join(classes[:12])} and the names {', '.join(map(repr, names[:8]))}."
    return f"{wanted!r} matches no submodule of {classes[0]}. {hint}"


@_compat.never_compiled
def _before_forward(options: Options, module: nn.Module, args: object) -> None:
    if not torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
        _begin_call(options, module)


@_compat.never_compiled
def _after_forward(options: Options, module: nn.Module, args: object, output: object) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _end_call(options, module)


class _Call:
    """One running forward, and the owner of its scope."""

    def __init__(self, options: Options, module: nn.Module, frame: object) -> None:
        self.key = (id(options), id(module))
        self.frame = id(frame)


class _Calls(threading.local):
    def __init__(self) -> None:
        self.running: list[_Call] = []


_calls = _Calls()


class _FrameGuard:
    """Ends a call when its frame is freed: torch runs no forward hook after a KeyboardInterrupt."""

    def __init__(self, call: _Call) -> None:
        self.call = call

    @_compat.hidden_from_dynamo
    def __del__(self) -> None:
        if self.call in _calls.running:
            _close(self.call)


@_compat.hidden_from_dynamo
def _begin_call(options: Options, module: nn.Module) -> None:
    frame: Any = sys._getframe()
    while frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    # A stored traceback, as in a notebook, keeps an interrupted frame and its guard alive.
    while _calls.running and not _is_running(_calls.running[-1], frame):
        _close(_calls.running[-1])
    call = _Call(options, module, frame)
    _calls.running.append(call)
    frame.f_locals[f"checkpoint_scope_{id(call)}"] = _FrameGuard(call)
    _scope.open_scope(call, options)


@_compat.hidden_from_dynamo
def _end_call(options: Options, module: nn.Module) -> None:
    for call in reversed(_calls.running):
        if call.key == (id(options), id(module)):
            _close(call)
            break


def _close(call: _Call) -> None:
    _calls.running.remove(call)
    _scope.close_scope(call)


def _is_running(call: _Call, frame: Any) -> bool:
    while frame is not None and id(frame) != call.frame:
        frame = frame.f_back
    return frame is not None


class _TrainingHooks(OrderedDict[int, Any]):
    """A table of hooks that counts as empty while it has only ours and gradients are off.

    nn.TransformerEncoderLayer gives up its fused inference kernel, and so changes its results, if it finds any hook.
    """

    def __len__(self) -> int:
        hooks = [hook for _, hook in self.items()]
        only_ours = all(getattr(hook, "func", None) in (_before_forward, _after_forward) for hook in hooks)
        return 0 if only_ours and not torch.is_grad_enabled() else len(hooks)
