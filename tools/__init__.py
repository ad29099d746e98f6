"""Versioning, the test matrix and releasing. Used by noxfile.py and by builds; never shipped."""

import sys
from pathlib import Path

# The tools share code with torch-compat, and also run where it is not installed: in nox itself, and in a release.
# The checkout comes last, so that a test run still imports the wheel that it is meant to test.
sys.path.append(str(Path(__file__).resolve().parent.parent / "packages" / "torch-test-utils" / "src"))
