"""Records the API of an installed torch, by running `_recorder` in a child process."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .._errors import CheckError
from .archive import Archive, Namespaces, write
from .releases import Release, numbers

_TIMEOUT_SECONDS = 1800
_MAX_CRASHES = 5
# The program that the child process runs. It loads `_recorder` by file path, so that no other package from our
# environment becomes importable in torch's environment.
_CHILD = """
import gc, importlib, importlib.util, os, sys, traceback
gc.disable()
spec = importlib.util.spec_from_file_location("_torch_api_recorder", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
try:
    importlib.import_module("_torch_api_recorder.walker").main(*sys.argv[2:])
except Exception:  # Skip the exit handlers, whose warnings would come after the cause.
    traceback.print_exc()
    sys.stderr.flush()
    os._exit(1)
"""


def record_into(path: Path, python: str, *, as_minor: bool = False) -> str:
    """Record the API of the torch that the interpreter `python` imports, and return that torch's version.

    The API is added to the file `path`, which is created if necessary. With `as_minor`, the result represents every
    patch of that minor release, as in the shipped database.

    Raises:
        CheckError: If the file is of another kind or cannot be written, or `python` does not import torch.
    """
    # Recording is slow, so check the path first. `Archive` raises for an unrelated file, which must not be overwritten.
    if path.exists():
        Archive(path)
    if not path.absolute().parent.is_dir():
        raise CheckError(f"cannot write {path}: its folder does not exist. Create it, or name another file.")
    version, namespaces = record(python)
    label = "{}.{}".format(*numbers(version)) if as_minor else version
    with _one_writer_in(path.resolve().parent):
        recordings = Archive(path).recordings() if path.exists() else {}
        kept = {release: recording for release, recording in recordings.items() if release.label != label}
        write(path, kept | {Release(label, version): namespaces})
    return version


@contextmanager
def _one_writer_in(folder: Path) -> Iterator[None]:
    """Hold a lock on `folder`, so that only one ``torch-api record`` writes there at a time. Windows gets no lock.

    Locking the file itself would not work, because each write replaces the file.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def record(python: str) -> tuple[str, Namespaces]:
    """Return the version and the API of the torch that the interpreter `python` imports."""
    walker = Path(__file__).parent.parent / "_recorder" / "__init__.py"
    # Do not resolve symlinks. A virtual environment's `python` links to a base interpreter that lacks its packages.
    program = str(Path(python).absolute()) if Path(python).is_file() else python
    crashed: list[str] = []
    with tempfile.TemporaryDirectory(prefix="torch-api-") as folder:
        output, progress = Path(folder, "recording.json"), Path(folder, "progress")
        while True:
            command = [program, "-c", _CHILD, str(walker), str(output), str(progress), *crashed]
            try:
                done = subprocess.run(command, cwd=folder, input=b"", capture_output=True, timeout=_TIMEOUT_SECONDS)
            except OSError as error:
                raise CheckError(f"cannot run {python}: {error.strerror}. Give --python an interpreter.") from None
            except subprocess.TimeoutExpired:
                raise CheckError(f"{python} did not list torch's API within {_TIMEOUT_SECONDS} seconds.") from None
            if output.is_file() and not done.returncode:
                recording = json.loads(output.read_bytes())
                return recording["torch"], recording["namespaces"]
            if output.is_file() or not progress.is_file() or len(crashed) == _MAX_CRASHES:
                cause = (
                    done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {done.returncode}"
                )
                raise CheckError(f"cannot record torch with {python}: {cause}. Give --python one that imports torch.")
            crashed.append(progress.read_text(encoding="utf-8"))
            progress.unlink()
