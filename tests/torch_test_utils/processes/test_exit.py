"""What happens to the children when a program comes to its end."""

import os
import re
import signal
import sys

import pytest

from tests.torch_test_utils.processes.children import PATIENCE, wait_until

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def signals_logged(stderr):
    return re.findall(r"^INFO:.*Sending (SIGINT)|^WARNING:.*Sending (SIGTERM|SIGKILL)", stderr, re.MULTILINE)


@posix
def test_stubborn_children_get_each_signal_together(stage):
    program = stage.launch(
        """
        import logging
        logging.basicConfig(level=logging.INFO)
        for name in "abc":
            start(stubborn, folder, name, waits=ShutdownWaits(sigint=0.3, sigterm=0.3))
        wait_for(folder, "exit")
        """
    )
    stderr = stage.finish(program, *"abc")
    assert ["".join(match) for match in signals_logged(stderr)] == ["SIGINT"] * 9 + ["SIGTERM"] * 3 + ["SIGKILL"] * 3
    for name in "abc":  # signals merge if the machine is too busy to run the child in between
        assert re.fullmatch("(SIGINT){1,3}(SIGTERM)?", "".join(stage.history(name)))


@posix
def test_nested_children_clean_up_after_one_sigint_each_and_say_nothing(stage):
    """The parent ignores and blocks SIGINT, as a background job may, and no wait is sat through."""
    program = stage.launch(
        """
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        start(nested, folder, 2, waits=ENDLESS)
        wait_for(folder, "exit")
        """
    )
    levels = ["level0", "level1", "level2"]
    assert stage.finish(program, *levels) == ""
    assert [stage.history(level) for level in levels] == [["cleaned-up"]] * 3


def test_a_child_whose_target_returns_ends_its_own_stubborn_child(stage):
    program = stage.launch(
        """
        child = start(returns_before_its_child, folder, "grandchild")
        child.join()
        import psutil
        assert not psutil.pid_exists(int(notes(folder, "grandchild")[0]))
        sys.exit(child.exitcode)
        """
    )
    assert "Sending SIGKILL" in stage.finish(program)


def test_a_join_in_an_atexit_handler_or_a_late_destructor_does_not_hang(stage):
    program = stage.launch(
        """
        import atexit
        child = start(stubborn, folder, "child")
        atexit.register(child.join)

        class Owner:
            def __del__(self, child=child):  # runs while the modules are being cleared
                child.terminate(), child.kill(), child.join()

        owner = Owner()
        wait_for(folder, "exit")
        """
    )
    assert stage.finish(program, "child").splitlines()[-1].startswith("Sending SIGKILL")


def test_an_atexit_handler_may_end_a_child_its_own_way(stage):
    program = stage.launch(
        """
        import atexit
        atexit.register(start(finishes_when_told, folder, "child", waits=ENDLESS).join)
        atexit.register(note, folder, "go", "now")
        wait_for(folder, "exit")
        """
    )
    assert stage.finish(program, "child") == ""
    assert stage.history("child") == []


def test_open_pools_with_stubborn_workers_do_not_hold_up_the_exit(stage):
    program = stage.launch(
        """
        from torch_test_utils import NonDaemonicSpawnContext
        context = NonDaemonicSpawnContext(waits=QUICK)
        pools = [context.Pool(1, record_signals, (folder, name)) for name in "ab"]
        import warnings
        warnings.simplefilter("ignore", ResourceWarning)  # for the pools
        wait_for(folder, "exit")
        """
    )
    assert "Traceback" not in stage.finish(program, *"ab")
    assert [line for name in "ab" for line in stage.history(name) if line.isdigit()] == []  # no worker was replaced


