"""torch-api's database agrees with the installed torch, asked here directly and not through the recorder."""

import importlib
import inspect
import re
import typing
from pathlib import Path

import pytest
import torch

from torch_api_check._data.api import INSTANCE, Api
from torch_api_check._data.calls import Shape, rejected_arguments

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


@pytest.mark.parametrize("operator", ["add", "prod", "sum", "softmax", "_safe_softmax", "rms_norm", "_fused_rms_norm"])
def test_operators_and_overloads(operator):
    name, packet = ("torch", "ops", "aten", operator), getattr(torch.ops.aten, operator, None)
    assert (packet is None) == bool(API.missing(name) & HERE)
    for overload in {*API.attributes(name, API.timeline.recorded, inherited=False), "overloads"}:
        assert hasattr(packet, overload) != bool(API.missing((*name, overload)) & HERE), overload


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("torch.utils.data.Sampler", [[]]),
        ("torch.utils.data.Dataset", [[]]),
        ("torch.nn.ReLU", [True]),
        ("torch.nn.ReLU", [True, True]),
        ("torch.nn.Sequential", [torch.nn.ReLU()] * 3),
        ("torch.nn.LayerNorm", [2, 1e-5, True, None, None, None]),
    ],
)
def test_positional_arguments(name, arguments):
    module, _, member = name.rpartition(".")
    try:
        getattr(importlib.import_module(module), member)(*arguments)
        rejected = False
    except TypeError:
        rejected = True
    rejections = rejected_arguments(API, tuple(name.split(".")), Shape(len(arguments), (), False))
    assert rejected == any(rejection.rejects & HERE for rejection in rejections)


def test_attributes_of_objects():
    layer = torch.nn.TransformerEncoderLayer(2, 1, 2)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    objects = {
        "torch.nn.TransformerEncoderLayer": layer,
        "torch.optim.SGD": optimizer,
        "torch.optim.lr_scheduler.StepLR": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "torch.utils.data.DataLoader": torch.utils.data.DataLoader([]),
    }
    for cls, made in objects.items():
        name = (*cls.split("."), INSTANCE)
        for attribute in {*dir(made), *API.attributes(name, API.timeline.recorded)}:
            assert not (API.missing((*name, attribute)) & HERE and hasattr(made, attribute)), (cls, attribute)
    schedule = "torch.optim.lr_scheduler.StepLR"
    lacks_verbose = API.missing((*schedule.split("."), INSTANCE, "verbose")) & HERE
    assert bool(lacks_verbose) != hasattr(objects[schedule], "verbose")


@pytest.mark.parametrize(
    "header", ["torch/extension.h", "ATen/ops/_safe_softmax.h", "torch/csrc/stable/library.h", "c10/util/variant.h"]
)
def test_headers(header):
    assert Path(torch.__file__).with_name("include").joinpath(header).is_file() == bool(API.header(header)[0] & HERE)


def test_the_standard_that_the_headers_need():
    header = Path(torch.__file__).with_name("include").joinpath("torch/csrc/api/include/torch/all.h").read_text("utf-8")
    (recorded,) = (year for year, points in API.cpp_standards().items() if points & HERE)
    assert f"__cplusplus < 20{recorded}" in header


def test_a_keyword_that_a_replaced_signature_hides(monkeypatch):
    """With True as its first argument, the function hands all its keywords to an older one, which needs a GPU."""
    memory, calls = torch.cuda.memory, []
    older = inspect.signature(memory._record_memory_history_legacy)
    monkeypatch.setattr(memory, "_record_memory_history_legacy", lambda *a, **k: calls.append(older.bind(*a, **k)))
    memory._record_memory_history(True, record_context=True)
    assert len(calls) == 1
    assert not API.keyword(("torch", "cuda", "memory", "_record_memory_history"), "record_context")[1] & HERE
