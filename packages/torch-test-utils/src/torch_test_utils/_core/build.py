"""Facts about the installed torch, read without importing it where that is possible."""

from __future__ import annotations

import ast
import functools
import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path

from .._common.files import read_bytes
from .._common.gate import PLATFORMS, Gate
from .._common.versions import Release, release_of

PLATFORM = PLATFORMS.get(sys.platform, sys.platform)


@dataclass(frozen=True)
class Build:
    """Identifies a build of torch by the values in ``torch.version``.

    We prefer those to the package metadata, whose version lacks the local part, such as ``+cu121``.
    """

    version: str
    cuda: str | None = None
    hip: str | None = None
    commit: str | None = None

    def __str__(self) -> str:
        labels = {"CUDA": self.cuda, "ROCm": self.hip, "git": self.commit and self.commit[:7]}
        details = ", ".join(f"{label} {value}" for label, value in labels.items() if value)
        return f"{self.version} ({details})" if details else self.version


def installed_build() -> Build | None:
    """Describe the torch that ``import torch`` gives, or return None if there is none."""
    torch = sys.modules.get("torch")
    if torch is not None and hasattr(torch, "__version__"):
        details = getattr(torch, "version", None)
        return Build(str(torch.__version__), *(getattr(details, name, None) for name in _DETAILS))
    try:
        spec = importlib.util.find_spec("torch")
    except (ImportError, ValueError):
        return None
    # A folder that happens to be named torch is found as a namespace package, whose origin is None. Ignore it.
    return _read_build(spec.origin) if spec is not None and spec.origin else None


def require_torch(feature: str) -> Build:
    """Return the installed torch's build. Without torch, raise an error that says that ``feature`` needs it."""
    build = installed_build()
    if build is None:
        raise ModuleNotFoundError(
            f"torch is not installed, and {feature} needs it; add it with `pip install torch`", name="torch"
        )
    return build


def installed_release() -> Release:
    return release_of(require_torch("comparing torch versions").version)


def applies_here(gate: Gate, device: str) -> bool:
    """Tell whether ``gate`` applies to the installed torch, this Python and platform, and a test that uses
    ``device``.
    """
    if gate.torch is None or installed_build() is None:
        return False
    return gate.torch.matches(installed_release()) and gate.fits(sys.version_info[:3], PLATFORM, device)


_DETAILS = ("cuda", "hip", "git_version")


@functools.cache
def _read_build(origin: str) -> Build | None:
    for path in (Path(origin).with_name("version.py"), Path(origin)):
        values = _string_constants(path)
        if "__version__" in values:
            return Build(values["__version__"], *(values.get(name) for name in _DETAILS))
    from importlib import metadata  # This module is slow to import and rarely needed.

    try:
        return Build(metadata.version("torch"))
    except metadata.PackageNotFoundError:
        return None


def _string_constants(path: Path) -> dict[str, str]:
    try:
        statements = ast.parse(read_bytes(path)).body
    except (OSError, SyntaxError, ValueError):
        return {}
    values = {}
    for statement in statements:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str(value)))
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.Constant(value=str(value)))
            ):
                values[name] = value
    return values
