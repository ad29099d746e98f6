"""A test or a build that never ends by itself, for the tests that interrupt a command."""

import time

import psutil

SLEEPER = """
    import os, pathlib, subprocess, sys, time
    def sleep(*arguments):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"], start_new_session=True)
        pathlib.Path({ready!r} + ".new").write_text(f"{{os.getpid()}} {{child.pid}}")
        os.rename({ready!r} + ".new", {ready!r})
        time.sleep(300)
    test_it = get_requires_for_build_editable = sleep
    """
"""The source of a test module or build backend that starts a child process in a new session and then sleeps.

It writes its own process id and the child's to the file ``ready``.
"""


def wait_for_sleepers(ready, command):
    while not ready.exists():
        assert command.poll() is None, command.stderr.read()
        time.sleep(0.05)
    return [psutil.Process(int(pid)) for pid in ready.read_text().split()]


def are_gone(sleepers, timeout=5):
    return all(sleeper.status() == psutil.STATUS_ZOMBIE for sleeper in psutil.wait_procs(sleepers, timeout)[1])
