"""What isolation has to know about other pytest plugins. The child loads the same plugins as the parent.

- pytest-forked is left out for an isolated test, which has a process of its own already.
- pytest-rerunfailures runs in the parent only, so that a crash can be rerun and each attempt gets a fresh interpreter.
- pytest-timeout's limit is enforced by our own clock (see `_clock.py`). Its own timer would end the parent.
- pytest-randomly gets the parent's seed.
- pytest-cov measures in the child and reports in the parent.
- pytest-xdist, and the plugins that write reports, act in the parent only.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import pytest

# Options that concern the run as a whole: distributing tests, choosing them, and writing reports.
_OPTIONS_OFF: dict[str, object] = {
    **dict.fromkeys(["numprocesses", "xmlpath", "htmlpath", "report_log", "pastebin", "torch_results", "debug"]),
    **dict.fromkeys(["distload", "looponfail", "pyargs", "json_report", "cacheclear"], False),
    **dict.fromkeys(["lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip", "stepwise_reset"], False),
    "dist": "no",
    "tx": [],
    "cov_fail_under": 0,
    "cov_report": {"": None},  # the value of an empty --cov-report=; an empty dict would mean the default report
}
# Options whose value a plugin chooses anew in each run. The child must use the parent's value.
_OPTIONS_INHERITED = ("randomly_seed",)
RERUN_PLUGIN = "pytest_rerunfailures"


def options_for_child(config: pytest.Config) -> dict[str, object]:
    """Returns the option values that the child must use in place of those that it parses."""
    options = vars(config.option)
    off = {name: value for name, value in _OPTIONS_OFF.items() if name in options}
    return off | {name: options[name] for name in _OPTIONS_INHERITED if name in options}


def environment_for_child(config: pytest.Config, unique: int) -> dict[str, str]:
    """Gives the child a coverage file of its own, since pytest-cov erases its file when it starts.

    The name begins like that of the parent's file, which makes the parent merge the two at the end of the run.
    """
    controller = getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
    if controller is None:
        return {}
    data_file = os.path.join(config.invocation_params.dir, controller.cov.config.data_file)
    return {"COVERAGE_FILE": f"{data_file}.isolated-{unique}"}


def unregister_in_child(config: pytest.Config) -> None:
    """Removes the plugins that must not act in the child. Their options and markers stay known."""
    manager = config.pluginmanager
    cache_writers = map(manager.get_plugin, ("lfplugin", "nfplugin"))  # they would overwrite the parent's cache
    for plugin in (*cache_writers, plugin_of(config, "pytest_forked"), plugin_of(config, RERUN_PLUGIN)):
        if plugin is not None:
            manager.unregister(plugin)


def plugin_of(config: pytest.Config, module_name: str) -> Any:
    """Returns the module if this run uses it as a plugin, under whatever name, and otherwise None."""
    module = sys.modules.get(module_name)
    return module if module is not None and config.pluginmanager.is_registered(module) else None


def run_with_reruns(
    item: pytest.Item, nextitem: pytest.Item | None, attempt: Callable[[], list[pytest.TestReport]]
) -> bool:
    """Lets pytest-rerunfailures drive the attempts and log their reports. Returns False if it does not take the test.

    That plugin has no hook for how an attempt is run. It calls pytest's `runtestprotocol`, so that name is replaced in
    its module for this one test. All its options and marker arguments then keep their meaning.
    """
    plugin = plugin_of(item.config, RERUN_PLUGIN)
    if plugin is None:
        return False
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plugin, "runtestprotocol", lambda *args, **kwargs: attempt())
        return bool(plugin.pytest_runtest_protocol(item, nextitem))
