"""A project's root, its ``[tool.torch-api]`` table and the torch versions that it declares."""

import ast
import configparser
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import CheckError
from .._findings import RULES
from .text import parse

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 4 * 2**20
_REGISTRY = "upstream-issues.toml"
_ROOT_MARKERS = ("pyproject.toml", "setup.cfg", "setup.py", ".git")
_TORCH_REQUIREMENT = re.compile(
    r"\s*torch\s*(?:\[[^\]]*\])?\s*\(?\s*((?:[<>=!~][^;#)\\]*?)?)\s*\)?\s*(?:[;#@\\].*|--.*)?", re.I
)


class Declared(NamedTuple):
    specs: list[str]
    """Alternatives, such as one for each platform. An empty one allows any version."""
    origin: str


@dataclass(frozen=True)
class Settings:
    root: Path
    torch: str | None
    exclude: list[str]
    rules: frozenset[str]
    recordings: list[Path]


def _read(path: Path, load: Callable[[str], Any]) -> Any:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise CheckError(f"{path} is too large: the limit is {MAX_BYTES >> 20} MB.")
        data = path.read_bytes()
        return load(data.decode(json.detect_encoding(data), errors="replace"))
    except RecursionError:
        raise CheckError(f"{path} nests too deeply to be read. Flatten its deepest value.") from None
    except (OSError, ValueError, configparser.Error) as error:
        raise CheckError(f"cannot read {path}: {' '.join(str(error).split())}. Correct the file.") from None


