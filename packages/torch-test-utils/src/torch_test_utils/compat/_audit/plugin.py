"""The pytest plugin that ``torch-compat gates`` loads. It saves the gates of the collected tests to a pickle file."""

from __future__ import annotations

import os
import pickle
from collections.abc import Generator
from pathlib import Path

import pytest

from ..._common.gate import GateError
from ..._common.selector import function_of
from ...gates._markers import gates_of, registry_of
from .inventory import FILE_VARIABLE, Inventory


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Collector())


class _Collector:
    def __init__(self) -> None:
        self.skipped: list[str] = []
        self.passed: set[str] = set()
        self.failed = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.failed |= report.failed
        if report.skipped:
            self.skipped.append(report.nodeid)
        elif report.passed:
            self.passed.add(report.nodeid)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        # Copy the list before other plugins deselect tests, because the gates on a deselected test are still in use.
        collected = list(items)
        yield
        if not (collected or self.skipped or self.failed):
            raise pytest.UsageError("there are no tests here; run this in the project's folder, or name the tests")
        inventory = Inventory(
            registry=registry_of(config),
            tests={},
            root=config.rootpath,
            # If the command line names only some tests of a module, pytest does not report that module as collected.
            collected=self.passed,
            skipped_modules=self.skipped,
            test_files=config.getini("python_files"),
            has_options=any(map(_defines_options, config.pluginmanager.get_plugins())),
            generated={function_of(item.nodeid) for item in collected if _has_generated_parameter(item)},
        )
        for item in dict.fromkeys([*collected, *items]):
            try:
                gates = gates_of(item)
            except GateError as error:
                raise pytest.UsageError(str(error)) from error
            for gate in gates:
                inventory.tests.setdefault(gate.portable(), []).append(item.nodeid)
        Path(os.environ[FILE_VARIABLE]).write_bytes(pickle.dumps(inventory))


def _defines_options(plugin: object) -> bool:
    return str(getattr(plugin, "__file__", "")).endswith("conftest.py") and hasattr(plugin, "pytest_addoption")


def _has_generated_parameter(item: pytest.Item) -> bool:
    """Tell whether the test has a parameter that no ``parametrize`` marker names."""
    names = set(getattr(getattr(item, "callspec", None), "params", ()))
    for mark in item.iter_markers("parametrize"):
        written = mark.args[0] if mark.args else mark.kwargs["argnames"]
        names -= set(map(str.strip, written.split(",") if isinstance(written, str) else written))
    return bool(names)
