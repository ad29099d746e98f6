"""Recomputing a dropped tensor by running its recipe, the recorded ops that made it."""

from functools import partial
from typing import Any

from torch import Tensor

from .. import _errors, _hashes, _tensors
from .._ops import tensors_in
from .._torch.dispatch import below_autograd, no_torch_function
from . import settings
from .inputs import Input
from .recipes import Place, Scratch, Source, Value, ancestors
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
    if value.data is not None:  # one of several results of a call that has just been replayed
        return
    sources = value.take_sources()
    if sources is None:
        raise _errors.failed_before(value.site, str(value.op))
    op, args = value.op, value.args.copy()
    kwargs: Any = value.kwargs and {**value.kwargs}
    overwritten = target = None
    if value.target is not None:
        overwritten, target = _old_value(sources, value.target)
    for place, source, geometry in sources:
        if source is overwritten:
            assert target is not None
            tensor: Any = _tensors.view_like(target, geometry)
        elif type(source) is Value:
            tensor = source.data if geometry is None else source.view(geometry)
        elif type(source) is Input:
            tensor = source.read(value.site, op, value.turn, place)
        else:
            assert type(source) is Scratch
            tensor = source.allocate()
            if place == value.target:
                target = tensor
        if type(place) is int:
            args[place] = tensor
        else:
            _put(tensor, place, args, kwargs)

    wanted, now = value.settings, settings_now[op.flags]
    if wanted == now and value.draw is None:
        result = op.call(*args, **kwargs) if kwargs else op.call(*args)
    else:
        draw, value.draw = value.draw, None
        call = partial(op.call, *args, **kwargs) if draw is None else partial(draw.repeat, op, args, kwargs)
        result = settings.call_under(
            wanted if _runs_on_cpu(args, kwargs) else settings.for_device(wanted, now), now, call
        )

    if value.parts is None:
        _finish(value, result if target is None else target)
    else:
        for position, reference in value.parts.items():
            if (part := reference()) is not None:
                _finish(part, result[position])
                part.take_sources()


def _runs_on_cpu(args: list[Any], kwargs: dict[str, Any]) -> bool:
    device = kwargs.get("device")
    return (device is None or device.type == "cpu") and all(tensor.is_cpu for tensor in tensors_in(args))


def _old_value(sources: list[Source], target: Place) -> tuple[Value | None, Tensor | None]:
    """Return the `Value` that an in-place op overwrites, and a tensor with its data that the op may safely write.

    Return (None, None) if the op does not read the old contents of its target.
    """
    old = next(source for place, source, _ in sources if place == target)
    return (old, old.writable()) if type(old) is Value else (None, None)


def _finish(value: Value, data: Tensor) -> None:
    if value.checksum is not None and value.checksum[0] != _hashes.checksum(data.untyped_storage()):
        op = f"{value.op} (called at {value.checksum[1]}; the first op that differs)"
        raise _errors.result_differs(value.site, op, _tensors.describe(_tensors.geometry_of(data)), verified=True)
    value.data = data


def _put(tensor: Tensor, place: Place, args: list[Any], kwargs: dict[str, Any]) -> None:
    key, index = place if isinstance(place, tuple) else (place, None)
    holder: Any = kwargs if isinstance(key, str) else args
    if index is None:
        holder[key] = tensor
    else:
        if type(holder[key]) is tuple:  # the tuple is shared with the recorded call, so fill a new list instead
            holder[key] = list(holder[key])
        holder[key][index] = tensor