def _table(data: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def _pyproject(folder: Path) -> dict[str, Any]:
    return _table(_read(folder / "pyproject.toml", tomllib.loads)) if (folder / "pyproject.toml").is_file() else {}


def registry_entries(root: Path) -> list[dict[str, Any]]:
    """The entries of torch-test-utils' registry and their cases. Empty if the project has no registry."""
    pytest = _table(_pyproject(root), "tool", "pytest")
    path = root / str(_table(pytest, "ini_options").get("torch_registry") or pytest.get("torch_registry") or _REGISTRY)
    registry = _read(path, tomllib.loads) if path.is_file() else {}
    entries = [_table(entry) for entry in registry.values()]
    return entries + [_table(case) for entry in entries for case in _table(entry, "cases").values()]


def _up_to_repository(folder: Path) -> Iterator[Path]:
    for candidate in (folder, *folder.parents):
        yield candidate
        if (candidate / ".git").exists():
            return


def find_root(path: Path) -> Path:
    """The nearest folder with packaging files. Failing that, the nearest with requirements, or the top package's."""
    folder = path if path.is_dir() else path.parent
    while (folder / "__init__.py").is_file() and folder != folder.parent and not (folder / "pyproject.toml").exists():
        folder = folder.parent
    above = list(_up_to_repository(folder))
    marked = (f for f in above if any((f / marker).exists() for marker in _ROOT_MARKERS))
    return next(marked, None) or next((f for f in above if _requirement_files(f)), folder)


def read_settings(paths: Sequence[Path]) -> Settings:
    """The settings of the project that holds all of `paths`: the nearest ``[tool.torch-api]`` at or above its root."""
    root = find_root(Path(os.path.commonpath([os.path.abspath(path) for path in paths])))
    for folder in _up_to_repository(root):
        tools = _table(_pyproject(folder), "tool")
        if misspelt := sorted(tools.keys() & {"torch_api", "torch_api_check", "torch-api-check"}):
            raise CheckError(f"{folder / 'pyproject.toml'}: rename [tool.{misspelt[0]}] to [tool.torch-api].")
        if (table := tools.get("torch-api")) is not None:
            return _from_table(folder, table)
    return _from_table(root, {})


def _from_table(root: Path, table: Any) -> Settings:
    where = f"{root / 'pyproject.toml'}: [tool.torch-api]"
    if not isinstance(table, dict):
        raise CheckError(f"{where} must be a table.")
    keys = ("torch", "exclude", "select", "ignore", "recordings")
    if unknown := sorted(table.keys() - set(keys)):
        raise CheckError(f"{where} has no setting {unknown[0]!r}. The settings are {', '.join(keys)}.")
    if not isinstance(table.get("torch", ""), str):
        raise CheckError(f'{where}: torch must be a version range in quotes, such as ">=2.4".')

    def strings(key: str, default: Sequence[str] = ()) -> list[str]:
        value = table.get(key, list(default))
        if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
            raise CheckError(f'{where}: {key} must be a list of strings, such as ["a", "b"].')
        return value

    selected, ignored = set(strings("select", list(RULES))), set(strings("ignore"))
    if unknown := sorted((selected | ignored) - RULES.keys()):
        raise CheckError(f"{where}: there is no rule {unknown[0]!r}. The rules are {', '.join(RULES)}.")
    recordings = [root / name for name in strings("recordings")]
    return Settings(root, table.get("torch"), strings("exclude"), frozenset(selected - ignored), recordings)


def _specs(requirements: object) -> list[str]:
    lines = requirements if isinstance(requirements, list) else []
    return [match[1] for line in lines if isinstance(line, str) and (match := _TORCH_REQUIREMENT.fullmatch(line))]


def _poetry_specs(value: object) -> Iterator[str]:
    for choice in value if isinstance(value, list) else [value]:
        text = choice.get("version") if isinstance(choice, dict) else choice
        for spec in re.split(r"\|\|?", text) if isinstance(text, str) else ():
            spec = re.sub(r"\^\s*((\d+)[\d.]*)", r">=\1,==\2.*", spec)
            spec = re.sub(r"~\s*((\d+(?:\.\d+)?)[\d.]*)", r">=\1,==\2.*", spec)
            yield re.sub(r"(?<=[\d*])\s+(?=[<>=!])", ",", spec.strip())


def _requirement_files(folder: Path) -> list[Path]:
    """The main ones first."""
    found = [path for pattern in ("*requirements*", "requirements/*") for path in folder.glob(pattern)]
    found = [path for path in found if path.suffix in (".txt", ".in") and path.is_file()]
    # A .txt beside an .in of the same name holds pins that were compiled from it.
    return sorted(found, key=lambda path: (path.stem not in ("requirements", "base"), path.suffix, path))


def _requirement_specs(path: Path, seen: set[Path]) -> list[str]:
    if path.resolve() in seen or len(seen) > 100 or not path.is_file():
        return []
    seen.add(path.resolve())
    lines = _read(path, str.splitlines)
    included = (re.match(r"\s*(?:-r|--requirement)[ =]*([^\s#]+)", line) for line in lines)
    return _specs(lines) + [spec for m in included if m for spec in _requirement_specs(path.parent / m[1], seen)]


def _setup_cfg(text: str) -> configparser.ConfigParser:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string("\n".join(text.splitlines()))
    return parser


def _strings_in(source: str) -> list[object]:
    try:
        return [node.value for node in ast.walk(parse(source)) if isinstance(node, ast.Constant)]
    except (SyntaxError, MemoryError):  # The check itself reports this file.
        return []


def _declarations(folder: Path) -> Iterator[Declared]:
    """Each place that may state the requirement, most authoritative first."""
    data = _pyproject(folder)
    yield Declared(_specs(_table(data, "project").get("dependencies")), "pyproject.toml")
    yield Declared(list(_poetry_specs(_table(data, "tool", "poetry", "dependencies").get("torch"))), "pyproject.toml")
    files = _table(data, "tool", "setuptools", "dynamic", "dependencies").get("file", [])
    for name in map(str, files if isinstance(files, list) else [files]):
        yield Declared(_requirement_specs(folder / name, set()), name)
    cfg = _read(folder / "setup.cfg", _setup_cfg) if (folder / "setup.cfg").is_file() else _setup_cfg("")
    required = cfg.get("options", "install_requires", fallback="").strip()
    yield Declared(_specs(required.splitlines()), "setup.cfg")
    for name in re.findall(r"[^\s,]+", required.removeprefix("file:")) if required.startswith("file:") else ():
        yield Declared(_requirement_specs(folder / name, set()), name)
    if (folder / "setup.py").is_file():
        yield Declared([spec for spec in _specs(_read(folder / "setup.py", _strings_in)) if spec], "setup.py")
    extras = _table(data, "project", "optional-dependencies").values()
    yield Declared([spec for extra in extras for spec in _specs(extra) if spec], "pyproject.toml")
    if cfg.has_section("options.extras_require"):
        yield Declared(_specs("\n".join(cfg["options.extras_require"].values()).splitlines()), "setup.cfg")
    for path in _requirement_files(folder):
        yield Declared(_requirement_specs(path, set()), path.relative_to(folder).as_posix())
    groups = _table(data, "dependency-groups").values()
    yield Declared([spec for group in groups for spec in _specs(group)], "pyproject.toml")
    # An unpacked sdist or wheel. A folder with several distributions in it speaks for none.
    if len(built := [*folder.glob("PKG-INFO"), *folder.glob("*.dist-info/METADATA")]) == 1:
        required = _read(built[0], re.compile(r"^Requires-Dist:(.*?)\r?$", re.MULTILINE).findall)
        origin = built[0].relative_to(folder).as_posix()
        yield Declared(_specs([line for line in required if "extra" not in line]), origin)
        yield Declared([spec for spec in _specs(required) if spec], origin)


def declared_torch(root: Path) -> Declared | None:
    """The torch requirement of the project at `root`. A bare ``torch`` is a requirement too: it allows any version."""
    return next((declared for declared in _declarations(root) if declared.specs), None)
