"""Converts a Jupyter notebook to plain Python, keeping line numbers so that findings can point into its cells."""

import contextlib
import json
import keyword
import re
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .text import MAX_SOURCE_BYTES, TOO_DEEP, Origin, Text, Unreadable, parse, read_bytes

MAX_NOTEBOOK_BYTES = 100 * 2**20

#: The IPython magics that run Python code in the notebook's namespace. Each maps to the letters of its options that
#: take a value, such as "n" for `%timeit -n 10`.
_RUNS_PYTHON = {
    "time": "",
    "timeit": "nrpv",
    "prun": "lsTD",
    "debug": "b",
    "capture": "",
    "memit": "rti",
    "lprun": "fmDTu",
    "snakeviz": "",
    "pyinstrument": "",
    "ipytest": "",
}
#: Matches the cell magics that are known to hold something other than Python. A cell with an unknown magic is reported
#: as unchecked.
_NOT_PYTHON = re.compile(
    r"%%(?:!|(?:bash|sh|shell|cmd|sx|system|script|html|HTML|javascript|js|latex|markdown|svg|SVG|perl|ruby|R|sql)\b"
    r"|(?:writefile|file) [^${]*$)"
)
_RUNS_A_SCRIPT = re.compile(r"%%(?:(?:script +)?python3?\b|(?:writefile|file) +(?:-\S+ +)*\S*\.py['\"]?\s*$)")
_WRITES = re.compile(r"%%(?:writefile|file) +(?:-\S+ +)*(\S+)")
#: IPython runs a one-line cell as a magic or a shell command if it starts with one of these words, even without `%`.
_AUTOMAGICS = re.compile(
    "alias|autoreload|cat|cd|clear|conda|config|cp|env|hist|history|less|ll|load|load_ext|ls|mamba|man|matplotlib"
    "|micromamba|mkdir|more|mv|pdb|pinfo|pip|precision|prun|pushd|pycat|pylab|reload_ext|reset|rm|rmdir|run|save|set_env"
    "|store|sx|system|time|timeit|uv|who|whos|xmode"
)
_LIKE_CODE = re.compile(r"\w\(|\btorch\w*\.\w")
_PROMPT = re.compile(r"(?:>>>|\.\.\.|In \[\d+\]:|\s*\.{3,}:)(?: |$)")
_ESCAPE = re.compile(r"(\s*)(?:((?:[^=#'\"!%]|\[['\"]\w*['\"])+=\s*)(?=!|%\w)|(?=[!%?,;/]))")
_PLACEHOLDER = "_shell()"


class Notebook(NamedTuple):
    texts: list[Text]
    """The notebook's own code, followed by each script that a cell writes or runs. A script has its own variables."""
    skipped: list[tuple[int, str]]
    """The cells that could not be read in full, each with the cause."""


class _Line(NamedTuple):
    code: str
    shift: int = 0
    """How many characters were removed from the start of the line, as in `Origin.shift`."""
    unknown_magic: str = ""
    """The name of the line's magic, if the magic is not known and what follows it may be Python code."""


def read_notebook(path: Path, content: bytes | None = None) -> Notebook:
    """Read the code cells of the notebook `path`. If `content` is given, it is used instead of reading the file.

    Raises `Unreadable` if the file is not a valid notebook.
    """
    modules: list[list[tuple[str, Origin]]] = [[]]
    files: dict[str, int] = {}  # the index in `modules` of each script that a cell writes
    skipped = []
    for number, source in _code_cells(content or read_bytes(path, MAX_NOTEBOOK_BYTES)):
        written = re.split(r"\r\n|\r|\n", source)
        try:
            lines, is_script = _as_python(written)
            parse("\n".join(line.code for line in lines) + "\n")
        except Unreadable as error:
            skipped.append((number, str(error)))
            continue
        if magic := next(filter(None, (line.unknown_magic for line in lines)), ""):
            skipped.append((number, f"it is not known whether %{magic} runs the rest of its line as Python"))
        script = _WRITES.match(source.lstrip()) if is_script else None
        is_appended = script and re.search(r"\s(-a|--append)\s", script[0]) and script[1] in files
        if is_script and not is_appended:
            modules.append([])
            files[script[1] if script else ""] = len(modules) - 1
        modules[files[script[1] if script else ""] if is_script else 0] += [
            (line.code, Origin(number, index + 1, line.shift, written[index])) for index, line in enumerate(lines)
        ]
    texts = [Text("".join(f"{code}\n" for code, _ in each), origins=[at for _, at in each]) for each in modules]
    return Notebook(texts, skipped)


def _code_cells(content: bytes) -> list[tuple[int, str]]:
    try:
        notebook = json.loads(content)
        language = (notebook.get("metadata", {}).get("kernelspec") or {}).get("language") or "python"
        cells = enumerate(notebook["cells"] if "python" in language.lower() else (), 1)
        code = [(number, "".join(cell["source"])) for number, cell in cells if cell["cell_type"] == "code"]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = error if isinstance(error, ValueError) else "its JSON has another structure"
        raise Unreadable(f"it does not parse as a Jupyter notebook of format 4: {cause}") from None
    except RecursionError:
        raise Unreadable(TOO_DEEP) from None
    if sum(len(source) for _, source in code) > MAX_SOURCE_BYTES:
        raise Unreadable(f"its code is too large: the limit is {MAX_SOURCE_BYTES >> 20} MB. Split it or exclude it")
    return code


