"""From decisions to a checked dist/."""

import shutil
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from tools.release import changelog
from tools.release.api import check_api
from tools.release.build import build
from tools.release.checks import check_archives, check_install, committed_files
from tools.release.console import say, warn
from tools.release.history import History
from tools.release.manifest import Release, sha256, write_manifest
from tools.release.plan import Decision
from tools.workspace import find_packages, needed_siblings


def prepare(history: History, decisions: Sequence[Decision], dist: Path, accepted: Collection[str]) -> list[Release]:
    """Fill `dist` with these packages. If a check fails it is left empty, so nothing unchecked can be uploaded."""
    dist.mkdir(exist_ok=True)
    for stale in dist.iterdir():
        if stale.is_dir() and not stale.is_symlink():
            shutil.rmtree(stale)
        else:
            stale.unlink()
    with tempfile.TemporaryDirectory(prefix="release-") as scratch:
        releases = [_prepare_one(history, decision, Path(scratch), accepted) for decision in decisions]
        for release in releases:
            for name in release.files:
                shutil.copyfile(Path(scratch, name), dist / name)
    write_manifest(dist, history.head.hash, releases)
    return releases


def _prepare_one(history: History, decision: Decision, scratch: Path, accepted: Collection[str]) -> Release:
    package, previous, head = decision.package, decision.previous, history.head
    notes = changelog.release_notes(
        package.name,
        now=history.read(head.hash, "CHANGELOG.md"),
        at_last_release=history.read(previous.commit, "CHANGELOG.md") if previous else "",
        known_packages=history.package_names(),
    )
    if notes == changelog.NO_NOTES:
        warn(f"CHANGELOG.md lists nothing new for {package.name}.")
    if previous:
        old_tree = history.export(previous.commit, scratch / previous.name)
        check_api(old_tree / "packages" / package.name / "src", package.source.parent, previous.name, accepted)

    say(f"Building {package.name} {head.stamp.long_version}")
    committed = committed_files(package)
    archives = build(package, head.time, scratch)
    check_archives(package, committed, archives, head.stamp)
    say(f"Running the example of {package.name} from a clean install")
    # From a tree of their own, since a build leaves files behind.
    siblings = needed_siblings(package, find_packages(history.export(head.hash, scratch / f"for-{package.name}")))
    check_install(package, archives, head.stamp, siblings)
    return Release(
        package.name, *head.stamp, {file.name: sha256(file) for file in (archives.wheel, archives.sdist)}, notes
    )
