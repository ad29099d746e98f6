"""Running chosen submodules of a model in checkpoint scopes, without editing the model's code.

`apply` adds forward hooks, and uses no wrapper or subclass. torch passes the module to a hook, so the same hook works
on copies of the model and on DataParallel replicas. Hooks also leave the module's class alone, which matters because
parametrize and FSDP2 replace that class.

Users' pickles refer to `ApplyHandle`, `_Hook`, `_before_forward`, `_after_forward`, `_before_blocks` and
`_TrainingHooks` in this module, so do not rename or move them.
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
    """The handle that `apply` returns, for removing the scopes. As a context manager, it calls `remove` on exit.

    If a handle is copied or pickled together with its model, the new handle removes the scopes of the new model.

    Attributes:
        names: The names of the chosen submodules.
    """

    def __init__(self, names: tuple[str, ...], hooks: list[RemovableHandle], modules: Iterable[nn.Module] = ()) -> None:
        self.names = names
        self._hooks = hooks
        #: The modules that need more cleanup in `remove` than removing hooks: those that got a `_TrainingHooks` dict,
        #: and the parents of blocks that a plan may have wrapped.
        self._modules = [weakref.ref(module) for module in modules]

    def remove(self) -> None:
        """Remove the scopes from the model. A second call does nothing. Copies of the model keep their scopes."""
        for hook in self._hooks:
            hook.remove()
        for module in self._live_modules():
            _compiled.leave(module)
            for table in empty_hook_tables(module):
                # Put a plain dict back. Otherwise, loading a pickle of the model would still need this package.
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
    """Add hooks that run each module in `scopes` in a scope with its options. If interrupted, remove them again.

    Args:
        rules: Only for a plan from `fit`: for each module, the rule that decides which of its ops are recomputed.
        parents: Only for a plan from `fit`: the modules that get a hook to check for compiled blocks below them.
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
            # Our pre-hook runs last and our forward hook first, so that other hooks run outside the scope. That matters
            # for FSDP, whose hooks gather and free the weights.
            planned = {} if rules is None else {"rule": rules[module]}
            before, after = (_Hook(function, options, **planned) for function in (_before_forward, _after_forward))
            hooks.append(module.register_forward_hook(after, prepend=True, always_call=True))
            hooks.append(module.register_forward_pre_hook(before))
        for module, blocks in parents.items():
            # Wrap the compiled blocks now, and not only from the parent's hook, because the training step may call the
            # blocks directly without calling their parent.
            _compiled.take_over(blocks, module)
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
        # TorchScript tries to compile a module's hooks, and first reads their `__name__`. Use that to explain the
        # failure.
        if name == "__name__":
            message += (
                ". This is a hook that checkpoint_scope added to the model, and torch.jit.script cannot compile it. "
                "Call remove() on what checkpoint_scope.apply or fit returned, then script the model"
            )
        raise AttributeError(message)


@never_compiled
def _before_forward(options: Options, module: nn.Module, args: object, rule: _calls.RuleForCall | None = None) -> None:
    if torch.compiler.is_dynamo_compiling():
        if rule is not None and torch.is_grad_enabled():
            _compiled.note_traced()
        return
    if rule is not None:
        _compiled.refuse_shallow_copy(module)
    if torch.is_grad_enabled() and (rule is None or _compiled.needs_scope(module)):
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
    """A module's dict of hooks that reports a length of 0 while gradients are off and all its hooks are ours.

    nn.TransformerEncoderLayer uses a fused kernel for inference only if it finds no hook on itself or its children. Our
    hooks do nothing in inference, so we hide them. Otherwise the layer would skip that kernel, and its results would
    change.
    """

    def __len__(self) -> int:
        hooks = [hook for _, hook in self.items()]
        only_ours = all(
            getattr(hook, "func", None) in (_before_forward, _after_forward, _before_blocks) for hook in hooks
        )
        return 0 if only_ours and not torch.is_grad_enabled() else len(hooks)
