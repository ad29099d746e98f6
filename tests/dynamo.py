"""Skips tests that need torch.compile, which supports a new Python later than the rest of torch does."""

import importlib

import pytest


def require_dynamo():
    """Skip the test if torch.compile does not support this Python. See "dynamo-lags-python" in upstream-issues.toml."""
    if not importlib.import_module("torch._dynamo").is_dynamo_supported():
        pytest.skip("torch.compile does not support this Python")
