"""Reads the preprocessor directives of one C++ file, without looking at other files or the compiler's options.

A set of torch versions is an integer with one bit for each version. The code calls these bits *points* (see
`_data.releases`).
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._data.api import Api
from .._data.releases import bits
from .conditions import value_on

# The pattern also matches string literals, so that a `/*` inside a string is not mistaken for a comment.
_COMMENT_OR_STRING = re.compile(
    r"""//(?:\\\n|[^\n])*|/\*.*?(?:\*/|\Z)|\bR"(\w*)\(.*?(?:\)\1"|\Z)|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])[']""",
    re.DOTALL,
)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w+)((?:\\\n|.)*)", re.MULTILINE)
_CONDITIONS = {"": "{}", "def": "defined({})", "ndef": "!defined({})"}


class Region(NamedTuple):
    """The code between two preprocessor directives, with the torch versions on which it is compiled."""

    start: int
    reached: int
    """A bit mask of the torch versions on which this code is certainly compiled."""
    possible: int
    """A bit mask of the torch versions on which this code may be compiled."""
    doubt: str
    """The innermost ``#if`` condition around this code that could not be evaluated. Empty if there is none."""


class Directive(NamedTuple):
    word: str
    rest: str
    start: int
    """The offset in the source at which `rest` starts."""
    end: int


@dataclass
class _Block:
    """An ``#if`` block that is being read. The first three fields describe its current branch, as in `Region`."""

    reached: int
    possible: int
    doubt: str = ""
    left: int = 0
    """A bit mask of the torch versions for which every condition so far was certainly false."""
    possibly_left: int = 0


def _blanked(match: re.Match[str]) -> str:
    return match[0] if match[0][0] in "\"'" else re.sub(r"[^\n]", " ", match[0])


def without_comments(source: str) -> str:
    """Replace the comments in `source` with spaces, so that all other text keeps its line and column."""
    return _COMMENT_OR_STRING.sub(_blanked, source)


def without_strings(code: str) -> str:
    return _COMMENT_OR_STRING.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), code)


def directives_in(code: str) -> list[Directive]:
    """Return the preprocessor directives in `code`, whose comments must already have been removed."""
    return [Directive(match[1], match[2], match.start(2), match.end()) for match in _DIRECTIVE.finditer(code)]


def regions(api: Api, found: Sequence[Directive]) -> Iterator[Region]:
    directives = [(each.word, each.rest.replace("\\\n", " ").strip()) for each in found]
    blocks = [_Block(api.timeline.recorded, api.timeline.recorded)]
    macros: dict[str, str] = {}
    yield Region(0, api.timeline.recorded, api.timeline.recorded, "")
    for number, (word, rest) in enumerate(directives):
        block = blocks[-1]
        if branch := re.fullmatch(r"(el)?if(def|ndef|)", word):
            if not branch[1]:
                blocks.append(block := _Block(0, 0, block.doubt, block.reached, block.possible))
            condition = _CONDITIONS[branch[2]].format(rest)
            undefined = re.fullmatch(r"! *defined\b[ (]*(\w+)[ )]*", condition)
            guards_the_file = undefined and directives[number + 1 : number + 2] in (
                [("define", undefined[1])],
                [("define", f"{undefined[1]} 1")],
            )
            _enter(api, block, "1" if guards_the_file else condition, macros)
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
        yield Region(found[number].end, blocks[-1].reached, blocks[-1].possible, blocks[-1].doubt)


def _enter(api: Api, block: _Block, condition: str, macros: dict[str, str]) -> None:
    """Advance `block` to its next branch, and work out which torch versions take that branch under `condition`."""
    true = false = 0
    if re.search(r"TORCH_VERSION|__has_include", condition) or not macros.keys().isdisjoint(
        re.findall(r"\w+", condition)
    ):
        values = {1 << index: value_on(api, index, condition, macros) for index in bits(block.possibly_left)}
    else:  # The condition does not depend on torch's version, so evaluate it only once.
        values = {block.possibly_left: value_on(api, 0, condition, {})}
    for points, value in values.items():
        true |= points if value else 0
        false |= points if value == 0 else 0
    if block.possibly_left & ~(true | false):
        block.doubt = condition
    block.reached, block.possible = block.left & true, block.possibly_left & ~false
    block.left &= false
    block.possibly_left &= ~true
