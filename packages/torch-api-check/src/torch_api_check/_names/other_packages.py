"""Guesses whether a name imported from another package has to do with torch's version.

The source of other packages is not read, so the spelling of the name is the only evidence. A match therefore proves
nothing. It makes a condition a possible guard, and the uses of torch under it are listed as unchecked.
"""

import functools
import re
from collections.abc import Iterable

from .._data.api import PACKAGES

# Matches names such as is_torch_version, TORCH_GREATER_EQUAL_2_5, is_torch_flex_attn_available and is_xpu_available.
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

# The test markers that take a condition. Each maps to the value of the condition for which the test runs normally.
RUNS_IF = {
    "pytest.mark.skipif": False,
    "pytest.mark.xfail": False,
    "unittest.skipIf": False,
    "unittest.skipUnless": True,
}
# SenseTime's Parrots framework imitates torch, and sets `torch.__version__` to this word. OpenMMLab's libraries test
# for it.
NOT_TORCH = "parrots"
# The values of transformers' setting `_attn_implementation` that it refuses on old releases, with those releases.
_REFUSED_BY_TRANSFORMERS = {"sdpa": "<2.1", "flex_attention": "<2.5"}
_IMPORTS_LAZILY = re.compile(r"(?i)lazy_?(loader|module|import)(\.load)?$|\.(try_import|import_optional_dependency)$")
# There is no `os.exit`, but a program that calls it by mistake ends all the same.
EXITING = frozenset({"sys.exit", "exit", "quit", "os._exit", "os.exit"})
#: The functions that end the program or the test.
LEAVING = EXITING | {"pytest.skip", "pytest.xfail", "pytest.fail", "pytest.exit"}


@functools.cache
def tells_of_torch(name: str) -> bool:
    return bool(_TELLS_OF_TORCH.search(name.rpartition(".")[2]))


def imports_lazily(name: str) -> bool:
    """Guess whether another package's function or class `name` returns the module whose name it is given."""
    return bool(_IMPORTS_LAZILY.search(name))


def refused_elsewhere(choice: str, source: str) -> str:
    """Return the torch releases, such as "<2.5", on which another package refuses the word `choice`, or "".

    `source` is the text of the file that looks the word up.
    """
    releases = _REFUSED_BY_TRANSFORMERS.get(choice, "")
    return releases if releases and "_attn_implementation" in source else ""


def unused_on(cls: str) -> str:
    """Return the torch releases, such as "<2.1", on which another package never creates its class `cls`, or ""."""
    return _REFUSED_BY_TRANSFORMERS["sdpa"] if cls.startswith("transformers.") and "Sdpa" in cls else ""


def names_torch(text: str) -> bool:
    """Return whether `text` is a requirement such as "torch>=2.5", or a dotted name such as "torch.nn.RMSNorm"."""
    return text.startswith("torch") and bool(_REQUIREMENT.fullmatch(text) or _TORCH_NAME.fullmatch(text))


def asks_about_torch(function: str, words: list[str]) -> bool:
    """Return whether a call of `function` with the string arguments `words` may be a test of torch.

    An example is ``RequirementCache("torch>=2.5")``.
    """
    has_version = any(re.search(r"\d\.\d", word) for word in words)
    if tells_of_torch(function) or (has_version and "torch" in function.rpartition(".")[2].lower()):
        return True
    if any(package in words for package in PACKAGES):
        return has_version or bool(re.search("version|distribution|metadata", function, re.IGNORECASE))
    return any(map(names_torch, words))


def direction(words: Iterable[str]) -> int:
    """Guess on which releases a version helper is true: 1 for newer ones, -1 for older ones, 0 if unclear.

    `words` holds the helper's name and its string arguments.
    """
    names = [word.rpartition(".")[2] if word[:1].isalpha() else word for word in words]
    return any(map(_MEANS_NEWER.search, names)) - any(map(_MEANS_OLDER.search, names))
