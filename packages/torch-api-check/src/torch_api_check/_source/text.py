"""Reading one Python file or notebook into a syntax tree."""

import ast
import json
import re
import sys
import warnings
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

MAX_SOURCE_BYTES = 5 * 2**20
MAX_NOTEBOOK_BYTES = 100 * 2**20
TOO_DEEP = "it nests too deeply. Split the deepest expression, or exclude the file"
_SYNTAX_REMEDY = "Correct it, or run torch-api on a newer Python than {}.{} if it needs one".format(*sys.version_info)

_MAGIC = re.compile(r"(\s*)(?:([\w, ]+=\s*)?(?:!|%[A-Za-z])|\?|[\w.]+\?\??\s*$|(?:pip|conda|cd|ls) +[\w./~-])")
_CELL_MAGICS_OF_PYTHON = ("time", "timeit", "capture", "prun", "debug")


class Unreadable(Exception):
    """A file cannot be checked. The message gives the cause."""


@dataclass
class Text:
    """Source whose lines end in a plain newline. For a notebook, the code cells joined."""

    source: str
    cells: list[tuple[int, int]]
    """For each line of a notebook, its cell and its line in that cell, counted from 1. Empty for a Python file."""

    def parse(self) -> ast.Module:
        try:
            return parse(self.source)
        except SyntaxError as error:
            place = f"line {error.lineno}: " if error.lineno else ""
            if error.lineno and self.cells:
                place = "cell {}, line {}: ".format(*self.cells[min(error.lineno, len(self.cells)) - 1])
            raise Unreadable(f"it does not parse: {place}{error.msg}. {_SYNTAX_REMEDY}") from None
        except ValueError as error:
            raise Unreadable(f"it does not parse: {error}") from None
        except (RecursionError, MemoryError):
            raise Unreadable(TOO_DEEP) from None


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def read_text(path: Path) -> Text:
    is_notebook = path.suffix == ".ipynb"
    limit = MAX_NOTEBOOK_BYTES if is_notebook else MAX_SOURCE_BYTES
    try:
        if path.stat().st_size > limit:
            raise Unreadable(f"it is too large: the limit is {limit >> 20} MB. Split it or exclude it")
        data = path.read_bytes()
        if is_notebook:
            return _read_notebook(data)
        # Python ends a line at a lone CR before it looks for the encoding, which decode_source does not.
        return Text(decode_source(data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")), [])
    except OSError as error:
        raise Unreadable(f"it cannot be read: {error.strerror}") from None
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise Unreadable(f"it cannot be decoded: {error}. Save it as UTF-8") from None
    except RecursionError:
        raise Unreadable(TOO_DEEP) from None


def _read_notebook(data: bytes) -> Text:
    lines: list[str] = []
    cells: list[tuple[int, int]] = []
    try:
        notebook = json.loads(data)
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
        for number, cell in enumerate(notebook["cells"] if language.lower().startswith("python") else (), 1):
            if cell["cell_type"] == "code":
                code = _cell_as_python(re.split(r"\r\n|\r|\n", "".join(cell["source"])))
                lines += code
                cells += [(number, line) for line in range(1, len(code) + 1)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = error if isinstance(error, ValueError) else "its JSON has another structure"
        raise Unreadable(f"it does not parse as a Jupyter notebook of format 4: {cause}") from None
    source = "\n".join(lines)
    if len(source) > MAX_SOURCE_BYTES:
        raise Unreadable(f"its code is too large: the limit is {MAX_SOURCE_BYTES >> 20} MB. Split it or exclude it")
    return Text(source, cells)


def _cell_as_python(lines: list[str]) -> list[str]:
    """The cell with IPython's own syntax taken out, line for line."""
    try:
        parse("\n".join(lines))
    except (SyntaxError, ValueError, MemoryError):
        pass
    else:
        return lines
    first = next((line for line in lines if line.strip()), "")
    if (magic := re.match(r"\s*%%(\w+)", first)) and magic[1] not in _CELL_MAGICS_OF_PYTHON:
        return []
    indent = first[: len(first) - len(first.lstrip())]
    code, continued = [], False
    for line in lines:
        line = line.removeprefix(indent)
        if continued or line.startswith("%%"):
            code.append("")
        elif timed := re.match(r"(\s*)%time +(?!-)(.+)", line):
            code.append(timed[1] + timed[2])
        elif magic := _MAGIC.match(line):
            code.append(f"{magic[1]}{magic[2] or ''}_shell()" if magic[1] or magic[2] else "")
        else:
            code.append(line)
            continue
        continued = line.endswith("\\")
    return code
