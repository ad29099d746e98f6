"""Capturing the generator state that a random op starts from, and running the op from that state again.

The state of a CUDA generator is never set here. Setting it, even to the value that it has, makes the next cuDNN RNN
draw a new seed for its dropout, so all later random numbers would change (upstream:set-state-resets-rnn-dropout).
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import _ops


def draws(op: _ops.Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether this call draws random numbers. torch tags attention as random even when `dropout_p` is 0."""
    position = op.position("dropout_p")
    return position is None or bool(op.argument(position, args, kwargs))


class Draw:
    """The generator state that one call of a random op started from. `repeat` runs the op from that state again."""

    __slots__ = ("device", "state")

    def __init__(self, device: torch.device, state: Tensor) -> None:
        self.device, self.state = device, state

    def repeat(self, op: _ops.Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if seeded := _taking_generator(op):
            return _call_with(self.generator(), seeded, args, kwargs)
        rewind, restore = self._switch_default()
        try:
            rewind()
            result = op.call(*args, **kwargs)
            restore()
        except BaseException:  # see _interrupts.py for why this is not `finally`
            restore()
            raise
        return result

    def generator(self) -> torch.Generator:
        generator = torch.Generator(self.device)
        generator.set_state(self.state)
        return generator

    def _switch_default(self) -> tuple[Callable[[], object], Callable[[], object]]:
        """Return two functions: one sets the device's default generator to `self.state`, and the other restores it."""
        default = _default_generator(self.device)
        # Setting a CUDA generator's state would reseed the dropout of cuDNN's RNNs. So swap in another state object,
        # and swap the original back afterwards.
        if self.device.type == "cuda":
            switch = default.graphsafe_set_state
            return partial(switch, self.generator()), partial(switch, default.graphsafe_get_state())
        return partial(default.set_state, self.state), partial(default.set_state, default.get_state())


def run(op: _ops.Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Draw | None]:
    """Run a random op, and return its result and a `Draw` that can repeat it, or None if it cannot be repeated."""
    generator = op.argument(op.position("generator"), args, kwargs)
    if generator is not None:
        device = generator.device
    else:
        tensor = next(_ops.tensors_in([args, *kwargs.values()]), None)
        device = kwargs.get("device") or (torch.device("cpu") if tensor is None else tensor.device)
        generator = _default_generator(device)
    seeded = _taking_generator(op)
    if generator is None or (device.type == "cuda" and not _can_repeat_on_cuda(generator, seeded)):
        return op.call(*args, **kwargs), None
    draw = Draw(device, generator.get_state())
    if seeded is None or threading.active_count() == 1:
        return op.call(*args, **kwargs), draw

    # Another thread could draw random numbers between our `get_state` call and the op, which would make the recorded
    # state wrong. So first run the op with a private copy of the generator.
    private = draw.generator()
    result = _call_with(private, seeded, args, kwargs)
    if device.type != "cuda" and torch.equal(generator.get_state(), draw.state):
        generator.set_state(private.get_state())
        return result, draw
    # We cannot just advance the real generator, so run the op again with it. If it ends in the same state as the
    # private copy, no other thread drew in between, and the recorded state is valid.
    del result
    result = op.call(*args, **kwargs)
    return result, draw if torch.equal(generator.get_state(), private.get_state()) else None


def _can_repeat_on_cuda(generator: torch.Generator, seeded: _ops.Op | None) -> bool:
    can_switch = hasattr(generator, "graphsafe_set_state")  # added in torch 2.4
    return (seeded is not None or can_switch) and not torch.cuda.is_current_stream_capturing()


class _DeviceState:
    """Wraps a device module's `get_rng_state` and `set_rng_state` in the interface of `torch.Generator`."""

    def __init__(self, module: Any, *device: torch.device) -> None:
        self._module, self._device = module, device

    def get_state(self) -> Any:
        return self._module.get_rng_state(*self._device)

    def set_state(self, state: Tensor) -> None:
        self._module.set_rng_state(state, *self._device)


def _default_generator(device: torch.device) -> Any:
    """Return the device's default generator, or None if it has none that we can read."""
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "cuda":
        return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    if device.type == "mps":  # in torch 2.3, the MPS state functions take no device argument
        return _DeviceState(torch.mps)
    module = getattr(torch, device.type, None)
    return _DeviceState(module, device) if hasattr(module, "get_rng_state") else None


@cache
def _taking_generator(op: _ops.Op) -> _ops.Op | None:
    """Return `op` if it takes a `generator` argument, or else its otherwise identical overload that does, or None."""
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
