"""The steps of a release, in order. Every refusal comes before the first upload."""

import json
import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tools.errors import ToolError
from tools.release import plan, publish, sharing
from tools.release.console import redact, say, warn
from tools.release.history import History
from tools.release.index import Index
from tools.release.manifest import Release, read_manifest
from tools.release.options import Options, parse_options
from tools.release.prepare import prepare
from tools.workspace import ROOT, find_packages

DIST = ROOT / "dist"


def main(options: Options) -> None:
    history = History(ROOT)
    index = _open_index(options)
    releases = _load(history, options) if options.prebuilt else _build(history, options)
    if options.push_tags and (reasons := list(sharing.refusals(history, releases))):
        raise ToolError("\n\n".join([*reasons, "Nothing was uploaded."]))
    missing = _compare(index, history, releases, options)
    _print_plan(releases, missing, index)
    if not (options.upload or options.push_tags):
        say("Nothing was uploaded. Add --upload to publish.")
        return

    assert index is not None
    for release in releases:
        if options.upload:
            publish.upload(index, release, DIST, missing[release.name])
        publish.confirm(index, release, options.confirm_timeout)
        say(f"Confirmed the sha256 of each file of {release.name} that the index serves")
        history.tag(release.tag, release.notes)
        say(f"Tagged {release.tag}")
    if options.push_tags:
        sharing.push_tags(history, index, releases)
    elif releases:
        say(f"Share the tags with: git push origin {' '.join(release.tag for release in releases)}")


def _open_index(options: Options) -> Index | None:
    """A dry run looks at an index only if one is named."""
    if not (options.upload or options.repository or options.repository_url):
        return None
    return Index(
        options.repository,
        options.repository_url,
        options.index_url,
        may_prompt=options.upload,
        new_project=options.new_project,
    )


def _build(history: History, options: Options) -> list[Release]:
    with tempfile.TemporaryDirectory(prefix="tree-") as folder:
        packages = find_packages(history.export(history.head.hash, Path(folder)))
        decisions = plan.decide(history, packages, options.packages)
        for each in decisions:
            say(f"{'Build' if each.build else 'Skip'} {each.package.name}: {each.reason}")
        chosen = [each for each in decisions if each.build]
        _refuse(plan.local_refusals(history, [each.package.name for each in chosen]), options)
        return prepare(history, chosen, DIST, options.accept_api_change)


def _load(history: History, options: Options) -> list[Release]:
    releases = read_manifest(DIST, history.head.hash)
    _refuse(plan.local_refusals(history, [release.name for release in releases]), options)
    return releases


def _compare(index: Index | None, history: History, releases: list[Release], options: Options) -> dict[str, list[str]]:
    """The files that each package has yet to upload."""
    everything = {release.name: list(release.files) for release in releases}
    if index is None:
        return everything
    try:
        if options.upload and releases:
            index.log_in()
        comparisons = {release.name: publish.compare(index, release) for release in releases}
        for release in releases:
            published, tags = comparisons[release.name].published, history.tags(release.name)
            publish.check_untagged_api(index, release, published, DIST, tags, options.accept_api_change)
        if not options.packages:
            for skipped in sorted({package.name for package in find_packages()} - everything.keys()):
                for tag in history.tags(skipped)[-1:]:
                    publish.warn_if_absent(index, skipped, tag)
    except ToolError as error:
        _refuse([str(error)], options)
        return everything
    _refuse((refusal for each in comparisons.values() for refusal in each.refusals), options)
    return {name: each.missing for name, each in comparisons.items()}


def _refuse(reasons: Iterable[str], options: Options) -> None:
    found = list(reasons)
    if found and options.upload:
        raise ToolError("\n\n".join([*found, "Nothing was uploaded."]))
    for reason in found:
        warn(reason)


def _print_plan(releases: list[Release], missing: dict[str, list[str]], index: Index | None) -> None:
    say(f"\nPlan for {index.upload_url}:" if index else "\nPlan:")
    if not releases:
        say("  No package has changed. Name one to release it all the same.")
    for release in releases:
        say(f"  {release.tag}")
        for name, digest in release.files.items():
            say(f"    {'upload ' if name in missing[release.name] else 'present'} {name}  sha256 {digest}")
        say("".join(f"    {line}\n" for line in release.notes.splitlines()))


if __name__ == "__main__":
    try:
        main(parse_options(sys.argv[1:] or json.loads(os.environ.pop("RELEASE_ARGUMENTS", "[]"))))
    except ToolError as error:
        sys.exit(f"error: {redact(str(error))}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command again: it uploads only what is missing.")