@pytest.mark.parametrize("task", ["sleeper", "stubborn"])
def test_an_executor_with_a_hung_task_does_not_hold_up_the_exit(stage, task):
    program = stage.launch(
        f"""
        from concurrent.futures import ProcessPoolExecutor
        from torch_test_utils import NonDaemonicSpawnContext

        waits = ShutdownWaits(sigint=0.05, sigterm=0.05, sigkill=0.1)
        executor = ProcessPoolExecutor(1, mp_context=NonDaemonicSpawnContext(waits=waits))
        executor.submit({task}, folder, "worker")
        for _ in range(5):
            executor.submit(time.sleep, 600)
        wait_for(folder, "exit")
        """
    )
    stderr = stage.finish(program, "worker")
    assert "call the executor's shutdown()" in stderr


def test_an_executor_whose_tasks_keep_finishing_gets_to_finish_them_all(stage):
    """Together the tasks take longer than the 2 s that the exit waits for any one of them."""
    program = stage.launch(
        """
        from concurrent.futures import ProcessPoolExecutor
        from torch_test_utils import NonDaemonicSpawnContext

        waits = ShutdownWaits(sigint=0, sigterm=0, sigkill=2)
        executor = ProcessPoolExecutor(1, mp_context=NonDaemonicSpawnContext(waits=waits))
        executor.submit(square, 1).result()
        for _ in range(15):
            executor.submit(time.sleep, 0.2)
        executor.submit(note, folder, "last", "done")
        """
    )
    assert stage.finish(program) == ""
    assert (stage.folder / "last").read_text() == "done\n"


@posix
def test_ctrl_c_during_the_waits_goes_straight_to_sigkill(stage):
    program = stage.launch(
        """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        start(stubborn, folder, "child", waits=ENDLESS)
        wait_for(folder, "exit")
        """
    )
    stage.meet("child")
    stage.tell("exit")
    wait_until(lambda: stage.history("child"))
    program.send_signal(signal.SIGINT)
    assert "Traceback" not in stage.finish(program)
    assert stage.history("child") == ["SIGINT"]


@posix
def test_a_fork_leaves_the_children_alone(stage):
    program = stage.launch(
        """
        child = start(finishes_when_told, folder, "child")
        wait_for(folder, "child")
        if (pid := os.fork()) == 0:
            for method in (child.terminate, child.kill):
                try:
                    method()
                except RuntimeError as error:
                    assert "Only the process that started" in str(error)
            sys.exit(0)  # runs the exit handlers that it has inherited
        assert os.waitpid(pid, 0)[1] == 0
        note(folder, "go", "now")
        child.join()
        sys.exit(child.exitcode)
        """
    )
    assert stage.finish(program) == ""
    assert stage.history("child") == []


@posix
def test_a_pid_that_was_reaped_elsewhere_is_never_signalled(stage):
    program = stage.launch(
        """
        child = start(square, 2)
        os.waitpid(child.pid, 0)

        def audit(event, arguments):
            if event == "os.kill" and arguments[1] != 0:
                note(folder, "signalled", arguments[0])

        sys.addaudithook(audit)
        child.terminate()
        child.kill()
        os.kill(os.getpid(), signal.SIGCONT)  # shows that the hook hears
        """
    )
    assert stage.finish(program) == ""
    assert (stage.folder / "signalled").read_text().split() == [str(program.pid)]


@posix
def test_a_killed_watchdog_is_replaced_at_the_next_start(stage):
    program = stage.launch(
        """
        import psutil
        start(stubborn, folder, "first")
        [watchdog] = [each for each in psutil.Process().children() if "watchdog" in " ".join(each.cmdline()[3:4])]
        watchdog.kill()
        os.waitid(os.P_PID, watchdog.pid, os.WEXITED | os.WNOWAIT) if hasattr(os, "waitid") else watchdog.wait()
        start(stubborn, folder, "second")
        sleeper(folder, "parent")
        """
    )
    stage.meet("first", "second", "parent")
    os.kill(program.pid, signal.SIGKILL)
    program.wait(PATIENCE)
    wait_until(lambda: not stage.survivors())
