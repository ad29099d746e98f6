"""Pushes release tags to origin, for `--push-tags`.

This is the last step of a release. If it fails, every package is already published, and only the push has to be
repeated.
"""

import shlex
from collections.abc import Iterator

from ._console import say
from ._errors import ReleaseError
from ._history import History
from ._index import Index
from ._manifest import Manifest
from ._project import Project
from ._tags import find_tags


def refusals(project: Project, manifest: Manifest) -> Iterator[str]:
    """Yield reasons why pushing the tags would fail. This runs before the first upload."""
    try:
        on_origin = project.history.tags_on_origin()
    except ReleaseError as error:
        yield f"--push-tags cannot read origin. Correct that remote, or leave the option out.\n{error}"
        return
    for release in manifest.packages:
        if on_origin.get(release.tag, manifest.commit) != manifest.commit:
            remedy = project.settings.of(release.name).new_version
            yield f"origin has {release.tag} on another commit, {on_origin[release.tag][:7]}. {remedy}"


def push_tags(history: History, index: Index, manifest: Manifest, prog: str, as_version: str | None) -> None:
    """Push each local release tag that origin lacks, if `index` has that release.

    That includes the tags that an earlier run failed to push.
    """
    try:
        on_origin, tags = history.tags_on_origin(), set[str]()
        for package, patterns in manifest.tag_patterns.items():
            if unshared := [tag for tag in find_tags(history, patterns) if tag.name not in on_origin]:
                published = {file.version for file in index.files(package).values()}
                tags |= {tag.name for tag in unshared if tag.version in published}
        if tags:
            history.push(sorted(tags))
    except ReleaseError as error:
        raise ReleaseError(f"{error}\n\n{_how_to_resume(index, manifest, prog, as_version)}") from None
    for name in sorted(tags):
        say(f"Pushed {name}")


def _how_to_resume(index: Index, manifest: Manifest, prog: str, as_version: str | None) -> str:
    options = [f"--repository-url={index.upload_url}", f"--index-url={index.index_url}"]
    options += [f"--as-version={as_version}"] * bool(as_version)
    arguments = shlex.join(["--push-tags", *options, *(release.name for release in manifest.packages)])
    return (
        "The release is published, but its tags are not pushed. Run the same command again, or run this in any clone "
        "that may push. It builds the same files, checks them against the index and uploads nothing:\n"
        f"  git switch --detach {manifest.commit}\n"
        f"  {prog} {arguments}"
    )
