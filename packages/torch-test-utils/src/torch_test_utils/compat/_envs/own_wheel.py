"""Packs the running torch-test-utils into a wheel.

It may be on no index, where a stranger's package could have its name, and it may run from a wheel, an editable install
or a bare source tree. The folder that was imported is the one thing that all of those have.
"""

from __future__ import annotations

import base64
import hashlib
import zipfile
from pathlib import Path

from ... import __version__

# As in pyproject.toml, less torch. A test keeps the two alike.
REQUIREMENTS = (
    "filelock>=3.12",
    "packaging>=23",
    "psutil>=5.9",
    "pytest>=8",
    "tomli>=2; python_version < '3.11'",
)


def build_own_wheel(folder: Path) -> Path:
    package = Path(__file__).resolve().parents[2]
    version = "0" if __version__ == "unknown" else __version__
    info = f"torch_test_utils-{version}.dist-info"
    files = {
        f"torch_test_utils/{path.relative_to(package).as_posix()}": path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.is_file() and "__pycache__" not in path.relative_to(package).parts
    }
    metadata = ["Metadata-Version: 2.1", "Name: torch-test-utils", f"Version: {version}"]
    for name, lines in {
        "METADATA": metadata + [f"Requires-Dist: {requirement}" for requirement in REQUIREMENTS],
        "WHEEL": ["Wheel-Version: 1.0", "Generator: torch-compat", "Root-Is-Purelib: true", "Tag: py3-none-any"],
        "entry_points.txt": ["[pytest11]", "torch_test_utils = torch_test_utils._plugin"],
    }.items():
        files[f"{info}/{name}"] = "".join(f"{line}\n" for line in lines).encode()
    record = "".join(f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    wheel = folder / f"torch_test_utils-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return wheel


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
