"""What `torch-api wheel` predicts for the installed torch is what the loader does."""

import ctypes
import json
from pathlib import Path

import pytest
import torch

from common.versions import dotted, release_of
from tests.torch_api_check import wheel_helpers as helpers
from torch_api_check._cli import main

pytest.importorskip("elftools", reason="torch-api-check was installed without its dependencies")


def loads(path):
    try:
        return bool(ctypes.CDLL(str(path)))
    except OSError:
        return False


@helpers.needs_gcc
def test_the_prediction_is_right(tmp_path, capsys):
    minor = dotted(release_of(torch.__version__)[:2])
    if minor not in helpers.ALL or torch.compiled_with_cxx11_abi() != (minor in helpers.between("2.7")):
        pytest.skip("this torch is not built like one of PyPI's")
    symbols = [helpers.ALWAYS, helpers.OLD_ABI, helpers.NEW_ABI, helpers.NEVER, helpers.STABLE, "_Z9forgottenv"]
    cases = [{"uses": [symbol]} for symbol in (*symbols, helpers.IN_LIBTORCH_PYTHON)] + [
        {"uses": [helpers.IN_LIBTORCH_PYTHON], "links": ["libtorch_python.so"]},
        {"uses": [helpers.ALWAYS], "links": ["libtorch.so"], "weak": [helpers.NEVER]},
        {"links": ["libc10_hip.so"]},
    ]
    paths = [helpers.compile_library(tmp_path / f"case{number}.so", **case) for number, case in enumerate(cases)]
    main(["wheel", "--format", "json", *map(str, paths)])
    wheels = json.loads(capsys.readouterr().out)["wheels"]
    real = {path: loads(path) for path in paths}
    assert {Path(each["path"]): minor in each["loads_on"] for each in wheels} == real
    assert set(real.values()) == {True, False}
