"""Small helpers for the text that people type and read."""

from __future__ import annotations

import codecs
import os
import shlex
import subprocess
from pathlib import Path


def read_text(path: Path) -> str:
    """Read a file however an editor or PowerShell saved it: with a byte order mark or without, with any line ends."""
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from error
    if "\0" in text:
        raise ValueError("it is not UTF-8 text; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def shown(path: Path, base: Path) -> str:
    """Spell a path relative to ``base`` if it lies below it."""
    return path.relative_to(base).as_posix() if path.is_relative_to(base) else str(path)


def command_line(*words: str) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
