"""Adds a build of torch to a database of exported symbols."""

import os
import re
from pathlib import Path

from .._errors import CheckError


def record_symbols_into(database: str | os.PathLike[str], torch: str | os.PathLike[str]) -> str:
    """Add the symbols of one of PyPI's builds for Linux to a database for `torch-api wheel`, and return its version.

    Args:
        database: The file to change. It is made if it does not exist.
        torch: The folder of the build's import package. Nothing in it is run.

    Raises:
        CheckError: If the build has no CUDA libraries, or one of its libraries cannot be read.
    """
    # Imported here, so that importing the package does not load the ELF reader.
    from .elf import UnreadableError, read_library
    from .exports import Exports

    path, folder, libraries = Path(database), Path(torch), []
    (version,) = re.findall(r"^__version__ = '([\d.]+)", (folder / "version.py").read_text("utf-8"), re.MULTILINE)
    if not (folder / "lib" / "libtorch_cuda.so").exists():
        raise CheckError(f"This is a torch {version} without CUDA, which is not PyPI's. Install it from PyPI.")
    for file in sorted(folder.glob("lib/*.so*")):
        with file.open("rb") as stream:
            try:
                libraries.append(read_library(file.name, stream))
            except UnreadableError as error:
                raise CheckError(f"torch's {file.name} {error}.") from None
    exports = Exports(path if path.exists() else None)
    exports.record(version, libraries)
    exports.write(path)
    return str(version)
