"""Proves each row of torch-api's table of defaults that changed while the signature stayed the same."""

import fractions
import io
import operator
import pickle
import warnings

import pytest
import torch

from torch_api_check._data.behaviour import HIDDEN_DEFAULTS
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
