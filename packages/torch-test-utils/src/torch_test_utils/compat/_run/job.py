"""One job: a cell's environment, one pytest run in it, and a results file whatever happens."""

from __future__ import annotations

import hashlib
import os
import re
import sys
import time
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from pathlib import Path

from ..._common.releases import NIGHTLY, is_release
from ..._common.text import command_line, printable
from ..._core.results import Result, Run, read_run, unfinished_run, write_run
from .._command import Finished, run, say
from .._envs.environment import Recipe
from .._envs.venv import Venv
from .._errors import CommandError, NoResult, quoted
from .._project.cells import RUNNING_PYTHON, Cell
from .._project.settings import TABLE
from .crashes import can_restart, with_crashes
from .environments import discard, kept_venv, temporary_venv
from .installation import Installation
from .progress import JOB_VARIABLE, Progress, Selection

_MAX_REASON = 600
_USAGE_ERROR, _NO_TESTS_COLLECTED = 4, 5  # exit statuses of pytest
_NOT_STARTED = "stopped before pytest had started: the job was interrupted or killed"
# Variables that commonly change what tests do. A difference in them rules out resuming.
_TEST_VARIABLES = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTHONPATH", "PYTHONWARNINGS", "TORCH", "PYTORCH_", "CUDA_")


@dataclass
class Job:
    cell: Cell
    installation: Installation
    folder: Path
    """Where the results file and the log go."""
    interpreter: str | None = None
    """The path of the cell's Python, if the user gave one."""
    pytest_arguments: tuple[str, ...] = ()
    """From the command line. They follow those of the table."""
    selection: Selection = field(default_factory=Selection)
    device: str | None = None
    timeout: float | None = None
    keep: Path | None = None
    """The folder of kept environments, or None for a temporary one."""
    verbose: bool = False

    @property
    def name(self) -> str:
        return self.cell.job_name(self.device, self.selection.shard)

    @property
    def results(self) -> Path:
        return self.folder / f"{self.name}.json"

    @property
    def log(self) -> Path:
        return self.folder / f"{self.name}.log"

    @cached_property
    def key(self) -> str:
        """A digest of everything but the project's files that the outcome depends on."""
        project = (
            self.installation.project.pyproject.get("project", {}).get("name") or self.installation.project.root.name
        )
        prefixes = (*_TEST_VARIABLES, re.sub(r"\W", "_", str(project)).upper() + "_")
        variables = sorted(item for item in os.environ.items() if item[0].startswith(prefixes))
        variables = [item for item in variables if not item[0].startswith("TORCH_TEST_UTILS_")]
        parts = (self._environment_key, self._arguments(), self.timeout, variables)
        return hashlib.sha256(ascii(parts).encode()).hexdigest()

    @cached_property
    def _recipes(self) -> list[Recipe]:
        python = self.interpreter or (sys.executable if self.cell.python == RUNNING_PYTHON else self.cell.python)
        return self.installation.recipes(self.cell.torch, python)

    @cached_property
    def _environment_key(self) -> str:
        day = f" {date.today()}" if self.cell.torch == NIGHTLY else ""  # tomorrow's nightly is another build
        return self.installation.key(self._recipes[0]) + day

    def run(self, scratch: Path, shared: dict[str, Result] | None = None) -> Run:
        """Install and test, with ``scratch`` for temporary files. ``shared`` is as for `read_run`.

        Raises:
            NoResult: the environment could not be made. The results file says why.
        """
        # Each step first records that it did not finish, so that no earlier file can pass for this job's result.
        self._record("stopped while installing: the job was interrupted or killed")
        self.log.write_bytes(b"")
        try:
            venv = self._environment(scratch)
        except (NoResult, CommandError) as error:
            reason = str(error).removeprefix("the install failed:")
            if missing := self.cell.missing_wheel:
                reason = f'{missing}. To leave this pair out, set python below [{TABLE}.per-torch."{self.cell.torch}"].'
            self._record(f"did not install: {_one_line(reason)}")
            raise NoResult(f"did not install:{quoted(reason) if missing else _indented(reason)}") from error
        selection = self.selection
        while True:
            self._record(_NOT_STARTED)
            finished, running = self._test(venv, scratch, selection)
            if not can_restart(finished, running, selection):
                break
            say(f"  pytest died in {printable(running[0])}: starting again, with that test in a process of its own")
            selection = selection.after_crash(running[0])
        result = self._conclude(venv, finished, running, shared)
        if selection.isolated:
            result = with_crashes(result, selection)
            write_run(result, self.results)
        return result

    def _environment(self, scratch: Path) -> Venv:
        started, torch = time.monotonic(), self.cell.torch
        if self.keep is None:
            venv, reused = temporary_venv(self._recipes, torch, scratch, self.log), False
        else:
            venv, reused = kept_venv(self._recipes, torch, self.keep / self.cell.name, self._environment_key, self.log)
        say(
            "  testing in the kept environment"
            if reused
            else f"  installed in {time.monotonic() - started:.0f} s, testing"
        )
        return venv

    def _arguments(self) -> list[str]:
        device = [f"--torch-device={self.device}"] if self.device else []
        return [*device, *self.installation.settings.pytest_args_for(self.cell.torch), *self.pytest_arguments]

    def _test(self, venv: Venv, scratch: Path, selection: Selection) -> tuple[Finished, list[str]]:
        """Run pytest. Also return the tests that were running when it ended."""
        variables = venv.variables | {JOB_VARIABLE: str(scratch)}
        source = self.installation.project.root / "src"
        if len(self._recipes) > 1 or not self.installation.installs_project:  # the project may not be installed
            paths = [variables.get("PYTHONPATH"), source.is_dir() and str(source)]
            variables["PYTHONPATH"] = os.pathsep.join(path for path in paths if path)
        command = [str(venv.python), "-m", "pytest", "-p", f"{__package__}.plugin", "--continue-on-collection-errors"]
        command += ["-p", "torch_test_utils._plugin"] * bool(variables.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD"))
        # --maxfail=0 undoes an -x in the project's addopts, which would leave most of a column empty.
        command += [f"--basetemp={scratch / 'pytest'}", "--color=no", "--maxfail=0", *self._arguments()]
        command.insert(command.index("--") if "--" in command else len(command), f"--torch-results={self.results}")
        selection.save(scratch)
        progress = Progress(scratch, self.log if self.verbose else None)
        with self.log.open("a", encoding="utf-8", errors="backslashreplace") as log:
            log.write(f"$ {command_line(*command)}\n")
        try:
            finished = run(command, variables, self.timeout, log=self.log, watch=progress.update)
        finally:
            progress.finish()
        return finished, progress.running

    def _conclude(self, venv: Venv, finished: Finished, running: list[str], shared: dict[str, Result] | None) -> Run:
        """Read the results, and add what only an observer outside pytest can know."""
        try:
            result = read_run(self.results, shared)
        except (OSError, ValueError) as error:
            result = self._record(f"the results file that pytest wrote cannot be read: {error}")
        problems = list(result.problems)
        during = f" during {', '.join(running)}" if running else ""
        if finished.status is None:
            problems.append(f"pytest was stopped after {self.timeout:g} s{during}")
        elif finished.crash or (running and not result.tests):
            how = f"crashed with {finished.crash.name}" if finished.crash else f"exited with status {finished.status}"
            problems.append(f"pytest {how}{during}")
        elif not result.tests and finished.status not in (0, _NO_TESTS_COLLECTED):
            problems = [f"pytest could not start: {_one_line(_last_error(finished.output))}"]
        elif finished.status == _USAGE_ERROR:  # such as a mistake in a gate, which shows once the tests are collected
            problems = [f"pytest refused to run the tests: {_one_line(_last_error(finished.output))}"]
        elif finished.status != 0 and result.clean:
            problems.append(f"pytest ended with exit status {finished.status}")
        elif _NOT_STARTED in problems:
            problems = ["pytest ran without the torch-test-utils plugin, or ran no test session"]
        if _NOT_STARTED not in result.problems and not (
            result.torch and is_release(result.torch.version, self.cell.torch)
        ):
            discard(venv)
            found = f"torch {result.torch.version}" if result.torch else "no torch"
            result = self._record(f"asked for torch {self.cell.torch}, but pytest found {found}; check PYTHONPATH")
        elif problems != result.problems:
            result = replace(result, problems=[problem for problem in problems if problem != _NOT_STARTED])
            write_run(result, self.results)
        if not result.tests and not result.clean and not self.verbose:
            say(f"  the end of pytest's output:{quoted(finished.output, 15)}")
        return result

    def _record(self, problem: str) -> Run:
        result = unfinished_run(self.cell.torch, self.cell.python, problem, device=self.device or "cpu")
        write_run(result, self.results)
        return result


def _last_error(output: str) -> str:
    """Find the lines in which pytest says why it gave up: an import error in a conftest file, or a usage error."""
    lines = re.findall(r"^(?:E +|ERROR: (?!usage:)|.*(?:pytest|__main__\.py): error: )(.+)", output, re.MULTILINE)
    return lines[-1] if lines else output.strip().rpartition("\n")[2]


def _indented(reason: str) -> str:
    return reason if reason.startswith("\n") else f" {reason}"


def _one_line(text: str) -> str:
    """Join an installer's report into one line without its tree drawing, and shorten it in the middle."""
    line = " ".join(re.sub(r"[\u00d7\u2500-\u25ff]", " ", text).split())
    half = _MAX_REASON // 2
    return line if len(line) <= _MAX_REASON else f"{line[:half]} ... {line[-half:]}"
