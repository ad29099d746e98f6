"""Works out where a CI job can install torch-test-utils from, based on how the running copy was installed."""

from __future__ import annotations

import json
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from ... import __version__

NAME = "torch-test-utils"


def git_output(folder: Path, *arguments: str) -> str:
    """Run git in ``folder`` and return its output, or an empty string if git is missing or fails."""
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return ""
    return done.stdout.decode("utf-8", "replace").strip()


def origin(repository: Path) -> tuple[str, str | None]:
    """Return the argument for ``pip install`` that installs torch-test-utils from the top folder of ``repository``.

    The second value is a warning if a CI runner may be unable to use that source, and otherwise None.
    """
    try:
        record = json.loads(metadata.distribution(NAME).read_text("direct_url.json") or "null")
    except (metadata.PackageNotFoundError, ValueError):
        record = None
    if record is None:
        pin = NAME if __version__ == "unknown" else f"{NAME}=={__version__}"
        return pin, "the workflow installs it by name, which is right only if pip on the runners uses the same index"
    return from_record(record, repository)


def from_record(record: dict[str, Any], repository: Path) -> tuple[str, str | None]:
    """Compute the result of `origin` from ``record``, the parsed ``direct_url.json`` that pip wrote at installation."""
    url, folder, vcs = urlsplit(record["url"]), record.get("subdirectory"), record.get("vcs_info")
    if url.scheme != "file":
        return _remote(record["url"], vcs and vcs["vcs"], vcs and vcs["commit_id"], folder), None
    path = Path(url2pathname(url.path), folder or "").resolve()
    if not vcs and path.is_relative_to(repository):
        return f"./{path.relative_to(repository).as_posix()}", f"that works only if {path} is committed"
    remote = git_output(path, "remote", "get-url", "origin") if path.is_dir() else ""
    if "://" not in remote and "@" in remote:  # Convert git's short SSH form, user@host:path, to a URL.
        remote = "ssh://" + remote.replace(":", "/", 1)
    if urlsplit(remote).hostname:
        commit = vcs["commit_id"] if vcs else git_output(path, "rev-parse", "HEAD")
        prefix = git_output(path, "rev-parse", "--show-prefix").rstrip("/")
        return _remote(remote, "git", commit, prefix), "that works only if the commit has been pushed"
    return str(path), "that is a path on this machine, which a runner will not have"


def _remote(address: str, vcs: str | None, commit: str | None, folder: str | None) -> str:
    url = urlsplit(address)
    # Remove the user part of the URL, because it may hold a password or token and the workflow gets committed. Keep it
    # if it is an SSH user name or a ${VARIABLE} reference, which are not secret.
    user, _, host = url.netloc.rpartition("@")
    keeps_user = (url.scheme == "ssh" and ":" not in user) or (user.startswith("${") and user.endswith("}"))
    address = url._replace(netloc=url.netloc if keeps_user else host).geturl()
    return (
        f"{NAME} @ " + (f"{vcs}+{address}@{commit}" if vcs else address) + (f"#subdirectory={folder}" if folder else "")
    )
