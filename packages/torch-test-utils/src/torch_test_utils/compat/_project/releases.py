"""The torch releases that a range can stand for, and the Pythons that they have wheels for.

A release is named by a string: a minor such as "2.4", which means its last patch; one patch such as "2.4.0"; or
"nightly".
"""

from __future__ import annotations

from ..._core.versions import Release, Specifier, dotted, parse_release, release_of

NIGHTLY = "nightly"
NIGHTLY_INDEX = "https://download.pytorch.org/whl/nightly/cpu"
OLDEST_TORCH = (1, 13)
OLDEST_PYTHON = (3, 10)
"""The pytest plugin is installed into every environment, and needs this Python."""

# The oldest and the newest Python 3 that each minor has Linux wheels for, from OLDEST_PYTHON on.
_PYTHONS: dict[Release, tuple[int, int]] = {
    (1, 13): (10, 11),
    **{(2, minor): (10, 11) for minor in range(2)},
    **{(2, minor): (10, 12) for minor in range(2, 5)},
    **{(2, minor): (10, 13) for minor in range(5, 9)},
    **{(2, minor): (10, 14) for minor in range(9, 15)},
    **{(2, minor): (11, 15) for minor in range(15, 17)},
}
NEWEST_TORCH = max(_PYTHONS)
# Limits that old releases do not declare, each with the first release that is free of it.
_UNDECLARED_LIMITS = {
    "numpy<2": (2, 3),
    "setuptools<70": (2, 2),  # torch.utils.cpp_extension, and so torch.compile, imports pkg_resources.packaging
}
_LATE_PATCH = 99
"""Stands for a minor's last patch, whatever its real number is."""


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


def releases_in(specifier: Specifier) -> list[Release]:
    """List each minor in a range. Where the range ends inside a minor, give the last patch that it admits instead."""
    minors = list(_PYTHONS)
    # A range that includes a minor by name shows that it exists, even if it is newer than the table above.
    named = max((bound[:2] for sign, bound in specifier.clauses if sign in ("<=", "==")), default=NEWEST_TORCH)
    if named > NEWEST_TORCH and named[0] == NEWEST_TORCH[0]:
        minors += [(named[0], minor) for minor in range(NEWEST_TORCH[1] + 1, min(named[1], _LATE_PATCH) + 1)]
    releases = []
    for minor in minors:
        patches = [patch for patch in range(_LATE_PATCH + 1) if specifier.matches((*minor, patch))]
        if patches:
            releases.append(minor if patches[-1] == _LATE_PATCH else (*minor, patches[-1]))
    return releases


def latest_release(torch: str) -> Release:
    """Return three numbers to compare with ranges: a minor counts as its last patch, the nightly as the next minor."""
    if torch == NIGHTLY:
        return (NEWEST_TORCH[0], NEWEST_TORCH[1] + 1, 0)
    return (*parse_release(torch), _LATE_PATCH)[:3]


def pythons_with_wheels(torch: str) -> list[str] | None:
    """List the Pythons that a release has wheels for, oldest first. Return None if the release is not known."""
    span = _PYTHONS.get(latest_release(torch)[:2])
    return span and [f"3.{minor}" for minor in range(span[0], span[1] + 1)]


def is_release(version: str, torch: str) -> bool:
    """Tell whether ``version``, as in ``torch.__version__``, is what was asked for with ``torch``."""
    if torch == NIGHTLY:
        return ".dev" in version
    wanted = parse_release(torch)
    try:
        return release_of(version)[: len(wanted)] == wanted
    except ValueError:
        return False


def pin_of(torch: str) -> str:
    """Write the requirement for a release.

    >>> pin_of("2.4"), pin_of("2.4.0"), pin_of("nightly")
    ('torch==2.4.*', 'torch==2.4.0', 'torch')
    """
    return "torch" if torch == NIGHTLY else f"torch=={torch}" + ".*" * (len(parse_release(torch)) == 2)


def constraints_for(torch: str) -> list[str]:
    """List the limits that a release puts on other packages without declaring them."""
    return [limit for limit, free in _UNDECLARED_LIMITS.items() if latest_release(torch) < free]
