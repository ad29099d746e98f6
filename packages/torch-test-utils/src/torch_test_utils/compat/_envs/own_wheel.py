"""Packs the running torch-test-utils into a wheel.

Every environment needs the pytest plugin. Installing it by name could fetch another version, or a stranger's package
of the same name. So the wheel is made from the folder that was imported, which exists whether this copy came from a
wheel, an editable install or a bare source tree.
"""

from __future__ import annotations

import base64
import hashlib
import zipfile
from pathlib import Path

from ... import __version__

# As in pyproject.toml, less torch and what only commands use: PyYAML, tomlkit and uv. A test compares the lists.
REQUIREMENTS = (
    "filelock>=3.12",
    "packaging>=23",
    "psutil>=5.9",
    "pytest>=8",
    "tomli>=2; python_version < '3.11'",
)


def own_files() -> dict[str, bytes]:
    """Read the package's files, by their paths in a wheel."""
    package = Path(__file__).resolve().parents[2]
    return {
        f"torch_test_utils/{path.relative_to(package).as_posix()}": path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.is_file() and "__pycache__" not in path.relative_to(package).parts
    }


def build_own_wheel(folder: Path) -> Path:
    version = "0" if __version__ == "unknown" else __version__
    info = f"torch_test_utils-{version}.dist-info"
    files = own_files()
    requirements = [*REQUIREMENTS, 'matplotlib>=3.6; extra == "plot"']
    metadata = ["Metadata-Version: 2.1", "Name: torch-test-utils", f"Version: {version}", "Provides-Extra: plot"]
    for name, lines in {
        "METADATA": metadata + [f"Requires-Dist: {requirement}" for requirement in requirements],
        "WHEEL": ["Wheel-Version: 1.0", "Generator: torch-compat", "Root-Is-Purelib: true", "Tag: py3-none-any"],
        "entry_points.txt": [
            *("[pytest11]", "torch_test_utils = torch_test_utils._plugin"),
            *("[console_scripts]", "torch-compat = torch_test_utils.compat._cli:main"),
        ],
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
