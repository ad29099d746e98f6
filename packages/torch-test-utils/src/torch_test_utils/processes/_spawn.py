"""The multiprocessing process and context.

psutil is imported when the first child starts, to keep importing the package quick.
"""

from __future__ import annotations

import logging
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.context import SpawnContext, SpawnProcess
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

from ._waits import ShutdownWaits, total_wait

if TYPE_CHECKING:
    from ._family import Family


class NonDaemonicSpawnProcess(SpawnProcess):
    """A spawned process that ends with its parent, like a daemonic one, but may have children.

    When the parent exits, the process gets SIGINT three times, then SIGTERM, then SIGKILL, until it is gone. If either
    of them dies in any other way, a watchdog process does the same to what is left.

    The arguments are those of `multiprocessing.Process`, whose `daemon` is ignored, and:

    Args:
        pre_init_func: called in the child before the target and its arguments are unpickled. It must be picklable.
        waits: how long to wait after each signal.

    Both are also attributes, which may be set until `start()`.
    """

    pre_init_func: Callable[[], object] | None = None
    waits: ShutdownWaits = ShutdownWaits()
    _family: Family | None = None
    _parent_pid: int
    _is_worker = False

    def __init__(
        self,
        group: None = None,
        target: Callable[..., object] | None = None,
        name: str | None = None,
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        daemon: bool | None = None,
        pre_init_func: Callable[[], object] | None = None,
        waits: ShutdownWaits | None = None,
    ) -> None:
        _check_options(pre_init_func, waits)
        super().__init__(group, target, name, args, kwargs or {})
        if pre_init_func is not None:
            self.pre_init_func = pre_init_func
        if waits is not None:
            self.waits = waits

    @property
    def daemon(self) -> bool:
        """Always false. Setting it, as `Pool` and `DataLoader` do, only marks the process as their worker."""
        return False

    @daemon.setter
    def daemon(self, value: bool) -> None:
        self._is_worker = value

    @staticmethod
    def _Popen(process_obj: NonDaemonicSpawnProcess) -> Any:  # type: ignore[override]
        from ._executors import watch_executors
        from ._family import Family
        from ._supervisor import supervisor

        watch_executors()
        _check_options(process_obj.pre_init_func, process_obj.waits)
        family = Family(process_obj.name, process_obj.waits or ShutdownWaits())
        with supervisor.starting(family):
            popen = SpawnProcess._Popen(_Launch(process_obj, family.mark))  # type: ignore[arg-type]
            family.set_child(popen.pid, parent_pid=os.getpid())
        process_obj._family = family
        return popen

    def join(self, timeout: float | None = None) -> None:
        """Waits for the process and, if it was terminated or failed, for its descendants.

        A join without a timeout could wait for ever, so in two cases it also ends the process: while the interpreter
        exits, and when the process is a pool's worker that has been terminated. Otherwise it sends no signal.
        """
        if sys.is_finalizing():  # called from a late __del__: the children are gone, and imports no longer work
            return
        from ._escalation import wait_for_descendants
        from ._supervisor import WATCHDOG_DELAY, supervisor

        family = self._family
        if family is not None and timeout is None and _is_exiting():
            if self._parent_pid != os.getpid():
                return  # a fork inherits multiprocessing's list of children, and joins them all at its exit
            super().join(family.waits.sigint)  # the caller may just have asked the child to finish
            if family.child_is_alive():
                # If a closing Pool has terminated this worker, end only terminated children. Another Pool may still be
                # open, and killing one of its workers could leave that Pool's queue locked for ever.
                supervisor.end_children(only_terminated=family.terminated)
            timeout = family.waits.sigkill
        elif family is not None and timeout is None and family.terminated and self._is_worker:
            # Leaving `with Pool()` would otherwise wait for ever on a worker that ignores SIGTERM.
            super().join(family.waits.sigterm)
            if self.exitcode is None:
                self.kill()
        started = time.monotonic()
        super().join(timeout)
        if family is not None and self.exitcode is not None and (self.exitcode != 0 or family.terminated):
            limit = total_wait(family.waits) + WATCHDOG_DELAY
            wait_for_descendants(family, limit if timeout is None else min(limit, started + timeout - time.monotonic()))

    def terminate(self) -> None:
        """Sends SIGTERM to the process. The descendants that it leaves behind are ended once it is gone."""
        family = self._family_to_signal()
        if self.exitcode is None and family.child_is_alive():
            super().terminate()

    def kill(self) -> None:
        """Sends SIGKILL to the process and to all its descendants."""
        family = self._family_to_signal()
        if not sys.is_finalizing():
            from ._escalation import kill_families

            kill_families([family])

    def _family_to_signal(self) -> Family:
        if self.pid is None or self._family is None:
            raise ValueError(f"{self.name} cannot be signalled before start() is called.")
        if self._parent_pid != os.getpid():
            raise RuntimeError(f"Only the process that started {self.name} (pid {self._parent_pid}) may signal it.")
        self._family.terminated = True
        return self._family

    def __getstate__(self) -> dict[str, Any]:
        # _Launch pickles pre_init_func separately. A pipe or queue that the function holds can be pickled only once.
        return {name: value for name, value in vars(self).items() if name != "pre_init_func"}

    def _bootstrap(self, *args: Any, **kwargs: Any) -> Any:
        run = self.run

        def run_until_interrupted() -> None:
            try:
                run()
            except KeyboardInterrupt:  # SIGINT is how a child is normally ended, so print no traceback
                logging.getLogger("torch_test_utils.processes").info("%s was interrupted", self.name, exc_info=True)
                sys.exit(1)

        self.run = run_until_interrupted  # type: ignore[method-assign]  # a subclass may have its own run()
        try:
            return super()._bootstrap(*args, **kwargs)  # type: ignore[misc]
        finally:
            del self.run


