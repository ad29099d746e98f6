"""Keeps a `ProcessPoolExecutor` with a hung task from blocking the interpreter's exit.

Python waits for an executor's tasks before it runs `atexit` handlers, so our usual exit handler would never get to
terminate the workers. There is no public way to run code earlier, so this module uses private names of `threading` and
`concurrent.futures`.
"""

from __future__ import annotations

import functools
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from ._escalation import end_families, logger
from ._family import Family
from ._waits import total_wait

_EXECUTOR_MODULE = "concurrent.futures.process"
_POLL_INTERVAL = 0.1


def watch_executors() -> None:
    """Register an exit callback that terminates stuck executors. This is called whenever a child process starts."""
    # Exit callbacks run in reverse order of registration. concurrent.futures.process registers its blocking callback
    # when it is imported. Ours must run before that one, so register ours only after that import.
    if _EXECUTOR_MODULE in sys.modules:
        _register()


@functools.cache
def _register() -> None:
    with suppress(RuntimeError):  # RuntimeError means that the interpreter is already shutting down.
        threading._register_atexit(_end_stuck_executors)  # type: ignore[attr-defined]


def _end_stuck_executors() -> None:
    module: Any = sys.modules[_EXECUTOR_MODULE]
    # Each executor has a manager thread, which ends once the tasks are done and the workers have exited. Tell these
    # threads that the interpreter is exiting, just as Python's own exit callback would do next.
    module._global_shutdown = True
    managers = dict(module._threads_wakeups)
    for wakeup in managers.values():
        with suppress(OSError):  # OSError means that the executor has already shut down.
            wakeup.wakeup()
    for manager in managers:
        families = _families_of(manager)
        if families and not _finishes(manager, patience := max(total_wait(family.waits) for family in families)):
            logger.warning(
                "No task of a ProcessPoolExecutor has finished for %g s while the program exits, so its workers are "
                "being ended. To wait for slow tasks, call the executor's shutdown() or use it in a with block.",
                patience,
            )
            end_families(_families_of(manager))


def _families_of(manager: Any) -> list[Family]:
    """Returns the `Family` (a child and its descendants) of each worker of an executor.

    The list is empty if the executor uses another multiprocessing context.
    """
    workers = list((manager.processes or {}).values())
    return [family for worker in workers if isinstance(family := getattr(worker, "_family", None), Family)]


def _finishes(manager: Any, patience: float) -> bool:
    """Wait for an executor's ``manager`` thread to end. Return False if no task finishes for ``patience`` seconds."""
    tasks_left, deadline = None, 0.0
    while manager.is_alive():
        if len(manager.pending_work_items) != tasks_left:
            tasks_left, deadline = len(manager.pending_work_items), time.monotonic() + patience
        elif time.monotonic() > deadline:
            return False
        manager.join(_POLL_INTERVAL)
    return True
