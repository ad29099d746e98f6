"""Writes planned changes to the registry file, and preserves the comments and formatting of everything else."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Array, Table, Whitespace

from ..._common.files import MAX_BYTES, MIB, read_bytes, read_text, write_atomically
from ..._common.gate import Gate, GateError
from ..._common.registry import FORMAT, GATE_KEYS, SELECTOR_KEYS, parse_registry
from .._errors import CommandError
from .revisions import Revision
from .spelling import entry_text, path_of, settings_of, string

_NEW_FILE = f"# The tests that are known to fail on some torch releases.\nformat = {FORMAT}\n"


def write_changes(path: Path, changes: list[Revision]) -> None:
    try:
        saved = read_bytes(path) if path.exists() else b""
        text = edited(read_text(path) if saved.strip() else _NEW_FILE, changes)
        parse_registry(text, str(path))
        # Keep the file's encoding and line endings, so that a diff shows only the entries that changed.
        encoding = json.detect_encoding(saved)
        data = (text.replace("\n", "\r\n") if "\r\n" in saved.decode(encoding) else text).encode(encoding)
        if len(data) > MAX_BYTES:
            raise CommandError(f"{path} would grow past its limit of {MAX_BYTES // MIB} MiB, so it is unchanged")
        write_atomically(path, data)
    except (TOMLKitError, GateError) as error:
        raise CommandError(f"cannot edit {path}, which is unchanged; copy the changes by hand ({error})") from error
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error


def edited(text: str, changes: list[Revision]) -> str:
    if any(change.old for change in changes):
        document = tomlkit.parse(text)
        for change in changes:
            if change.old is not None:
                _edit(document, change.old, change)
        text = document.as_string()
    added = [entry_text(change.new) for change in changes if change.old is None and change.new]
    return "\n".join([text.rstrip("\n") + "\n", *added])


def _edit(document: tomlkit.TOMLDocument, old: Gate, change: Revision) -> None:
    *outer, name = path_of(old)
    parent: Any = document
    for key in outer:
        parent = parent[key]
    table = parent[name]
    # tomlkit treats the comments above the next table as the last items of this table. Detach them and put them back
    # afterwards, or new keys would be inserted below those comments.
    tail: list[Any] = []
    while isinstance(table, Table) and table.value.body and table.value.body[-1][0] is None:
        tail.insert(0, table.value.body.pop())

    if change.new is not None:
        _update(table, old, change.new)
    elif old.selector is None or change.marked or "cases" in table:
        # Markers or sub-cases still refer to this entry. Keep it, and remove only the keys that make it skip or xfail
        # tests.
        for key in (*GATE_KEYS, *SELECTOR_KEYS):
            if key in table:
                del table[key]
    else:
        _remove(parent, name, "".join(item.as_string() for _, item in tail).lstrip("\n"))
        return
    if tail:
        table.value.body.extend(tail)


def _update(table: Any, old: Gate, new: Gate) -> None:
    before, after = settings_of(old), settings_of(new)
    for key in before.keys() - after.keys():
        table.pop(key, None)  # The file may omit a key that has its default value.
    for key, value in after.items():
        if value == before.get(key):
            continue
        if key == "tests" and isinstance(table.get(key), Array) and old.selector and new.selector:
            _update_list(table[key], old.selector.patterns, new.selector.patterns)
        else:
            table[key] = tomlkit.value(value)


def _update_list(array: Array, old: tuple[str, ...], new: tuple[str, ...]) -> None:
    """Change the TOML ``array`` from ``old`` to ``new`` in place, so that the remaining items keep their comments."""
    for pattern in new:
        if pattern not in old:
            array.append(tomlkit.value(string(pattern)))
    for index in reversed(range(len(old))):
        if old[index] not in new:
            del array[index]


def _remove(parent: Any, name: str, tail: str) -> None:
    """Remove the table ``name`` from ``parent``. Leave ``tail``, the comments that followed the table, in its place."""
    container = getattr(parent, "value", None) if isinstance(parent, Table) else parent
    body = getattr(container, "body", [])
    places = [index for index, (key, _) in enumerate(body) if key is not None and key.key == name]
    del parent[name]
    if tail and places:
        body[places[-1]] = (None, Whitespace(tail))
