"""Runs pytest in an environment, and checks that it tested the intended torch and the project's own code."""

from __future__ import annotations

import json
import os
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..._common.releases import is_release
from ..._common.secrets import without_secrets
from ..._common.text import command_line, printable
from ..._core.problems import Kind, Problem
from ..._core.results import Result, Run, read_run, unfinished_run
from .._command import Finished, run, say
from .._errors import quoted
from .._project.cells import Cell
from .crashes import can_restart, with_crashes
from .diagnosis import concluded
from .environments import Environment
from .progress import JOB_VARIABLE, Notes, Progress, Selection

_FIND_MODULES = """
import importlib.util, json, sys
def origin(name):
    try:
        return importlib.util.find_spec(name).origin
    except Exception:
        return None
print("\\n" + json.dumps({name: origin(name) for name in sys.argv[1:]}))
"""


@dataclass
class Tester:
    cell: Cell
    environment: Environment
    scratch: Path
    log: Path
    arguments: Sequence[str]
    variables: Mapping[str, str]
    """Environment variables from ``[tool.torch-compat]``."""
    device: str | None
    timeout: float | None
    verbose: bool
    notes: Notes = field(default_factory=Notes)
    """What our pytest plugin has reported besides results, such as imported modules, in all runs so far."""

    def run(self, selection: Selection, cache: Path, shared: dict[str, Result] | None = None) -> Run:
        """Run the tests in ``selection``, and restart pytest if a test crashes it.

        ``cache`` is pytest's cache folder, and ``shared`` is passed to `read_run`.
        """
        results = self.scratch / "results.json"
        while True:
            results.unlink(missing_ok=True)
            finished, progress = self._start(selection, cache, results)
            if not can_restart(finished, progress.running, selection):
                break
            culprit = progress.running[0]
            say(f"  pytest died in {printable(culprit)}: starting again, with that test in a process of its own")
            selection = selection.after_crash(culprit)
        self.notes.gather(self.scratch)
        result = self._read(results, shared)
        if not result.problem(Kind.NOT_STARTED) and (problem := self._wrong_torch(result) or self._wrong_copy()):
            return self._empty(problem)
        result = concluded(result, finished, progress, self.timeout)
        if not result.tests and not result.clean and not self.verbose:
            say(f"  the end of pytest's output:{quoted(finished.output, 15)}")
        return with_crashes(result, selection) if selection.isolated else result

    def _start(self, selection: Selection, cache: Path, results: Path) -> tuple[Finished, Progress]:
        variables = self._variables(self._given_path()) | {JOB_VARIABLE: str(self.scratch)}
        command = [str(self.environment.venv.python), "-m", "pytest", "-p", f"{__package__}.plugin"]
        command += ["-p", "torch_test_utils._plugin"] * bool(variables.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD"))
        # --maxfail=0 undoes an -x in the project's addopts, which would leave most tests without a result.
        command += ["--continue-on-collection-errors", "--maxfail=0", "--color=no"]
        command += [f"--basetemp={self.scratch / 'pytest'}", f"--override-ini=cache_dir={cache}", *self.arguments]
        command.insert(command.index("--") if "--" in command else len(command), f"--torch-results={results}")
        selection.save(self.scratch)
        progress = Progress(self.scratch, self.log if self.verbose else None)
        with self.log.open("a", encoding="utf-8", errors="backslashreplace") as log:
            log.write(f"$ {without_secrets(command_line(*command))}\n")
        try:
            root = self.environment.root
            return run(command, variables, self.timeout, cwd=root, log=self.log, watch=progress.update), progress
        finally:
            progress.finish()

    def _given_path(self) -> list[str]:
        """List the entries of PYTHONPATH, taken from ``env`` in ``[tool.torch-compat]`` or else from our own
        environment.
        """
        return list(filter(None, {**os.environ, **self.variables}.get("PYTHONPATH", "").split(os.pathsep)))

    def _variables(self, path: list[str]) -> dict[str, str]:
        variables = self.environment.venv.activated({**os.environ, **self.variables})
        variables.pop("PYTHONPATH", None)
        source = self.environment.root / "src"
        path = [str(source), *path] if source.is_dir() and not self.environment.has_project else path
        return variables | ({"PYTHONPATH": os.pathsep.join(path)} if path else {})

    def _read(self, path: Path, shared: dict[str, Result] | None) -> Run:
        try:
            return read_run(path, shared)
        except FileNotFoundError:
            return self._empty(Problem("pytest did not start", Kind.NOT_STARTED))
        except (OSError, ValueError) as error:
            return self._empty(Problem(f"cannot read the results that pytest wrote: {error}", Kind.PYTEST_ERROR))

    def _empty(self, problem: Problem) -> Run:
        return unfinished_run(self.cell.torch, self.cell.python, problem, device=self.device or "cpu")

    def _wrong_torch(self, result: Run) -> Problem | None:
        if result.torch and (
            result.torch.version == self.cell.torch or is_release(result.torch.version, self.cell.torch)
        ):
            return None
        self.environment.discard()
        found = f"torch {result.torch.version}" if result.torch else "no torch"
        return Problem(
            f"asked for torch {self.cell.torch}, but pytest found {found}; check PYTHONPATH", Kind.WRONG_IMPORT
        )

    def _wrong_copy(self) -> Problem | None:
        """Return a `Problem` if a module on PYTHONPATH shadows the project's own module of that name, and otherwise
        None.
        """
        root, modules = self.environment.root.resolve(), self.notes.modules
        entries = [(root / entry).resolve() for entry in self._given_path()]
        suspects = {
            name: Path(file).resolve()
            for name, file in modules.items()
            if name.rpartition(".")[0] not in modules and any(map(Path(file).resolve().is_relative_to, entries))
        }
        # Also check the modules on PYTHONPATH that pytest did not import, since a test may import them in a subprocess.
        for finder, name, _ in pkgutil.iter_modules(map(str, entries)):
            is_in_start_folder = (root / name).exists() or (root / f"{name}.py").exists()
            if name not in modules and not is_in_start_folder and (spec := finder.find_spec(name, None)):
                suspects.setdefault(name, Path(spec.origin or "/").resolve())
        if not suspects:
            return None
        venv = self.environment.venv
        asked = run([venv.python, "-c", _FIND_MODULES, *suspects], self._variables([]), cwd=root)
        origins = json.loads(asked.output.strip().rpartition("\n")[2]) if asked.status == 0 else {}
        for name, origin in origins.items():
            own = Path(origin or "/").resolve()
            if own != suspects[name] and own.is_relative_to(root) and not own.is_relative_to(venv.path.resolve()):
                text = f"the tests get {name} from {suspects[name]}, not from the project; take it off PYTHONPATH"
                return Problem(text, Kind.WRONG_IMPORT, name)
        return None
