"""Recomputing a dropped tensor by running its recipe, the recorded ops that made it."""

from functools import partial
from typing import Any

from torch import Tensor

from .. import _errors, _hashes, _tensors
from .._ops import tensors_in
from .._torch.dispatch import below_autograd, no_torch_function
from . import settings
from .inputs import Input
from .recipes import Place, Scratch, Source, Step, Value, ancestors
from .settings import Settings


def compute(value: Value) -> None:
    """Recompute `value` and set its `data`, by replaying the ops that it depends on in their forward order.

    Results that were recomputed earlier are reused. Each replayed op is discarded and cannot run again.
    """
    pending = ancestors([value])
    pending.reverse()
    with below_autograd(), no_torch_function():
        now = settings.all_current()
        while pending:  # pop each entry, so that the list does not keep intermediate results alive
            _run(pending.pop(), now)


def _run(value: Value, settings_now: list[Settings]) -> None:
    step = value.step
    if step is None:  # the op has several results, and was already replayed for another of them
        return
    sources = step.take_sources()
    if sources is None:
        raise _errors.failed_before(step.site, str(step.op))
    op, args = step.op, step.args.copy()
    kwargs: Any = step.kwargs and {**step.kwargs}
    overwritten = target = None
    if step.target is not None:
        overwritten, target = _old_value(sources, step.target)
    for place, source, geometry in sources:
        if source is overwritten:
            assert target is not None
            tensor: Any = _tensors.view_like(target, geometry)
        elif type(source) is Value:
            tensor = source.data if geometry is None else source.view(geometry)
        elif type(source) is Input:
            tensor = source.read(step.site, op, step.turn, place)
        else:
            assert type(source) is Scratch
            tensor = source.allocate()
            if place == step.target:
                target = tensor
        if type(place) is int:
            args[place] = tensor
        else:
            _put(tensor, place, args, kwargs)

    wanted, now = step.settings, settings_now[op.flags]
    if wanted == now and step.draw is None:
        result = op.call(*args, **kwargs) if kwargs else op.call(*args)
    else:
        call = partial(op.call, *args, **kwargs) if step.draw is None else partial(step.draw.repeat, op, args, kwargs)
        result = settings.call_under(
            wanted if _runs_on_cpu(args, kwargs) else settings.for_device(wanted, now), now, call
        )

    if step.siblings is None:
        _finish(value, step, result if target is None else target)
    else:
        for position, reference in step.siblings.items():
            if (sibling := reference()) is not None:
                _finish(sibling, step, result[position])


def _runs_on_cpu(args: list[Any], kwargs: dict[str, Any]) -> bool:
    device = kwargs.get("device")
    return (device is None or device.type == "cpu") and all(tensor.is_cpu for tensor in tensors_in(args))


def _old_value(sources: list[Source], target: Place) -> tuple[Value | None, Tensor | None]:
    """Return the `Value` that an in-place op overwrites, and a tensor with its data that the op may safely write.

    Return (None, None) if the op does not read the old contents of its target.
    """
    old = next(source for place, source, _ in sources if place == target)
    return (old, old.writable()) if type(old) is Value else (None, None)


def _finish(value: Value, step: Step, data: Tensor) -> None:
    if value.checksum is not None and value.checksum[0] != _hashes.checksum(data.untyped_storage()):
        op = f"{step.op} (called at {value.checksum[1]}; the first op that differs)"
        raise _errors.result_differs(step.site, op, _tensors.describe(_tensors.geometry_of(data)), verified=True)
    value.data, value.step = data, None


def _put(tensor: Tensor, place: Place, args: list[Any], kwargs: dict[str, Any]) -> None:
    key, index = place if isinstance(place, tuple) else (place, None)
    holder: Any = kwargs if isinstance(key, str) else args
    if index is None:
        holder[key] = tensor
    else:
        if type(holder[key]) is tuple:  # the tuple is shared with the recorded call, so fill a new list instead
            holder[key] = list(holder[key])
        holder[key][index] = tensor
