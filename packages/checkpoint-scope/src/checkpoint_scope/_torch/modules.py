"""The private attributes of nn.Module."""

from typing import Any

import torch


def empty_hook_tables(module: torch.nn.Module) -> list[str]:
    """The names of those of the module's tables of forward hooks that have no entry."""
    return [name for name in ("_forward_pre_hooks", "_forward_hooks") if not list(getattr(module, name))]


def forward_hook_tables(module: torch.nn.Module) -> dict[str, Any]:
    """The module's tables that have entries for a forward hook, by name. Each is keyed by the id of a hook's handle."""
    names = ("_forward_pre_hooks", "_forward_hooks", "_forward_hooks_always_called")
    return {name: getattr(module, name) for name in names}


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """The table itself, without the buffers of submodules."""
    return module._buffers


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """The table itself, without the parameters of submodules."""
    return module._parameters
