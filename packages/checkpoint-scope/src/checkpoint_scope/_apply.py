"""Scoping chosen submodules of a model without editing it.

`apply` adds forward hooks, and uses no wrapper or subclass. A hook is told which module it runs on, so copies of the
model and DataParallel replicas work. Hooks also leave the module's class alone, which parametrize and FSDP2 replace.

Users' pickles name `ApplyHandle`, `_Hook`, `_before_forward`, `_after_forward`, `_before_blocks` and
`_TrainingHooks` in this module.
"""

import weakref
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from . import _calls, _compiled
from ._options import Keep, Options, Through, caller_location
from ._select import Selector, choose
from ._torch.dynamo import never_compiled
from ._torch.modules import empty_hook_tables


class ApplyHandle:
    """What `apply` returns. As a context manager, it calls `remove` on exit.

    A handle that is copied or pickled together with its model removes the scopes of the copy.

    Attributes:
        names: The names of the chosen submodules.
    """

    def __init__(self, names: tuple[str, ...], hooks: list[RemovableHandle], modules: Iterable[nn.Module] = ()) -> None:
        self.names = names
        self._hooks = hooks
        #: The modules that were changed in other ways than by adding hooks, which `remove` must undo too.
        self._modules = [weakref.ref(module) for module in modules]

    def remove(self) -> None:
        """Take the scopes off. Calling it again does nothing. Copies of the model keep theirs."""
        for hook in self._hooks:
            hook.remove()
        for module in self._live_modules():
            _compiled.leave(module)
            for table in empty_hook_tables(module):
                # Without this, a pickle of the model would still need this package.
                if type(getattr(module, table)) is _TrainingHooks:
                    setattr(module, table, OrderedDict())
        self._hooks, self._modules = [], []

    def _live_modules(self) -> list[nn.Module]:
        return [module for reference in self._modules if (module := reference()) is not None]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_modules": self._live_modules()}  # weak references cannot be pickled

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _modules=[weakref.ref(module) for module in state["_modules"]])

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
    chosen = choose(model, to)
    scopes = {
        module: options.named(":".join(filter(None, [name, path or type(module).__name__])))
        for path, module in chosen.items()
    }
    return add_scopes(model, tuple(chosen), scopes if enabled else {})


def add_scopes(
    model: nn.Module,
    names: tuple[str, ...],
    scopes: Mapping[nn.Module, Options],
    rules: Mapping[nn.Module, _calls.RuleForCall] | None = None,
    parents: Mapping[nn.Module, _compiled.Blocks] | None = None,
) -> ApplyHandle:
    """Give each of these submodules of `model` its scope. If that is interrupted, none gets one.

    Args:
        rules: For a plan, the rule of each submodule.
        parents: For a plan, the modules that look out for compiled blocks below them.
    """
    parents = parents or {}
    fused = {m for layer in model.modules() if isinstance(layer, nn.TransformerEncoderLayer) for m in layer.modules()}
    hooks: list[RemovableHandle] = []
    handle = ApplyHandle(names, hooks, [*fused.intersection(scopes), *parents])
    try:
        for module in fused.intersection([*scopes, *parents]):
            for table in empty_hook_tables(module):
                setattr(module, table, _TrainingHooks())
        for module, blocks in parents.items():
            hooks.append(module.register_forward_pre_hook(_Hook(_before_blocks, blocks)))
        for module, options in scopes.items():
            # Ours are the innermost hooks, so that others, such as FSDP's gather and release, run outside the scope.
            planned = {} if rules is None else {"rule": rules[module]}
            before, after = (_Hook(function, options, **planned) for function in (_before_forward, _after_forward))
            hooks.append(module.register_forward_hook(after, prepend=True, always_call=True))
            hooks.append(module.register_forward_pre_hook(before))
        for module, blocks in parents.items():
            _compiled.take_over(blocks, module)  # now too, since a step may call the blocks without their parent
    except BaseException:
        handle.remove()
        raise
    return handle


def belongs_to_plan(hook: object) -> bool:
    return isinstance(hook, _Hook) and ("rule" in hook.keywords or hook.func is _before_blocks)


class _Hook(partial[None]):
    """One of our forward hooks, bound to the options of its scope. The hooks of a plan also have the keyword `rule`."""

    def __getattr__(self, name: str) -> Any:
        message = f"{type(self).__name__!r} object has no attribute {name!r}"
        if name == "__name__":  # TorchScript compiles a module's hooks too, and begins by asking for their names
            message += (
                ". This is a hook that checkpoint_scope added to the model, and torch.jit.script cannot compile it. "
                "Call remove() on what checkpoint_scope.apply or fit returned, then script the model"
            )
        raise AttributeError(message)


@never_compiled
def _before_forward(options: Options, module: nn.Module, args: object, rule: _calls.RuleForCall | None = None) -> None:
    if not torch.is_grad_enabled():
        return
    if torch.compiler.is_dynamo_compiling():
        if rule is not None:
            _compiled.note_traced()
    elif rule is None or _compiled.needs_scope(module):
        _calls.begin_call(options, module, rule)


@never_compiled
def _before_blocks(blocks: _compiled.Blocks, module: nn.Module, args: object) -> None:
    if not torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
        _compiled.before_forward(blocks, module)


@never_compiled
def _after_forward(options: Options, module: nn.Module, args: object, output: object, rule: object = None) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _calls.end_call(options, module)


class _TrainingHooks(OrderedDict[int, Any]):
    """A module's table of hooks that reports a length of 0 while gradients are off and all its hooks are ours.

    nn.TransformerEncoderLayer has a fused kernel for inference, which it uses only if it finds no hook on itself or its
    children. Our hooks do nothing in inference, so they must not cost it that kernel and so change its results.
    """

    def __len__(self) -> int:
        hooks = [hook for _, hook in self.items()]
        only_ours = all(
            getattr(hook, "func", None) in (_before_forward, _after_forward, _before_blocks) for hook in hooks
        )
        return 0 if only_ours and not torch.is_grad_enabled() else len(hooks)
