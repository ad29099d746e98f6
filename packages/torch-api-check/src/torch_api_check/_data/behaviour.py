"""Facts about torch that signatures do not show, such as a default whose meaning changed.

tests/upstream/test_api_defaults.py verifies each fact against the installed torch.
"""

from typing import NamedTuple


class HiddenDefault(NamedTuple):
    parameter: str
    before: str
    since: str
    after: str


HIDDEN_DEFAULTS = {
    "torch.load": HiddenDefault("weights_only", "False", "2.6", "True"),
    "torch.serialization.load": HiddenDefault("weights_only", "False", "2.6", "True"),
}

DISPATCH_NEEDS_A_SCALAR_TYPE = "2.6"
"""The first release whose ``AT_DISPATCH`` macros no longer accept ``tensor.type()``."""

STAND_INS = {"torch.hub:tqdm"}
"""Fallback classes that torch defines only if another package is missing. The real class takes other arguments."""
