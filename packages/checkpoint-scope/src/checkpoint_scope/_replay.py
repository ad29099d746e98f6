"""Running recipes."""

from typing import Any

import torch
from torch import Tensor

from . import _compat, _errors, _settings, _tensors
from ._inputs import Input
from ._recipes import Step, Value, ancestors
from ._tensors import Geometry


def compute(value: Value) -> None:
    """Give `value` its data, running only those of its ancestors that have none, and using their recipes up."""
    pending = ancestors([value])
    pending.reverse()
    with _compat.below_autograd(), _compat.no_torch_function():
        while pending:
            _run(pending.pop())


def view(value: Value, geometry: Geometry) -> Tensor:
    data = value.data
    assert data is not None
    return data if geometry == value.geometry else _tensors.view_of(data.untyped_storage(), geometry)


def _run(value: Value) -> None:
    step = value.step
    if step is None:  # came with a sibling
        return
    args, kwargs, target = _arguments(step)
    op = step.op
    now = _settings.current(op.uses_libraries)
    if now == step.settings and step.draw is None:
        result = op.call(*args, **kwargs)
    else:
        with _settings.switched(now, step.settings):
            result = op.call(*args, **kwargs) if step.draw is None else step.draw.repeat(op, args, kwargs)
    if step.siblings is None:
        _finish(value, step, result if target is None else target)
    else:
        for position, reference in step.siblings.items():
            if (sibling := reference()) is not None:
                _finish(sibling, step, result[position])


def _finish(value: Value, step: Step, data: Tensor) -> None:
    geometry = _tensors.geometry_of(data)
    if value.checksum is not None and value.checksum[0] != _tensors.checksum(data.untyped_storage()):
        op = f"{step.op} (called at {value.checksum[1]}; the first op that differs)"
        raise _errors.result_differs(step.site, op, _tensors.describe(geometry), verified=True)
    value.data, value.geometry, value.step = data, geometry, None


def _arguments(step: Step) -> tuple[list[Any], dict[str, Any], Tensor | None]:
    """Fill in a step's tensors, and take its sources from it. Also returns the tensor that it writes."""
    sources = step.sources
    if sources is None:
        raise _errors.failed_before(step.site, str(step.op))
    tensors = []
    for _, source, geometry in sources:
        if type(source) is Value:
            tensors.append(view(source, geometry))
        elif type(source) is Input:
            tensors.append(source.read(step.site, step.op))
        else:
            tensors.append(torch.empty_strided(geometry[1], geometry[2], dtype=geometry[0], device=source.device))  # type: ignore[union-attr]
    step.sources = None
    for _, source, _ in sources:
        if type(source) is Value:
            source.readers -= 1

    target = None
    if step.target is not None:
        index = [place for place, _, _ in sources].index(step.target)
        old = sources[index][1]
        if type(old) is Value and old.readers:  # others still need the old value, so write to a copy
            private = _tensors.copy_of(tensors[index].untyped_storage())
            for i, (_, source, geometry) in enumerate(sources):
                if source is old:
                    tensors[i] = _tensors.view_of(private, geometry)
        target = tensors[index]

    args, kwargs = step.args.copy(), step.kwargs.copy()
    for ((key, item), _, _), tensor in zip(sources, tensors):  # noqa: B905 (strict= doubles the cost of zip)
        holder: Any = args if type(key) is int else kwargs
        if item is None:
            holder[key] = tensor
        else:
            if holder[key] is (step.args if holder is args else step.kwargs)[key]:  # type: ignore[index]
                holder[key] = holder[key].copy()
            holder[key][item] = tensor
    return args, kwargs, target
