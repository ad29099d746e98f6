"""torch-api's database agrees with the installed torch, asked here directly and not through the recorder."""

import importlib
import inspect
import re
import typing

import pytest
import torch

from torch_api_check._data.api import Api

MINOR = re.match(r"\d+\.\d+", torch.__version__)[0]
API = Api()
HERE = API.timeline.masks.get(MINOR, 0)
OWNERS = [
    "torch", "torch.amp", "torch.autograd", "torch.backends.cuda", "torch.compiler", "torch.cuda", "torch.distributed",
    "torch.distributions", "torch.jit", "torch.linalg", "torch.nn", "torch.nn.functional", "torch.nn.utils",
    "torch.optim", "torch.optim.lr_scheduler", "torch.utils.checkpoint", "torch.utils.data", "torch._utils",
    "torch:Tensor", "torch.nn:Module", "torch.nn:Linear", "torch.optim:Adam",
]  # fmt: skip

pytestmark = [
    pytest.mark.skipif(not HERE, reason="the database lacks this minor"),
    pytest.mark.filterwarnings("ignore"),
]


def members(owner):
    """Each member that this torch or any recorded one has, with its value here, or `...` if it is absent."""
    module, _, cls = owner.partition(":")
    holder, path = importlib.import_module(module), tuple(re.split("[.:]", owner))
    holder = getattr(holder, cls) if cls else holder
    for member in sorted({*dir(holder), *API.attributes(path, API.timeline.recorded)}):
        # Other libraries add private names to torch, and importing a submodule adds that to its package.
        if not member.startswith("_") or (API.lookup((*path, member)).present and not member.startswith("__")):
            yield (*path, member), getattr(holder, member, ...)


@pytest.mark.parametrize("owner", OWNERS)
def test_nothing_that_exists_is_called_missing(owner):
    missing = [name for name, value in members(owner) if value is not ... and API.missing(name) & HERE]
    # `from typing import *` brings in other names on each Python.
    assert [name for name in missing if name[-1] not in typing.__all__] == []


@pytest.mark.parametrize("owner", ["torch.nn", "torch.nn.functional", "torch.optim", "torch.linalg", "torch:Tensor"])
def test_nothing_that_is_missing_is_called_present(owner):
    """These do not depend on the build. A submodule is absent until it is imported."""
    absent = [name for name, value in members(owner) if value is ...]
    entries = ((name, *entry) for name in absent for entry in API.lookup(name).entries.items())
    assert [name for name, entry, points in entries if points & HERE and not entry.startswith("m")] == []


def test_keywords_of_python_functions():
    compared = 0
    for name, value in (member for owner in OWNERS for member in members(owner)):
        if inspect.isfunction(value) and value.__module__.startswith("torch.") and not hasattr(value, "__wrapped__"):
            for keyword, parameter in inspect.signature(value).parameters.items():
                if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                    has, rejects = API.keyword(name, keyword)
                    assert not rejects & HERE, (name, keyword)
                    compared += bool(has & HERE)
    assert compared > 1000


@pytest.mark.parametrize(
    ("name", "count", "keywords"),
    [
        ("torch.nn.functional.scaled_dot_product_attention", 3, {"enable_gqa": False, "scale": 1.0, "scael": 1.0}),
        ("torch.sum", 1, {"axis": 0, "dim": 0, "dtype": torch.float64, "device": "cpu"}),
        ("torch.rand_like", 1, {"generator": None, "requires_grad": False}),
        ("torch.mm", 2, {"out": None, "alpha": 1}),
    ],
)
def test_keywords_of_cpp_functions(name, count, keywords):
    module, _, member = name.rpartition(".")
    function = getattr(importlib.import_module(module), member)
    for keyword, value in keywords.items():
        try:
            function(*[torch.ones(2, 2)] * count, **{keyword: value})
            rejected = False
        except TypeError:
            rejected = True
        assert rejected == bool(API.keyword(tuple(name.split(".")), keyword)[1] & HERE), keyword
