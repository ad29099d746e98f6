"""Hands the build to tools/versioning.py. Every package that does not ship common/ has this same file."""

import runpy
from email.parser import BytesHeaderParser
from pathlib import Path

from setuptools import setup

package = Path(__file__).resolve().parent
versioning = package.parent.parent / "tools" / "versioning.py"

if (package / "PKG-INFO").is_file():
    # An sdist already has its version in PKG-INFO, and the folders around it are not this repository.
    setup(version=BytesHeaderParser().parsebytes((package / "PKG-INFO").read_bytes())["Version"])
elif versioning.is_file():
    runpy.run_path(str(versioning))["setup_package"](package)
else:
    raise SystemExit(
        f"error: cannot tell the version of {package.name}: this folder was copied out of its repository.\n"
        "Build it in a clone or a `git archive` of the whole repository, or install its sdist or wheel."
    )
