"""Finds installed packages that are too new for the installed torch, and that an installer could not know to be.

transformers is the usual example. It names torch only in its ``torch`` extra, so an installer pairs its newest version
with any torch, and it then refuses to use an old one. Asking for that extra makes the installer respect the limit.
"""

from __future__ import annotations

from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

_EXTRAS = ("torch", "pytorch")


def unmet_extras(site_packages: Path) -> list[str]:
    """List requirements such as ``transformers[torch]``, for the packages whose extra rules out the installed torch."""
    torch = next(iter(metadata.distributions(name="torch", path=[str(site_packages)])), None)
    unmet = {
        f"{package.name}[{extra}]"
        for package in metadata.distributions(path=[str(site_packages)])
        if package.read_text("direct_url.json") is None  # a package from a folder or an address has no other version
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
