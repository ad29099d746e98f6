"""Finds installed packages that are too new for the installed torch, although the installer saw no conflict.

transformers is the usual example. It requires torch only in its ``torch`` extra. So uv installs the newest transformers
next to any torch, and at run time transformers refuses to use an old torch. Installing ``transformers[torch]`` makes uv
choose a compatible version.
"""

from __future__ import annotations

from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

_EXTRAS = ("torch", "pytorch")


def unmet_extras(site_packages: Path) -> list[str]:
    """List the packages in ``site_packages`` whose ``torch`` extra excludes the installed torch.

    Each is returned as a requirement, such as ``transformers[torch]``.
    """
    torch = next(iter(metadata.distributions(name="torch", path=[str(site_packages)])), None)
    unmet = {
        f"{package.name}[{extra}]"
        for package in metadata.distributions(path=[str(site_packages)])
        # Skip packages installed from a path or URL, which have no other version.
        if package.read_text("direct_url.json") is None
        for extra, wanted in _torch_extras(package)
        if torch and not wanted.specifier.contains(torch.version, prereleases=True)
    }
    return sorted(unmet)


def _torch_extras(package: metadata.Distribution) -> list[tuple[str, Requirement]]:
    try:
        lines = [Requirement(line) for line in package.requires or () if line.startswith("torch")]
    except InvalidRequirement:
        return []
    optional = [line for line in lines if line.name == "torch" and "extra" in str(line.marker)]
    return [
        (extra, line)
        for extra in _EXTRAS
        for line in optional
        if line.marker and line.marker.evaluate({"extra": extra})
    ]
