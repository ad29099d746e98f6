"""Benchmark models in plain torch. Each has a baseline with `torch.utils.checkpoint` in the usual places."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from benchmarks.fit.measure import Workload


def _each_checkpointed(model: nn.Module, parts: Iterable[nn.Module], *inputs: Tensor) -> Workload:
    def use_checkpointing() -> None:
        for part in parts:
            part.forward = functools.partial(checkpoint, part.forward, use_reentrant=False)

    return Workload(model, lambda: model(*inputs).square().mean(), use_checkpointing)


def _in_segments(model: nn.Sequential, batch: Tensor, segments: int) -> Workload:
    def use_checkpointing() -> None:
        layers = list(model)
        model.forward = functools.partial(checkpoint_sequential, layers, segments, use_reentrant=False)  # type: ignore[method-assign]

    return Workload(model, lambda: model(batch).square().mean(), use_checkpointing)


def flat_mlp() -> Workload:
    layers = [layer for _ in range(16) for layer in (nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.1))]
    return _in_segments(nn.Sequential(*layers), torch.randn(1024, 64), 6)


def _convolution(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]


def vgg() -> Workload:
    layers = _convolution(3, 16)
    for width in (16, 32):
        layers += [*_convolution(width, width), *_convolution(width, width), nn.MaxPool2d(2)]
        layers += _convolution(width, 2 * width)
    return _in_segments(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)), torch.randn(8, 3, 32, 32), 5)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(self._twice(*pair) for pair in [(3, 8), (8, 16), (16, 32), (32, 32)])
        self.up = nn.ModuleList(self._twice(*pair) for pair in [(64, 16), (32, 8), (16, 8)])

    @staticmethod
    def _twice(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(*_convolution(inputs, outputs), *_convolution(outputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = [self.down[0](x)]
        for block in list(self.down)[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], dim=1))
        return x


def unet() -> Workload:
    model = UNet()
    return _each_checkpointed(model, [*model.down, *model.up], torch.randn(4, 3, 48, 48))


def transformer() -> Workload:
    model = nn.Transformer(64, 4, 3, 3, 128, batch_first=True)
    layers = [*model.encoder.layers, *model.decoder.layers]
    return _each_checkpointed(model, layers, torch.randn(4, 96, 64), torch.randn(4, 64, 64))


class Recurrent(nn.Module):
    """A recurrent network that calls the same cell module at each time step."""

    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRUCell(64, 64)

    def forward(self, sequence: Tensor) -> Tensor:
        state = torch.zeros_like(sequence[0])
        for item in sequence:
            state = self.cell(item, state)
        return state


def recurrent() -> Workload:
    model = Recurrent()
    return _each_checkpointed(model, [model.cell], torch.randn(24, 128, 64))


class Dense(nn.Module):
    """A network in which each layer reads the results of all earlier layers, as in DenseNet."""

    def __init__(self) -> None:
        super().__init__()
        widths = range(8, 56, 8)
        self.layers = nn.ModuleList(nn.Sequential(nn.BatchNorm2d(w), nn.ReLU(), *_convolution(w, 8)) for w in widths)

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, dim=1)))
        return features[-1]


def densenet() -> Workload:
    model = Dense()
    return _each_checkpointed(model, model.layers, torch.randn(4, 8, 32, 32))


class Unbundled(nn.Module):
    """A residual network whose layers are not modules: the norms and the linear maps are kept in separate lists."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(64) for _ in range(8))
        self.ups = nn.ModuleList(nn.Linear(64, 256) for _ in range(8))
        self.downs = nn.ModuleList(nn.Linear(256, 64) for _ in range(8))

    def layer(self, index: int, x: Tensor) -> Tensor:
        return x + torch.tanh(self.downs[index](F.gelu(self.ups[index](self.norms[index](x)))))

    def forward(self, x: Tensor) -> Tensor:
        for index in range(8):
            x = self.layer(index, x)
        return x


def unbundled() -> Workload:
    model, batch = Unbundled(), torch.randn(512, 64)

    def use_checkpointing() -> None:
        model.layer = functools.partial(checkpoint, model.layer, use_reentrant=False)  # type: ignore[method-assign]

    return Workload(model, lambda: model(batch).square().mean(), use_checkpointing)


class Narrow(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.second(F.gelu(self.first(x)))
        return x + change


def stages() -> Workload:
    """Build eight stages of eight residual blocks, whose inner activations are no larger than their outputs."""
    blocks = [Narrow() for _ in range(64)]
    model = nn.Sequential(*(nn.Sequential(*blocks[start : start + 8]) for start in range(0, 64, 8)))
    return _each_checkpointed(model, model, torch.randn(1024, 64))


class Lstms(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x, _ = layer(x)
        return x


def lstm() -> Workload:
    model = Lstms(nn.LSTM(64, 64) for _ in range(6))
    return _each_checkpointed(model, model, torch.randn(200, 8, 64))


class Ode(nn.Module):
    """A neural ODE, solved by the midpoint method. Its one network is called twice in each of 24 steps."""

    def __init__(self) -> None:
        super().__init__()
        self.slope = nn.Sequential(nn.Linear(32, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 32))

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(24):
            x = x + self.slope(x + self.slope(x) / 48) / 24
        return x


def ode() -> Workload:
    model = Ode()
    return _each_checkpointed(model, [model.slope], torch.randn(512, 32))


MODELS: dict[str, Callable[[], Workload]] = {
    build.__name__: build
    for build in (flat_mlp, vgg, unet, transformer, recurrent, densenet, unbundled, stages, lstm, ode)
}
