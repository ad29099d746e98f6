"""Starts the child of an isolated test, follows it to its end, and ends it if it hangs."""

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
from ._channel import CHILD_PLUGIN, FOLDER_VARIABLE, Address, Channel, Event, Job
from ._marker import Limits
from ._pytest_internals import interpreter_flags, new_temporary_folder

_POLL_INTERVAL = 0.02
_STACK_WAIT = 2.0


@dataclass
class ChildRun:
    """What the child said, up to its death or its deadline."""

    events: list[Event] = field(default_factory=list)
    phase: str = "start"
    returncode: int = 0
    # The timeout that it ran past.
    exceeded: float | None = None
    # The size of its output at the deadline, before signals could add to it.
    offsets: tuple[int, ...] = ()
    duration: float = 0.0


def run_child(item: pytest.Item, limits: Limits, environment: dict[str, str], channel: Channel) -> ChildRun:
    tree = ProcessTree(item.nodeid, limits.waits)
    job = _job(item, limits, tree.mark, channel)
    channel.create(job)
    if not job.captured and (capture := item.config.pluginmanager.get_plugin("capturemanager")):
        capture.suspend_global_capture(in_=True)  # between tests pytest gives back the output, but not the input
    with ExitStack() as files:
        stdout, stderr = (files.enter_context(path.open("ab")) if job.captured else None for path in channel.streams)
        child = tree.start(
            _command(item.config, channel),
            cwd=item.config.invocation_params.dir,
            env=_environment(item.config, environment, tree.mark, channel),
            stdin=subprocess.DEVNULL if job.captured else None,
            stdout=stdout,
            stderr=stderr,
        )
    try:
        return _follow(child, limits, channel)
    except KeyboardInterrupt:
        # Ctrl-C has reached the child too, and a second one would break into the teardown of its fixtures.
        with suppress(subprocess.TimeoutExpired):
            child.wait(limits.waits.sigint)
        raise
    finally:
        tree.end()


def _job(item: pytest.Item, limits: Limits, mark: int, channel: Channel) -> Job:
    config = item.config
    path = str(item.path)
    if "[" in path:  # which pytest would take for the start of a parameter id
        path = os.path.relpath(path, config.invocation_params.dir)
    debugging = config.getoption("usepdb", False) or config.getoption("trace", False)
    workerinput = getattr(config, "workerinput", None)
    return Job(
        path=path,
        address=Address.of(item),
        timeout=limits.timeout,
        basetemp=str(new_temporary_folder(config, "isolated") or channel.folder / "tmp"),
        # The streams of an xdist worker lead nowhere, even with -s.
        captured=workerinput is not None or not (debugging or config.getoption("capture", "no") == "no"),
        workerinput=workerinput,
        mark=mark,
        parent_pid=os.getpid(),
    )


def _command(config: pytest.Config, channel: Channel) -> list[str]:
    args = [os.fspath(argument) for argument in config.invocation_params.args]
    # pytest's own capture would be lost in a crash.
    ours = ["-p", CHILD_PLUGIN, *(["--capture=no"] if config.pluginmanager.has_plugin("capture") else [])]
    end = args.index("--") if "--" in args else len(args)
    launch = {
        "args": [*args[:end], *ours, *args[end:]],
        "plugins": [plugin for plugin in config.invocation_params.plugins or () if isinstance(plugin, str)],
        "child_plugin": CHILD_PLUGIN,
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


def _environment(config: pytest.Config, base: dict[str, str], mark: int, channel: Channel) -> dict[str, str]:
    environment = {**base, FOLDER_VARIABLE: str(channel.folder)}
    if config.getoption("cov_source", None):
        # pytest-cov erases its data file at the start, and at the end merges all whose names begin like it.
        data_file = os.path.join(config.invocation_params.dir, base.get("COVERAGE_FILE", ".coverage"))
        environment["COVERAGE_FILE"] = f"{data_file}.isolated-{mark}"
    return environment


def _follow(child: subprocess.Popen[bytes], limits: Limits, channel: Channel) -> ChildRun:
    run = ChildRun()
    started = clock = time.monotonic()
    timeout = limits.startup_timeout
    debugging = False
    while True:
        returncode = child.poll()  # before reading, so that the last words of a dead child are heard
        for event in channel.receive():
            run.events.append(event)
            debugging = debugging or event.kind == "debugger"
            if event.kind == "phase":
                run.phase, restart_clock = event.data
                if restart_clock:
                    clock, timeout = time.monotonic(), limits.timeout
        if returncode is not None:
            run.returncode = returncode
            break
        if timeout is not None and not debugging and time.monotonic() > clock + timeout:
            run.exceeded = timeout
            _wait_for_stack(channel)
            break
        time.sleep(_POLL_INTERVAL)
    run.offsets = channel.offsets()
    run.duration = time.monotonic() - started
    return run


def _wait_for_stack(channel: Channel) -> None:
    deadline = time.monotonic() + _STACK_WAIT
    size = 0
    while time.monotonic() < deadline:
        size, previous = channel.hang_stack.stat().st_size, size
        if size and size == previous:
            return
        time.sleep(_POLL_INTERVAL)
