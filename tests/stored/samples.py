"""The user's side of the stored pickles. They name these classes and functions, so none may be renamed."""

import dataclasses
import json

import torch
from torch import nn

from frontend_hooks import ForwardHooksMixin


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(), nn.Linear(8, 4)) for _ in range(2)))


def deep_network(activation=nn.GELU):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(4, 32), activation(), nn.Dropout(), nn.Linear(32, 4)) for _ in range(4))
    return nn.Sequential(*blocks)


def step(model):
    model(torch.ones(256, 4)).square().sum().backward()


def write_checked_project(folder):
    """A project with a finding of each of torch-api's first six rules, and one in a notebook."""
    files = {
        "pyproject.toml": '[project]\nname = "demo"\nversion = "1"\ndependencies = ["torch>=2.3,<2.17"]\n',
        "demo.py": "import torch\n\n"
        "scale = torch.nn.Buffer(torch.ones(1))\n"
        "torch.nn.functional.scaled_dot_product_attention(scale, scale, scale, enable_gqa=True)\n"
        "weights = torch.load('naïve.pt')\n"
        "torch.cuda.amp.autocast()\n"
        "if str(torch.__version__) >= '2.4':\n    pass\n"
        "if torch.__version__ < '2.0':\n    pass\n",
        "demo.ipynb": json.dumps(
            {
                "nbformat": 4,
                "metadata": {},
                "cells": [{"cell_type": "code", "source": text} for text in ("import torch", "torch.nn.RMSNorm(4)")],
            }
        ),
    }
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")


def encoder_layer():
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def is_gelu(op):
    return "gelu" in str(op)


def add_one(obj, args, kwargs, result):
    return result + 1


def double(obj, args, kwargs, result):
    return result * 2


def negate_argument(obj, args, kwargs):
    return (-args[0],), kwargs


def count_call(obj, args, kwargs, result):
    obj.calls += 1


def hundredfold(x):
    return 100 * x


class Scaler(ForwardHooksMixin):
    calls = 0

    def __call__(self, x):
        return 10 * x

    def scale(self, x):
        return 10 * x

    @staticmethod
    async def scale_later(x):
        return 10 * x

    @staticmethod
    def scale_static(x):
        return 10 * x


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    factor: int

    def scale(self, x):
        return self.factor * x


class Stack(list):
    def total(self):
        return sum(self)


def prepare_child():
    import os

    os.environ["PREPARED"] = "yes"


def exit_with_seven_if_prepared():
    import os

    raise SystemExit(7 if os.environ.get("PREPARED") else 1)
