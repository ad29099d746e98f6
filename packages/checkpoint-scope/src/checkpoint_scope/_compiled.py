"""Applying a plan from `fit` to blocks that must be recomputed as a whole, such as compiled blocks.

A scope cannot record the ops of compiled code. torch.compile also traces a module's hooks, and ours do nothing when
traced. So before each forward pass, a hook on the blocks' parent module looks for compiled blocks, and wraps each in a
`_Detour`. The `_Detour` runs the block through `_rerun.py`, so that backward calls the whole block again. An uncompiled
block gets a `_Detour` too if the plan asks for it, for example because a scope cannot record its custom kernels.

Users' pickles refer to `Blocks` and `_Detour` in this module, so do not rename or move them.
"""

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ._engine.saved_hooks import in_transform
from ._rerun import Call, Watcher
from ._rerun_state import ForwardState
from ._torch.dynamo import at_trace_time, compiled_attribute, hidden_from_dynamo, uncompiled, wrapped_module
from ._torch.modules import find_submodule, pre_hooks_of


@dataclass(frozen=True, eq=False)
class Blocks:
    """The blocks of a plan that are below one parent module.

    Attributes:
        names: The blocks' names, relative to the parent.
        fit_whole: Whether the budget still holds if every block in which the plan recomputes something is recomputed as
            a whole. If not, compiled blocks run uncompiled, so that a scope can recompute just the planned ops.
        called_again: The names of those blocks that backward calls a second time even if they are not compiled.
    """

    names: tuple[str, ...]
    fit_whole: bool
    called_again: frozenset[str] = frozenset()


class _Local(threading.local):
    #: `is_in_detour` is True while a `_Detour` is running its block, and `is_planning` while `fit` is measuring a step.
    #: In either case, we do not warn that the plan has no effect when Dynamo traces one of its module hooks.
    is_in_detour = is_planning = False


_local = _Local()


def set_planning(is_planning: bool) -> None:
    _local.is_planning = is_planning


@hidden_from_dynamo
def before_forward(blocks: Blocks, parent: nn.Module) -> None:
    take_over(blocks, parent)
    # The parent is compiled although this hook runs eagerly, as after a graph break. The plan has no effect there.
    if is_compiled(parent):
        warn_of_idle_plan()


def take_over(blocks: Blocks, parent: nn.Module) -> None:
    """Wrap each block in a `_Detour` if it is compiled or is in `blocks.called_again`, unless it has one already."""
    for name in blocks.names:
        if (module := find_submodule(parent, name)) is None:
            continue
        if (detour := _detour_of(module)) is not None:
            if detour.is_current() and (type(detour) is _CompiledDetour or compiled_attribute(module) is None):
                continue
            detour.leave()
        if (attribute := compiled_attribute(module)) is not None:
            vars(module)[attribute] = _CompiledDetour(module, attribute, blocks, parent)
        elif name in blocks.called_again:
            vars(module)["forward"] = _Detour(module)


def leave(model: nn.Module) -> None:
    """Remove the `_Detour` wrappers of uninstalled plans from `model` now, instead of at each wrapper's next call."""
    for detour in filter(None, map(_detour_of, model.modules())):
        if not detour.is_current():
            detour.leave()


def is_compiled(module: nn.Module) -> bool:
    return type(_detour_of(module)) is _CompiledDetour or compiled_attribute(module) is not None


@hidden_from_dynamo
def needs_scope(module: nn.Module) -> bool:
    """Return whether a plan's hook should open a scope for `module`. It should not if a `_Detour` recomputes it."""
    if (detour := _detour_of(module)) is not None:
        return type(detour) is _CompiledDetour and not detour.blocks.fit_whole
    if not _local.is_in_detour and compiled_attribute(module) is not None:
        warn_of_idle_plan()
    return not _local.is_in_detour


@hidden_from_dynamo
def refuse_shallow_copy(module: nn.Module) -> None:
    """Raise an error if `module` has the `_Detour` of the module that it was copied from, which would run that one."""
    detour = _detour_of(module)
    if detour is not None and detour.module is not module and (type(detour) is _Detour or torch.is_grad_enabled()):
        raise RuntimeError(
            "a plan of checkpoint_scope.fit that calls blocks a second time does not work with nn.DataParallel or "
            "copy.copy of a block. Use DistributedDataParallel or copy.deepcopy. For uncompiled blocks, you can also "
            "pass `to=` to fit, which then calls no block a second time"
        )


