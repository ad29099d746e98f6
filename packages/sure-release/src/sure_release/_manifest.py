"""`dist/manifest.json`: which commit was built, and into which bytes. It is written once every check has passed."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

from ._errors import ReleaseError
from ._files import parse, read_limited

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
_REMEDY = "Run the release on this commit without --prebuilt, to build it again."


@dataclass(frozen=True)
class Release:
    """The record of one package in a build."""

    name: str
    version: str
    long_version: str
    """The version with the commit's hash under the commit-time scheme, and otherwise the version itself."""
    files: dict[str, str]
    """The sha256 of each file, by its name."""
    notes: str
    tag: str
    build_tools: dict[str, str] = field(default_factory=dict)
    """The version of each distribution in the build environment."""
    siblings: list[str] = field(default_factory=list)
    """The package's requirements on other packages of its workspace."""
    refusals: list[str] = field(default_factory=list)
    """Reasons, found during the build, why these files must not be uploaded."""


@dataclass(frozen=True)
class Manifest:
    """The record of a build."""

    commit: str
    packages: list[Release]
    """The packages that were built, in the order of their upload."""
    tag_patterns: dict[str, list[str]]
    """How the tags of each package are named, also for the packages that were not built."""


def read_manifest(dist: Path, commit: str) -> Manifest:
    """Read the manifest in the folder `dist`.

    Raises:
        ReleaseError: If it cannot be read, was built from another commit than the one with the full hash `commit`, or
            lists a file that is missing or has changed.
    """
    manifest = load(dist)
    if manifest.commit != commit:
        raise ReleaseError(f"{dist} was built from commit {manifest.commit}, but HEAD is {commit}. {_REMEDY}")
    for release in manifest.packages:
        for name, digest in release.files.items():
            if not is_intact(dist / name, digest):
                raise ReleaseError(f"{dist / name} is missing or has changed since it was checked. {_REMEDY}")
    return manifest


def load(dist: Path) -> Manifest:
    """Read a manifest without looking at the files that it lists."""
    path = dist / MANIFEST
    try:
        data = parse(read_limited(path), str(path), json.loads)
        if data["format_version"] not in (1, FORMAT_VERSION):
            raise ReleaseError(f"{path} has format {data['format_version']!r}, which needs a newer sure-release.")
        return _from_json(data)
    except OSError as error:
        raise ReleaseError(f"{path} cannot be read: {error.strerror}. {_REMEDY}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ReleaseError(f"{path} cannot be read ({error!r}). {_REMEDY}") from None
    except ReleaseError as error:
        raise ReleaseError(f"{error} {_REMEDY}") from None


def _from_json(data: Any) -> Manifest:
    if data["format_version"] == 1:
        # Format 1 recorded no tags, since they were always named NAME-vVERSION.
        data["tag_patterns"] = {each["name"]: [f"{each['name']}-v{{version}}"] for each in data["packages"]}
        data["packages"] = [{**each, "tag": f"{each['name']}-v{each['version']}"} for each in data["packages"]]
    releases = [Release(**entry) for entry in data["packages"]]
    for release in releases:
        Version(release.version)
        for line in release.siblings:
            Requirement(line)
        if any(Path(name).name != name for name in release.files.keys()):  # noqa: SIM118 (it must be a table)
            raise ValueError("a file lies outside the folder")
        if not data["tag_patterns"][release.name]:
            raise ValueError("a package has no tag pattern")
    return Manifest(data["commit"], releases, data["tag_patterns"])


def dumps(manifest: Manifest) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **asdict(manifest)}, indent=2) + "\n"


def sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def is_intact(file: Path, digest: str) -> bool:
    return file.is_file() and sha256(file) == digest
