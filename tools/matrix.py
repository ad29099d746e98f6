"""matrix.toml as typed records."""

import re
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from tools.errors import ToolError
from tools.tomlfile import read_toml
from tools.workspace import ROOT


@dataclass(frozen=True)
class TorchMinor:
    version: str
    pythons: tuple[str, ...]
    requires: tuple[str, ...]

    @property
    def requirements(self) -> list[str]:
        # ==2.4 would leave out 2.4.1.
        return [f"torch=={self.version}.*", *self.requires]


@dataclass(frozen=True)
class Matrix:
    minors: dict[str, TorchMinor]
    """Oldest first."""
    ci_minors: tuple[TorchMinor, ...]
    ci_python: str
    nightly_index: str

    @property
    def pythons(self) -> list[str]:
        return sorted({python for minor in self.minors.values() for python in minor.pythons}, key=Version)

    @property
    def specifier(self) -> str:
        versions = list(self.minors)
        return f">={versions[0]},<={versions[-1]}"

    def minors_for(self, python: str) -> list[TorchMinor]:
        found = [minor for minor in self.minors.values() if python in minor.pythons]
        if not found:
            raise ToolError(f"No supported torch runs on Python {python}. Use one of {', '.join(self.pythons)}.")
        return found


def session_name(python: str, torch: str) -> str:
    return f"tests-{python}(torch='{torch}')"


def read_matrix(path: Path = ROOT / "matrix.toml") -> Matrix:
    data = read_toml(path)

    def version(value: object, where: str) -> str:
        if not (isinstance(value, str) and re.fullmatch(r"\d+\.\d+", value)):
            raise ToolError(f'{path}: {where} has {value!r}. Write a version in quotes, as in "2.10".')
        return value

    def table(value: object, where: str, required: set[str], optional: frozenset[str] = frozenset()) -> None:
        if not (isinstance(value, dict) and required <= value.keys() <= required | optional):
            raise ToolError(f"{path}: {where} must be a table of {', '.join(sorted(required | optional))}.")

    def versions(value: object, where: str) -> tuple[str, ...]:
        if not (isinstance(value, list) and value):
            raise ToolError(f"{path}: {where} must be a list of versions.")
        return tuple(version(item, where) for item in value)

    table(data, "the file", {"torch", "ci"})
    table(data["ci"], "[ci]", {"torch", "python", "nightly-index"})
    minors = {}
    for key in sorted((version(key, "[torch]") for key in data["torch"]), key=Version):
        entry = data["torch"][key]
        table(entry, f"torch {key}", {"python"}, frozenset({"requires"}))
        minors[key] = TorchMinor(key, versions(entry["python"], f"torch {key}"), tuple(entry.get("requires", ())))

    chosen = {*versions(data["ci"]["torch"], "[ci] torch"), *list(minors)[-1:]}
    if unknown := sorted(chosen - minors.keys()):
        raise ToolError(f"{path}: [ci] torch names {', '.join(unknown)}, which [torch] does not list.")
    ci_minors = tuple(minor for minor in minors.values() if minor.version in chosen)
    return Matrix(minors, ci_minors, version(data["ci"]["python"], "[ci] python"), data["ci"]["nightly-index"])
