"""`CheckError`, the error that the command line prints as a message instead of a traceback."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ._common.errors import ProjectError


class CheckError(Exception):
    """The job cannot be done as asked. The message gives the cause and the remedy."""


@contextmanager
def reading(root: Path) -> Iterator[None]:
    """Turn a `ProjectError` from reading the packaging files in `root` into a `CheckError`."""
    try:
        yield
    except ProjectError as error:
        folder = os.path.relpath(root)
        raise CheckError(f"{error}." if folder == "." else f"in {folder}: {error}.") from None
