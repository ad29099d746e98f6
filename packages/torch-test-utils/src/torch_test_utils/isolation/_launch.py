"""Starts the subprocess for an isolated test, waits for it to exit, and kills it if it times out."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from ..processes._tree import ProcessTree
from . import _neighbours
from ._channel import CHILD_PLUGIN, FOLDER_VARIABLE, Address, Channel, Event, Job
from ._clock import Limit
from ._marker import Limits
from ._pytest_internals import interpreter_flags, new_temporary_folder

_POLL_INTERVAL = 0.02
_STACK_WAIT = 2.0


@dataclass
class ChildRun:
    """The events that an isolated test's subprocess sent, and how the subprocess ended."""

    events: list[Event] = field(default_factory=list)
    phase: str = "start"
    returncode: int = 0
    # The time limit that the subprocess exceeded, or None.
    exceeded: Limit | None = None
    # The sizes of the stdout and stderr files when the subprocess exited or timed out. Later output is not reported.
    offsets: tuple[int, ...] = ()
    duration: float = 0.0


def run_child(item: pytest.Item, limits: Limits, environment: dict[str, str], channel: Channel) -> ChildRun:
    tree = ProcessTree(item.nodeid, limits.waits)
    job = _job(item, limits, tree.mark, channel)
    channel.create(job)
    if not job.captured and (capture := item.config.pluginmanager.get_plugin("capturemanager")):
        # Give the real stdin to the subprocess. pytest keeps it captured even between tests.
        capture.suspend_global_capture(in_=True)
    with ExitStack() as files:
        stdout, stderr = (files.enter_context(path.open("ab")) if job.captured else None for path in channel.streams)
        child = tree.start(
            _command(item.config, channel),
            cwd=item.config.invocation_params.dir,
            env={
                **environment,
                **_neighbours.environment_for_child(item.config, tree.mark),
                FOLDER_VARIABLE: str(channel.folder),
            },
            stdin=subprocess.DEVNULL if job.captured else None,
            stdout=stdout,
            stderr=stderr,
        )
    try:
        return _follow(child, limits, channel)
    except KeyboardInterrupt:
        # The terminal has sent the Ctrl-C to the subprocess too. Wait for it to exit, because another SIGINT from us
        # would interrupt its teardown.
        with suppress(subprocess.TimeoutExpired):
            child.wait(limits.waits.sigint)
        raise
    finally:
        tree.end()


def _job(item: pytest.Item, limits: Limits, mark: int, channel: Channel) -> Job:
    config = item.config
    path = str(item.path)
    # pytest would take the bracket for the start of a parameter id. A relative path may not contain the bracket.
    if "[" in path:
        path = os.path.relpath(path, config.invocation_params.dir)
    debugging = config.getoption("usepdb", False) or config.getoption("trace", False)
    workerinput = getattr(config, "workerinput", None)
    return Job(
        path=path,
        address=Address.of(item),
        timeout=limits.timeout,
        basetemp=str(new_temporary_folder(config, "isolated") or channel.folder / "tmp"),
        # With xdist, capture the output even under -s, because a worker's stdout and stderr do not reach the terminal.
        captured=workerinput is not None or not (debugging or config.getoption("capture", "no") == "no"),
        options=_neighbours.options_for_child(config),
        workerinput=workerinput,
        attempt=getattr(item, "execution_count", None),
        mark=mark,
        parent_pid=os.getpid(),
    )


def _command(config: pytest.Config, channel: Channel) -> list[str]:
    args = [os.fspath(argument) for argument in config.invocation_params.args]
    # Turn off pytest's capturing in the subprocess, since whatever it had captured would be lost in a crash. The output
    # goes straight to our files instead.
    ours = ["-p", CHILD_PLUGIN, *(["--capture=no"] if config.pluginmanager.has_plugin("capture") else [])]
    end = args.index("--") if "--" in args else len(args)
    launch = {
        "args": [*args[:end], *ours, *args[end:]],
        "plugins": [plugin for plugin in config.invocation_params.plugins or () if isinstance(plugin, str)],
        "error_file": str(channel.error),
        "argv": sys.argv,
        "path": [os.fspath(entry) for entry in sys.path],
    }
    launch_file = channel.folder / "launch.json"
    launch_file.write_text(json.dumps(launch), encoding="utf-8")
    return [
        sys.executable,
        *interpreter_flags(),
        "-u",
        str(Path(__file__).with_name("_bootstrap.py")),
        str(launch_file),
    ]


def _follow(child: subprocess.Popen[bytes], limits: Limits, channel: Channel) -> ChildRun:
    run = ChildRun()
    started = time.monotonic()
    limit = None if limits.startup_timeout is None else Limit(limits.startup_timeout)
    deadline = started + (limits.startup_timeout or 0)
    while True:
        # Poll before reading the events. In the other order, we could miss events sent just before the exit.
        returncode = child.poll()
        for event in channel.receive():
            run.events.append(event)
            if event.kind == "phase":
                run.phase = event.data
            elif event.kind == "clock":
                seconds_left, limit = event.data
                deadline = time.monotonic() + (seconds_left or 0)
        if returncode is not None:
            run.returncode = returncode
            break
        if limit is not None and time.monotonic() > deadline:
            run.exceeded = limit
            _wait_for_stack(channel)
            break
        time.sleep(_POLL_INTERVAL)
    run.offsets = channel.offsets()
    run.duration = time.monotonic() - started
    return run


def _wait_for_stack(channel: Channel) -> None:
    """Wait until faulthandler in the subprocess has finished writing its stack dump."""
    deadline = time.monotonic() + _STACK_WAIT
    size = 0
    while time.monotonic() < deadline:
        size, previous = channel.hang_stack.stat().st_size, size
        if size and size == previous:
            return
        time.sleep(_POLL_INTERVAL)
