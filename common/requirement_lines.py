"""Parses the syntax of pip's requirements files: one requirement per line, and options such as ``-r FILE``."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from .errors import ProjectError
from .files import read_text
from .text import shown

_MAX_NESTING = 16
_OPTION = re.compile(r"(--requirements?|--constraints?|--find-links|--editable|-[rcfe])[\s=]*(.+)")
_LETTERS = {"--requirement": "r", "--constraint": "c", "--find-link": "f", "--editable": "e"}
TORCH_PACKAGES = ("torch", "torchaudio", "torchvision")
"""torch, and the packages that pin a torch version, so that requiring one of them also restricts torch."""
_NAME = re.compile(r"\s*([A-Za-z0-9][\w.-]*)(?=$|[\s\[(<>=!~;@^,$])")


@dataclass(frozen=True)
class Declared:
    """A list of requirements in a project's metadata."""

    lines: list[str]
    file: str
    """The file that declares the list, for error messages."""
    is_certain: bool = True
    """False if code computes the list and we could not follow it all, so `lines` may be missing a torch requirement."""
    fault: str = ""
    """The message of the syntax error, if the list is uncertain because its file could not be parsed."""

    @classmethod
    def in_files(cls, names: list[str]) -> Declared:
        return cls([f"-r {name}" for name in names], ", ".join(names))

    def after(self, other: Declared | None) -> Declared:
        """Return a new `Declared` with the lines of ``other`` followed by this object's lines."""
        if other is None:
            return self
        return Declared(other.lines + self.lines, other.file, other.is_certain and self.is_certain)

    def where(self, marker: str) -> Declared:
        """Return a copy in which every line has this environment marker added."""
        parts = [line.partition(";") for line in self.lines]
        return replace(self, lines=[f"{line}; ({marker})" + f" and ({own})" * bool(own) for line, _, own in parts])


def lines_of(text: str) -> list[str]:
    """Split the text of a requirements file into lines. Drop comments, and join lines that end in a backslash."""
    text = re.sub(r"(^|\s)#.*", r"\1", text, flags=re.MULTILINE).replace("\\\n", "")
    return [line.strip() for line in text.split("\n") if line.strip()]


def leading_name(line: str) -> str | None:
    """Return the normalised package name at the start of ``line``, even if the rest is not a valid requirement."""
    found = _NAME.match(line)
    return found and canonicalize_name(found[1])


def may_limit_torch(start: str) -> bool:
    """Tell whether a requirement line that begins with ``start`` could name one of `TORCH_PACKAGES`.

    >>> may_limit_torch("numpy>="), may_limit_torch("torch>="), may_limit_torch("torch"), may_limit_torch("cupy-")
    (False, True, True, False)
    """
    return leading_name(start) in TORCH_PACKAGES or any(name.startswith(start.lower()) for name in TORCH_PACKAGES)


def option_of(line: str) -> tuple[str, str]:
    """Split a line such as ``-r dev.txt`` into the option's short letter and its value.

    If the line does not start with -r, -c, -f, -e or their long forms, return an empty letter and the whole line.

    >>> option_of("--requirement=dev.txt"), option_of("-e ."), option_of("numpy<2")
    (('r', 'dev.txt'), ('e', '.'), ('', 'numpy<2'))
    """
    found = _OPTION.fullmatch(line)
    if found is None:
        return "", line
    return _LETTERS.get(found[1].removesuffix("s"), found[1][1]), found[2].strip("\"'")


def requirement_of(line: str) -> Requirement | None:
    """Parse a line that names a package, and normalise the name. Return None for an option, a path or a bare URL."""
    try:
        requirement = Requirement(re.sub(r"\s+-.*", "", line))
    except InvalidRequirement:
        return None
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def local_path(line: str, root: Path) -> tuple[Path, list[str]] | None:
    """If the line installs a folder or an archive on this machine, return its path and the extras that it asks for."""
    letter, value = option_of(line)
    found = re.fullmatch(r"(.+?)(?:\[([\w\s,.-]*)\])?", value)
    if letter not in ("", "e") or found is None:
        return None
    # pip treats a bare word such as "demo" as a package name, even if the project has a folder called demo.
    looks_like_path = letter or re.search(r"^\.|[/\\]|\.(whl|zip|tar\.gz)$", found[1])
    try:
        exists = looks_like_path and (root / found[1]).exists()
    except OSError:  # The value may be a URL that is too long to be a file name.
        return None
    return ((root / found[1]).resolve(), re.findall(r"[\w.-]+", found[2] or "")) if exists else None


def flattened(lines: Iterable[str], root: Path) -> list[str]:
    """Replace each ``-r FILE`` in ``lines`` with the lines of that file, recursively.

    Local paths after ``-c`` and ``-f`` become absolute, so the result can be saved as a requirements file in any
    folder.
    """
    return list(dict.fromkeys(_expand(lines, root, root, (), set())))


def _expand(lines: Iterable[str], root: Path, folder: Path, parents: tuple[Path, ...], seen: set[Path]) -> list[str]:
    result = []
    for line in lines:
        letter, value = option_of(line)
        is_local = letter in ("r", "c", "f") and "://" not in value and "${" not in value
        path = (folder / value).resolve() if is_local else None
        if path is not None and letter == "r":
            if path not in seen:
                seen.add(path)
                result += _expand(_file_lines(path, root, parents), root, path.parent, (*parents, path), seen)
        elif path is not None and path.exists():
            result.append(f"-{letter} {path.as_uri()}")
        else:
            result.append(line)
    return result


def _file_lines(path: Path, root: Path, parents: tuple[Path, ...]) -> list[str]:
    name = shown(path, root) + (f", which {shown(parents[-1], root)} includes" if parents else "")
    if len(parents) >= _MAX_NESTING:
        raise ProjectError(f"cannot read {name}: -r is nested more than {_MAX_NESTING} files deep, which is the limit")
    try:
        text = read_text(path)
    except (OSError, ValueError) as error:
        raise ProjectError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from error
    return lines_of(text)
