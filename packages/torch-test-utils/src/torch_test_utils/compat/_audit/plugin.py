"""The pytest plugin that hands the gates of the collected tests to ``torch-compat gates``."""

from __future__ import annotations

import os
import pickle
from collections.abc import Generator
from pathlib import Path

import pytest

from ..._core.gate import GateError
from ...gates._markers import gates_of, registry_of
from .inventory import FILE_VARIABLE, Inventory


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Collector())


class _Collector:
    def __init__(self) -> None:
        self.skipped: list[str] = []
        self.failed = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.failed |= report.failed
        if report.skipped:
            self.skipped.append(report.nodeid)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        collected = list(items)  # a test that the configuration deselects still uses its gates
        yield
        if not (collected or self.skipped or self.failed):
            raise pytest.UsageError("there are no tests here; run this in the project's folder, or name the tests")
        paths = {name: config.rootpath / name for name in self.skipped}
        sources = {name: path.read_text("utf-8", "replace") if path.is_file() else "" for name, path in paths.items()}
        inventory = Inventory(registry_of(config), {}, sources)
        for item in dict.fromkeys([*collected, *items]):
            try:
                gates = gates_of(item)
            except GateError as error:
                raise pytest.UsageError(str(error)) from error
            for gate in gates:
                inventory.tests.setdefault(gate.portable(), []).append(item.nodeid)
        Path(os.environ[FILE_VARIABLE]).write_bytes(pickle.dumps(inventory))
