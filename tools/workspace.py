"""Finds this repository's packages, which are the folders in packages/."""

from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.errors import ToolError
from tools.tomlfile import read_toml

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Package:
    name: str
    path: Path
    import_name: str
    dependencies: tuple[str, ...]

    @property
    def source(self) -> Path:
        return self.path / "src" / self.import_name

    @property
    def needs_torch(self) -> bool:
        return any(Requirement(line).name == "torch" for line in self.dependencies)

    @property
    def file_prefix(self) -> str:
        """The package name as it is spelled in wheel and sdist file names."""
        return self.name.replace("-", "_")


def find_packages(root: Path = ROOT) -> list[Package]:
    # Skip a folder that has neither pyproject.toml nor setup.py. Such a folder holds only the git-ignored build
    # products of a package that was removed.
    folders = {file.parent for name in ("pyproject.toml", "setup.py") for file in root.glob(f"packages/*/{name}")}
    return [_read_package(folder) for folder in sorted(folders)]


def _read_package(folder: Path) -> Package:
    where = f"packages/{folder.name}"
    for required in ("pyproject.toml", "setup.py", "README.md"):
        if not (folder / required).is_file():
            raise ToolError(f"{where} has no {required}. Copy one from another package.")
    project = read_toml(folder / "pyproject.toml").get("project", {})
    if not (project.get("name") == folder.name == canonicalize_name(folder.name)):
        raise ToolError(
            f"{where} is named {project.get('name')!r} in its pyproject.toml. "
            "Give folder and project the same name, in lower case with hyphens."
        )
    import_names = [init.parent.name for init in folder.glob("src/*/__init__.py")]
    if len(import_names) != 1:
        raise ToolError(f"{where} needs exactly one src/NAME/__init__.py, and has {len(import_names)}.")
    return Package(folder.name, folder, import_names[0], tuple(project.get("dependencies", ())))
