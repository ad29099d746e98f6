"""Calls a package's PEP 517 build back end, by default in a virtual environment with only its build requirements."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from build import BuildBackendException, BuildException, ProjectBuilder
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ._archives import Metadata
from ._commands import run
from ._environments import Environment, plain_variables
from ._errors import ReleaseError
from ._tree import UMASK

# Environment variables with these prefixes are removed before a build. They override the version or the build options,
# and the result should depend only on the commit.
_OVERRIDES = (
    "SETUPTOOLS_SCM_",
    "VCS_VERSIONING_",
    "DIST_EXTRA_CONFIG",
    "PDM_BUILD_SCM_VERSION",
    "POETRY_DYNAMIC_VERSIONING_",
    "UV_DYNAMIC_VERSIONING_",
)


class BuildEnvironments:
    """A cache of virtual environments for builds. Packages with the same build requirements share an environment."""

    def __init__(self, scratch: Path, python: str) -> None:
        self.scratch, self.python = scratch, python
        self._made: dict[object, tuple[Environment, dict[str, str]]] = {}

    def isolated(self, requirements: Collection[str], pins: Mapping[str, str]) -> tuple[Environment, dict[str, str]]:
        """Return a virtual environment with `requirements` installed, and the version of each distribution in it.

        `pins` maps distribution names to exact versions, and is applied as a constraints file.
        """
        key = (frozenset(requirements), frozenset(pins.items()))
        if key not in self._made:
            environment = Environment.create(self.scratch / f"build-environment-{len(self._made)}", self.python)
            constraints = environment.outside / "constraints.txt"
            constraints.write_text("".join(f"{name}=={version}\n" for name, version in pins.items()), encoding="utf-8")
            if requirements:
                failure = "Installing the build requirements failed."
                environment.install("--constraint", constraints, "--", *sorted(requirements), failure=failure)
            self._made[key] = (environment, environment.installed())
        return self._made[key]

    def existing(self, requirements: Collection[str]) -> tuple[Environment, dict[str, str]]:
        """Return the existing environment of `self.python`, and the versions of `requirements` installed in it."""
        if None not in self._made:
            environment = Environment(Path(shutil.which(self.python) or self.python), self.scratch)
            self._made[None] = (environment, environment.installed())
        environment, installed = self._made[None]
        names = {canonicalize_name(Requirement(line).name) for line in requirements}
        return environment, {name: version for name, version in installed.items() if name in names}


@dataclass
class Backend:
    """The PEP 517 build back end of one package."""

    environments: BuildEnvironments
    label: str
    """The name for the package in error messages."""
    commit_time: int
    isolated: bool
    pins: Mapping[str, str]
    """The versions of build tools to install, by name. They are those that an earlier build of this commit used."""
    tools: dict[str, str] = field(default_factory=dict)
    """The version of each build tool that this object's builds have used so far, by name."""

    def build(self, kind: Literal["sdist", "wheel"], source: Path, destination: Path) -> Path:
        with self._errors():
            return Path(self._prepared(kind, source).build(kind, destination))

    def metadata(self, source: Path) -> Metadata:
        with self._errors(), tempfile.TemporaryDirectory(dir=self.environments.scratch) as folder:
            info = self._prepared("wheel", source).metadata_path(folder)
            return Metadata.parse(Path(info, "METADATA").read_bytes(), self.label)

    def _prepared(self, kind: Literal["sdist", "wheel"], source: Path) -> ProjectBuilder:
        declared = ProjectBuilder(source).build_system_requires
        if not self.isolated:
            return self._builder(source, declared)
        # Let this first call of the back end write `.pyc` files, so that later calls need not compile the back end
        # again. Then delete any `__pycache__` that it created in the project, so that none ends up in the package.
        before = set(source.rglob("__pycache__"))
        further = self._builder(source, declared, writes_bytecode=True).get_requires_for_build(kind)
        for folder in set(source.rglob("__pycache__")) - before:
            shutil.rmtree(folder)
        return self._builder(source, declared | further)

    def _builder(self, source: Path, requirements: set[str], *, writes_bytecode: bool = False) -> ProjectBuilder:
        if self.isolated:
            environment, versions = self.environments.isolated(requirements, self.pins)
        else:
            environment, versions = self.environments.existing(requirements)
        self.tools |= versions
        inherited = environment.variables if self.isolated else plain_variables()
        variables = {name: value for name, value in inherited.items() if not name.startswith(_OVERRIDES)}
        variables |= {"SOURCE_DATE_EPOCH": str(self.commit_time), "TZ": "UTC", "PYTHONHASHSEED": "0"}
        variables["PYTHONDONTWRITEBYTECODE"] = "" if writes_bytecode else "1"
        if any(os.path.exists(os.path.expanduser(name)) for name in ("~/.pydistutils.cfg", "~/pydistutils.cfg")):
            # setuptools would read build options from that file in the user's home folder, so point HOME elsewhere. Do
            # that only if the file exists, because toolchains such as Rust's are installed under HOME.
            variables |= dict.fromkeys(("HOME", "USERPROFILE"), str(environment.outside))

        def runner(cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None) -> None:
            run(
                cmd,
                failure=f"Building {self.label} failed.",
                cwd=cwd,
                env={**variables, **(extra_environ or {})},
                umask=UMASK,
            )

        return ProjectBuilder(source, python_executable=str(environment.python), runner=runner)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the `build` library repeats the back end's deprecation warnings here
                yield
        except BuildBackendException as error:
            cause = error.exception
            message = (
                str(cause) if isinstance(cause, ReleaseError) else f"Building {self.label} failed: {error} {cause}"
            )
            if "No module named" in message or "not available" in message:
                message += (
                    "\nAdd what the build imports to [build-system] `requires`. To build against installed packages "
                    "instead, set build-isolation = false and pass --python."
                )
            raise ReleaseError(message) from None
        except (BuildException, InvalidRequirement) as error:
            raise ReleaseError(f"Building {self.label} failed. Correct its pyproject.toml: {error}") from None
