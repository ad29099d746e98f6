"""Converts pip's index settings, such as index-url, to uv options. This implements ``--installer pip``."""

from __future__ import annotations

import ast
import importlib.util
import os
import re
import shutil
import subprocess
import sys

_OPTIONS = {
    "index-url": "--index-url",
    "extra-index-url": "--extra-index-url",
    "find-links": "--find-links",
    "trusted-host": "--allow-insecure-host",
}


def pip_settings() -> dict[str, str]:
    """Return pip's settings from ``pip config list``, if pip is installed, overridden by the ``PIP_*`` variables."""
    pip = [sys.executable, "-m", "pip"] if importlib.util.find_spec("pip") else [shutil.which("pip")]
    listing = ""
    if pip[0]:
        command = [*map(str, pip), "config", "list"]
        listing = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False).stdout
    found: dict[str, str] = {}
    for section in ("global", "install"):
        for key, value in re.findall(rf"^{section}\.([\w-]+)=(['\"].*)$", listing, re.MULTILINE):
            found[key] = ast.literal_eval(value)
    variables = {name[4:].lower().replace("_", "-"): value for name, value in os.environ.items() if name[:4] == "PIP_"}
    return found | variables


def index_arguments(settings: dict[str, str], has_index_url: bool) -> list[str]:
    """Convert pip's ``settings`` to uv options.

    ``has_index_url`` is true if the user gave ``--index-url``, in which case pip's own index-url is left out.
    """
    keys = [key for key in _OPTIONS if not (key == "index-url" and has_index_url)]
    arguments = [f"{_OPTIONS[key]}={value}" for key in keys for value in settings.get(key, "").split()]
    return arguments + ["--no-index"] * (settings.get("no-index", "").lower() in ("1", "true", "yes", "on"))
