"""The steps of a release, in order. Every check that can stop the release runs before the first upload."""

import shlex
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from . import _publish, _refusals, _sharing
from ._console import progress, say, warn
from ._errors import ReleaseError
from ._index import Index
from ._manifest import Manifest, read_manifest
from ._options import Options
from ._plan import decide
from ._prepare import Preparation
from ._project import Project
from ._tags import find_tags
from ._workspace import Workspace


def release(project: Project, options: Options, prog: str) -> None:
    index = _open_index(options)
    refusals = _refuse(_refusals.dirty_tree(project, options.wheels), options)
    manifest = read_manifest(project.dist, project.history.head.hash) if options.prebuilt else _build(project, options)
    refusals += _refuse(_local_refusals(project, manifest, index, options), options)
    if options.push_tags and (reasons := list(_sharing.refusals(project, manifest))):
        raise ReleaseError("\n\n".join([*reasons, "Nothing was uploaded."]))
    missing, reasons = _compare(project, manifest, index, options)
    refusals += _refuse(reasons, options)
    _print_plan(manifest, missing, index)
    if not (options.upload or options.push_tags):
        if refusals:
            say(f"Nothing was uploaded. --upload would be refused because of {len(refusals)} of the warnings above.")
        else:
            say("Nothing was uploaded. Add --upload to publish.")
        return

    assert index is not None
    for position, each in enumerate(manifest.packages):
        if options.upload:
            _publish.upload(index, each, project.dist, missing[each.name])
        with progress(f"Downloading {each.name} {each.version} from the index"):
            _publish.confirm(index, each, options.confirm_timeout, project.settings.of(each.name))
        say(f"Confirmed the sha256 of each file of {each.name} that the index serves")
        # If several packages share a tag, create it only after the upload of the last of them has been verified.
        if all(later.tag != each.tag for later in manifest.packages[position + 1 :]):
            notes = dict.fromkeys(other.notes for other in manifest.packages if other.tag == each.tag)
            project.history.tag(each.tag, "\n\n".join(notes))
            say(f"Tagged {each.tag}")
    if options.push_tags:
        _sharing.push_tags(project.history, index, manifest, prog, options.as_version)
    elif tags := dict.fromkeys(each.tag for each in manifest.packages):
        say(f"Share the tags with: git push origin {shlex.join(tags)}")


def _open_index(options: Options) -> Index | None:
    """Return the package index to use. Return None for a dry run in which the user named no index."""
    if not (options.upload or options.repository or options.repository_url):
        return None
    return Index(
        options.repository,
        options.repository_url,
        options.index_url,
        may_prompt=options.upload,
        new_project=options.new_project,
    )


def _build(project: Project, options: Options) -> Manifest:
    with tempfile.TemporaryDirectory(prefix="sure-release-", ignore_cleanup_errors=True) as scratch:
        workspace = Workspace(project, Path(scratch), options.python, options.as_version)
        decisions = decide(workspace, options.packages)
        for each in decisions:
            say(f"{'Build' if each.build else 'Skip'} {each.package.name}: {each.reason}")
        return Preparation(workspace, [each.package for each in decisions if each.build], options).run()


def _local_refusals(project: Project, manifest: Manifest, index: Index | None, options: Options) -> Iterator[str]:
    yield from _refusals.in_repository(project, manifest, backport=options.backport)
    # Apply PyPI's rules also in a dry run that names no index, because --upload goes to PyPI by default.
    if index is None or _refusals.is_pypi(index.upload_url):
        for each in manifest.packages:
            yield from _refusals.by_pypi(each, project.dist)


def _compare(
    project: Project, manifest: Manifest, index: Index | None, options: Options
) -> tuple[dict[str, list[str]], list[str]]:
    """Compare the build with `index`.

    Return each package's files that the index lacks, and any reasons not to upload.
    """
    missing = {each.name: list(each.files) for each in manifest.packages}
    if index is None:
        return missing, []
    reasons: list[str] = []
    try:
        if options.upload and manifest.packages:
            index.log_in()
        for each in manifest.packages:
            settings, published = project.settings.of(each.name), index.files(each.name)
            missing[each.name] = [name for name in each.files if name not in published]
            reasons += _publish.conflicts(index, each, published, settings)
            if not options.backport:
                versions = {version: str(version) for version in _publish.installable(published)}
                reasons += _refusals.outranked(each, versions, settings)
            for requirement in _refusals.unmet_siblings(each, manifest):
                available = _publish.installable(index.files(canonicalize_name(requirement.name)))
                reasons += _refusals.missing_sibling(each, requirement, available)
            tags, accepted = find_tags(project.history, manifest.tag_patterns[each.name]), options.accept_api_change
            reasons += _publish.untagged_api_breaks(index, each, published, project.dist, tags, settings, accepted)
        for skipped in [] if options.packages else sorted(manifest.tag_patterns.keys() - missing.keys()):
            for tag in find_tags(project.history, manifest.tag_patterns[skipped])[-1:]:
                _publish.warn_if_absent(index, skipped, tag)
    except ReleaseError as error:
        reasons.append(str(error))
    return missing, reasons


def _refuse(reasons: Iterable[str], options: Options) -> list[str]:
    """Handle `reasons` not to upload. With --upload, raise if there are any. In a dry run, warn and return them."""
    found = list(dict.fromkeys(reasons))
    if found and options.upload:
        raise ReleaseError("\n\n".join([*found, "Nothing was uploaded."]))
    for reason in found:
        warn(reason)
    return found


def _print_plan(manifest: Manifest, missing: dict[str, list[str]], index: Index | None) -> None:
    say(f"\nPlan for {index.upload_url}:" if index else "\nPlan:")
    if not manifest.packages:
        say("  No package has changed. Name one to release it all the same.")
    for each in manifest.packages:
        say(f"  {each.tag}")
        for name, digest in each.files.items():
            say(f"    {'upload ' if name in missing[each.name] else 'present'} {name}  sha256 {digest}")
        for requirement in each.siblings:
            say(f"    requires {requirement}")
        say("".join(f"    {line}\n" for line in each.notes.splitlines()))
