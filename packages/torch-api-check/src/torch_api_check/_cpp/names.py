"""Finds torch's headers and names in C++ code, with the torch releases that have each of them.

The database knows only which identifiers occur somewhere in a release's headers. So the checker notices a name that was
removed entirely, but not a name that moved to another namespace.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._data.api import Api
from .._data.behaviour import DISPATCH_NEEDS_A_SCALAR_TYPE
from .directives import Directive

_FOLDERS = "torch|ATen|c10|caffe2|TH|THC|THCUNN"
MENTIONS_TORCH = re.compile(rf"""[<"](?:{_FOLDERS})/|\b(?:at|c10|torch)::|\bAT_[A-Z]+\w*\(""".encode())
OF_ANOTHER_BUILD = re.compile(r"(?i:(?:^|[/_:])(?:hip|rocm|miopen|mps|metal|xpu|vulkan|npu|mlu|musa))")
_HEADER = re.compile(rf"""\s*[<"]((?:{_FOLDERS})/[^<>"\n]+)[>"]""")
_QUALIFIED = re.compile(r"(?<![\w.>])(?<!\w::)(?:at|c10d?|torch)(?:::\w+)+(?!\w|\s*##)")
_MACRO = re.compile(r"\b(?:(?:AT|C10|TORCH)_[A-Z0-9_]+(?=\s*\()|THC(?:uda|[A-Z][a-z])\w*)")
_DISPATCH_ON_A_TYPE = re.compile(r"\bAT_DISPATCH_\w+\s*\((?:\s*[\w:]+\s*,)*\s*[\w.\[\]]+\.(type\s*\(\s*\))\s*,")


class Mention(NamedTuple):
    """A use of a torch header or name in a C++ file.

    `has` and `lacks` are bit masks of the torch versions that provide it and of those that do not.
    """

    text: str
    offset: int
    has: int
    lacks: int
    word: str = ""
    """The first part of the name that some release lacks, such as ``linalg`` in ``torch::linalg::solve``."""


def headers(api: Api, directives: Sequence[Directive]) -> Iterator[Mention]:
    for each in directives:
        if each.word == "include" and (match := _HEADER.match(each.rest)) and not OF_ANOTHER_BUILD.search(match[1]):
            yield Mention(match[1], each.start + match.start(1), *api.header(posixpath.normpath(match[1])))


def names(api: Api, code: str) -> Iterator[Mention]:
    """Yield each macro, and each name such as ``at::cuda::x``, that `code` uses and some torch release lacks.

    Comments and strings must already have been removed from `code`.
    """
    for match in _QUALIFIED.finditer(code):
        # Skip the members of DispatchKey. Macros generate their names, so they may not appear literally in the headers.
        parts = match[0].partition("DispatchKey::")[0].split("::")
        for word in () if OF_ANOTHER_BUILD.search(match[0]) else filter(None, parts[1:]):
            has, lacks = api.cpp_word(word)
            # Macros generate constants such as kFloat, so accept a release whose headers have Float.
            if re.match("k[A-Z]", word):
                has |= api.cpp_word(word[1:])[0]
            if lacks := lacks & ~has:
                yield Mention(match[0], match.start(), has, lacks, word)
                break
    for match in _MACRO.finditer(code):
        has, lacks = api.cpp_word(match[0])
        # Other libraries have macros that start with TORCH_, so such a macro counts only if some release has it.
        if lacks and (has or not match[0].startswith("TORCH_")):
            yield Mention(match[0], match.start(), has, lacks, match[0])


def dispatches_on_a_type(api: Api, code: str) -> Iterator[Mention]:
    """Yield each ``type()`` in ``AT_DISPATCH_...(tensor.type(), ...)``, a form that newer releases reject."""
    for match in _DISPATCH_ON_A_TYPE.finditer(code):
        lacks = api.timeline.recorded & api.timeline.matching(f">={DISPATCH_NEEDS_A_SCALAR_TYPE}")
        yield Mention("type()", match.start(1), api.timeline.recorded & ~lacks, lacks)
