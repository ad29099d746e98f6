"""Defines `NonDaemonicSpawnProcess` and its multiprocessing context.

psutil is imported only when the first child starts, so that importing this package stays fast.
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
    """A spawned process that exits with its parent, like a daemonic process, but that may have children of its own.

    When the parent exits, the process gets SIGINT three times, then SIGTERM, then SIGKILL, until it is gone. If the
    parent or the process dies abruptly, a watchdog process sends the same signals to whatever is left.

    It takes the arguments of `multiprocessing.Process` (`daemon` is ignored), and two more:

    Args:
        pre_init_func: A picklable function that is called in the child before the target and its arguments are
            unpickled.
        waits: How long to wait after each signal.

    Both are also attributes, which may be set until `start()` is called.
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
        """Always False.

        `Pool` and `DataLoader` set it to True, which only tells us that this process is their worker.
        """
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
        """Wait for the process to exit. If it failed or was terminated, wait for its descendants too.

        Normally this sends no signal. But a join without ``timeout`` could block forever, so it also terminates the
        process in two cases: while the interpreter is exiting, and when the process is a pool worker on which
        `terminate` was called.
        """
        # A __del__ method has called us late in shutdown. The children are gone by now, and imports no longer work.
        if sys.is_finalizing():
            return
        from ._escalation import wait_for_descendants
        from ._supervisor import WATCHDOG_DELAY, supervisor

        family = self._family
        if family is not None and timeout is None and _is_exiting():
            if self._parent_pid != os.getpid():
                # We are in a forked process, which inherited multiprocessing's list of children and joins them at exit.
                # They are not ours to wait for.
                return
            # Wait briefly before sending signals, since the caller may just have told the child to finish.
            super().join(family.waits.sigint)
            if family.child_is_alive():
                # If a closing Pool has terminated this worker, stop only the children that were terminated. Another
                # Pool may still be open, and killing one of its workers could leave that Pool's queue locked forever.
                supervisor.end_children(only_terminated=family.terminated)
            timeout = family.waits.sigkill
        elif family is not None and timeout is None and family.terminated and self._is_worker:
            # Kill a worker that ignores SIGTERM. Otherwise the end of a `with Pool()` block would wait for it forever.
            super().join(family.waits.sigterm)
            if self.exitcode is None:
                self.kill()
        started = time.monotonic()
        super().join(timeout)
        if family is not None and self.exitcode is not None and (self.exitcode != 0 or family.terminated):
            limit = total_wait(family.waits) + WATCHDOG_DELAY
            wait_for_descendants(family, limit if timeout is None else min(limit, started + timeout - time.monotonic()))

    def terminate(self) -> None:
        """Send SIGTERM to the process. Once it has exited, any descendants that it left behind are terminated too."""
        family = self._family_to_signal()
        if self.exitcode is None and family.child_is_alive():
            super().terminate()

    def kill(self) -> None:
        """Send SIGKILL to the process and to all its descendants."""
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
        # Leave out pre_init_func, which _Launch pickles separately. If the function holds a pipe or queue, that object
        # can be pickled only once.
        return {name: value for name, value in vars(self).items() if name != "pre_init_func"}

    def _bootstrap(self, *args: Any, **kwargs: Any) -> Any:
        run = self.run

        def run_until_interrupted() -> None:
            try:
                run()
            except KeyboardInterrupt:  # SIGINT is the normal way to stop this process, so print no traceback.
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
        """Create a process with this context's options. Keyword arguments override them."""
        options: dict[str, Any] = {"pre_init_func": self.process_pre_init_func, "waits": self.waits}
        return NonDaemonicSpawnProcess(*args, **{**options, **kwargs})


class _Launch:
    """The object that multiprocessing pickles instead of the process. Unpickling it sets up the child first.

    The pre-init function and the process are pickled into bytes inside this pickle, so the child reads the whole pipe
    before it unpickles either. Otherwise, if unpickling failed or was slow with the pipe half read, the parent would
    block in `start()` while writing the rest.
    """

    def __init__(self, process: NonDaemonicSpawnProcess, mark: int) -> None:
        self._name = process.name  # multiprocessing reads this attribute.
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

    # While atexit handlers run, the main thread's is_alive() already returns False.
    main = threading.main_thread()
    return is_exiting() or (threading.current_thread() is main and not main.is_alive())


def _check_options(pre_init_func: object, waits: object) -> None:
    if pre_init_func is not None and not callable(pre_init_func):
        raise TypeError(f"The pre-init function must be callable, not {pre_init_func!r}. Pass it without calling it.")
    if waits is not None and not isinstance(waits, ShutdownWaits):
        raise TypeError(f"waits must be a ShutdownWaits, such as ShutdownWaits(sigint=1.0), not {waits!r}.")
