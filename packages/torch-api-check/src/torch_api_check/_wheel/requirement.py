"""Which releases an installer may put beside a wheel, and the requirement that allows only those that load it."""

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
    """The requirements on torch, and those on torchvision and torchaudio, which pin it."""
    return [each for each in contents.requirements or () if each.name.lower() in TORCH_PACKAGES]


def brings_cuda(contents: Contents) -> bool:
    """Whether the wheel always installs one of the packages that hold CUDA's libraries."""
    packages = re.compile(r"nvidia[-_.](cu(da[-_.](runtime|nvrtc)|blas|dnn|fft|solver|sparse)|nccl)|cuda[-_.]toolkit")
    required = [each for each in contents.requirements or () if not _extras(each)]
    return any(packages.match(each.name.lower()) for each in required)


def patches_of(minor: Release) -> list[Release]:
    return [(*minor, patch) for patch in range(MINORS[minor].last_patch + 1)]


def allowed_patches(contents: Contents, minors: Sequence[Release]) -> list[Release]:
    """The patches that meet the wheel's requirement, on some Python that both the wheel and the patch are built for."""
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
    """The requirement that holds without extras. If only extras name torch, the requirement with each of those."""

    def applying(extra: str) -> list[Requirement]:
        values = _LINUX | {"python_version": f"3.{python}", "python_full_version": f"3.{python}.99", "extra": extra}
        try:
            return [each for each in requirements if each.marker is None or each.marker.evaluate(values)]
        except (UndefinedComparison, KeyError) as error:
            raise UnreadableError(f"requires torch under an invalid marker ({error}). Correct it") from None

    with_extras = [found for each in requirements for extra in _extras(each) if (found := applying(extra))]
    return [always] if (always := applying("")) else with_extras or [[]]


def _admits(requirement: Requirement, patch: Release) -> bool:
    """Whether a requirement allows a patch of torch. A pin on one build, as in ``==2.4.1+cu121``, is on its release."""
    if requirement.name.lower() != "torch":
        return _torch_for(f"{requirement.name}{requirement.specifier}").matches(patch)
    texts = (str(each) if each.operator == "!=" else str(each).partition("+")[0] for each in requirement.specifier)
    return SpecifierSet(",".join(texts)).contains(Version(dotted(patch)))


@functools.cache
def _torch_for(requirement: str) -> Ranges:
    """The releases of torch that go with a requirement on torchvision or torchaudio."""
    return limits_in([requirement], Path())[0].ranges


def requirement_for(patches: Sequence[Release], minors: Sequence[Release], *, is_open: bool) -> str:
    """Write a requirement that allows just `patches`, and with `is_open` all later releases."""
    first, last = patches[0], patches[-1]
    clauses = [f">={dotted(first if first[2] else first[:2])}"]
    if not is_open:
        clauses.append(f"<{last[0]}.{last[1] + 1}" if last == patches_of(last[:2])[-1] else f"<={dotted(last)}")
    for minor in minors:
        left_out = [patch for patch in patches_of(minor) if first < patch < last and patch not in patches]
        is_whole = left_out == patches_of(minor)
        clauses += [f"!={dotted(minor)}.*"] if is_whole else [f"!={dotted(patch)}" for patch in left_out]
    return f"torch{','.join(clauses)}"
