"""The process and the context, as stand-ins for multiprocessing's own."""

import functools
import math
import multiprocessing
import operator
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.torch_test_utils.processes import children
from torch_test_utils import NonDaemonicSpawnContext, NonDaemonicSpawnProcess, ShutdownWaits


def test_a_process_is_never_a_daemon():
    process = NonDaemonicSpawnProcess(daemon=True)
    assert process.daemon is False
    process.daemon = True
    assert process.daemon is False


def test_a_normal_join_sends_nothing(stage):
    child = children.start(children.finishes_when_told, stage.folder, "child", waits=ShutdownWaits(sigint=0, sigterm=0))
    stage.meet("child")
    child.join(0.1)
    assert child.is_alive()
    stage.tell("go")
    child.join()
    assert (child.exitcode, stage.history("child")) == (0, [])
    child.close()


def test_pool_workers_may_have_children():
    with NonDaemonicSpawnContext().Pool(1) as pool:
        assert pool.map(children.square_in_a_grandchild, [3]) == [9]


def test_leaving_a_pool_ends_a_worker_that_ignores_sigterm(stage):
    program = stage.launch(
        """
        from torch_test_utils import NonDaemonicSpawnContext

        with NonDaemonicSpawnContext(waits=QUICK).Pool(1) as pool:
            pool.apply_async(stubborn, (folder, "worker"))
            wait_for(folder, "exit")
        """
    )
    stage.finish(program, "worker")
    assert stage.survivors() == []


def test_an_executor_takes_the_context_and_its_pre_init_function():
    context = NonDaemonicSpawnContext(process_pre_init_func=children.prepare)
    with ProcessPoolExecutor(1, mp_context=context) as executor:
        assert executor.submit(operator.truth, children.PreparedWhenUnpickled()).result()


def test_the_pre_init_function_runs_before_the_target_is_unpickled():
    ours, theirs = multiprocessing.Pipe()
    process = NonDaemonicSpawnProcess(target=children.send, args=(theirs, children.PreparedWhenUnpickled()))
    process.pre_init_func = children.prepare
    process.start()
    process.join()
    assert ours.poll() and ours.recv() == str(process.pid)


def test_the_pre_init_function_may_hold_a_lock_and_the_target_its_own_process():
    context = NonDaemonicSpawnContext()
    ready = context.Event()
    process = context.Process(target=id, kwargs=None, pre_init_func=functools.partial(ready.set))
    process._args = (process,)
    process.start()
    process.join()
    assert (ready.is_set(), process.exitcode) == (True, 0)


def test_a_failing_pre_init_function_does_not_block_the_start_of_a_large_target(capfd):
    process = NonDaemonicSpawnProcess(target=len, args=(bytes(2**21),), pre_init_func=children.refuse)
    process.start()
    process.join()
    assert process.exitcode == 1
    assert "LookupError: no such setting" in capfd.readouterr().err


def test_an_unpicklable_target_fails_in_the_parent():
    process = NonDaemonicSpawnProcess(target=lambda: None)
    with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
        process.start()
    assert not process.is_alive()
    with pytest.raises(ValueError, match=r"before start\(\)"):
        process.terminate()


@pytest.mark.parametrize("wait", [-1, math.nan, math.inf, "2", None, True])
def test_a_bad_wait_is_refused(wait):
    with pytest.raises(ValueError, match="The sigterm wait must be a finite number of seconds"):
        ShutdownWaits(sigterm=wait)


def test_bad_options_are_refused():
    with pytest.raises(TypeError, match="must be a ShutdownWaits"):
        NonDaemonicSpawnContext(waits=1.0)
    with pytest.raises(TypeError, match="must be callable"):
        NonDaemonicSpawnProcess(pre_init_func="setup")
