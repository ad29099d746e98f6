"""From decisions to a checked dist/."""

import shutil
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from tools.environments import temporary_environment
from tools.interface.snapshots import NOX, nox_items, parse, refuse_removals, snapshot_path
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
        _check_nox_sessions(history, decisions, Path(scratch), accepted)
        releases = [_prepare_one(history, decision, Path(scratch), accepted) for decision in decisions]
        for release in releases:
            for name in release.files:
                shutil.copyfile(Path(scratch, name), dist / name)
    write_manifest(dist, history.head.hash, releases)
    return releases


def _promised(history: History, name: str, decisions: Sequence[Decision]) -> set[str]:
    """The items of a snapshot at HEAD and at the last releases, so that deleting a line does not hide a removal."""
    commits = {history.head.hash, *(each.previous.commit for each in decisions if each.previous)}
    return {item for commit in commits for item in parse(history.read(commit, snapshot_path(name)), name)}


def _check_nox_sessions(
    history: History, decisions: Sequence[Decision], scratch: Path, accepted: Collection[str]
) -> None:
    if promised := _promised(history, NOX, decisions):
        tree = history.export(history.head.hash, scratch / "for-nox")
        with temporary_environment() as environment:
            environment.install("-r", tree / "tools" / "requirements" / "nox.txt")
            refuse_removals(NOX, promised, nox_items(tree, environment.python), accepted)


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
    interface = check_install(package, archives, head.stamp, siblings)
    refuse_removals(package.name, _promised(history, package.name, [decision]), interface, accepted)
    return Release(
        package.name, *head.stamp, {file.name: sha256(file) for file in (archives.wheel, archives.sdist)}, notes
    )
