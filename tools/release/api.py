"""Comparing a package's public API with that of its last release."""

import tempfile
import zipfile
from collections.abc import Collection
from io import BytesIO
from pathlib import Path

import griffe

from tools.errors import ToolError


def check_api(old: Path, new: Path, release: str, accepted: Collection[str]) -> None:
    """Raise if a program written against `release` could break, except through the objects in `accepted`.

    `old` and `new` are folders that hold import packages. Their code is read, not run.
    """
    breaks: list[tuple[str, str]] = []
    for name in sorted(init.parent.name for init in old.glob("*/__init__.py")):
        if (new / name).is_dir():
            breaks += map(_describe, griffe.find_breaking_changes(_load(name, old), _load(name, new)))
        else:
            breaks.append((name, "The import package is gone"))
    if lines := sorted({f"{path}: {what}" for path, what in breaks if path not in accepted}):
        raise ToolError(
            "\n  ".join([f"HEAD breaks the public API of {release}:", *lines])
            + "\nRestore the old behaviour. If no program can notice a change, pass --accept-api-change with its name."
        )


def check_wheel_api(old: bytes, new: bytes, release: str, accepted: Collection[str]) -> None:
    """The same for two wheels."""
    with tempfile.TemporaryDirectory(prefix="api-") as scratch:
        for folder, wheel in (("old", old), ("new", new)):
            try:
                with zipfile.ZipFile(BytesIO(wheel)) as archive:
                    archive.extractall(Path(scratch, folder))
            except zipfile.BadZipFile:
                raise ToolError(f"{release} is damaged, so its API is unknown. Fetch its tag, or delete it.") from None
        check_api(Path(scratch, "old"), Path(scratch, "new"), release, accepted)


def _load(name: str, folder: Path) -> griffe.Object | griffe.Alias:
    return griffe.load(
        name,
        search_paths=[folder],
        try_relative_path=False,
        allow_inspection=False,
        resolve_aliases=True,
        resolve_external=False,
    )


def _describe(found: griffe.Breakage) -> tuple[str, str]:
    values = (found.old_value, found.new_value)
    parameter = next((value.name for value in values if isinstance(value, griffe.Parameter)), None)
    return found.obj.path, found.kind.value + (f" ({parameter})" if parameter else "")
