"""Functions for the tests' child processes. This module imports neither torch nor pytest, so a child starts quickly.

Each process writes a file, named after the process, in a shared folder. The first line is its pid, and the following
lines are the signals that it received.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from torch_test_utils import NonDaemonicSpawnProcess, ShutdownWaits

QUICK = ShutdownWaits(sigint=0.05, sigterm=0.05)
# These waits are so long that a test times out if the shutdown waits for one of them in full.
ENDLESS = ShutdownWaits(sigint=600, sigterm=600)
PATIENCE = 120

STUBBORN_PROGRAM = """
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
with open(sys.argv[1], "w") as file:
    print(os.getpid(), file=file)
time.sleep(600)
"""


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def note(folder, name, line):
    with open(Path(folder, name), "a") as file:
        file.write(f"{line}\n")


def notes(folder, name):
    path = Path(folder, name)
    return path.read_text().split() if path.exists() else []


def wait_for(folder, *names):
    wait_until(lambda: all(notes(folder, name) for name in names))


def start(target, *args, waits=QUICK):
    process = NonDaemonicSpawnProcess(target=target, args=args, waits=waits)
    process.start()
    return process


def sleeper(folder, name):
    try:
        note(folder, name, os.getpid())
        time.sleep(600)
    finally:
        note(folder, name, "cleaned-up")


def record_signals(folder, name):
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: note(folder, name, signal.Signals(number).name))
    note(folder, name, os.getpid())


def stubborn(folder, name):
    record_signals(folder, name)
    time.sleep(600)


def finishes_when_told(folder, name):
    record_signals(folder, name)
    wait_for(folder, "go")


def holds_the_gil(folder, name):
    record_signals(folder, name)
    while True:
        ctypes.PyDLL(None).sleep(600)


def returns_before_its_child(folder, name):
    start(stubborn, folder, name)
    wait_for(folder, name)


def nested(folder, depth):
    if depth:
        start(nested, folder, depth - 1, waits=ENDLESS)
    sleeper(folder, f"level{depth}")


# One name for each way that we know to start a descendant process. `founds_a_family` starts one of each.
DESCENDANTS = ["spawned", "program"]
if sys.platform != "win32":
    DESCENDANTS += ["new-session"]
if sys.platform == "linux":
    DESCENDANTS += ["daemon-with-own-environment", "fork"]


def founds_a_family(folder):
    def command(name):
        return [sys.executable, "-S", "-c", STUBBORN_PROGRAM, Path(folder, name)]

    if "fork" in DESCENDANTS and os.fork() == 0:
        stubborn(folder, "fork")
    start(stubborn if sys.platform == "win32" else holds_the_gil, folder, "spawned")
    programs = [subprocess.Popen(command("program"))]
    if "new-session" in DESCENDANTS:
        programs.append(subprocess.Popen(command("new-session"), start_new_session=True))
    if "daemon-with-own-environment" in DESCENDANTS:  # its parent shell exits at once
        environment = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        daemon = ["/bin/sh", "-c", '"$@" &', "sh", *command("daemon-with-own-environment")]
        subprocess.run(daemon, env=environment, start_new_session=True, check=True)
    wait_for(folder, *DESCENDANTS)
    note(folder, "child", os.getpid())
    wait_for(folder, "go")
    os._exit(0)


def square(number):
    return number * number


def square_in_a_grandchild(number):
    from torch_test_utils import NonDaemonicSpawnContext

    with NonDaemonicSpawnContext().Pool(1) as pool:
        return pool.apply(square, (number,))


def prepare():
    os.environ["PREPARED"] = str(os.getpid())


def refuse():
    raise LookupError("no such setting")


class PreparedWhenUnpickled:
    """Unpickles as the pid that `prepare` has recorded by then."""

    def __reduce__(self):
        return os.getenv, ("PREPARED",)


def send(connection, value):
    connection.send(value)
