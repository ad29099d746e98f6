"""Small helpers for formatting messages."""

from __future__ import annotations

import difflib
import os
import re
import shlex
import subprocess
from collections.abc import Iterable
from pathlib import Path


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def listed(words: Iterable[str], limit: int) -> str:
    """Join the first few words, and count the rest.

    >>> listed("abcd", 2)
    'a, b and 2 more'
    """
    words = list(words)
    return ", ".join(words[:limit]) + (f" and {len(words) - limit:,} more" if len(words) > limit else "")


def printable(text: str) -> str:
    r"""Escape line breaks and control characters, so that ``text`` prints as one line and cannot control the terminal.

    >>> print(printable("café\n\x1b[31m"))
    café\n\x1b[31m
    """
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def natural_key(text: str) -> list[str]:
    """Make a key for sorting in which the numbers within a text compare by their value.

    >>> sorted(["a.py:10", "a.py:9"], key=natural_key)
    ['a.py:9', 'a.py:10']
    """
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"([0-9]+)", text)]


def clipped(text: str, limit: int) -> str:
    """Shorten ``text`` to at most ``limit`` characters. Text that was cut ends in "..."."""
    return text if len(text) <= limit else text[: limit - 3] + "..."


def shown(path: Path, base: Path) -> str:
    """Format ``path`` for a message: relative to ``base`` if it is inside that folder, and in full otherwise."""
    return path.relative_to(base).as_posix() if path.is_relative_to(base) else str(path)


def command_line(*words: str) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def closest(word: str, known: Iterable[str]) -> str | None:
    """Return the known word that ``word`` is probably a misspelling of, if there is one."""
    return next(iter(difflib.get_close_matches(word, list(known), n=1)), None)


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a "did you mean" hint to append to an error, or an empty string if nothing in ``known`` is like ``word``.

    >>> suggestion("raise", ["raises", "match"])
    ' (did you mean raises?)'
    """
    close = closest(word, known)
    return f" (did you mean {close}?)" if close else ""
