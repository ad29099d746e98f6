"""Capturing the generator state that a random op starts from, and running the op from that state again."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import _ops

_State = tuple[Callable[[], Tensor], Callable[[Tensor], Any]]


def draws(op: _ops.Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call of a random op uses its generator. Attention is marked random even without dropout."""
    position = op.position("dropout_p")
    return position is None or bool(op.argument(position, args, kwargs))


class Draw:
    """The random numbers of one call."""

    __slots__ = ("device", "state")

    def __init__(self, device: torch.device, state: Tensor) -> None:
        self.device, self.state = device, state

    def repeat(self, op: _ops.Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if seeded := _taking_generator(op):
            return _call_with(self.generator(), seeded, args, kwargs)
        state = _default_state(self.device)
        assert state is not None
        read, write = state
        before = read()
        try:
            write(self.state)
            result = op.call(*args, **kwargs)
            write(before)
        except BaseException:  # see _interrupts.py for why this is not `finally`
            write(before)
            raise
        return result

    def generator(self) -> torch.Generator:
        generator = torch.Generator(self.device)
        generator.set_state(self.state)
        return generator


def run(op: _ops.Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Draw | None]:
    """Run a random op. Returns its result, and what repeats it unless that cannot be known."""
    generator = op.argument(op.position("generator"), args, kwargs)
    state: _State | None
    if generator is not None:
        device, state = generator.device, (generator.get_state, generator.set_state)
    else:
        tensor = next(_ops.tensors_in([args, *kwargs.values()]), None)
        device = kwargs.get("device") or (torch.device("cpu") if tensor is None else tensor.device)
        state = _default_state(device)
    if state is None or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return op.call(*args, **kwargs), None
    read, write = state
    draw = Draw(device, read())
    seeded = _taking_generator(op)
    if seeded is None or threading.active_count() == 1:
        return op.call(*args, **kwargs), draw

    # Another thread could draw between the read above and the op. So draw from a copy, then commit it.
    private = draw.generator()
    result = _call_with(private, seeded, args, kwargs)
    advanced = private.get_state()
    if not torch.equal(read(), draw.state):
        return op.call(*args, **kwargs), None
    write(advanced)
    return result, draw


def _default_state(device: torch.device) -> _State | None:
    if device.type == "cpu":
        return torch.default_generator.get_state, torch.default_generator.set_state
    if device.type == "mps":  # torch 2.3 takes no device here
        return torch.mps.get_rng_state, torch.mps.set_rng_state
    module: Any = getattr(torch, device.type, None)
    if not hasattr(module, "get_rng_state"):
        return None
    return partial(module.get_rng_state, device), lambda state: module.set_rng_state(state, device)


@cache
def _taking_generator(op: _ops.Op) -> _ops.Op | None:
    """The op itself, or the overload that differs from it only by a `generator` argument."""
    if op.position("generator") is not None:
        return op
    packet = op.func.overloadpacket
    for name in packet.overloads():
        other = _ops.describe(getattr(packet, name))
        signature = dict(other.signature)
        if signature.pop("generator", None) and signature == op.signature:
            return other
    return None


def _call_with(generator: torch.Generator, op: _ops.Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    position = op.position("generator")
    assert position is not None
    if position < len(args):
        return op.call(*args[:position], generator, *args[position + 1 :], **kwargs)
    return op.call(*args, **{**kwargs, "generator": generator})
