"""Stops our results folder from breaking the build of a project that relies on setuptools' automatic discovery.

Automatic discovery treats each top-level folder as a package, and fails if it finds more than one. A new ``results/``
folder would be the second.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from ..._common.project import Project

_NAMES_PACKAGES = re.compile(r"\b(packages|py_modules|package_dir|ext_modules)\b")
_NOT_PACKAGES = {"test", "tests", "doc", "docs", "example", "examples", "benchmarks", "scripts", "tools", "utils"}


def package_to_name(project: Project, outputs: Sequence[Path]) -> str | None:
    """Return the project's package if setuptools would mistake one of the folders in ``outputs`` for a second one."""
    root, pyproject = project.root, project.pyproject
    tops = {folder.relative_to(root).parts[0] for folder in outputs if root in folder.parents}
    backend = pyproject.get("build-system", {}).get("build-backend", "setuptools")
    if not any(map(str.isidentifier, tops)) or not backend.startswith("setuptools") or (root / "src").is_dir():
        return None
    scripts = [path.read_text("latin-1") for path in (root / "setup.py", root / "setup.cfg") if path.is_file()]
    keys = [key.replace("-", "_") for key in pyproject.get("tool", {}).get("setuptools", {})]
    if any(map(_NAMES_PACKAGES.search, [*scripts, *keys])):
        return None
    packages = {path.parent.name for path in root.glob("*/__init__.py")} - _NOT_PACKAGES
    named = project.name.replace("-", "_")
    packages |= {named} if named and (root / named).is_dir() else set()
    return packages.pop() if len(packages) == 1 else None


def setuptools_settings(package: str) -> str:
    """Return setuptools configuration that limits discovery to ``package``. It is passed through DIST_EXTRA_CONFIG."""
    return f"[options]\npackages = find_namespace:\n[options.packages.find]\ninclude = {package}*\n"
