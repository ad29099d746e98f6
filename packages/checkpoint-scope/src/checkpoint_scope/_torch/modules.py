"""Access to the private attributes of nn.Module, such as its dicts of hooks."""

import functools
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


def pre_hooks_of(module: torch.nn.Module) -> dict[int, Any]:
    """Return the dict that holds the forward pre-hooks of `module`. It is not a copy."""
    return module._forward_pre_hooks


def forward_hooks_of(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def global_forward_hooks() -> list[Any]:
    """Return the forward hooks and pre-hooks that run for every module."""
    source = torch.nn.modules.module
    return [*source._global_forward_pre_hooks.values(), *source._global_forward_hooks.values()]


def derives_from(module: torch.nn.Module, *names: str) -> bool:
    """Return whether the class of `module`, or one of its bases, has one of `names`. That needs no import."""
    return not _class_names(type(module)).isdisjoint(names)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


def is_sharded(module: torch.nn.Module) -> bool:
    """Return whether FSDP gathers the weights of `module`, in a hook that must run outside any checkpoint scope."""
    return derives_from(module, "FSDPModule", "FullyShardedDataParallel")


def sharded_parameters(module: torch.nn.Module) -> list[dict[str, Any]]:
    """If `module` is sharded, return the dicts that hold its parameters and those of its submodules.

    These dicts must never be restored, because FSDP swaps their entries whenever it gathers or frees weights.
    """
    return [part._parameters for part in module.modules()] if is_sharded(module) else []
