"""Special cases for other libraries, such as transformers and peft, and for torch's wrappers DDP and FSDP.

Their classes are recognised by name, so that none of them has to be imported.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from .._torch.modules import derives_from

#: If a container's name has one of these words, its members are assumed to run side by side on the same input, as
#: experts do, and not one after the other.
_PARALLEL = ("expert", "head", "branch", "moe")


def is_declared_layer(module: nn.Module) -> bool:
    """Return whether transformers' own gradient checkpointing would treat `module` as one layer."""
    return derives_from(module, "GradientCheckpointingLayer")


def is_adapted_linear(module: nn.Module) -> bool:
    """Return whether `module` is a single linear layer, with or without an adapter such as LoRA."""
    return hasattr(module, "in_features")


def holds_parallel_members(name: str) -> bool:
    return any(word in name.lower() for word in _PARALLEL)


def has_dropout(module: nn.Module) -> bool:
    """Return whether `module` uses dropout.

    A call of `F.dropout` cannot be seen from outside. So look for a positive float attribute that has "drop" in its own
    name or in the class's name, such as `attention_dropout`.
    """
    chances = (value for name, value in vars(module).items() if "drop" in f"{type(module).__name__}{name}".lower())
    return any(isinstance(chance, float) and chance > 0 for chance in chances)


def layer_drop(model: nn.Module) -> list[tuple[Any, float]]:
    """Return each module or config that sets `layerdrop`, transformers' chance of skipping a layer, with the value."""
    holders = (holder for module in model.modules() for holder in (module, vars(module).get("config")))
    chances = ((holder, getattr(holder, "__dict__", {}).get("layerdrop")) for holder in holders)
    return [(holder, chance) for holder, chance in chances if isinstance(chance, float) and chance]


# ---- distributed training ----


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside a DDP wrapper, or `model` itself if it is not wrapped.

    A plan names submodules relative to the unwrapped model, so the same plan works with and without DDP.
    """
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def has_bucket_views(model: nn.Module) -> bool:
    """Return whether `model` is a DDP wrapper that makes the gradients views of its buckets."""
    return getattr(model, "gradient_as_bucket_view", False) is True


def unsharded_class_name(module: nn.Module) -> str:
    """Return the module's original class name. FSDP2 swaps in a subclass whose name has the prefix "FSDP"."""
    return type(module).__name__.removeprefix("FSDP")


def sharded_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters() if hasattr(parameter, "device_mesh"))


def reshard(model: nn.Module) -> None:
    """Have FSDP2 free any weights that a forward pass left gathered.

    Until then, `model.parameters()` returns the gathered copies instead of the sharded parameters.
    """
    for module in model.modules():
        if derives_from(module, "FSDPModule"):
            module.reshard()  # type: ignore[operator]


def is_distributed_wrapper(module: nn.Module) -> bool:
    """Return whether `module` is a wrapper for distributed training, such as DDP.

    A wrapper's attributes mirror state in C++ and on other ranks. So `fit` must not restore them after running the
    step, as it does for other modules.
    """
    return derives_from(module, "DistributedDataParallel", "FullyShardedDataParallel", "DeepSpeedEngine")


def communication_states(wrapper: nn.Module) -> Iterator[object]:
    """Yield the state of each communication hook of `wrapper`, such as PowerSGD's accumulated error."""
    attributes = vars(wrapper)
    yield from (state for _, state in attributes.get("_comm_hooks", ()))
    yield attributes.get("_comm_hook_state")
