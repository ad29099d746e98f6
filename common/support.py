"""Determines which torch releases a project supports, and which file says so.

Requirements are interpreted as pip would. All the lines of a list must hold together, each on the machines that its
environment marker selects. A limit on torchvision or torchaudio also limits torch. Different extras are treated as
alternatives, since a user picks one of them.
"""

from __future__ import annotations

import itertools
import platform
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from packaging.markers import Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.utils import canonicalize_name

from .errors import ProjectError
from .project import PYPROJECT, Project
from .releases import NEWEST_TORCH, NIGHTLY, PYTHONS, has_wheel, patches_in, torch_names
from .requirement_lines import Declared, flattened, requirement_of
from .torch_limits import Limit, limits_in
from .versions import Ranges, Release, Specifier, dotted, typed_range

_REMEDY = f'give --torch, or state the range in {PYPROJECT}, as torch = ">=2.4" below [tool.torch-compat]'
_MAX_ALTERNATIVES = 256
# sys_platform, platform_system, os_name and platform_machine of the systems that torch has wheels for.
_SYSTEMS = (
    ("linux", "Linux", "posix", "x86_64"),
    ("linux", "Linux", "posix", "aarch64"),
    ("darwin", "Darwin", "posix", "arm64"),
    ("darwin", "Darwin", "posix", "x86_64"),
    ("win32", "Windows", "nt", "AMD64"),
)


class Machine(NamedTuple):
    """A combination of operating system, processor and Python version, against which environment markers are
    evaluated.
    """

    system: tuple[str, str, str, str]
    python: Release

    def meets(self, marker: Marker | None, extra: str) -> bool:
        if marker is None:
            return True
        values = dict(zip(("sys_platform", "platform_system", "os_name", "platform_machine"), self.system, strict=True))
        values |= {"python_version": dotted(self.python), "python_full_version": f"{dotted(self.python)}.99"}
        values |= {"implementation_name": "cpython", "platform_python_implementation": "CPython", "extra": extra}
        try:
            return marker.evaluate(values)
        except (UndefinedComparison, UndefinedEnvironmentName, ValueError, KeyError):
            # Assume that a marker that we cannot evaluate, such as one on platform_release, holds on some machine.
            return True


@dataclass(frozen=True)
class Support:
    """The torch versions that a project allows."""

    by_machine: dict[Machine, Ranges]
    """The allowed torch versions on each `Machine`. Machines on which the project does not need torch are left out."""
    written: str
    """The requirement as the project wrote it, such as ``torch>=2.4``."""
    file: str
    """The path of the file that contains the requirement, relative to the project's root."""
    part: str = ""
    """The section of the file, such as "the extras", for messages. It is empty for the main dependencies."""

    def __str__(self) -> str:
        return self.described(self.file)

    def described(self, file: str) -> str:
        return f"{self.written}, from {self.part}{' in ' * bool(self.part)}{file}"

    @property
    def ranges(self) -> Ranges:
        """The torch versions that are allowed on at least one machine."""
        return _union(list(self.by_machine.values()))

    def releases(self) -> list[Release]:
        """List each known patch release that pip could install on some machine, oldest first."""
        pairs = {(machine.python, ranges) for machine, ranges in self.by_machine.items()}
        allowed = patches_in(self.ranges)
        built = [r for r in allowed if any(ranges.matches(r) and has_wheel(r, python) for python, ranges in pairs)]
        return built or allowed

    def here(self) -> Support:
        """Return a copy that is restricted to this machine's operating system and processor.

        If the project does not need torch on this kind of machine, the copy covers all machines instead.
        """
        system = max(_SYSTEMS, key=lambda each: (each[0] == sys.platform, each[3] == platform.machine()))
        kept = {machine: ranges for machine, ranges in self.by_machine.items() if machine.system == system}
        return Support(kept or self.by_machine, self.written, self.file, self.part)

    def allows(self, release: Release, python: Release) -> bool:
        return any(ranges.matches(release) for m, ranges in self.by_machine.items() if m.python == python[:2])


def supported_torch(project: Project) -> Support | None:
    """Return the torch versions that ``project`` supports, or None if it does not say.

    The places listed in `_places` are tried in order, and the first that mentions torch is used.

    Raises:
        ProjectError: That place is unreadable or is computed at build time, and neither ``[tool.torch-api]`` nor
            ``[tool.torch-compat]`` gives a range to use instead.
    """
    for part, choices in _places(project):
        if isinstance(choices, Support):
            return choices
        if doubtful := [declared for declared in choices.values() if not declared.is_certain]:
            if table := _from_tables(project):
                return table
            if doubtful[0].fault:
                raise ProjectError(f"cannot read {doubtful[0].file}: {doubtful[0].fault}; correct it, or {_REMEDY}")
            what = "extras" if part else "dependencies"
            raise ProjectError(
                f"{doubtful[0].file} computes its {what} in a way that only a build can follow; {_REMEDY}"
            )
        try:
            if support := _combined(project, choices, part):
                return support
        except ProjectError:
            if table := _from_tables(project):
                return table
            raise
    return None


def required_torch(project: Project) -> Support | None:
    """Return the torch versions that the project's required dependencies allow, or None if that is not known.

    Unlike `supported_torch`, this ignores extras, groups and our own tables, which do not bind every user.
    """
    return _combined(project, {"": project.required}, "") if project.required.is_certain else None


