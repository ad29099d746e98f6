"""Reading the preprocessor's directives in one file. Other files, and the compiler's options, are out of sight.

A *point* is one version of torch, and a set of points is an integer with one bit for each (see `_data.releases`).
"""

import re
from collections.abc import Iterator, Sequence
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
_CONDITIONS = {"": "{}", "def": "defined({})", "ndef": "!defined({})"}


class Region(NamedTuple):
    """The text from one directive up to the next."""

    start: int
    reached: int
    """The points that certainly get to the text."""
    possible: int
    """The points that may get to the text."""
    doubt: str
    """The innermost condition around the text that could not be worked out."""


class Directive(NamedTuple):
    word: str
    rest: str
    start: int
    """Where `rest` starts in the source."""
    end: int


@dataclass
class _Block:
    """An ``#if`` and its branches so far. The first three fields are as in `Region`, for the current branch."""

    reached: int
    possible: int
    doubt: str = ""
    left: int = 0
    """The points that certainly get to the next branch."""
    possibly_left: int = 0


def _blanked(match: re.Match[str]) -> str:
    return match[0] if match[0][0] in "\"'" else re.sub(r"[^\n]", " ", match[0])


def without_comments(source: str) -> str:
    """The source with spaces in place of its comments, so that everything else keeps its place."""
    return _COMMENT_OR_STRING.sub(_blanked, source)


def without_strings(code: str) -> str:
    return _COMMENT_OR_STRING.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), code)


def directives_in(code: str) -> list[Directive]:
    """The preprocessor's lines in a source without comments."""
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
