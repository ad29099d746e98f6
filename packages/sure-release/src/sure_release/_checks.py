"""Checks on built files: their names and metadata, that the installed wheel imports, and the user's `extra-checks`."""

import io
import os
import shlex
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from packaging.utils import (
    InvalidSdistFilename,
    InvalidWheelFilename,
    canonicalize_name,
    parse_sdist_filename,
    parse_wheel_filename,
)
from packaging.version import Version

from . import _layout
from ._archives import Metadata, Wheel
from ._commands import run
from ._console import progress, warn
from ._environments import Environment
from ._errors import ReleaseError
from ._settings import PLACEHOLDER, TABLE
from ._stamping import needs_lower_bound
from ._workspace import Package

_IMPORT_TIMEOUT = 600


def check_identity(file: Path, metadata: Metadata, name: str, version: Version) -> None:
    """Raise `ReleaseError` unless both the name and the `metadata` of `file` match `name` and `version`."""
    try:
        in_name = (parse_wheel_filename if file.suffix == ".whl" else parse_sdist_filename)(file.name)[:2]
    except (InvalidWheelFilename, InvalidSdistFilename) as error:
        raise ReleaseError(f"An index would not take {file.name}: {error}. Correct the build.") from None
    for place, found in (("name", in_name), ("metadata", (metadata.name, metadata.version))):
        if found != (name, version):
            raise ReleaseError(
                f"The {place} of {file.name} says {found[0]} {found[1]}, but the release is {name} {version}. "
                "Every file must be built from this commit, with that version."
            )


def check_bounds(wheel: Wheel, siblings: Collection[str]) -> None:
    for requirement in wheel.metadata.requirements:
        if canonicalize_name(requirement.name) in siblings and needs_lower_bound(requirement):
            raise ReleaseError(
                f"{wheel.path.name} requires `{requirement}` without a lower bound. Write one into the package's "
                "requirements. A wheel built elsewhere also gets one if it is built from the sdist in dist/."
            )


def check_metadata(file: Path) -> None:
    """Check what `twine check` does: that the metadata is valid, and that an index can render the description."""
    # twine is imported here because it is slow to load, and `sure-release version` does not need it.
    from twine.exceptions import TwineException
    from twine.package import PackageFile

    try:
        fields = PackageFile.from_filename(str(file), comment=None).metadata_dictionary()
    except TwineException as error:
        raise ReleaseError(f"An index would not take {file.name}. Correct the package's metadata.\n{error}") from None
    description, kind = fields.get("description"), fields.get("description_content_type") or "text/x-rst"
    if not description or description.strip() == "UNKNOWN":
        if file.suffix != ".whl":
            warn(f"{file.name} has no long description, so its page on an index will be empty. Set `readme`.")
    elif kind.startswith("text/x-rst"):
        import readme_renderer.rst

        if readme_renderer.rst.render(description, stream=(faults := io.StringIO())) is None:
            raise ReleaseError(
                f"An index would not show the description of {file.name}, which it reads as reStructuredText. "
                f"Correct the README, or declare its content type.\n{faults.getvalue()}".rstrip()
            )


def check_imports(package: Package, wheel: Wheel, environment: Environment) -> None:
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


def run_extra_checks(
    package: Package, environment: Environment, cwd: Path, values: Mapping[str, object], accepted: Sequence[str]
) -> None:
    """Run the commands of the setting `extra-checks`, with `environment` active. `values` fills their placeholders."""
    known = {**values, "tool_python": sys.executable}
    variables = environment.variables | {"SURE_RELEASE_ACCEPTED": "\n".join(accepted)}
    for command in package.settings.extra_checks:
        words = [PLACEHOLDER.sub(lambda match: str(known[match[1]]), word) for word in shlex.split(command)]
        if os.name == "nt" and words[0] == "python":
            # On Windows, a bare `python` would resolve to the interpreter that runs sure-release, because its folder is
            # searched before PATH.
            words[0] = str(environment.python)
        with progress(f"Running `{command}` for {package.name}"):
            run(words, failure=f"An extra check of {package.name} failed.", cwd=cwd, env=variables)
