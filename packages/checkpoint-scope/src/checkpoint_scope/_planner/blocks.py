"""Finding the blocks of a model: the submodules that a plan may put in a scope.

The layers of a network make the best blocks, since little passes from one to the next. What lies between the layers,
such as the embedding or the head, forms blocks too.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass

import torch
from torch import nn

from .._compiled import is_compiled
from .._select import Selector, choose, has_forward
from .libraries import holds_parallel_members, is_adapted_linear, is_declared_layer, is_sharded, unwrapped

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True)
class Block:
    name: str
    module: nn.Module
    #: For a block that is much more than one layer: the submodules at whose inputs a trial may split it.
    joints: tuple[nn.Module, ...] = ()


def find_blocks(model: nn.Module, to: Selector | Iterable[Selector] | None) -> list[Block]:
    """The submodules that `to` chooses or, without `to`, the model's layers and the modules between them.

    `to` is matched against `model` as it is given. The blocks' names are relative to `unwrapped(model)`.
    """
    inside = unwrapped(model)
    found = {block.module: block for block in _blocks_in("", inside, is_layer=False)}
    if to is None:
        return list(found.values())
    names = {module: name for name, module in inside.named_modules()}
    blocks = []
    for chosen in choose(model, to).values():
        module = unwrapped(chosen)
        inner = tuple(other for other in module.modules() if other in found)
        blocks.append(Block(names[module], module, found[module].joints if module in found else inner))
    return blocks


def enclosing(model: nn.Module, blocks: Iterable[Block]) -> list[Block]:
    """The modules that hold these blocks and can be called."""
    names = {block.name.rsplit(".", depth)[0] for block in blocks for depth in range(1, block.name.count(".") + 1)}
    names |= {"" for block in blocks if block.name}
    return [Block(name, module) for name in sorted(names) if has_forward(module := model.get_submodule(name))]


def parts_of(blocks: Iterable[Block]) -> list[Block]:
    """The submodules of these blocks that have submodules of their own and can be called."""
    inside = (pair for block in blocks for pair in list(block.module.named_modules(prefix=block.name))[1:])
    return [Block(name, module) for name, module in inside if _can_be_block(module)]


def _can_be_block(module: nn.Module) -> bool:
    return (
        has_forward(module)
        and next(module.children(), None) is not None
        and not isinstance(module, torch.jit.ScriptModule)
    )


def as_called(blocks: Iterable[Block], called: Set[str]) -> list[Block]:
    """Replace each block that the step did not call with the outermost of its submodules that the step did call.

    A step can bypass a block's `forward`, for example by calling `flow.inverse`.
    """
    found: list[Block] = []
    for block in blocks:
        parts = [] if block.name in called else [part for part in parts_of([block]) if part.name in called]
        prefixes = tuple(f"{part.name}." for part in parts)
        found += [part for part in parts if not part.name.startswith(prefixes)] or [block]
    return found


def skipped_layers(blocks: Iterable[Block], called: Set[str]) -> list[str]:
    """The numbered blocks that did not run, although a sibling of the same class did."""
    kinds = {
        block.name: (parent, type(block.module))
        for block in blocks
        for parent, _, key in [block.name.rpartition(".")]
        if key.isdecimal()
    }
    running = {kind for name, kind in kinds.items() if name in called}
    return [name for name, kind in kinds.items() if name not in called and kind in running]


def _blocks_in(name: str, module: nn.Module, *, is_layer: bool) -> Iterator[Block]:
    descendants = list(module.modules())[1:]
    if isinstance(module, torch.jit.ScriptModule):  # a scripted module accepts no hooks
        return
    if is_compiled(module):
        if name:  # recomputing the whole model at once would save nothing
            yield Block(name, module)
        return
    if not has_forward(module) or any(is_declared_layer(other) or is_sharded(other) for other in descendants):
        descend = True
    elif is_declared_layer(module):
        descend, is_layer = False, True
    elif is_layer:
        descend = _is_stage(module)
    else:
        descend = any(map(_layers_in, module.modules())) or any(map(is_compiled, descendants))
    if descend:
        layers = _layers_in(module)
        for key, child in module.named_children():
            yield from _blocks_in(f"{name}.{key}" if name else key, child, is_layer=child in layers)
    elif descendants or not name or any(True for _ in module.parameters()):
        joints = () if is_layer else _joints_of(module, is_root=not name)
        yield Block(name, module, tuple(each for each in joints if not isinstance(each, torch.jit.ScriptModule)))


def _is_deep(module: nn.Module) -> bool:
    """Whether the module has at least two weight matrices, as the layers of nearly all architectures do."""
    matrices = (parameter for parameter in module.parameters() if parameter.dim() > 1)
    return has_forward(module) and next(matrices, None) is not None and next(matrices, None) is not None


def _layers_in(module: nn.Module) -> list[nn.Module]:
    """The children that look like layers: `_is_deep` holds, and they are in a container or share a sibling's class."""
    children = [child for child in module.children() if _is_deep(child) and not is_adapted_linear(child)]
    counts = Counter(map(type, children))
    return [child for child in children if isinstance(module, _CONTAINERS) or counts[type(child)] > 1]


def _is_stage(layer: nn.Module) -> bool:
    """Whether what looks like a layer is mostly a sequence of smaller layers, as the stages of a ResNet are."""
    for key, container in [("", layer), *layer.named_children()]:
        if isinstance(container, _CONTAINERS) and not holds_parallel_members(key):
            inner = _layers_in(container)
            if len(set(map(type, inner))) == 1 and 2 * sum(map(_weights, inner)) >= _weights(layer):
                return True
    return False


def _weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _joints_of(module: nn.Module, *, is_root: bool) -> tuple[nn.Module, ...]:
    """The submodules at whose inputs a trial may split `module`.

    These are the members of its outermost long containers and, if it is the whole model, its children too.
    """
    if isinstance(module, _CONTAINERS) and len(module) > 3:
        return tuple(module.children())
    joints = [joint for child in module.children() for joint in _joints_of(child, is_root=False)]
    return (*joints, *(filter(has_forward, module.children()) if is_root else ()))
