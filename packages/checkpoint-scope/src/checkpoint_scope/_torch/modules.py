"""The private attributes of nn.Module."""

from typing import Any

import torch


def empty_hook_tables(module: torch.nn.Module) -> list[str]:
    """The attribute names of the module's dicts of forward hooks and pre-hooks that are empty."""
    return [name for name in ("_forward_pre_hooks", "_forward_hooks") if not list(getattr(module, name))]


def forward_hook_tables(module: torch.nn.Module) -> dict[str, Any]:
    """The dicts in which torch registers the module's forward hooks, by name. Their keys are the ids of handles."""
    names = ("_forward_pre_hooks", "_forward_hooks", "_forward_hooks_always_called")
    return {name: getattr(module, name) for name in names}


def is_built(module: torch.nn.Module) -> bool:
    """Whether `Module.__init__` has run, and a lazy module has had its first call, which changes its class."""
    return "_modules" in vars(module) and "_initialize_hook" not in vars(module)


def find_submodule(module: torch.nn.Module, name: str) -> torch.nn.Module | None:
    """Like `get_submodule`, but several times as fast, and None if there is no such module."""
    found: Any = module
    for key in name.split(".") if name else ():
        if (found := found._modules.get(key)) is None:
            break
    return found  # type: ignore[no-any-return]


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dict of parameters, not a copy. It does not have the parameters of submodules."""
    return module._parameters


def pre_hooks_of(module: torch.nn.Module) -> dict[int, Any]:
    """The module's own dict of forward pre-hooks, not a copy."""
    return module._forward_pre_hooks


def forward_hooks_of(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
