"""A folder of wheels from which real environments can be made quickly and with no index."""

import importlib.machinery
import importlib.util
import marshal
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from torch_test_utils.compat._envs.own_wheel import plugin_requirements

RELEASES = ["1.13.1", "2.3.0", "2.3.1", "2.4.0", "2.4.1", "2.5.0", "2.5.1", "2.6.0", "2.7.0", "2.9.0", "2.10.0"]
BROKEN = "2.7.0"
"""The fake torch release that installs but fails to import. RELEASES also leaves out 2.8 on purpose."""

BUILD_SYSTEM = '[build-system]\nrequires = ["tiny-backend"]\nbuild-backend = "tiny_backend"\n'
"""The [build-system] table for a test project. tiny_backend.py starts much faster than setuptools."""


def fill(folder):
    for release in RELEASES:
        source = "raise OSError('libcudart.so is missing')" if release == BROKEN else f"__version__ = '{release}+cpu'"
        stand_in(folder, "torch", release, source)
    stand_in(folder, "torch", "2.11.0.dev1", "__version__ = '2.11.0.dev1'")
    for version in ("69", "70"):
        stand_in(folder, "setuptools", version, "")
    stand_in(folder, "wheel", "1", "")
    stand_in(folder, "first_extra", "1", "")
    stand_in(folder, "second_extra", "1", "", requires="torch-test-utils")
    for version in ("1.26.4", "2.2.0"):
        stand_in(folder, "numpy", version, f"__version__ = '{version}'")
    # Each release of "companion" requires one exact torch release, as torchvision does.
    for version, torch in {"0.19": "2.4.1", "0.25": "2.10.0"}.items():
        stand_in(folder, "companion", version, f"__version__ = '{version}'", requires=f"torch=={torch}")
    # "models" declares its torch requirement only in an extra, as transformers does.
    for version, oldest in {"4": "2.0", "5": "2.6"}.items():
        needs = f"torch>={oldest}; extra == 'torch'\nProvides-Extra: torch"
        stand_in(folder, "models", version, f"__version__ = '{version}'", requires=needs)
    stand_in(folder, "torchvision", "0.2", "")  # an old release that does not require a specific torch
    backend = Path(__file__).with_name("tiny_backend.py").read_text(encoding="utf-8")
    stand_in(folder, "tiny_backend", "1", backend, requires="tomli; python_version < '3.11'")
    wanted, done = plugin_requirements(), {"torch"}
    while wanted:
        requirement = Requirement(wanted.pop())
        if requirement.name not in done and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            done.add(requirement.name)
            distribution = metadata.distribution(requirement.name)
            repack(folder, distribution)
            wanted += distribution.requires or []


def stand_in(folder, name, version, source, requires=None):
    text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    write_wheel(
        folder,
        name,
        version,
        {f"{name}/__init__.py": source},
        text + (f"Requires-Dist: {requires}\n" if requires else ""),
    )


def repack(folder, distribution):
    """Repack the installed `distribution` as a wheel in `folder`. The test environments use the same interpreter."""
    files = {
        file.as_posix(): file.read_binary()
        for file in distribution.files
        if not (file.parts[0] == ".." or file.parts[0].endswith(".dist-info") or "__pycache__" in file.parts)
    }
    # Include .pyc files. Each new environment would otherwise spend seconds compiling pytest.
    for path in [path for path in files if path.endswith(".py") and "pygments/lexers/" not in path]:
        files[Path(importlib.util.cache_from_source(path)).as_posix()] = _bytecode(distribution.locate_file(path))
    name = distribution.name.replace("-", "_").lower()
    if entry_points := distribution.read_text("entry_points.txt"):
        files[f"{name}-{distribution.version}.dist-info/entry_points.txt"] = entry_points
    write_wheel(folder, name, distribution.version, files, distribution.read_text("METADATA"))


def _bytecode(source):
    """Compile `source` to an unchecked .pyc (PEP 552), which Python uses without comparing it with the source file."""
    code = importlib.machinery.SourceFileLoader("", str(source)).get_code("")
    return importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8) + marshal.dumps(code)


def write_wheel(folder, name, version, files, description):
    info = f"{name}-{version}.dist-info"
    files[f"{info}/METADATA"] = description
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, content in files.items():
            archive.writestr(path, content)
