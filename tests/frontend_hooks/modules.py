"""Small torch modules that all return 10 for the input `ONE`."""

import functools

import torch
from torch import nn

ONE = torch.ones(1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("k", torch.tensor(10.0))

    def forward(self, x):
        return self.k * x


class Inheriting(Net):
    pass


class OwnCall(nn.Module):
    """Overrides __call__, as the decoder layers of transformers do."""

    def __init__(self):
        super().__init__()
        self.k = nn.Parameter(torch.tensor(10.0))

    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)

    def forward(self, x):
        return self.k * x


class Parent(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.child = child

    def forward(self, x):
        return self.child(x)


def linear():
    module = nn.Linear(1, 1, bias=False)
    nn.init.constant_(module.weight, 10)
    return module


def sequential():
    return nn.Sequential(linear())


def _new_forward(module, x):
    return module._old_forward(x)


def patch_forward(module):
    """Replace `module.forward` in the way that the accelerate library does."""
    module._old_forward = module.forward
    module.forward = functools.update_wrapper(functools.partial(_new_forward, module), module._old_forward)
    return module


def patched():
    return patch_forward(Net())
