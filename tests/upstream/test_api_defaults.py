"""Proves each row of torch-api's tables of what signatures do not tell."""

import fractions
import inspect
import io
import operator
import pickle
import warnings

import pytest
import torch

from torch_api_check._data.behaviour import HIDDEN_DEFAULTS, HIDDEN_KEYWORDS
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


def test_the_keywords_that_a_signature_hides(monkeypatch):
    """With True as its first argument, the function hands all its keywords to an older one, which needs a GPU."""
    memory, calls = torch.cuda.memory, []
    older = inspect.signature(memory._record_memory_history_legacy)
    monkeypatch.setattr(memory, "_record_memory_history_legacy", lambda *a, **k: calls.append(older.bind(*a, **k)))
    memory._record_memory_history(True, **dict.fromkeys(HIDDEN_KEYWORDS["torch.cuda.memory._record_memory_history"], 1))
    assert len(calls) == 1
