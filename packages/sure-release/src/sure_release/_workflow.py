"""`sure-release init github`: writes a workflow that releases with trusted publishing."""

import json
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path, PurePosixPath
from string import Template
from urllib.parse import urlsplit

from ._console import say
from ._errors import ReleaseError
from ._options import Parser
from ._project import Project
from ._workspace import has_version_from_tag

_DEFAULT_PATH = ".github/workflows/release.yml"
# In this workflow, the job that builds runs the project's code, so it has no permission to publish or push. Actions are
# pinned by commit hash, because whoever controls an action's repository can move its tags.
_WORKFLOW = """\
# Written by `sure-release init github`, and yours to edit. If a release stops half way, re-run the failed job.
name: Release

on:
  workflow_dispatch:
    inputs:
      repository:
        description: Where to publish
        type: choice
        options: [testpypi, pypi]
%version_input
permissions: {}

concurrency: release

env:
  SOURCE: %source

jobs:
  build:
    name: Build and check
    runs-on: ubuntu-latest
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          fetch-depth: 0
          submodules: recursive
      - &install
        name: Install sure-release
        run: pipx install "${SOURCE:?Set the repository variable SURE_RELEASE_SOURCE}"
      - run: sure-release%version_use%folder
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: dist
          path: %dist
          if-no-files-found: error

  publish:
    name: Publish
    needs: build
    runs-on: ubuntu-latest
    environment: ${{ inputs.repository }}
    permissions:
      contents: read
      id-token: write # for trusted publishing
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          fetch-depth: 0
      - *install
      - &download
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: dist
          path: %dist
      - run: sure-release --prebuilt --upload --repository "$REPOSITORY"%folder
        env:
          REPOSITORY: ${{ inputs.repository }}

  tag:
    name: Push the tags
    needs: publish
    if: inputs.repository == 'pypi'
    runs-on: ubuntu-latest
    permissions:
      contents: write # to push tags, in a job that cannot publish
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: true
          fetch-depth: 0
      - *install
      - *download
      - run: sure-release --prebuilt --push-tags --repository pypi%folder
"""
_VERSION_INPUT = """\
      version:
        description: The version to release. Leave it empty if the commit is tagged.
        type: string
"""
_VERSION_USE = """ ${VERSION:+--as-version "$VERSION"}
        env:
          VERSION: ${{ inputs.version }}"""


class _Template(Template):
    delimiter = "%"  # the default delimiter, "$", would clash with GitHub's `${{ }}` and with shell variables


def init(arguments: Sequence[str], prog: str) -> None:
    parser = Parser(prog, "Write a workflow that builds, publishes with trusted publishing, and pushes the tags.")
    parser.add_argument("service", choices=["github"])
    parser.add_argument("--install-from", metavar="SOURCE", help="what the workflow installs to get sure-release")
    parser.add_argument("--output", metavar="FILE", type=Path, help=f"default: {_DEFAULT_PATH}")
    parser.add_argument("--force", action="store_true", help="replace a file that is there")
    options, project = parser.parse(arguments), Project(Path.cwd())

    source = options.install_from or _own_source()
    if source and _has_credentials(source):
        raise ReleaseError("--install-from holds credentials, which must not be committed. Leave them out.")
    text, path = _text(project, source), options.output or project.history.root / _DEFAULT_PATH
    if path.is_file() and path.read_bytes() == text.encode():
        return say(f"{path} is up to date.")
    if (path.exists() or path.is_symlink()) and not options.force:
        raise ReleaseError(f"{path} exists. Pass --force to replace it, or --output to write another file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    say(f"Wrote {path}. Commit it, and then:")
    say("- On GitHub, make the environments `pypi` and `testpypi`, and limit them to your main branch.")
    say(f"- On each index, add {path.name} with that environment as a trusted publisher of each package.")
    if not source:
        say("- Set the repository variable SURE_RELEASE_SOURCE to what pip should install to get sure-release.")


def _text(project: Project, source: str | None) -> str:
    takes_version = not project.settings.shared.by_commit_time and any(map(has_version_from_tag, project.members()))
    in_subfolder = project.folder != PurePosixPath()
    return _Template(_WORKFLOW).substitute(
        source=_scalar(source) if source else "${{ vars.SURE_RELEASE_SOURCE }}",
        version_input=_VERSION_INPUT * takes_version,
        version_use=_VERSION_USE * takes_version,
        dist=_scalar(str(project.folder / "dist")),
        folder=f"\n        working-directory: {_scalar(str(project.folder))}" * in_subfolder,
    )


def _scalar(text: str) -> str:
    if "${{" in text:
        raise ReleaseError(f"{text} contains `${{{{`, which GitHub would evaluate. Use a name without it.")
    return json.dumps(text)


def _has_credentials(source: str) -> bool:
    url = urlsplit("//" + source.partition("://")[2])
    return bool(url.password or (url.username and "ssh://" not in source))


def _own_source() -> str | None:
    """Return the git URL and commit that this copy of sure-release was installed from, for the workflow to install.

    Return None unless that was an https URL, which a GitHub runner can fetch. The workflow never installs plain
    `sure-release` from PyPI, because that name may belong to someone else there.
    """
    try:
        record = json.loads(metadata.distribution("sure-release").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return None
    url, commit = urlsplit(record.get("url", "")), record.get("vcs_info", {}).get("commit_id")
    if url.scheme != "https" or not commit:
        return None
    folder = f"#subdirectory={record['subdirectory']}" if "subdirectory" in record else ""
    return f"git+https://{url.netloc.rpartition('@')[2]}{url.path}@{commit}{folder}"
