"""Lists the known torch releases in a version range, and the Python versions that each has wheels for.

This module names a release with a string. "2.4" means the last patch of that minor version, "2.4.0" means exactly that
patch, and "nightly" means the nightly build.
"""

from __future__ import annotations

import platform
import sys
from typing import NamedTuple

from .versions import Ranges, Release, Specifier, dotted, parse_release, release_of
from .wheels import WHEELS

NIGHTLY = "nightly"
NIGHTLY_INDEX = "https://download.pytorch.org/whl/nightly/cpu"
OLDEST_TORCH = (1, 13)
OLDEST_PYTHON = (3, 10)
"""The oldest Python that we can test on, because our pytest plugin needs it and runs in every test environment."""


LINUX = "linux-x86_64"
"""The platform of GitHub's standard runners."""


class Minor(NamedTuple):
    last_patch: int
    pythons: dict[str, tuple[int, ...]]
    """For each platform, the Python versions that the last patch has wheels for. 11 means Python 3.11."""


MINORS: dict[Release, Minor] = {release[:2]: Minor(release[2], pythons) for release, pythons in WHEELS.items()}
"""The known torch minor versions. A test checks that torch-api's database has the last patch of each of them."""
NEWEST_TORCH = max(MINORS)
PYTHONS = sorted({(3, python) for known in MINORS.values() for row in known.pythons.values() for python in row})
_PLATFORMS = {name for known in MINORS.values() for name in known.pythons}
# Old torch releases need these limits on other packages, but do not declare them. The value is the first torch release
# that no longer needs the limit.
_UNDECLARED_LIMITS = {
    "numpy<2": (2, 3),
    # torch.compile uses torch.utils.cpp_extension, which imports pkg_resources.packaging. setuptools 70 removed that
    # module.
    "setuptools<70": (2, 2),
}
_LATE_PATCH = 99
"""A patch number higher than any real one. In comparisons, (2, 4, 99) means "the last patch of 2.4"."""


def torch_names(text: str) -> list[str]:
    """Expand one release, a range or ``nightly`` into the names of releases. Raise ValueError if it is none of them.

    >>> torch_names("2.4"), torch_names(">=2.14"), torch_names(">=2.4,<=2.5.0")
    (['2.4'], ['2.14', '2.15', '2.16'], ['2.4', '2.5.0'])
    """
    text = text.strip()
    if text.lower() == NIGHTLY:
        return [NIGHTLY]
    if text.startswith(tuple("<>=!~*")):
        if releases := releases_in(Specifier.parse(text)):
            return [dotted(release) for release in releases]
        raise ValueError(
            f"{text!r} matches none of torch {dotted(OLDEST_TORCH)} to {dotted(NEWEST_TORCH)}; "
            'widen the range, or name a later release by itself, as in "2.20"'
        )
    try:
        release = parse_release(text.removesuffix(".*"))
    except ValueError:
        raise ValueError(
            f'{text!r} is not a torch version; write one release such as "2.4" or "2.4.1", '
            'a range such as ">=2.4,<=2.8", or "nightly"'
        ) from None
    if release < OLDEST_TORCH:
        raise ValueError(f"torch {text} is too old; name {dotted(OLDEST_TORCH)} or later")
    return [dotted(release)]


def python_name(text: str) -> str:
    """Check a Python version such as ``3.11``, and return it without spaces. Raise ValueError if it is unusable."""
    try:
        release = parse_release(text.strip())
    except ValueError:
        raise ValueError(f'{text!r} is not a Python version; write one such as "3.11"') from None
    if release < OLDEST_PYTHON:
        raise ValueError(f"Python {text} is too old for the pytest plugin; name {dotted(OLDEST_PYTHON)} or later")
    return dotted(release)


