"""What a name from another package has to do with torch's version, given that its source cannot be read.

The name that such a package exports is the only evidence, so this is the one place where the checker reads meaning into
a name. A match never proves anything: it makes a guard "not known", and the uses under it are listed as unchecked.
"""

import functools
import re
from collections.abc import Iterable

from .._data.api import PACKAGES

# As in is_torch_version, TORCH_GREATER_EQUAL_2_5, is_torch_flex_attn_available and is_xpu_available.
_TELLS_OF_TORCH = re.compile(
    r"(?:torch(?:vision|audio)?|\bpt|_pt)_?"
    r"(?:\d|v\d|ver|gte?_|ge_|lte?_|le_|greater|less|at_?least|newer|older|min|max|nightly|is_|has_|supp)"
    r"|(?:is|has)_(?:py)?torch_(?!available|cuda|gpu|installed|tensor|dtype|device|xla|npu|mlu)\w"
    r"|(?:xpu|mps|mtia|fsdp2?|dtensor|dynamo|compile|flex_att\w+|sdpa)_(?:is_)?(?:available|supported)",
    re.IGNORECASE,
)
_REQUIREMENT = re.compile(r"torch(vision|audio)?\s*[<>=!~].*")
_TORCH_NAME = re.compile(r"torch(vision|audio)?(\.\w+)+")

_MEANS_NEWER = re.compile(r"(?i)^>|greater|at_?least|newer|_gte?_|_ge_|available|supported|has_|torch_v?\d")
_MEANS_OLDER = re.compile(r"(?i)^<|less|older|_lte?_|_le_|below|before|under")

#: The markers of tests that take a condition, each with the answer on which the test runs.
RUNS_IF = {
    "pytest.mark.skipif": False,
    "pytest.mark.xfail": False,
    "unittest.skipIf": False,
    "unittest.skipUnless": True,
}
#: SenseTime's Parrots poses as torch, with this word as its version. OpenMMLab's libraries test for it.
NOT_TORCH = "parrots"
EXITING = frozenset({"sys.exit", "exit", "quit", "os._exit"})
#: The functions that end the program or the test.
LEAVING = EXITING | {"pytest.skip", "pytest.xfail", "pytest.fail", "pytest.exit"}


@functools.cache
def tells_of_torch(name: str) -> bool:
    return bool(_TELLS_OF_TORCH.search(name.rpartition(".")[2]))


def names_torch(text: str) -> bool:
    """Whether a string is a requirement on torch or the name of something in it."""
    return text.startswith("torch") and bool(_REQUIREMENT.fullmatch(text) or _TORCH_NAME.fullmatch(text))


def asks_about_torch(function: str, words: list[str]) -> bool:
    """Whether a call with these strings as arguments asks about torch, as ``RequirementCache("torch>=2.5")`` does."""
    has_version = any(re.search(r"\d\.\d", word) for word in words)
    if tells_of_torch(function) or (has_version and "torch" in function.rpartition(".")[2].lower()):
        return True
    if any(package in words for package in PACKAGES):
        return has_version or bool(re.search("version|distribution|metadata", function, re.IGNORECASE))
    return any(map(names_torch, words))


def direction(words: Iterable[str]) -> int:
    """1 if a version helper with this name and these arguments is true on newer releases, -1 on older ones, else 0."""
    names = [word.rpartition(".")[2] if word[:1].isalpha() else word for word in words]
    return any(map(_MEANS_NEWER.search, names)) - any(map(_MEANS_OLDER.search, names))
