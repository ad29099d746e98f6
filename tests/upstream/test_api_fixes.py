"""Runs each name that ``torch-api check --fix`` replaces, as written and as fixed, on the installed torch."""

import subprocess
import sys

import pytest
import torch

from torch_api_check._cli import main
from torch_api_check._data.api import Api
from torch_api_check._evaluation.strict import LOADED_WITH_TORCH
from torch_api_check._fixes.names import REPLACEMENTS

pytestmark = pytest.mark.filterwarnings("ignore")
MINOR = ".".join(torch.__version__.split(".")[:2])

AUTOCAST = """
    seen = []
    for outer in (torch.float16, torch.bfloat16):
        with torch.autocast("{device}", dtype=outer, cache_enabled=False):
            for inner in ({old}(), {old}(False), {old}(True, torch.bfloat16), {old}(cache_enabled=False)):
                with inner:
                    seen.append((inner.device, inner.fast_dtype, inner._enabled, torch.is_autocast_cache_enabled()))
    return seen
"""
SCALER = """
    return [(each._device, each._enabled, each.state_dict()) for each in ({old}(), {old}(8.0, 3.0))]
"""
CUSTOM = """
    seen = []
    class Double(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            seen.append((ctx._dtype, ctx._fwd_used_autocast, torch.is_autocast_enabled()))
            return x * 2
        @staticmethod
        @torch.cuda.amp.custom_bwd
        def backward(ctx, grad):
            seen.append(torch.is_autocast_enabled())
            return grad * 2
    x = torch.ones(1, requires_grad=True)
    with torch.autocast("cuda"):
        y = Double.apply(x)
    y.backward()
    return seen, x.grad
"""
BODIES = {
    "autocast": AUTOCAST,
    "GradScaler": SCALER,
    "custom_fwd": CUSTOM,
    "custom_bwd": CUSTOM,
    "clip_grad_norm": "    x = torch.ones(3, requires_grad=True); x.sum().backward(); return {old}([x], 0.5), x.grad",
    "constant": "    return {old}(torch.empty(2), val=3)",
    "dirac": "    return {old}(torch.empty(2, 2, 3))",
    "sparse": "    return {old}(torch.empty(4, 4), 0.5)",
    "ger": "    return {old}(torch.rand(2), vec2=torch.rand(3))",
    "functional_call": "    return {old}(torch.nn.Linear(2, 2), dict(bias=torch.ones(2)), torch.rand(2))",
    "is_compiling": "    return {old}()",
}
FROM_SIX = {"torch._six.inf": "inf", "torch._six.nan": "nan"}


def source_of(old):
    last = old.rpartition(".")[2]
    default = (
        "    return {old}" if REPLACEMENTS[old].is_called or old in FROM_SIX else "    return {old}(torch.rand(3, 3))"
    )
    return "import torch\ndef run():\n" + BODIES.get(last, default).format(old=old, device=REPLACEMENTS[old].device)


def result_of(source):
    exec(source, names := {})
    torch.manual_seed(0)
    return repr(names["run"]())


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    """The fixed source for each row."""
    folder = tmp_path_factory.mktemp("fixed")
    paths = {old: folder / f"row{index}.py" for index, old in enumerate(REPLACEMENTS)}
    for old, path in paths.items():
        path.write_text(source_of(old))
    main(["check", "--fix", "--torch", ">=2.4", str(folder)])
    return {old: path.read_text() for old, path in paths.items()}


def is_missing(name):
    api = Api(())
    return bool(api.missing(tuple(name.split("."))) & api.timeline.masks.get(MINOR, api.timeline.newest))


@pytest.mark.parametrize("old", REPLACEMENTS)
def test_both_forms_do_the_same(fixed, old):
    new = REPLACEMENTS[old].name
    assert new in fixed[old]
    assert fixed[old] != source_of(old)
    if is_missing(new):  # A range with this release gets no fix.
        with pytest.raises(AttributeError):
            result_of(fixed[old])
    else:
        assert result_of(fixed[old]) == (FROM_SIX.get(old) or result_of(source_of(old)))


def test_the_modules_that_come_with_torch():
    names = sorted(name for name in LOADED_WITH_TORCH if not is_missing(name))
    subprocess.run([sys.executable, "-c", f"import torch; {', '.join(names)}"], check=True)
