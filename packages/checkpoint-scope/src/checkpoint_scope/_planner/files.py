"""Saving a plan to a JSON file, and reading and validating such a file."""

import errno
import json
import os
import re
import shutil
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from .contents import BlockPlan, Contents, CurvePoint, ModelSummary
from .rule import Rule

KIND, FORMAT = "checkpoint-scope plan", 1
#: Files that are larger or nested more deeply than this are rejected. Real plans are far below the limits: a plan for a
#: thousand layers takes about 0.5 MiB, and its JSON is 4 levels deep.
MAX_BYTES, MAX_DEPTH = 16 << 20, 16

_T = TypeVar("_T")


def write(contents: Contents, path: Path) -> None:
    """Write a plan. The file is replaced atomically, so several ranks may save to one path.

    If `path` is a symbolic link, its target is replaced. The file keeps its permissions.
    """
    document = {"kind": KIND, "format": FORMAT, **asdict(contents)}
    for block in document["blocks"]:
        block["rule"] = block["rule"]["digits"]
    document["curve"] = [point._asdict() for point in contents.curve]
    target = path.resolve()
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if target.exists() and not _is_plan_or_empty(target):
            raise FileExistsError(errno.EEXIST, "Plan.save replaces only a plan. Choose another path, or delete it")
        temporary.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if os.path.exists(temporary):
            temporary.unlink()


def _is_plan_or_empty(path: Path) -> bool:
    if not path.is_file():
        return False
    data = _head_of(path)
    try:
        return not data.strip() or json.loads(data)["kind"] == KIND
    except (ValueError, TypeError, LookupError, RecursionError):
        return False


def _head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def read(path: Path) -> Contents:
    """Read a saved plan.

    Raise a one-line `ValueError` if `path` is not a plan in a format that this release supports.
    """
    try:
        return _contents(_document(_head_of(path)))
    except ValueError as error:
        raise ValueError(f"cannot load the plan {path}: {error}") from None


def _document(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    too_deep = ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        document = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error}). Save it again with Plan.save") from None
    level = [document]
    for _ in range(MAX_DEPTH):
        level = [each for item in level if type(item) in (dict, list) for each in _members(item)]
    if any(type(item) in (dict, list) for item in level):
        raise too_deep
    if type(document) is not dict or document.get("kind") != KIND:
        raise ValueError("it is not a file that Plan.save wrote")
    if (found := _field(document, "format", int)) != FORMAT:
        raise ValueError(
            f"it has format {found}, and this version reads {FORMAT}. Upgrade checkpoint-scope, or run fit"
        )
    return document


def _members(container: Any) -> Any:
    return container.values() if type(container) is dict else container


def _contents(document: dict[str, Any]) -> Contents:
    model = _field(document, "model", dict)
    blocks = tuple(map(_block, _field(document, "blocks", list)))
    curve = tuple(
        CurvePoint(_field(p, "peak", int), _field(p, "extra_flops", int)) for p in _field(document, "curve", list)
    )
    if not curve or len({block.name for block in blocks}) < len(blocks):
        raise _damaged("a block is listed twice" if curve else "the curve is empty")
    return Contents(
        ModelSummary(_field(model, "name", str), _field(model, "parameters", int), _field(model, "digest", str)),
        _field(document, "budget", int),
        _field(document, "peak", int),
        _field(document, "extra_flops", int),
        _field(document, "forward_flops", int),
        _field(document, "counts_workspace", bool),
        blocks,
        curve,
        _optional(document, "fit_whole", bool) or False,
        _optional(document, "is_iteration", bool) or False,
    )


def _block(entry: object) -> BlockPlan:
    digits = _field(entry, "rule", dict)
    for name in digits:
        if not re.fullmatch("[01]+", _field(digits, name, str)):
            raise _damaged(f"the rule for {name[:40]!r} must consist of 0 and 1")
    name, summary = _field(entry, "name", str), _field(entry, "summary", str)
    return BlockPlan(name, Rule(digits), summary, _field(entry, "extra_flops", int), _optional(entry, "moved", int))


def _optional(entry: Any, key: str, kind: type[_T]) -> _T | None:
    return None if entry.get(key) is None else _field(entry, key, kind)


def _field(entry: object, key: str, kind: type[_T]) -> _T:
    value = entry.get(key) if isinstance(entry, dict) else None
    if type(value) is not kind or (isinstance(value, int) and not 0 <= value < 1 << 128):
        raise _damaged(f"{key[:40]!r} is missing or is not a valid {kind.__name__}")
    return value


def _damaged(fault: str) -> ValueError:
    return ValueError(f"{fault}. Run fit and save the plan again")