def patches_in(wanted: Specifier | Ranges) -> list[Release]:
    """List the patch releases in the range ``wanted``, oldest first.

    The newest minor version may have had more patches since `MINORS` was generated, so all its patch numbers up to
    `_LATE_PATCH` are assumed to exist.
    """
    specifiers = wanted.specifiers if isinstance(wanted, Ranges) else (wanted,)
    last_patches = {minor: known.last_patch for minor, known in MINORS.items()}
    # A range such as <=2.20 or ==2.20 may name a minor version that is newer than any in `MINORS`. Assume that this
    # version exists, along with those before it.
    named = [bound[:2] for each in specifiers for sign, bound in each.clauses if sign in ("<=", "==")]
    major, newest = NEWEST_TORCH
    last = max([newest, *(bound[1] for bound in named if len(bound) == 2 and bound[0] == major)])
    last_patches |= {(major, minor): _LATE_PATCH for minor in range(newest, min(last, _LATE_PATCH) + 1)}
    releases = ((*minor, patch) for minor, last_patch in last_patches.items() for patch in range(last_patch + 1))
    return list(filter(wanted.matches, releases))


def releases_in(wanted: Specifier | Ranges) -> list[Release]:
    """List the minor versions in the range ``wanted``, as pairs such as (2, 4).

    If the range excludes the last patch of a minor version, list the last patch that it includes instead. For example,
    ``<=2.5.0`` ends with (2, 5, 0).
    """
    last = {release[:2]: release for release in patches_in(wanted)}

    def is_open(minor: Release, patch: int) -> bool:
        is_last = minor not in MINORS or patch >= MINORS[minor].last_patch
        return is_last and wanted.matches((*minor, _LATE_PATCH))

    return [minor if is_open(minor, release[2]) else release for minor, release in last.items()]


def platform_name(system: str = sys.platform, processor: str = platform.machine()) -> str:
    """Return the name that the `WHEELS` table uses for a system and processor. The default is this machine.

    >>> platform_name("darwin", "arm64"), platform_name("win32", "AMD64")
    ('macos-arm64', 'windows-x86_64')
    """
    processor = {"amd64": "x86_64", "aarch64": "arm64"}.get(processor.lower(), processor.lower())
    return f"{ {'darwin': 'macos', 'win32': 'windows'}.get(system, system) }-{processor}"


def has_wheel(release: Release, python: Release) -> bool:
    """Tell whether the torch ``release`` has a wheel for ``python`` on any platform.

    A release that is not in `MINORS` is assumed to support the same Python versions as the newest known release.
    """
    return any(python[1] in row for row in MINORS.get(release[:2], MINORS[NEWEST_TORCH]).pythons.values())


def latest_release(torch: str) -> Release:
    """Convert a release name to a (major, minor, patch) tuple that can be compared with version ranges.

    "2.4" is treated as the last patch of 2.4, and "nightly" as the minor version after the newest known one.
    """
    if torch == NIGHTLY:
        return (NEWEST_TORCH[0], NEWEST_TORCH[1] + 1, 0)
    return (*parse_release(torch), _LATE_PATCH)[:3]


def pythons_with_wheels(torch: str, platform: str = LINUX) -> list[str] | None:
    """List the Python versions, from `OLDEST_PYTHON` on, for which the release ``torch`` has wheels on ``platform``.

    Return None if the release or the platform is not in our table.
    """
    known = MINORS.get(latest_release(torch)[:2])
    if known is None or platform not in _PLATFORMS:
        return None
    return [f"3.{python}" for python in known.pythons.get(platform, ()) if (3, python) >= OLDEST_PYTHON]


def is_release(version: str, torch: str) -> bool:
    """Tell whether ``version``, a value of ``torch.__version__``, belongs to the release named ``torch``, such as
    "2.4".
    """
    if torch == NIGHTLY:
        return ".dev" in version
    wanted = parse_release(torch)
    try:
        return release_of(version)[: len(wanted)] == wanted
    except ValueError:
        return False


def pin_of(torch: str) -> str:
    """Return the pip requirement that installs a release.

    >>> pin_of("2.4"), pin_of("2.4.0"), pin_of("nightly")
    ('torch==2.4.*', 'torch==2.4.0', 'torch')
    """
    return "torch" if torch == NIGHTLY else f"torch=={torch}" + ".*" * (len(parse_release(torch)) == 2)


def constraints_for(torch: str) -> list[str]:
    """List the constraints, such as ``numpy<2``, that the release ``torch`` needs but does not declare itself."""
    return [limit for limit, free in _UNDECLARED_LIMITS.items() if latest_release(torch) < free]
