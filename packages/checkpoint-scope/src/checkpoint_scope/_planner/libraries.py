"""What the planner knows of other libraries and of torch's wrappers. Classes are matched by name, not imported."""

from collections.abc import Iterator
from typing import Any

from torch import nn

#: Words in the name of a container whose members run side by side on the same input, not one after the other.
_PARALLEL = ("expert", "head", "branch", "moe")


def _derives_from(module: nn.Module, *names: str) -> bool:
    return any(base.__name__ in names for base in type(module).__mro__)


def is_declared_layer(module: nn.Module) -> bool:
    """Whether transformers would checkpoint the module as one layer."""
    return _derives_from(module, "GradientCheckpointingLayer")


def is_adapted_linear(module: nn.Module) -> bool:
    """Whether the module is one linear layer, perhaps with an adapter as LoRA adds one."""
    return hasattr(module, "in_features")


def holds_parallel_members(name: str) -> bool:
    return any(word in name.lower() for word in _PARALLEL)


def has_dropout(module: nn.Module) -> bool:
    """Whether the module uses dropout. A call of `F.dropout` shows as an attribute that holds the probability."""
    chances = (value for name, value in vars(module).items() if "drop" in f"{type(module).__name__}{name}".lower())
    return any(isinstance(chance, float) and chance > 0 for chance in chances)


def layer_drop(model: nn.Module) -> list[tuple[Any, float]]:
    """Each module or config that has transformers' attribute `layerdrop`, with that chance of skipping a layer."""
    holders = (holder for module in model.modules() for holder in (module, vars(module).get("config")))
    chances = ((holder, getattr(holder, "__dict__", {}).get("layerdrop")) for holder in holders)
    return [(holder, chance) for holder, chance in chances if isinstance(chance, float) and chance]


# ---- distributed training ----


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP. A plan's names refer to that, so one plan serves the model with and without DDP."""
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def has_bucket_views(model: nn.Module) -> bool:
    """Whether DDP makes the gradients views of its buckets."""
    return getattr(model, "gradient_as_bucket_view", False) is True


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP gathers the module's weights. It does so in a hook, which has to run outside any scope."""
    return _derives_from(module, "FSDPModule", "FullyShardedDataParallel")


def unsharded_class_name(module: nn.Module) -> str:
    """The name that the module's class had before FSDP2, which swaps in a subclass named "FSDP" plus that name."""
    return type(module).__name__.removeprefix("FSDP")


def sharded_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters() if hasattr(parameter, "device_mesh"))


def reshard(model: nn.Module) -> None:
    """Have FSDP2 free the weights that a forward pass left gathered. Until then the model shows other parameters."""
    for module in model.modules():
        if _derives_from(module, "FSDPModule"):
            module.reshard()  # type: ignore[operator]


def is_distributed_wrapper(module: nn.Module) -> bool:
    """Whether the module is a wrapper such as DDP.

    Its attributes mirror state in C++ and on other ranks, so they must not be restored after a trial.
    """
    return _derives_from(module, "DistributedDataParallel", "FullyShardedDataParallel", "DeepSpeedEngine")


def communication_states(wrapper: nn.Module) -> Iterator[object]:
    """The states of a wrapper's communication hooks, such as the error that PowerSGD carries from step to step."""
    attributes = vars(wrapper)
    yield from (state for _, state in attributes.get("_comm_hooks", ()))
    yield attributes.get("_comm_hook_state")
