"""Pushing release tags. They go last, so a failure here leaves every package published and can be made up for alone."""

import shlex
from collections.abc import Iterable, Iterator, Sequence

from tools.errors import ToolError
from tools.release.console import say
from tools.release.history import History
from tools.release.index import Index
from tools.release.manifest import Release
from tools.release.plan import NEW_COMMIT


def refusals(history: History, releases: Iterable[Release]) -> Iterator[str]:
    """Reasons, found before the first upload, why the tags could not be pushed after the last."""
    try:
        on_origin = history.tags_on_origin()
    except ToolError as error:
        yield f"--push-tags cannot read origin. Correct that remote, or leave the option out.\n{error}"
        return
    for release in releases:
        if on_origin.get(release.tag, history.head.hash) != history.head.hash:
            yield f"origin has {release.tag} on another commit, {on_origin[release.tag][:7]}. {NEW_COMMIT}"


def push_tags(history: History, index: Index, releases: Sequence[Release]) -> None:
    """Push each tag that origin lacks and whose release the index has, also one that an earlier run failed to push."""
    try:
        on_origin, tags = history.tags_on_origin(), []
        for package in sorted(history.package_names()):
            if unshared := [tag for tag in history.tags(package) if tag.name not in on_origin]:
                published = {file.version for file in index.files(package).values()}
                tags += [tag for tag in unshared if tag.version in published]
        if tags:
            history.push(tags)
    except ToolError as error:
        raise ToolError(f"{error}\n\n{_how_to_resume(history, index, releases)}") from None
    for tag in tags:
        say(f"Pushed {tag.name}")


def _how_to_resume(history: History, index: Index, releases: Sequence[Release]) -> str:
    where = [f"--repository-url={index.upload_url}", f"--index-url={index.index_url}"]
    arguments = shlex.join(["--push-tags", *where, *(release.name for release in releases)])
    return (
        "The release is published, but its tags are not pushed. To push them, run this in any clone that may push. "
        "It builds the same files, checks them against the index and uploads nothing:\n"
        f"  git switch --detach {history.head.hash}\n"
        f"  nox -s release -- {arguments}"
    )
