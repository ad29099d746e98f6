"""Checks on the names and metadata of built files."""

import io
from collections.abc import Collection
from pathlib import Path

from packaging.utils import (
    InvalidSdistFilename,
    InvalidWheelFilename,
    canonicalize_name,
    parse_sdist_filename,
    parse_wheel_filename,
)
from packaging.version import Version

from ._archives import Metadata, Wheel
from ._console import warn
from ._errors import ReleaseError
from ._stamping import needs_lower_bound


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
