"""Runs git and other programs, and turns their failures into readable errors."""

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from tools.errors import ToolError
from tools.versioning import GIT_LOCATION_VARIABLES


def run(
    command: Sequence[object],
    *,
    failure: str,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: str = "",
    timeout: float | None = None,
) -> str:
    """Run `command` and return its stdout. If it fails, raise `ToolError` with `failure` and the command's output."""
    words = [str(word) for word in command]
    try:
        # Use bytes, because text mode would rewrite the line endings of `stdin` on Windows.
        done = subprocess.run(words, cwd=cwd, env=env, input=stdin.encode(), capture_output=True, timeout=timeout)
    except FileNotFoundError:
        raise ToolError(f"{failure}\n{words[0]} was not found. Install it and put it on PATH.") from None
    except subprocess.TimeoutExpired:
        raise ToolError(f"{failure}\n`{shlex.join(words)}` did not end within {timeout} seconds.") from None
    stdout, stderr = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
    if done.returncode:
        raise ToolError(f"{failure}\n`{shlex.join(words)}` exited with {done.returncode}:\n{stdout}{stderr}".rstrip())
    return stdout


def git(root: Path, *args: str | Path) -> str:
    """Run git on the repository at `root`. Ignore variables such as GIT_DIR, which could select another repository."""
    inherited = {name: value for name, value in os.environ.items() if name not in GIT_LOCATION_VARIABLES}
    return run(["git", *args], failure=f"git failed in {root}.", cwd=root, env=inherited).rstrip("\n")
