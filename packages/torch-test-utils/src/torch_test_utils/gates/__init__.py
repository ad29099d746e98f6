"""Skips and expected failures that depend on the torch version. The pytest plugin provides the markers and fixtures."""

from ._specifier import torch_matches

__all__ = ["torch_matches"]
