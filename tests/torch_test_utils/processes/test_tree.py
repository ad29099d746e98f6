"""Any program can be ended with all that it has started."""

import os
import subprocess
import sys
import time

import pytest

from tests.torch_test_utils.processes.children import DESCENDANTS, PATIENCE, QUICK, STUBBORN_PROGRAM, wait_until
from torch_test_utils.processes._tree import ProcessTree

FOUNDER = "import sys; from tests.torch_test_utils.processes.children import *; founds_a_family(sys.argv[1])"


@pytest.mark.parametrize(("method", "root_exits"), [("kill", False), ("kill", True), ("end", False), ("end", True)])
def test_no_descendant_survives_and_a_bystander_does(stage, pytestconfig, method, root_exits):
    tree = ProcessTree("founder", QUICK)
    root = tree.start([sys.executable, "-c", FOUNDER, stage.folder], cwd=pytestconfig.rootpath, start_new_session=True)
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        stage.meet("child", *DESCENDANTS)
        if root_exits:
            stage.tell("go")
            root.wait(PATIENCE)
        getattr(tree, method)()
        assert stage.survivors() == []
        assert root.returncode is not None
        bystander.communicate(b"\n")
    assert bystander.returncode == 0


def test_a_program_that_does_not_exist_leaves_nothing_to_end():
    tree = ProcessTree("missing")
    with pytest.raises(FileNotFoundError):
        tree.start(["no-such-program"])
    tree.kill()


# Loaded by every Python process of the test, the watchdog included.
MACOS_STAND_IN = """
import psutil

def fail(*args, **kwargs):
    raise {error}

psutil.MACOS = True
psutil.Process.cmdline = psutil.Process.rlimit = psutil.Process.name = fail
psutil.Process.environ = {environ}
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX sessions")
@pytest.mark.parametrize(
    ("error", "environ"),
    [("SystemError('returned a result with an exception set')", "lambda self: {}"), ("OSError(0, 'Error')", "fail")],
)
def test_with_a_psutil_that_fails_and_hides_environments_as_on_macos(stage, monkeypatch, error, environ):
    """One descendant can be found only by its session, and the other only by having been seen under its parent."""
    (stage.folder / "sitecustomize.py").write_text(MACOS_STAND_IN.format(error=error, environ=environ))
    (stage.folder / "stubborn.py").write_text(STUBBORN_PROGRAM)
    (stage.folder / "root.py").write_text(
        "import subprocess, sys, time\n"
        "subprocess.run(['/bin/sh', '-c', '\"$0\" -S stubborn.py orphan &', sys.executable])\n"
        "subprocess.Popen([sys.executable, '-S', 'stubborn.py', 'new-session'], start_new_session=True)\n"
        "time.sleep(600)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(stage.folder), prepend=os.pathsep)
    program = stage.launch(
        """
        from torch_test_utils.processes._tree import ProcessTree

        tree = ProcessTree("root", QUICK)
        root = tree.start([sys.executable, "root.py"], cwd=folder, start_new_session=True)
        wait_for(folder, "seen")
        root.kill()
        wait_for(folder, "exit")
        tree.kill()
        """
    )
    stage.meet("orphan", "new-session")
    watchdog = stage.watchdog_of(program)
    wait_until(lambda: watchdog.num_threads() > 1)  # it has started to watch
    time.sleep(2)  # it looks for descendants twice a second
    stage.tell("seen")
    wait_until(lambda: not stage.survivors())
    assert "Traceback" not in stage.finish(program)