def _parses(code: str) -> bool:
    try:
        parse(code)
    except Unreadable:
        return False
    return True


def _as_python(written: list[str]) -> tuple[list[_Line], bool]:
    """Convert a cell's lines to plain Python. Also return whether the cell is a separate script (``%%writefile``)."""
    lines = [_Line(line) for line in written]
    if _parses("\n".join(written)) and not _is_automagic(written):
        return lines, False
    blank = next((index for index, line in enumerate(written) if line.strip()), 0)
    if any(map(_PROMPT.match, written[blank : blank + 2])):
        lines = [_cut(line, prompt.end() if (prompt := _PROMPT.match(line.code)) else 0) for line in lines]
    head, lines = [_Line("")] * blank, lines[blank:]
    indent = lines[0].code.removesuffix(lines[0].code.lstrip())
    lines = [_cut(line, len(indent) * line.code.startswith(indent)) for line in lines]
    while lines and (magic := re.match(r"%%(\S*)", lines[0].code)):
        if _RUNS_A_SCRIPT.match(lines[0].code):
            return [*head, _Line(""), *lines[1:]], True
        if _NOT_PYTHON.match(lines[0].code):
            return [], False
        if magic[1] not in _RUNS_PYTHON:
            raise Unreadable(f"it is not known whether this %%{magic[1]} holds Python")
        # The `%%timeit` line itself may hold a setup statement, which must be checked too.
        set_up = _cut(lines[0], _options_end(lines[0].code, 0)) if magic[1] == "timeit" else _Line("")
        head, lines = [*head, set_up], lines[1:]
    if _is_automagic([line.code for line in lines]):
        lines[0] = _Line(f"%{lines[0].code}", lines[0].shift - 1)
    return [*head, *_without_escapes(lines)], False


def _cut(line: _Line, length: int) -> _Line:
    return _Line(line.code[length:], line.shift + length)


def _is_automagic(lines: list[str]) -> bool:
    filled = [line for line in lines if line.strip()]
    command = re.match(r"(\w+)\s+(?![\s=,(\[]|[-+*/|&]=|: )(\S+)", filled[0]) if len(filled) == 1 else None
    return command is not None and bool(_AUTOMAGICS.fullmatch(command[1])) and not keyword.iskeyword(command[2])


def _options_end(code: str, start: int) -> int:
    """Return the index in `code` after the magic at `start` and its options: that of ``f`` in ``%timeit -n 9 f()``."""
    name = re.compile(r"%%?(\w+)").match(code, start)
    assert name is not None
    with_value = rf"-[a-zA-Z]*[{_RUNS_PYTHON[name[1]]}]\s+\S+|" if _RUNS_PYTHON[name[1]] else ""
    options = re.compile(rf"(?:\s+(?:{with_value}--?[a-zA-Z]\S*))*\s*").match(code, name.end())
    return options.end() if options else name.end()


def _without_escapes(lines: list[_Line]) -> Iterator[_Line]:
    """Remove IPython's escapes, such as `%` and `!`, from `lines`.

    IPython recognises an escape only at the start of a statement. A `%` on a continuation line is Python's operator.
    """
    index = 0
    while index < len(lines):
        line = lines[index]
        escape = _ESCAPE.match(line.code)
        if escape and (target := escape[2]) and not _parses(f"{target}0"):
            escape = None
        if not escape:
            length, asks_for_help = _python_statement(lines, index)
            indent = line.code.removesuffix(line.code.lstrip())
            yield from [_Line(indent + _PLACEHOLDER)] if asks_for_help else lines[index : index + length]
            index += length
            continue
        end = next((last for last in range(index, len(lines)) if not lines[last].code.endswith("\\")), len(lines) - 1)
        magic = re.match(r"%(\w+)\s", line.code[escape.end() :])
        if magic and magic[1] in _RUNS_PYTHON and (start := _options_end(line.code, escape.end())) < len(line.code):
            kept = line.code[: escape.end()]
            # In `x = %time f()`, replace the magic with spaces, so that both `x` and `f()` keep their columns.
            kept = kept.ljust(start) if escape[2] else kept
            lines[index] = _Line(kept + line.code[start:], line.shift + start - len(kept))
            continue
        is_unknown = magic and not _AUTOMAGICS.fullmatch(magic[1]) and _LIKE_CODE.search(line.code, escape.end())
        yield _Line(line.code[: escape.end()] + _PLACEHOLDER, line.shift, magic[1] if magic and is_unknown else "")
        yield from [_Line("")] * (end - index)
        index = end + 1


def _python_statement(lines: list[_Line], first: int) -> tuple[int, bool]:
    """Return the line count of the statement at ``lines[first]``, and whether it ends in IPython's help sign ``?``."""
    if not re.match(r"""[^#]*[(\[{'"\\]""", lines[first].code):
        return 1, lines[first].code.partition("#")[0].rstrip().endswith("?")
    if re.fullmatch(r"[^#]*\?\s*", lines[first].code) and _parses(lines[first].code.strip().rstrip("?")):
        return 1, True
    rest = (f"{lines[index].code}\n" for index in range(first, len(lines)))
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(rest.__next__):
            if token.type == tokenize.NEWLINE:
                return token.start[0], False
    return len(lines) - first, False
