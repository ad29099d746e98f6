"""Running recipes."""

import copy
from typing import Any

from torch import Tensor

from . import _compat, _errors, _settings, _tensors
from ._inputs import Input
from ._recipes import Place, Source, Step, Value, ancestors
from ._settings import Settings


def compute(value: Value) -> None:
    """Give `value` its data, running only those of its ancestors that have none, and using their recipes up."""
    pending = ancestors([value])
    pending.reverse()
    with _compat.below_autograd(), _compat.no_torch_function():
        needs_all = any(value.op.uses_libraries for value in pending)
        settings = _settings.current(False), _settings.current(needs_all)
        while pending:
            _run(pending.pop(), settings)


def _run(value: Value, settings: tuple[Settings, Settings]) -> None:
    step = value.step
    if step is None:  # came with a sibling
        return
    sources, step.sources = step.sources, None
    if sources is None:
        raise _errors.failed_before(step.site, str(step.op))
    op, args, kwargs = step.op, step.args.copy(), step.kwargs.copy()
    target = None if step.target is None else _own_target(sources, step.target)
    for place, source, geometry in sources:
        if type(source) is Value:
            source.readers -= 1
            assert source.data is not None
            tensor = source.data if geometry is None else _tensors.view_like(source.data, geometry)
        else:
            tensor = source.read(step.site, op) if type(source) is Input else source.allocate()  # type: ignore[union-attr]
        if type(place) is int:
            args[place] = tensor
        else:
            _put(tensor, place, args, kwargs)
        if target is None and place == step.target:
            target = tensor

    now = settings[op.uses_libraries]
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
    if value.checksum is not None and value.checksum[0] != _tensors.checksum(data.untyped_storage()):
        op = f"{step.op} (called at {value.checksum[1]}; the first op that differs)"
        raise _errors.result_differs(step.site, op, _tensors.describe(_tensors.geometry_of(data)), verified=True)
    value.data, value.step = data, None


def _own_target(sources: list[Source], target: Place) -> Tensor | None:
    """Let an in-place op write the old value's memory, or a copy if others still need it. Returns a tensor on it."""
    old = next(source for place, source, _ in sources if place == target)
    if type(old) is not Value:
        return None
    assert old.data is not None
    uses = [index for index, (_, source, _) in enumerate(sources) if source is old]
    if old.readers == len(uses):
        return old.data
    private = copy.copy(old)
    private.data = _tensors.view_of(_tensors.copy_of(old.data.untyped_storage()), _tensors.geometry_of(old.data))
    old.readers -= len(uses)
    for index in uses:
        sources[index] = (sources[index][0], private, sources[index][2])
    return private.data


def _put(tensor: Tensor, place: Place, args: list[Any], kwargs: dict[str, Any]) -> None:
    key, index = place if isinstance(place, tuple) else (place, None)
    holder: Any = kwargs if isinstance(key, str) else args
    if index is None:
        holder[key] = tensor
    else:
        if type(holder[key]) is tuple:  # the step's own is not to be changed
            holder[key] = list(holder[key])
        holder[key][index] = tensor
