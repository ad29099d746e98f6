"""What a recording does not tell, such as a default whose meaning changed under the same signature.

tests/upstream/test_api_defaults.py proves each row on the installed torch.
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
"""Classes that torch defines only where another package, whose class takes other arguments, is not installed."""
