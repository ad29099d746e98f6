"""Comparing a package's public API with that of its last release."""

from collections.abc import Collection

import griffe

from tools.errors import ToolError
from tools.workspace import Package


def check_api(old: Package, new: Package, tag: str, accepted: Collection[str]) -> None:
    """Raise if a program written against `old` could break, except through the objects in `accepted`."""
    if old.import_name != new.import_name:
        breaks = [(old.import_name, "the import package is gone")]
    else:
        breaks = [_describe(found) for found in griffe.find_breaking_changes(_load(old), _load(new))]
    if lines := sorted({f"{path}: {what}" for path, what in breaks if path not in accepted}):
        raise ToolError(
            "\n  ".join([f"{new.name} breaks the public API of {tag}:", *lines])
            + "\nRestore the old behaviour. If no program can notice a change, pass --accept-api-change with its name."
        )


def _load(package: Package) -> griffe.Object | griffe.Alias:
    search_paths = [package.source.parent]
    return griffe.load(
        package.import_name,
        search_paths=search_paths,
        try_relative_path=False,
        allow_inspection=False,
        resolve_aliases=True,
        resolve_external=False,
    )


def _describe(found: griffe.Breakage) -> tuple[str, str]:
    values = (found.old_value, found.new_value)
    parameter = next((value.name for value in values if isinstance(value, griffe.Parameter)), None)
    return found.obj.path, found.kind.value + (f" ({parameter})" if parameter else "")
