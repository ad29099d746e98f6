"""This repository's version matrix, as typed records.

The torch minors and their requirements are in [tool.torch-compat] of pyproject.toml. Each minor runs on all the
Pythons that it has wheels for, unless that table names others. matrix.toml selects those that CI runs.
"""

from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from common.releases import latest_release, pin_of, pythons_with_wheels, torch_names
from common.versions import Specifier, typed_range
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
        return [pin_of(self.version), *self.requires]


@dataclass(frozen=True)
class Matrix:
    minors: dict[str, TorchMinor]
    """The supported torch minors by version, such as "2.4", from oldest to newest."""
    ci_minors: tuple[TorchMinor, ...]
    ci_python: str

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


def _read_minors(path: Path) -> dict[str, TorchMinor]:
    """Read the torch minors from [tool.torch-compat].

    This repeats the work of `torch-compat matrix`, because nox lists its sessions before torch-compat is installed. A
    test checks that the two agree.
    """
    table = read_toml(path).get("tool", {}).get("torch-compat", {})
    try:
        Specifier.parse(table.get("torch"))
        versions = torch_names(table["torch"])
        ranges = [(typed_range(key), settings) for key, settings in table.get("per-torch", {}).items()]
    except (TypeError, ValueError) as error:
        raise ToolError(f"{path}: [tool.torch-compat]: {error}") from None
    minors = {}
    for version in versions:
        own = [settings for wanted, settings in ranges if wanted.matches(latest_release(version))]
        pythons = next((each["python"] for each in reversed([table, *own]) if "python" in each), None)
        lines = tuple(line for each in own for line in each.get("requirements", ()))
        if pythons := [pythons] if isinstance(pythons, str) else pythons or pythons_with_wheels(version):
            minors[version] = TorchMinor(version, tuple(pythons), lines)
    return minors


def read_matrix(root: Path = ROOT) -> Matrix:
    minors = _read_minors(root / "pyproject.toml")
    path = root / "matrix.toml"
    match read_toml(path):
        case {"ci": {"torch": list(torch), "python": python, **unknown}, **more} if not (unknown or more):
            pass
        case _:
            raise ToolError(f"{path} must hold one table, [ci], with the list torch and the string python.")
    for key, values, known in (
        ("torch", torch, list(minors)),
        ("python", [python], [each for minor in minors.values() for each in minor.pythons]),
    ):
        if wrong := [value for value in values if value not in known]:
            choices = ", ".join(f'"{each}"' for each in dict.fromkeys(known))
            raise ToolError(f"{path}: [ci] {key} has {wrong[0]!r}. Write one of {choices}, with the quotes.")
    chosen = {*torch, list(minors)[-1]}
    return Matrix(minors, tuple(minor for minor in minors.values() if minor.version in chosen), python)
