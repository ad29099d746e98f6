"""Makes isolated tests work with other pytest plugins.

The test's subprocess (the *child*) loads the same plugins as the main pytest process (the *parent*).

- pytest-forked is disabled for an isolated test, which already has its own process.
- pytest-rerunfailures runs only in the parent, so that a crash can be rerun and each attempt gets a fresh interpreter.
- pytest-timeout's limit is enforced by `_clock.py`, because the plugin's own timer would kill the parent.
- pytest-randomly gets the parent's seed.
- pytest-cov measures in the child and reports in the parent.
- pytest-xdist and the plugins that write reports are active only in the parent.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import pytest

# These options are turned off in an isolated test's subprocess. They distribute tests, select tests or write reports,
# which only the main process should do.
_OPTIONS_OFF: dict[str, object] = {
    **dict.fromkeys(["numprocesses", "xmlpath", "htmlpath", "report_log", "pastebin", "torch_results", "debug"]),
    **dict.fromkeys(["distload", "looponfail", "pyargs", "json_report", "cacheclear"], False),
    **dict.fromkeys(["lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip", "stepwise_reset"], False),
    "dist": "no",
    "tx": [],
    "cov_fail_under": 0,
    # This is how pytest-cov stores `--cov-report=`. An empty dict would mean the default report.
    "cov_report": {"": None},
}
# A plugin picks a new value for these options in each run, so the subprocess must be given the parent's value.
_OPTIONS_INHERITED = ("randomly_seed",)
RERUN_PLUGIN = "pytest_rerunfailures"


def options_for_child(config: pytest.Config) -> dict[str, object]:
    """Return the pytest options to override in an isolated test's subprocess, with their values."""
    options = vars(config.option)
    off = {name: value for name, value in _OPTIONS_OFF.items() if name in options}
    return off | {name: options[name] for name in _OPTIONS_INHERITED if name in options}


def environment_for_child(config: pytest.Config, unique: int) -> dict[str, str]:
    """Return environment variables that give the subprocess its own coverage file.

    pytest-cov erases its data file at start-up, so the parent's file cannot be shared. The new name starts with the
    name of the parent's file, which makes pytest-cov merge the two when the session ends.
    """
    controller = getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
    if controller is None:
        return {}
    data_file = os.path.join(config.invocation_params.dir, controller.cov.config.data_file)
    return {"COVERAGE_FILE": f"{data_file}.isolated-{unique}"}


def unregister_in_child(config: pytest.Config) -> None:
    """Unregister the plugins that must not be active in the subprocess. Their options and markers remain valid."""
    manager = config.pluginmanager
    # These two plugins (--lf and --nf) would overwrite the parent's pytest cache.
    cache_writers = map(manager.get_plugin, ("lfplugin", "nfplugin"))
    for plugin in (*cache_writers, plugin_of(config, "pytest_forked"), plugin_of(config, RERUN_PLUGIN)):
        if plugin is not None:
            manager.unregister(plugin)


def plugin_of(config: pytest.Config, module_name: str) -> Any:
    """Return the module ``module_name`` if it is registered as a pytest plugin, under any name, and otherwise None."""
    module = sys.modules.get(module_name)
    return module if module is not None and config.pluginmanager.is_registered(module) else None


def run_with_reruns(
    item: pytest.Item, nextitem: pytest.Item | None, attempt: Callable[[], list[pytest.TestReport]]
) -> bool:
    """Let pytest-rerunfailures run the test ``item``, calling ``attempt`` for each try.

    Return False if that plugin is not active or does not handle this test. The plugin has no hook for how an attempt is
    run: it calls pytest's `runtestprotocol` directly. So we monkeypatch that name in its module for this one test, and
    all the plugin's options and marker arguments keep working.
    """
    plugin = plugin_of(item.config, RERUN_PLUGIN)
    if plugin is None:
        return False
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plugin, "runtestprotocol", lambda *args, **kwargs: attempt())
        return bool(plugin.pytest_runtest_protocol(item, nextitem))
