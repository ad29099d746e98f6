"""What signatures do not tell: defaults whose meaning changed, and keywords that a signature hides.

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

HIDDEN_KEYWORDS = {
    "torch.cuda.memory._record_memory_history": (
        "record_context", "trace_alloc_max_entries", "trace_alloc_record_context",
    ),
}  # fmt: skip
"""Keywords that a function accepts, although torch has replaced its ``__signature__`` with one that lacks them."""

STAND_INS = {"torch.hub:tqdm"}
"""Classes that torch defines only where another package, whose class takes other arguments, is not installed."""
