"""The checks that need a virtual environment: that each wheel installs and imports, and the user's `extra-checks`."""

import os
import shlex
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from . import _layout
from ._archives import Wheel
from ._commands import run
from ._console import progress, say, warn
from ._environments import Environment
from ._settings import PLACEHOLDER, TABLE, ExtraCheck
from ._workspace import Package, Workspace

_IMPORT_TIMEOUT = 600


@dataclass(frozen=True)
class InstallChecks:
    """Checks the wheels of one package."""

    workspace: Workspace
    package: Package
    siblings: Sequence[Path]
    """The wheels of the other workspace packages that the package requires."""
    cwd: Path
    """The folder in which `extra-checks` run."""
    values: Mapping[str, object]
    """The values for the placeholders of `extra-checks`, except `{wheel}` and `{tool_python}`."""
    accepted: Sequence[str]
    """The values of `--accept-api-change`."""

    def run(self, local: Wheel, published: Sequence[Wheel]) -> None:
        """Check each of the `published` wheels. `local` is the wheel that was built here, published or not.

        A wheel for another platform cannot be installed, so it gets only the commands that read the file `{wheel}`.
        """
        checks, local_environment = self.package.settings.extra_checks, self._install(local)
        installable = [wheel for wheel in published if wheel is local or local_environment.supports(wheel.path)]
        for wheel in published:
            environment = local_environment
            if wheel not in installable:
                say(f"{wheel.path.name} cannot be installed here, so only its file is checked")
            elif wheel is not local:
                environment = self._install(wheel)
            for check in checks:
                if _applies(check, wheel) and (check.reads_wheel_file or wheel in installable):
                    self._run_command(check, wheel, environment)

        for check in checks:
            candidates = published if check.reads_wheel_file else installable
            if any(_applies(check, wheel) for wheel in candidates):
                continue
            # The command has not run yet. Testing the locally built wheel, even if it is not published, beats no test.
            if not check.reads_wheel_file and _applies(check, local):
                self._run_command(check, local, local_environment)
            else:
                warn(f"`{check.run}` did not run: no wheel of {self.package.name} for it matches {check.wheels!r}.")

    def _install(self, wheel: Wheel) -> Environment:
        """Install `wheel` into a new virtual environment, and check that it imports there."""
        package = self.package
        with progress(f"Installing {wheel.path.name} into a clean environment"):
            folder = Path(tempfile.mkdtemp(prefix="install-", dir=self.workspace.scratch), package.name)
            environment = Environment.create(folder, self.workspace.environments.python)
            # Install the other workspace packages from our own wheels. A package with the same name on an index may
            # belong to someone else.
            wanted: list[str | Path] = [wheel.path, *self.siblings, *package.settings.check_requirements]
            failure = f"{package.name} does not install. Correct its requirements, or give another --python."
            environment.install("--", *wanted, failure=failure)
            if "install" not in package.settings.skip_checks:
                _check_imports(package, wheel, environment)
        return environment

    def _run_command(self, check: ExtraCheck, wheel: Wheel, environment: Environment) -> None:
        known = {**self.values, "wheel": wheel.path, "tool_python": sys.executable}
        variables = environment.variables | {"SURE_RELEASE_ACCEPTED": "\n".join(self.accepted)}
        words = [PLACEHOLDER.sub(lambda match: str(known[match[1]]), word) for word in shlex.split(check.run)]
        if os.name == "nt" and words[0] == "python":
            # On Windows, a bare `python` would resolve to the interpreter that runs sure-release, because its folder is
            # searched before PATH.
            words[0] = str(environment.python)
        failure = f"An extra check of {self.package.name} failed for {wheel.path.name}."
        with progress(f"Running `{check.run}` for {wheel.path.name}"):
            run(words, failure=failure, cwd=self.cwd, env=variables)


def _applies(check: ExtraCheck, wheel: Wheel) -> bool:
    return fnmatchcase(wheel.path.name, check.wheels)


def _check_imports(package: Package, wheel: Wheel, environment: Environment) -> None:
    """Import each top-level package of `wheel` in `environment`, where it is installed. Raise if an import fails."""
    modules = filter(None, (_layout.module_of(root) or root.parts for root in _layout.roots(wheel.files, package.name)))
    names = [".".join(parts) for parts in modules]
    # Import private top-level modules, such as `_demo`, only if there is no public one. A private module may work only
    # after the public package has been imported.
    if statement := "; ".join(f"import {name}" for name in [each for each in names if each[0] != "_"] or names):
        run(
            [environment.python, "-I", "-c", statement],
            failure=(
                f"{package.name} does not import from a clean install. Declare what it needs. "
                f"If users are meant to bring that themselves, list it as `check-requirements` under [{TABLE}]."
            ),
            cwd=environment.outside,
            env=environment.variables,
            timeout=_IMPORT_TIMEOUT,
        )