class NonDaemonicSpawnContext(SpawnContext):
    """A multiprocessing context whose processes are `NonDaemonicSpawnProcess` objects.

    Use its `Pool()`, or pass it to `DataLoader(multiprocessing_context=...)` or `ProcessPoolExecutor(mp_context=...)`.

    Args:
        process_pre_init_func: the `pre_init_func` of every process.
        waits: the `waits` of every process.
    """

    def __init__(
        self, *, process_pre_init_func: Callable[[], object] | None = None, waits: ShutdownWaits | None = None
    ) -> None:
        _check_options(process_pre_init_func, waits)
        self.process_pre_init_func = process_pre_init_func
        self.waits = waits

    def Process(self, *args: Any, **kwargs: Any) -> NonDaemonicSpawnProcess:  # type: ignore[override]
        """Creates a process with this context's options, unless the arguments give others."""
        options: dict[str, Any] = {"pre_init_func": self.process_pre_init_func, "waits": self.waits}
        return NonDaemonicSpawnProcess(*args, **{**options, **kwargs})


class _Launch:
    """What multiprocessing pickles in place of the process. Unpickling it prepares the child, then gives the process.

    The pre-init function and the process are nested as bytes, so the child reads the whole pipe before it unpickles
    either. If one failed or took long with the pipe half read, the parent would be stuck writing in `start()`.
    """

    def __init__(self, process: NonDaemonicSpawnProcess, mark: int) -> None:
        self._name = process.name  # read by multiprocessing
        self._process = process
        self._mark = mark

    def __reduce__(self) -> tuple[Any, ...]:
        parts = (bytes(ForkingPickler.dumps(part)) for part in (self._process.pre_init_func, self._process))
        return _prepare_child, (self._mark, os.getpid(), *parts)


def _prepare_child(mark: int, parent_pid: int, pickled_pre_init_func: bytes, pickled_process: bytes) -> object:
    from ._family import join_family

    join_family(mark, parent_pid)
    pre_init_func = pickle.loads(pickled_pre_init_func)
    if pre_init_func is not None:
        pre_init_func()
    return pickle.loads(pickled_process)


def _is_exiting() -> bool:
    from multiprocessing.util import is_exiting

    # The main thread counts as finished while it runs the atexit handlers.
    main = threading.main_thread()
    return is_exiting() or (threading.current_thread() is main and not main.is_alive())


def _check_options(pre_init_func: object, waits: object) -> None:
    if pre_init_func is not None and not callable(pre_init_func):
        raise TypeError(f"The pre-init function must be callable, not {pre_init_func!r}. Pass it without calling it.")
    if waits is not None and not isinstance(waits, ShutdownWaits):
        raise TypeError(f"waits must be a ShutdownWaits, such as ShutdownWaits(sigint=1.0), not {waits!r}.")
