"""Records the symbols that a torch minor exports, for `torch-api wheel`. `tools.api_database` calls it."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common.releases import pin_of
from tools.commands import run
from tools.errors import ToolError
from tools.workspace import ROOT
from torch_api_check._wheel.elf import Library, UnreadableError, read_library
from torch_api_check._wheel.exports import SHIPPED, Exports

EXPORTS = ROOT / "packages/torch-api-check/src/torch_api_check/_wheel" / SHIPPED.name


def add_symbols(minor: str, database: Path = EXPORTS) -> None:
    """Record PyPI's build for Linux on x86-64, whichever platform this runs on."""
    with tempfile.TemporaryDirectory(prefix="torch-") as folder:
        command = [sys.executable, "-m", "uv", "--quiet", "pip", "install", "--python", sys.executable, "--no-deps"]
        command += ["--python-platform", "x86_64-manylinux_2_34", "--target", folder, pin_of(minor)]
        variables = {name: value for name, value in os.environ.items() if name != "UV_TORCH_BACKEND"}
        run(command, env=variables, failure=f"Downloading torch {minor} for Linux failed.")
        exports = Exports(database if database.exists() else None)
        record(exports, Path(folder, "torch"))
    exports.write(database)


def record(exports: Exports, torch: Path) -> None:
    """Add the build whose import package is the folder `torch`."""
    (version,) = re.findall(r"^__version__ = '([\d.]+)", (torch / "version.py").read_text("utf-8"), re.MULTILINE)
    if not (torch / "lib" / "libtorch_cuda.so").exists():
        raise ToolError(f"The index gave a torch {version} without CUDA, which is not PyPI's. Let uv read PyPI.")
    exports.record(version, _libraries(torch / "lib"))


def _libraries(folder: Path) -> Iterator[Library]:
    for path in sorted(folder.glob("*.so*")):
        with path.open("rb") as stream:
            try:
                yield read_library(path.name, stream)
            except UnreadableError as error:
                raise ToolError(f"torch's {path.name} {error}.") from None
