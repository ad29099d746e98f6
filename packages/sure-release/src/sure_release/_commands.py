"""Runs git and other programs, and turns their failures into readable errors."""

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from ._errors import ReleaseError

# git sets these environment variables when it runs a hook. We remove them for subprocesses, because they would make git
# work on the hook's repository instead of the one in the working directory.
GIT_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
_QUOTED_LINES = 60


def run(
    command: Sequence[object],
    *,
    failure: str,
    cwd: Path | str | None = None,
    env: Mapping[str, str] | None = None,
    stdin: bytes = b"",
    timeout: float | None = None,
    umask: int = -1,
) -> bytes:
    """Run `command` and return its stdout.

    If it fails, raise `ReleaseError` with `failure` and its last output lines.
    """
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words,
            cwd=cwd,
            env=env,
            input=stdin,
            capture_output=True,
            timeout=timeout,
            umask=-1 if os.name == "nt" else umask,
        )
    except OSError as error:
        raise ReleaseError(
            f"{failure}\nCannot run {words[0]}: {error.strerror}. Is it installed and on PATH?"
        ) from None
    except subprocess.TimeoutExpired:
        raise ReleaseError(f"{failure}\n`{shlex.join(words)}` did not end within {timeout} seconds.") from None
    if done.returncode:
        streams = (
            stream.decode(errors="replace").splitlines()[-_QUOTED_LINES:] for stream in (done.stdout, done.stderr)
        )
        output = "\n".join(line for lines in streams for line in lines)
        raise ReleaseError(f"{failure}\n`{shlex.join(words)}` exited with {done.returncode}:\n{output}".rstrip())
    return done.stdout


def git_bytes(
    root: Path, *arguments: str | Path, stdin: str = "", env: Mapping[str, str] | None = None, umask: int = -1
) -> bytes:
    """Run git on the repository at `root`, ignoring variables such as GIT_DIR that name another."""
    variables = {name: value for name, value in os.environ.items() if name not in GIT_LOCATION_VARIABLES}
    variables.update(env or {})
    failure = f"git failed in {root}."
    return run(["git", *arguments], failure=failure, cwd=root, env=variables, stdin=stdin.encode(), umask=umask)


def git(root: Path, *arguments: str | Path, stdin: str = "", env: Mapping[str, str] | None = None) -> str:
    return git_bytes(root, *arguments, stdin=stdin, env=env).decode(errors="replace").rstrip("\n")
