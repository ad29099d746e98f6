"""The hook that a project's conftest file may implement."""

from __future__ import annotations

import pytest


@pytest.hookspec(firstresult=True)
def pytest_torch_device(config: pytest.Config, item: pytest.Item | None) -> object:
    """Say which device a test runs on, as a name such as ``"cuda"`` or as a `torch.device`.

    ``item`` is None when the question is about the whole run. Return None to leave the answer to the options.
    """
