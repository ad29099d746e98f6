"""No descendant outlives a terminated parent, whichever way the parent went."""

import os
import signal
import subprocess
import sys

import pytest

from tests.torch_test_utils.processes import children
from tests.torch_test_utils.processes.children import DESCENDANTS, PATIENCE, start, wait_until

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

PROGRAM = """
start(founds_a_family, folder)
wait_for(folder, "exit")
"""


@pytest.mark.parametrize(
    "end",
    [
        pytest.param(lambda program: program.kill(), id="killed"),
        pytest.param(lambda program: os.killpg(program.pid, signal.SIGKILL), id="whole job killed", marks=posix),
    ],
)
def test_the_main_program_dies(stage, end):
    program = stage.launch(PROGRAM, start_new_session=True)
    stage.meet("child", *DESCENDANTS)
    end(program)
    wait_until(lambda: not stage.survivors())


def test_the_main_program_exits(stage):
    stage.finish(stage.launch(PROGRAM), "child", *DESCENDANTS)


@posix
def test_orphans_get_the_chance_to_clean_up(stage):
    program = stage.launch('start(nested, folder, 1, waits=ENDLESS); wait_for(folder, "exit")')
    stage.meet("level0", "level1")
    program.terminate()
    assert program.communicate(timeout=PATIENCE) == ("", "")
    assert (stage.history("level0"), stage.history("level1")) == (["cleaned-up"], ["cleaned-up"])


@pytest.mark.parametrize("method", ["terminate", "kill"])
def test_join_returns_when_a_terminated_child_and_its_descendants_are_gone(stage, method):
    bystander = subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE)
    sibling = start(children.finishes_when_told, stage.folder, "sibling")
    child = start(children.founds_a_family, stage.folder)
    stage.meet("child", "sibling", *DESCENDANTS)
    getattr(child, method)()
    child.join()
    assert stage.survivors() == ["sibling"]

    stage.tell("go")
    sibling.join()
    bystander.communicate(b"\n")
    assert (sibling.exitcode, stage.history("sibling"), bystander.returncode) == (0, [], 0)


def test_a_child_exits_abruptly_while_nobody_waits_for_it(stage):
    child = start(children.founds_a_family, stage.folder)
    stage.meet("child", *DESCENDANTS)
    stage.tell("go")
    wait_until(lambda: not stage.survivors())
    child.join()


def test_the_parent_dies_while_the_child_is_starting(stage):
    program = stage.launch('note(folder, "pid", start(stubborn, folder, "child").pid); os._exit(0)')
    program.communicate(timeout=PATIENCE)  # the child holds the pipes for as long as it lives
    assert program.returncode == 0
    assert children.notes(stage.folder, "pid")
