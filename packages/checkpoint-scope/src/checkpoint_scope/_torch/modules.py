"""The private attributes of nn.Module."""

import torch


def empty_hook_tables(module: torch.nn.Module) -> list[str]:
    """The names of those of the module's tables of forward hooks that have no entry."""
    return [name for name in ("_forward_pre_hooks", "_forward_hooks") if not list(getattr(module, name))]
