"""Applies edits to the content of a Python file or a notebook, and leaves every other byte unchanged."""

import itertools
import json
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

from .._source.text import Unreadable, decode_python
from .edits import Edit, Position

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_LINE_END = re.compile(r"\r\n|\r|\n")
_BETWEEN_VALUES = re.compile(r"[\s,:]*")


def edited(path: Path, content: bytes, edits: Collection[Edit]) -> bytes:
    """Return a file's content with the edits made. Raises `Unreadable` if the result would be broken."""
    if path.suffix == ".ipynb":
        return _edited_notebook(content, edits)
    text = decode_python(content)
    if text.decoded.encode(text.encoding) != content:
        raise Unreadable(f"writing it as {text.encoding} would change other lines. Save it as UTF-8")
    source = _edited_text(text.decoded, edits)
    result = source.encode(text.encoding)
    # Decode the result again, since a comment that moved to the first two lines could now declare another encoding.
    if decode_python(result).decoded != source or (not _compiles(source) and _compiles(text.decoded)):
        raise Unreadable("the result would not be valid Python. Please report this")
    return result


def _compiles(source: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(source, "<fixed>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    return True


def _edited_text(text: str, edits: Collection[Edit]) -> str:
    starts = [0, *itertools.accumulate(map(len, _LINE.findall(text)))]

    def offset(position: Position) -> int:
        return starts[min(position[0], len(starts)) - 1] + position[1]

    pieces, done = [], 0
    for edit in sorted(edits):
        first, last = offset(edit.start), offset(edit.end)
        if first < done:
            raise Unreadable("two of its edits overlap. Please report this")
        line_end = _LINE_END.search(text, first) or _LINE_END.search(text)
        pieces += [text[done:first], edit.text.replace("\n", line_end[0] if line_end else "\n")]
        done = last
    pieces = list(filter(None, [*pieces, text[done:]]))
    # Insert a space where an edit would join two words. Removing `(a)or ` from `return(a)or b` must not give `returnb`.
    for index in range(1, len(pieces)):
        if re.fullmatch(r"""\w[\w"']""", pieces[index - 1][-1] + pieces[index][0]):
            pieces[index] = f" {pieces[index]}"
    return "".join(pieces)


def _values(text: str, opening: int) -> Iterator[tuple[object, int, int]]:
    """Yield ``(value, start, end)`` for each item of the JSON array or object that starts at ``text[opening]``.

    For an object, keys and values alternate.
    """
    decoder, end = json.JSONDecoder(), opening + 1
    while (gap := _BETWEEN_VALUES.match(text, end)) and text[gap.end()] not in "]}":
        value, end = decoder.raw_decode(text, gap.end())
        yield value, gap.end(), end


def _member(text: str, opening: int, key: str) -> tuple[int, int]:
    values = list(_values(text, opening))
    return {name[0]: value[1:] for name, value in zip(values[::2], values[1::2], strict=True)}[key]


def _edited_notebook(content: bytes, edits: Collection[Edit]) -> bytes:
    try:
        text = content.decode()
        cells = list(_values(text, _member(text, text.index("{"), "cells")[0]))
    except ValueError:
        raise Unreadable("it is not saved as UTF-8. Save it with Jupyter") from None
    for cell in sorted({edit.cell for edit in edits}, reverse=True):
        first, last = _member(text, cells[cell - 1][1], "source")
        text = (
            text[:first] + _edited_cell(text[first:last], [edit for edit in edits if edit.cell == cell]) + text[last:]
        )
    return text.encode()


def _edited_cell(written: str, edits: Collection[Edit]) -> str:
    """Apply `edits` to a cell's source. `written` and the result are JSON text: a string, or a list of lines."""
    before = "".join(json.loads(written))
    after = _edited_text(before, edits)
    after = after if before.endswith("\n") else after.rstrip("\r\n")
    if not written.startswith("["):
        return json.dumps(after, ensure_ascii=written.isascii())
    items = list(_values(written, 0))
    spelled = {value: written[first:last] for value, first, last in items}
    lines = [spelled.get(line) or json.dumps(line, ensure_ascii=written.isascii()) for line in _LINE.findall(after)]
    head, tail = written[: items[0][1]], written[items[-1][2] :]
    comma = written[items[0][2] : items[1][1]] if len(items) > 1 else f",{head[1:]}"
    return head + comma.join(lines) + tail if lines else "[]"
