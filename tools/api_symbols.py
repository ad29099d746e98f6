"""Records the symbols that a torch minor exports, for `torch-api wheel`. `tools.api_database` calls it."""

import os
import sys
import tempfile
from pathlib import Path

from common.releases import pin_of
from tools.commands import run
from tools.workspace import ROOT
from torch_api_check import record_symbols_into

EXPORTS = ROOT / "packages/torch-api-check/src/torch_api_check/_wheel/torch-exports.json.xz"


def add_symbols(minor: str, database: Path = EXPORTS) -> None:
    """Add the symbols of torch `minor` to `database`, using PyPI's build for Linux on x86-64 on every platform."""
    with tempfile.TemporaryDirectory(prefix="torch-") as folder:
        command = [sys.executable, "-m", "uv", "--quiet", "pip", "install", "--python", sys.executable, "--no-deps"]
        command += ["--python-platform", "x86_64-manylinux_2_34", "--target", folder, pin_of(minor)]
        variables = {name: value for name, value in os.environ.items() if name != "UV_TORCH_BACKEND"}
        run(command, env=variables, failure=f"Downloading torch {minor} for Linux failed.")
        record_symbols_into(database, Path(folder, "torch"))
