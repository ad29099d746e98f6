"""Reading and writing `dist/manifest.json`, which records the commit that was built and the hash of each file.

The manifest is written only after every check has passed.
"""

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
    """The manifest's entry for one package: its version, built files, release notes and tag."""

    name: str
    version: str
    long_version: str
    """With `version = "commit-time"`, the version followed by the commit's hash. Otherwise the same as `version`."""
    files: dict[str, str]
    """The sha256 of each file, by its name."""
    notes: str
    tag: str
    build_tools: dict[str, str] = field(default_factory=dict)
    """The version of each distribution in the build environment."""
    siblings: list[str] = field(default_factory=list)
    """The package's requirements on other packages of the same workspace."""
    refusals: list[str] = field(default_factory=list)
    """The reasons why these files must not be uploaded, as found during the build. A dry run only warns about them."""


@dataclass(frozen=True)
class Manifest:
    """The content of `dist/manifest.json`: the commit that was built, and the packages that were built from it."""

    commit: str
    packages: list[Release]
    """The packages that were built, in the order of their upload."""
    tag_patterns: dict[str, list[str]]
    """The patterns of each package's release tags, such as `v{version}`. Packages that were not built are included."""
    others: list[Release] = field(default_factory=list)
    """Packages that an earlier run built from the same commit. Their files stay in `dist/`, but are not published."""


def read_manifest(dist: Path, commit: str) -> Manifest:
    """Read `manifest.json` in the folder `dist`, and verify it against `commit` (a full hash) and the files.

    Raises:
        ReleaseError: If the manifest cannot be read, is for another commit, or lists a file that is missing or has
            changed.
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
    """Read `manifest.json` in the folder `dist`, without verifying the files that it lists."""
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
        # Format 1 of the manifest had no tag fields, because tags were then always named NAME-vVERSION.
        data["tag_patterns"] = {each["name"]: [f"{each['name']}-v{{version}}"] for each in data["packages"]}
        data["packages"] = [{**each, "tag": f"{each['name']}-v{each['version']}"} for each in data["packages"]]
    releases, others = ([Release(**entry) for entry in each] for each in (data["packages"], data.get("others", ())))
    for release in (*releases, *others):
        Version(release.version)
        for line in release.siblings:
            Requirement(line)
        if any(Path(name).name != name for name in release.files.keys()):  # noqa: SIM118 (it must be a table)
            raise ValueError("a file lies outside the folder")
        if not data["tag_patterns"][release.name]:
            raise ValueError("a package has no tag pattern")
    return Manifest(data["commit"], releases, data["tag_patterns"], others)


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
