"""Builds a wheel from the copy of torch-test-utils that is running now.

Every test environment needs our pytest plugin. Installing it by name could fetch a different version, or an unrelated
package with the same name. So we build a wheel from our own source files and installed metadata.
"""

from __future__ import annotations

import base64
import hashlib
import zipfile
from importlib import metadata
from pathlib import Path

from ... import _common
from ..._common.requirement_lines import leading_name
from .._errors import CommandError

# Only the torch-compat command needs these dependencies. They are left out of the wheel's metadata, because they could
# conflict with the requirements of the project under test.
_FOR_COMMANDS = ("dependency-groups", "pyyaml", "tomlkit", "uv")


def own_files() -> dict[str, bytes]:
    """Return the content of each file of torch_test_utils, keyed by its path inside a wheel."""
    package = Path(__file__).resolve().parents[2]
    files = {
        path.relative_to(package).as_posix(): path
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.relative_to(package).parts
    }
    # In an editable install, the `_common` modules live outside the package's folder, so add them separately.
    common = {f"_common/{path.name}": path for path in Path(_common.__path__[0]).glob("[!_]*.py")}
    return {f"torch_test_utils/{name}": path.read_bytes() for name, path in sorted((files | common).items())}


def plugin_requirements() -> list[str]:
    return [line for line in _installed().requires or () if leading_name(line) not in _FOR_COMMANDS]


def build_own_wheel(folder: Path) -> Path:
    installed = _installed()
    info = f"torch_test_utils-{installed.version}.dist-info"
    files = own_files()
    fields = ["Metadata-Version: 2.1", "Name: torch-test-utils", f"Version: {installed.version}"]
    fields += [f"Provides-Extra: {extra}" for extra in installed.metadata.get_all("Provides-Extra", [])]
    for name, lines in {
        "METADATA": fields + [f"Requires-Dist: {line}" for line in plugin_requirements()],
        "WHEEL": ["Wheel-Version: 1.0", "Generator: torch-compat", "Root-Is-Purelib: true", "Tag: py3-none-any"],
        "entry_points.txt": (installed.read_text("entry_points.txt") or "").splitlines(),
    }.items():
        files[f"{info}/{name}"] = "".join(f"{line}\n" for line in lines).encode()
    record = "".join(f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    wheel = folder / f"torch_test_utils-{installed.version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return wheel


def _installed() -> metadata.Distribution:
    try:
        return metadata.distribution("torch-test-utils")
    except metadata.PackageNotFoundError:
        raise CommandError("torch-test-utils is imported from a bare folder; install it with pip first") from None


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
