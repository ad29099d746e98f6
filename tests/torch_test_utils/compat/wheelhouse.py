"""A folder of wheels from which real environments can be made quickly and with no index."""

import zipfile
from importlib import metadata

from packaging.requirements import Requirement

from torch_test_utils.compat._envs.own_wheel import REQUIREMENTS

RELEASES = ["2.3.0", "2.3.1", "2.4.0", "2.4.1", "2.5.0", "2.5.1", "2.6.0", "2.7.0", "2.9.0", "2.10.0"]
BROKEN = "2.7.0"
"""This one installs but does not import, and there is no 2.8 at all."""


def fill(folder):
    for release in RELEASES:
        source = "raise OSError('libcudart.so is missing')" if release == BROKEN else f"__version__ = '{release}+cpu'"
        stand_in(folder, "torch", release, source)
    stand_in(folder, "setuptools", "80", "")
    stand_in(folder, "first_extra", "1", "")
    stand_in(folder, "second_extra", "1", "", requires="torch-test-utils")
    wanted, done = list(REQUIREMENTS), set()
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
    """Make a wheel of what is installed here. The environments use the same interpreter, so it suits them."""
    files = {
        file.as_posix(): file.read_binary()
        for file in distribution.files
        if not (file.parts[0] == ".." or file.parts[0].endswith(".dist-info") or file.suffix == ".pyc")
    }
    name = distribution.name.replace("-", "_").lower()
    write_wheel(folder, name, distribution.version, files, distribution.read_text("METADATA"))


def write_wheel(folder, name, version, files, description):
    info = f"{name}-{version}.dist-info"
    files[f"{info}/METADATA"] = description
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, content in files.items():
            archive.writestr(path, content)