@at_trace_time
def note_traced() -> None:
    """Warn that Dynamo is tracing a plan's hook, which then has no effect, unless a `_Detour` handles the block."""
    if not _local.is_in_detour:
        warn_of_idle_plan()


def warn_of_idle_plan() -> None:
    if not _local.is_planning:
        warnings.warn(
            "the plan of checkpoint_scope.fit cannot act inside this compiled code, so the step may exceed its budget. "
            "Compile each block by itself, with block.compile(), and then call fit",
            RuntimeWarning,
            stacklevel=2,
        )


def _detour_of(module: nn.Module) -> "_Detour | None":
    attributes = vars(module)
    for name in ("_compiled_call_impl", "forward"):
        if isinstance(found := attributes.get(name), _Detour):
            return found
    return None


class _Detour:
    """Wraps a module's uncompiled `forward`, so that backward recomputes the module by calling it again."""

    def __init__(self, module: nn.Module, attribute: str = "forward") -> None:
        self.module, self._attribute = module, attribute
        self._was_own = attribute in vars(module)
        self.__wrapped__: Callable[..., Any] = getattr(module, attribute)

    def _original(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._was_own:
            return self.__wrapped__(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)  # the class may have got another `forward`

    def is_current(self) -> bool:
        """Return whether the plan that added this wrapper is still installed."""
        return self._rule() is not None

    def leave(self) -> None:
        attributes = vars(self.module)
        if attributes.get(self._attribute) is self:
            attributes.update({self._attribute: self.__wrapped__}) if self._was_own else attributes.pop(self._attribute)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not torch.is_grad_enabled():
            return self._original(*args, **kwargs)
        return self._train(args, kwargs)

    @hidden_from_dynamo
    def _train(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.is_current():
            self.leave()
        elif not in_transform():  # torch.func forbids saved-tensor hooks
            return self._recomputed(args, kwargs)
        return self._original(*args, **kwargs)

    def _recomputed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (rule := self._rule()) is None:
            return self._run(*args, **kwargs)
        state = ForwardState(self.module, (args, kwargs))
        watcher = rule()  # while `fit` is measuring, this returns a `Watcher` that follows the block's two calls
        watcher = watcher if isinstance(watcher, Watcher) else Watcher()
        watcher.called(self.module, (args, kwargs))
        return Call(self.module, self._run, state, watcher, is_compiled=type(self) is _CompiledDetour).run(args, kwargs)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        was_inside = _local.is_in_detour
        try:
            _local.is_in_detour = True
            return self._original(*args, **kwargs)
        finally:
            _local.is_in_detour = was_inside

    def _rule(self) -> Any:
        hooks = [*pre_hooks_of(self.module).values(), *pre_hooks_of(wrapped_module(self.module)).values()]
        return next((hook.keywords["rule"] for hook in hooks if _is_ours(hook) and "rule" in hook.keywords), None)


class _CompiledDetour(_Detour):
    """Wraps a module's compiled function, so that backward recomputes the module by calling that function again."""

    def __init__(self, module: nn.Module, attribute: str, blocks: Blocks, parent: nn.Module) -> None:
        super().__init__(module, attribute)
        self.blocks, self._hooks = blocks, pre_hooks_of(parent)

    def is_current(self) -> bool:
        """Return whether the plan that added this wrapper still has its hook on the parent module."""
        return any(self.blocks is getattr(hook, "args", (None,))[0] for hook in self._hooks.values() if _is_ours(hook))

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or pickle the wrapped function instead of this wrapper. The copied plan adds its own wrapper later."""
        return (_same, (self.__wrapped__,)) if self._was_own else (getattr, (self.module, self._attribute))

    def _recomputed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.blocks.fit_whole:
            return super()._recomputed(args, kwargs)
        warnings.warn(
            "the plan of checkpoint_scope.fit keeps its budget only by recomputing parts of blocks, which compiled "
            "code does not allow. So its blocks run uncompiled. Call fit after compiling them, with a higher "
            "budget if it asks for one",
            RuntimeWarning,
            stacklevel=1,
        )
        return uncompiled(self.__wrapped__)(*args, **kwargs)


def _is_ours(hook: object) -> bool:
    return type(hook).__module__.partition(".")[0] == __package__


def _same(value: object) -> object:
    return value
