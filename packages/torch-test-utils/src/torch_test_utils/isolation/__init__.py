"""Runs a test in a fresh interpreter. The `isolated` marker comes with the pytest plugin."""

from ._errors import Crashed, Hung

__all__ = ["Crashed", "Hung"]
