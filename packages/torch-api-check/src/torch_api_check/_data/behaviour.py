"""Defaults whose meaning changed while the signature stayed the same.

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
