"""Proves each row of torch-api's tables of what signatures do not tell."""

import fractions
import io
import operator
import pickle
import re
import warnings
from pathlib import Path

import pytest
import torch

from torch_api_check._data.behaviour import DISPATCH_NEEDS_A_SCALAR_TYPE, HIDDEN_DEFAULTS
from torch_test_utils import torch_matches


def loads_weights_only(load):
    file = io.BytesIO()
    torch.save(fractions.Fraction(1, 2), file)
    file.seek(0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            load(file)
    except pickle.UnpicklingError:
        return True
    return False


OBSERVERS = {"weights_only": loads_weights_only}


@pytest.mark.parametrize("name", HIDDEN_DEFAULTS)
def test_the_default_in_effect(name):
    row = HIDDEN_DEFAULTS[name]
    observed = OBSERVERS[row.parameter](operator.attrgetter(name.removeprefix("torch."))(torch))
    assert str(observed) == (row.after if torch_matches(f">={row.since}") else row.before)


def test_whether_the_dispatch_macros_take_a_tensors_type():
    """The macros pass their first argument to `scalar_type`, which then needs an overload for that class."""
    header = Path(torch.__file__).with_name("include").joinpath("ATen/Dispatch.h").read_text(encoding="utf-8")
    has_overload = re.search(r"scalar_type\(\s*const at::DeprecatedTypeProperties&", header)
    assert bool(has_overload) == torch_matches(f"<{DISPATCH_NEEDS_A_SCALAR_TYPE}")
