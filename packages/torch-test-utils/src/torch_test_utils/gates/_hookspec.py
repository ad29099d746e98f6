"""The hook that a project's conftest file may implement."""

from __future__ import annotations

import pytest


@pytest.hookspec(firstresult=True)
def pytest_torch_device(config: pytest.Config, item: pytest.Item | None) -> object:
    """Return the device that the test ``item`` runs on, as a name such as ``"cuda"`` or as a `torch.device`.

    ``item`` is None when the plugin asks for the device of the whole session. Return None to let the command-line
    options decide.
    """
