"""A job installs one torch release on one Python, runs the tests there, and always leaves a results file."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from pathlib import Path

from ..._common.registry import DEFAULT_NAME
from ..._common.releases import NIGHTLY
from ..._core.problems import Kind, Problem
from ..._core.results import Result, Run, unfinished_run, write_run
from ..._core.sources import digest, snapshot, stamps
from .._command import say
from .._envs.environment import Recipe
from .._errors import CommandError, NoResult, one_line
from .._project.cells import RUNNING_PYTHON, Cell
from .._project.settings import TABLE
from .environments import Environment, kept_environment, temporary_environment
from .installation import Installation
from .progress import Notes, Selection
from .repeats import failing_functions, not_yet_repeated, repeated
from .tester import Tester

# Environment variables that commonly change what tests do. If one has changed, earlier results are not reused.
_TEST_VARIABLES = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTHONPATH", "PYTHONWARNINGS", "TORCH", "PYTORCH_", "CUDA_")


@dataclass
class Job:
    cell: Cell
    installation: Installation
    folder: Path
    """Where the results file and the log go."""
    interpreter: str | None = None
    """The path of the Python interpreter, if the user gave a path for ``--python``."""
    pytest_arguments: tuple[str, ...] = ()
    """Arguments for pytest from the command line. They follow those in ``[tool.torch-compat]``."""
    selection: Selection = field(default_factory=Selection)
    device: str | None = None
    timeout: float | None = None
    repeats: int = 0
    """How many more times to run the test functions that fail."""
    keep: Path | None = None
    """The folder given by ``--keep``, in which environments are saved for reuse.

    If None, the environment is temporary.
    """
    verbose: bool = False
    notes: Notes = field(default_factory=Notes, init=False)
    """What our pytest plugin reported during `run` besides the results, such as the modules that were imported."""
    outside_inputs: list[Path] = field(default_factory=list, init=False)
    """The local dependencies and imported files outside the project that `run` used.

    If one changes, the results are out of date.
    """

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
        """A hash of the options and environment variables that affect the results.

        It does not cover the source files.
        """
        project = self.installation.project
        prefixes = (*_TEST_VARIABLES, re.sub(r"\W", "_", project.name or project.root.name).upper() + "_")
        variables = sorted(item for item in os.environ.items() if item[0].startswith(prefixes))
        variables = [item for item in variables if not item[0].startswith("TORCH_TEST_UTILS_")]
        return digest(ascii((self._environment_key, self._arguments(), self.timeout, self.repeats, variables)).encode())

    @cached_property
    def _recipes(self) -> list[Recipe]:
        python = self.interpreter or (sys.executable if self.cell.python == RUNNING_PYTHON else self.cell.python)
        return self.installation.recipes(self.cell.torch, python)

    @cached_property
    def _environment_key(self) -> str:
        day = f" {date.today()}" if self.cell.torch == NIGHTLY else ""  # The nightly build changes every day.
        return self.installation.key(self._recipes[0]) + day

    def run(self, scratch: Path, shared: dict[str, Result] | None = None, suspects: Collection[str] = ()) -> Run:
        """Install torch, run the tests, and write the results file. Temporary files go in ``scratch``.

        ``shared`` is passed to `read_run`. ``suspects`` are test functions that failed in other jobs. With
        ``--repeat-failures``, they are repeated even if they pass in this job.

        Raises:
            NoResult: The environment could not be created. The results file says why.
        """
        # Before each step, write a results file that says that the job stopped during this step. If the job is killed,
        # that file remains, instead of an older one that might report success.
        self._record(Problem("stopped while installing: the job was interrupted or killed", Kind.NOT_INSTALLED))
        self.log.write_bytes(b"")
        before = self.installation.stamps()
        try:
            tester = self._tester(scratch)
        except NoResult as error:
            self._record(Problem(f"did not install: {one_line(error.details or error.reason)}", Kind.NOT_INSTALLED))
            raise
        self._record(Problem("stopped during the tests: the job was interrupted or killed", Kind.INTERRUPTED))
        local = list(self.installation.local_dependencies(tester.environment.venv))
        before |= self._stamps_of(local)
        # Give each job its own pytest cache. Otherwise `--lf` would rerun the tests that failed on another torch
        # version.
        result = tester.run(self.selection, self.folder / ".pytest-caches" / self.name, shared)
        if self.repeats and (functions := not_yet_repeated(result, {*suspects, *failing_functions(result)})):
            result = repeated(tester, result, functions, self.repeats)

        root = self.installation.project.root
        if result.tests:
            after = self.installation.stamps() | self._stamps_of(local)
            result = replace(result, sources=snapshot(root, before, after, root / (result.registry or DEFAULT_NAME)))
        imported = {Path(file) for file in tester.notes.modules.values()} - {root / name for name in before}
        own_folders = (scratch, tester.environment.venv.folder)
        self.outside_inputs = local + sorted(f for f in imported if not any(map(f.is_relative_to, own_folders)))
        self.notes = tester.notes
        write_run(result, self.results)
        return result

    def repeat(self, result: Run, functions: Collection[str], scratch: Path) -> Run:
        """Run the test ``functions`` again, and add their outcomes to ``result``.

        Raise NoResult if installing fails.
        """
        result = repeated(self._tester(scratch), result, functions, self.repeats)
        write_run(result, self.results)
        return result

    def _stamps_of(self, dependencies: list[Path]) -> dict[str, str]:
        """Fingerprint the files of those ``dependencies`` that are folders outside the project, such as
        ``../helper``.
        """
        root = self.installation.project.root
        beside = [path for path in dependencies if path.is_dir() and path.drive == root.drive]
        return {
            Path(os.path.relpath(folder / name, root)).as_posix(): stamp
            for folder in beside
            if not folder.is_relative_to(root)
            for name, stamp in stamps(folder, [root, *self.installation.outputs]).items()
        }

    def _tester(self, scratch: Path) -> Tester:
        started = time.monotonic()
        try:
            environment = self._environment(scratch)
        except (NoResult, CommandError) as error:
            if missing := self.cell.missing_wheel:
                remedy = f'To leave this pair out, set python below [{TABLE}.per-torch."{self.cell.torch}"].'
                raise NoResult("it did not install", f"{missing}. {remedy}") from error
            raise error if isinstance(error, NoResult) else NoResult("it did not install", str(error)) from None
        took = f"installed in {time.monotonic() - started:.0f} s, testing"
        say("  testing in the kept environment" if environment.is_reused else f"  {took}")
        variables = self.installation.settings.env_for(self.cell.torch)
        return Tester(
            self.cell,
            environment,
            scratch,
            self.log,
            self._arguments(),
            variables,
            self.device,
            self.timeout,
            self.verbose,
        )

    def _environment(self, scratch: Path) -> Environment:
        if self.keep is None:
            return temporary_environment(self.installation, self._recipes, self.cell.torch, scratch, self.log)
        folder = self.keep / self.cell.name
        return kept_environment(
            self.installation, self._recipes, self.cell.torch, folder, self._environment_key, self.log
        )

    def _arguments(self) -> list[str]:
        device = [f"--torch-device={self.device}"] if self.device else []
        return [*device, *self.installation.settings.pytest_args_for(self.cell.torch), *self.pytest_arguments]

    def _record(self, problem: Problem) -> None:
        write_run(unfinished_run(self.cell.torch, self.cell.python, problem, device=self.device or "cpu"), self.results)
