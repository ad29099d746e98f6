"""dist/manifest.json: which commit was built, and into which bytes. It is written only once every check has passed."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from tools.errors import ToolError
from tools.release.history import tag_name
from tools.tomlfile import read_json

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Release:
    """One package's part of a build."""

    name: str
    version: str
    long_version: str
    files: dict[str, str]
    """File name to sha256."""
    notes: str

    @property
    def tag(self) -> str:
        return tag_name(self.name, self.version)


def sha256(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def write_manifest(dist: Path, commit: str, releases: list[Release]) -> None:
    data = {"format_version": FORMAT_VERSION, "commit": commit, "packages": [asdict(each) for each in releases]}
    (dist / MANIFEST).write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8", newline="\n")


def read_manifest(dist: Path, commit: str) -> list[Release]:
    """The releases in `dist`, provided that they were built from `commit` and are untouched."""
    remedy = "Run `nox -s release` on this commit to build it again."
    path = dist / MANIFEST
    try:
        data = read_json(path)
    except ToolError as error:
        raise ToolError(f"{error} {remedy}") from None
    try:
        if data["format_version"] != FORMAT_VERSION:
            raise ToolError(f"{path} has format {data['format_version']!r}, not {FORMAT_VERSION}. {remedy}")
        built_from, releases = data["commit"], [Release(**entry) for entry in data["packages"]]
    except (KeyError, TypeError) as error:
        raise ToolError(f"{path} cannot be read ({error!r}). {remedy}") from None
    if built_from != commit:
        raise ToolError(f"{dist} was built from commit {built_from}, but HEAD is {commit}. {remedy}")
    for release in releases:
        for name, digest in release.files.items():
            if not (dist / name).is_file() or sha256(dist / name) != digest:
                raise ToolError(f"{dist / name} is missing or has changed since it was checked. {remedy}")
    return releases
