"""Access to the private attributes of nn.Module, such as its dicts of hooks."""

from typing import Any

import torch


def empty_hook_tables(module: torch.nn.Module) -> list[str]:
    """Return those of the attribute names `_forward_pre_hooks` and `_forward_hooks` whose dict is empty."""
    return [name for name in ("_forward_pre_hooks", "_forward_hooks") if not list(getattr(module, name))]


def forward_hook_tables(module: torch.nn.Module) -> dict[str, Any]:
    """Return the dicts that hold the forward hooks of `module`, by attribute name. Each is keyed by handle id."""
    names = ("_forward_pre_hooks", "_forward_hooks", "_forward_hooks_always_called")
    return {name: getattr(module, name) for name in names}


def is_built(module: torch.nn.Module) -> bool:
    """Return whether `module` is fully initialised.

    It is not before `Module.__init__` has run. Nor is a lazy module before its first call, which changes its class.
    """
    return "_modules" in vars(module) and "_initialize_hook" not in vars(module)


def find_submodule(module: torch.nn.Module, name: str) -> torch.nn.Module | None:
    """Return the submodule called `name`, or None. This is several times as fast as `module.get_submodule`."""
    found: Any = module
    for key in name.split(".") if name else ():
        if (found := found._modules.get(key)) is None:
            break
    return found  # type: ignore[no-any-return]


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """Return the dict that holds the parameters of `module`, without those of submodules. It is not a copy."""
    return module._parameters


def pre_hooks_of(module: torch.nn.Module) -> dict[int, Any]:
    """Return the dict that holds the forward pre-hooks of `module`. It is not a copy."""
    return module._forward_pre_hooks


def forward_hooks_of(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
