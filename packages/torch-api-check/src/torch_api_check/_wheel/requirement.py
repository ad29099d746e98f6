"""Works out which torch releases a wheel's metadata allows, and writes a requirement for those that load it."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from packaging.markers import UndefinedComparison
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.version import Version

from .._common.releases import LINUX, MINORS
from .._common.requirement_lines import TORCH_PACKAGES
from .._common.torch_limits import limits_in
from .._common.versions import Ranges, Release, dotted
from .contents import Contents
from .elf import UnreadableError

_LINUX = {
    "implementation_name": "cpython",
    "os_name": "posix",
    "platform_machine": "x86_64",
    "platform_python_implementation": "CPython",
    "platform_release": "6.0",
    "platform_system": "Linux",
    "sys_platform": "linux",
}


def on_torch(contents: Contents) -> list[Requirement]:
    """Return the wheel's requirements on torch, and on torchvision and torchaudio, which imply a torch version."""
    return [each for each in contents.requirements or () if each.name.lower() in TORCH_PACKAGES]


def brings_cuda(contents: Contents) -> bool:
    """Return whether the wheel requires, without any extra, one of the packages that hold CUDA's libraries."""
    packages = re.compile(r"nvidia[-_.](cu(da[-_.](runtime|nvrtc)|blas|dnn|fft|solver|sparse)|nccl)|cuda[-_.]toolkit")
    required = [each for each in contents.requirements or () if not _extras(each)]
    return any(packages.match(each.name.lower()) for each in required)


def patches_of(minor: Release) -> list[Release]:
    return [(*minor, patch) for patch in range(MINORS[minor].last_patch + 1)]


def allowed_patches(contents: Contents, minors: Sequence[Release]) -> list[Release]:
    """Return the torch patch releases in `minors` that the wheel allows, and that share a Python version with it."""
    pythons = {python for minor in minors for python in MINORS[minor].pythons[LINUX]}
    choices = {python: _choices(on_torch(contents), python) for python in pythons if _is_for(contents, python)}
    return [
        patch
        for minor in minors
        for patch in patches_of(minor)
        if any(
            all(_admits(requirement, patch) for requirement in choice)
            for python in MINORS[minor].pythons[LINUX]
            for choice in choices.get(python, ())
        )
    ]


def shares_a_python(contents: Contents, minor: Release) -> bool:
    return any(_is_for(contents, python) for python in MINORS[minor].pythons[LINUX])


def _is_for(contents: Contents, python: int) -> bool:
    is_allowed = any(contents.pythons.contains(f"3.{python}.{patch}") for patch in (0, 99))
    return is_allowed and _runs_on(contents.tags, python)


def _runs_on(tags: frozenset[Tag], python: int) -> bool:
    for tag in tags:
        built_for = re.fullmatch(r"cp3(\d+)", tag.interpreter)
        if not built_for or python == int(built_for[1]) or (tag.abi.startswith("abi3") and python > int(built_for[1])):
            return True
    return not tags


def _extras(requirement: Requirement) -> list[str]:
    found = re.findall(r'extra == "([^"]*)"|"([^"]*)" == extra', str(requirement.marker))
    return [after or before for after, before in found]


def _choices(requirements: Sequence[Requirement], python: int) -> list[list[Requirement]]:
    """Return the alternative lists of `requirements` that can apply on Python 3.`python`.

    If some apply without extras, they are the only alternative. Otherwise each extra that requires torch gives one.
    """

    def applying(extra: str) -> list[Requirement]:
        values = _LINUX | {"python_version": f"3.{python}", "python_full_version": f"3.{python}.99", "extra": extra}
        try:
            return [each for each in requirements if each.marker is None or each.marker.evaluate(values)]
        except (UndefinedComparison, KeyError) as error:
            raise UnreadableError(f"requires torch under an invalid marker ({error}). Correct it") from None

    with_extras = [found for each in requirements for extra in _extras(each) if (found := applying(extra))]
    return [always] if (always := applying("")) else with_extras or [[]]


def _admits(requirement: Requirement, patch: Release) -> bool:
    """Return whether `requirement` allows the torch release `patch`. ``==2.4.1+cu121`` counts as ``==2.4.1``."""
    if requirement.name.lower() != "torch":
        return _torch_for(f"{requirement.name}{requirement.specifier}").matches(patch)
    texts = (str(each) if each.operator == "!=" else str(each).partition("+")[0] for each in requirement.specifier)
    return SpecifierSet(",".join(texts)).contains(Version(dotted(patch)))


@functools.cache
def _torch_for(requirement: str) -> Ranges:
    """Return the torch releases that go with `requirement`, which is on torchvision or torchaudio."""
    return limits_in([requirement], Path())[0].ranges


def requirement_for(patches: Sequence[Release], minors: Sequence[Release], *, is_open: bool) -> str:
    """Return a torch requirement that allows exactly `patches`, and also all later releases if `is_open`."""
    first, last = patches[0], patches[-1]
    clauses = [f">={dotted(first if first[2] else first[:2])}"]
    if not is_open:
        clauses.append(f"<{last[0]}.{last[1] + 1}" if last == patches_of(last[:2])[-1] else f"<={dotted(last)}")
    for minor in minors:
        left_out = [patch for patch in patches_of(minor) if first < patch < last and patch not in patches]
        is_whole = left_out == patches_of(minor)
        clauses += [f"!={dotted(minor)}.*"] if is_whole else [f"!={dotted(patch)}" for patch in left_out]
    return f"torch{','.join(clauses)}"
