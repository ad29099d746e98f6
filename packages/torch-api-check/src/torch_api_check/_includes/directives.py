"""Reading the preprocessor's directives in one file. Other files, and the compiler's options, are out of sight.

A *point* is one version of torch, and a set of points is an integer with one bit for each (see `_data.releases`).
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .._data.api import Api
from .._data.releases import bits
from .conditions import value_on

# A string is matched so that a `/*` inside it starts no comment.
_COMMENT_OR_STRING = re.compile(
    r"""//(?:\\\n|[^\n])*|/\*.*?(?:\*/|\Z)|\bR"(\w*)\(.*?(?:\)\1"|\Z)|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])[']""",
    re.DOTALL,
)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w+)((?:\\\n|.)*)", re.MULTILINE)
_HEADER = re.compile(r"""\s*[<"]([^<>"\n]+)[>"]""")
_CONDITIONS = {"": "{}", "def": "defined({})", "ndef": "!defined({})"}


class Include(NamedTuple):
    header: str
    offset: int
    """Where the header's name starts in the source."""
    reached: int
    """The points that certainly get to the ``#include`` line."""
    possible: int
    """The points that may get to the line."""
    doubt: str
    """The innermost condition around the line that could not be worked out."""


@dataclass
class _Block:
    """An ``#if`` and its branches so far. The first three fields are as in `Include`, for the current branch."""

    reached: int
    possible: int
    doubt: str = ""
    left: int = 0
    """The points that certainly get to the next branch."""
    possibly_left: int = 0


def _blanked(match: re.Match[str]) -> str:
    return match[0] if match[0][0] in "\"'" else re.sub(r"[^\n]", " ", match[0])


def includes(api: Api, source: str) -> Iterator[Include]:
    found = list(_DIRECTIVE.finditer(_COMMENT_OR_STRING.sub(_blanked, source)))
    directives = [(match[1], match[2].replace("\\\n", " ").strip()) for match in found]
    blocks = [_Block(api.timeline.recorded, api.timeline.recorded)]
    macros: dict[str, str] = {}
    for number, (word, rest) in enumerate(directives):
        block = blocks[-1]
        if branch := re.fullmatch(r"(el)?if(def|ndef|)", word):
            if not branch[1]:
                blocks.append(block := _Block(0, 0, block.doubt, block.reached, block.possible))
            guards_the_file = word == "ifndef" and directives[number + 1 : number + 2] in (
                [("define", rest)],
                [("define", f"{rest} 1")],
            )
            _enter(api, block, "1" if guards_the_file else _CONDITIONS[branch[2]].format(rest), macros)
        elif word == "else":
            _enter(api, block, "1", macros)
        elif word == "endif" and len(blocks) > 1:
            blocks.pop()
        elif word == "error":
            refused = block.reached
            for each in blocks:
                each.reached &= ~refused
                each.possible &= ~refused
        elif word in ("define", "undef") and (name := re.match(r"\w+", rest)):
            macros.pop(name[0], None)
            if word == "define" and block.reached == blocks[0].reached and not rest.startswith(f"{name[0]}("):
                macros[name[0]] = rest[name.end() :]
        elif word == "include" and (header := _HEADER.match(found[number][2])):
            offset = found[number].start(2) + header.start(1)
            yield Include(header[1], offset, block.reached, block.possible, block.doubt)


def _enter(api: Api, block: _Block, condition: str, macros: dict[str, str]) -> None:
    """Go on to the block's next branch, which has this condition."""
    true = false = 0
    if re.search(r"TORCH_VERSION|__has_include", condition) or not macros.keys().isdisjoint(
        re.findall(r"\w+", condition)
    ):
        values = {1 << index: value_on(api, index, condition, macros) for index in bits(block.possibly_left)}
    else:  # The answer is the same on every release.
        values = {block.possibly_left: value_on(api, 0, condition, {})}
    for points, value in values.items():
        true |= points if value else 0
        false |= points if value == 0 else 0
    if block.possibly_left & ~(true | false):
        block.doubt = condition
    block.reached, block.possible = block.left & true, block.possibly_left & ~false
    block.left &= false
    block.possibly_left &= ~true