def _places(project: Project) -> Iterator[tuple[str, dict[str, Declared] | Support]]:
    """Yield each place in which ``project`` may state its torch versions, in order of precedence.

    Each item is a description of the place, and either a finished `Support` or a dictionary of alternative requirement
    lists, such as one list for each extra.
    """
    yield "", {"": project.required}
    unknown = {"": Declared([], project.unknown_extras_in, is_certain=False)} if project.unknown_extras_in else {}
    yield "the extras", {name: _with_own_extras(project, name) for name in project.optional} | unknown
    main, others = project.requirement_files()
    yield "", {"": Declared.in_files([main])} if main else {}
    if table := _from_tables(project):
        yield "", table
    yield "", {name: Declared.in_files([name]) for name in others}
    yield "the dependency groups", {name: Declared(lines, PYPROJECT) for name, lines in project.groups.items()}


def _with_own_extras(project: Project, name: str) -> Declared:
    """Return the requirements of the extra ``name``, including those of the project's other extras that it refers to.

    For example, in a project named demo, ``all = ["demo[cpu]"]`` also gets the requirements of the extra ``cpu``.
    """
    extras = {canonicalize_name(key): declared for key, declared in project.optional.items()}
    result, included = project.optional[name], [canonicalize_name(name)]
    for extra in included:  # the list grows during the loop, as extras include further extras
        for requirement in filter(None, map(requirement_of, extras[extra].lines)):
            if requirement.name == project.name and not requirement.marker:
                for other in sorted(set(map(canonicalize_name, requirement.extras)) & extras.keys() - set(included)):
                    included.append(other)
                    result = extras[other].after(result)
    return result


def _combined(project: Project, choices: dict[str, Declared], part: str) -> Support | None:
    found = {}
    for name, declared in choices.items():
        try:
            if limits := limits_in(flattened(declared.lines, project.root), project.root):
                found[name] = limits
        except ValueError as error:
            raise ProjectError(f"{declared.file}: {error}, or {_REMEDY}") from error
    # Suppose that one extra has `torch>=2.4` and another has plain `torch`. The second is not a claim to support every
    # version, so ignore it. Keep the lists that limit torch itself or, if there are none, those that limit torchvision
    # or torchaudio.
    for tells in (lambda limit: limit.package == "torch" and limit.is_narrow, lambda limit: limit.is_narrow):
        found = {name: limits for name, limits in found.items() if any(map(tells, limits))} or found
    if not found:
        return None

    everywhere = [Machine(system, python) for system in _SYSTEMS for python in PYTHONS]
    machines = [machine for machine in everywhere if project.allows_python(dotted(machine.python))] or everywhere
    by_machine = {}
    for machine in machines:
        if ranges := [each for name, limits in found.items() for each in _on(machine, limits, name)]:
            by_machine[machine] = _union(ranges)
    if not by_machine:  # No machine that we know satisfies the environment markers, so ignore the markers.
        by_machine = dict.fromkeys(machines, _union([limit.ranges for limits in found.values() for limit in limits]))
    written = " or ".join(dict.fromkeys(map(_written, found.values())))
    return Support(by_machine, written, ", ".join(dict.fromkeys(choices[name].file for name in found)), part)


def _on(machine: Machine, limits: list[Limit], extra: str) -> Iterator[Ranges]:
    """Yield the torch versions that satisfy all of ``limits`` on ``machine``, when ``extra`` is installed.

    If an environment marker names another extra (``extra == "gpu"``), also yield the versions for that extra.
    """
    named = {name for limit in limits for name in re.findall(r'extra == "(.*?)"', str(limit.marker))}
    for chosen in (extra, *sorted(named)):
        applying = [limit for limit in limits if machine.meets(limit.marker, chosen)]
        if any(not limit.is_constraint for limit in applying):
            picks = itertools.product(*(limit.ranges.specifiers for limit in applying))
            clauses = (sum((each.clauses for each in pick), ()) for pick in itertools.islice(picks, _MAX_ALTERNATIVES))
            yield Ranges(tuple(Specifier(tuple(dict.fromkeys(each))) for each in clauses))


def _written(limits: list[Limit]) -> str:
    telling = [limit for limit in limits if limit.is_narrow] or limits[:1]
    return " and ".join(dict.fromkeys(limit.written for limit in telling))


def _union(alternatives: Sequence[Ranges]) -> Ranges:
    return Ranges(tuple(dict.fromkeys(specifier for ranges in alternatives for specifier in ranges.specifiers)))


def _from_tables(project: Project) -> Support | None:
    """Read the ``torch`` key of ``[tool.torch-api]`` or ``[tool.torch-compat]`` in pyproject.toml.

    Both commands read both tables, so a project has to state its range only once.
    """
    for tool in ("torch-api", "torch-compat"):
        table = project.pyproject.get("tool", {}).get(tool)
        if not isinstance(table, dict) or (value := table.get("torch")) is None:
            continue
        texts = value if isinstance(value, list) else [value]
        try:
            if not texts or not all(isinstance(text, str) for text in texts):
                raise ValueError('write versions in quotes, as in ">=2.4"')
            if tool == "torch-compat":
                texts = [f">={dotted(NEWEST_TORCH)}" if torch_names(text) == [NIGHTLY] else text for text in texts]
            ranges = Ranges(tuple(map(typed_range, texts)))
        except ValueError as error:
            raise ProjectError(f"{PYPROJECT}: [tool.{tool}] torch: {error}") from error
        machines = (Machine(system, python) for system in _SYSTEMS for python in PYTHONS)
        written = " or ".join(f"torch{specifier}" for specifier in ranges.specifiers)
        return Support(dict.fromkeys(machines, ranges), written, PYPROJECT, f"[tool.{tool}]")
    return None
