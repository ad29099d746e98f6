"""Finding the blocks of a model: the submodules in which `fit` may have ops recomputed.

The layers of a network make the best blocks, because few tensors pass from one layer to the next, so little has to be
stored. The modules outside the layers, such as the embedding and the head, become blocks too.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass

import torch
from torch import nn

from .._compiled import is_compiled
from .._select import Selector, choose, has_forward
from .._torch.modules import is_sharded
from .libraries import holds_parallel_members, is_adapted_linear, is_declared_layer, unwrapped

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True)
class Block:
    name: str
    module: nn.Module
    #: If the module holds many layers, as a long `nn.Sequential` does, these are the submodules before which `Splitter`
    #: may store the live tensors. Backward then recomputes the module in parts instead of all at once.
    joints: tuple[nn.Module, ...] = ()


def find_blocks(model: nn.Module, to: Selector | Iterable[Selector] | None) -> list[Block]:
    """Return the submodules that `to` selects or, if `to` is None, the model's layers and the modules between them.

    If `model` is wrapped in DDP, `to` is matched against the wrapper, but the returned names are relative to the model
    inside it.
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
    """Return the ancestors of the modules in `blocks`, except those without a `forward`, such as a `ModuleList`."""
    names = {block.name.rsplit(".", depth)[0] for block in blocks for depth in range(1, block.name.count(".") + 1)}
    names |= {"" for block in blocks if block.name}
    return [Block(name, module) for name in sorted(names) if has_forward(module := model.get_submodule(name))]


def parts_of(blocks: Iterable[Block]) -> list[Block]:
    """Return the descendants of the modules in `blocks` that have both a `forward` and children."""
    inside = (pair for block in blocks for pair in list(block.module.named_modules(prefix=block.name))[1:])
    return [Block(name, module) for name, module in inside if _can_be_block(module)]


def _can_be_block(module: nn.Module) -> bool:
    return (
        has_forward(module)
        and next(module.children(), None) is not None
        and not isinstance(module, torch.jit.ScriptModule)
    )


def as_called(blocks: Iterable[Block], called: Set[str]) -> list[Block]:
    """Replace each module in `blocks` that the step never called with its outermost submodules that were called.

    `called` has the names of the modules that were called. A step can use a module without calling its `forward`, for
    example through `flow.inverse(x)`, and hooks on that module would then never fire.
    """
    found: list[Block] = []
    for block in blocks:
        parts = [] if block.name in called else [part for part in parts_of([block]) if part.name in called]
        prefixes = tuple(f"{part.name}." for part in parts)
        found += [part for part in parts if not part.name.startswith(prefixes)] or [block]
    return found


def skipped_layers(blocks: Iterable[Block], called: Set[str]) -> list[str]:
    """Return the names of numbered layers, such as `layers.3`, that did not run while a sibling of their class did."""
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
    # a TorchScript module accepts no hooks, so it cannot be checkpointed
    if isinstance(module, torch.jit.ScriptModule):
        return
    if is_compiled(module):
        if name:  # an empty name means the whole model, and recomputing all of it at once would save no memory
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
    """Return whether `module` has at least two weight matrices, as the layers of nearly all architectures do."""
    matrices = (parameter for parameter in module.parameters() if parameter.dim() > 1)
    return has_forward(module) and next(matrices, None) is not None and next(matrices, None) is not None


def _layers_in(module: nn.Module) -> list[nn.Module]:
    """Return the children of `module` that look like layers of a network.

    Such a child has at least two weight matrices. Either it is in a container such as `nn.ModuleList`, or it has a
    sibling of the same class.
    """
    children = [child for child in module.children() if _is_deep(child) and not is_adapted_linear(child)]
    counts = Counter(map(type, children))
    return [child for child in children if isinstance(module, _CONTAINERS) or counts[type(child)] > 1]


def _is_stage(layer: nn.Module) -> bool:
    """Return whether most of the weights of `layer` are in a sequence of smaller layers, as in a stage of a ResNet."""
    for key, container in [("", layer), *layer.named_children()]:
        if isinstance(container, _CONTAINERS) and not holds_parallel_members(key):
            inner = _layers_in(container)
            if len(set(map(type, inner))) == 1 and 2 * sum(map(_weights, inner)) >= _weights(layer):
                return True
    return False


def _weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _joints_of(module: nn.Module, *, is_root: bool) -> tuple[nn.Module, ...]:
    """Return the submodules before which `module` may be split, so that backward recomputes it in parts.

    These are the members of its outermost containers that have more than three members. If `module` is the whole model
    (`is_root`), its direct children count too.
    """
    if isinstance(module, _CONTAINERS) and len(module) > 3:
        return tuple(module.children())
    joints = [joint for child in module.children() for joint in _joints_of(child, is_root=False)]
    return (*joints, *(filter(has_forward, module.children()) if is_root else ()))
