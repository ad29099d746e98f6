"""The state of one evaluation: the version of torch that it assumes, and what it has read and done so far.

A *point* is one version of torch, and a set of points is an integer with one bit for each (see `_data.releases`). A
value is *unsure* if it is not known but may depend on torch's version.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._data.api import INSTANCE, Api, Name
from .._names.dependence import COMMIT, Dependence
from .._names.meanings import TorchName
from .._names.resolver import Resolver
from .._source.scopes import Module
from . import operations, strict
from .values import UNKNOWN, UNSURE, Raised, TorchValue, TorchVersion, is_plain

# The constants below are the bits of `Evaluation.traits`. Each records something that happened during an evaluation.
READ_VERSION = 1
"""The evaluated code read torch's version, or asked whether torch has a name. Just using a name does not count."""
AS_TEXT = 2
"""The evaluated code handled the version in an error-prone way, such as comparing it as text."""
MAY_RAISE = 4
"""The evaluated code may raise, for a reason that is not known."""
UNSURE_RAISE = 8
"""The evaluated code uses torch in a way that may raise on some versions, such as a call with unchecked arguments."""
UNSURE_EXIT = 16
"""The evaluated code raises on purpose, under a condition that depends on the version but could not be evaluated."""
USED_TORCH = 32
"""The evaluated code looked up a name inside torch."""
READ_INSTALL = 64
"""The evaluated code asked whether torch is installed."""
READ_BUILD = 128
"""The evaluated code asked for a name that some builds of a release have and other builds lack."""
ACTS = 256
"""The evaluated code may have side effects. Only strict evaluations (see `strict`) set this bit and the next three."""
CHANGEABLE = 512
"""The evaluated code read a variable or called a function that other code may replace."""
READ_NIGHTLY = 1024
"""The evaluated code asked whether torch is a nightly or another pre-release build."""
READ_LOADED = 2048
"""The evaluated code asked for a submodule that is an attribute of its package only after something has imported it."""
READ_COMPANION = 4096
"""The evaluated code read the version of torchvision or torchaudio. Ordinary evaluations set this bit too."""
USED_CHANGED = 8192
"""The evaluated code used a name or keyword that some releases have and others lack."""
USED_FOREIGN = 16384
"""The evaluated code looked up a name that no release has but that other code may add, such as ``torch.ops.fbgemm``."""
RAISING = MAY_RAISE | UNSURE_RAISE | UNSURE_EXIT

_MAX_STEPS = 20_000
_MAX_CALL_DEPTH = 12
_MAX_UNFINISHED = 20
"""Once a question has this many unfinished runs, a further run is given up as soon as it would be cut short."""
_COMMON_CLASSES: list[Name] = [("torch", "Tensor"), ("torch", "nn", "Module"), ("torch", "optim", "Optimizer")]
# Attributes that describe a torch object's contents, so their values differ between releases.
_DESCRIPTIONS = {"__doc__", "__dict__", "__code__", "__all__", "__members__", "__dataclass_fields__", "__annotations__"}

#: The modules whose contents depend on how torch was built.
_OF_THE_BUILD = {("version",), ("cuda", "nccl"), ("backends", "cudnn"), ("backends", "mkldnn")}


class OutOfSteps(Exception):
    """Raised when an evaluation exceeds `_MAX_STEPS`, as it would in an endless loop."""


class _GivenUp(Exception):
    """Ends a run that would be cut short, in an evaluation that accepts only complete runs."""


class Result(NamedTuple):
    """The value of a computation on the torch versions in the bit set `points`."""

    points: int
    value: Any
    traits: int


class _Run(NamedTuple):
    """The results of a computation on all torch versions, and how much of the limits it used."""

    results: list[Result]
    steps: int
    depth: int
    """The length of the longest chain of calls. A run that needed its own result counts as too deep."""


_Unfinished = dict[object, _Run | None]
"""The runs that were cut short while one question was being answered. None marks a run that is still going on."""


class World(NamedTuple):
    """The database and the project's analyses, which all evaluations share."""

    api: Api
    resolver: Resolver
    dependence: Dependence
    strict: bool = False
    """If true, evaluations also look for side effects and reassigned variables, as ``--fix`` needs. See `strict`."""


def at_every_point(world: World, compute: "Computation", *, meant: bool = False) -> list[Result]:
    """Run `compute` for all torch versions, and return one `Result` for each group of versions that agree.

    If the evaluated code raises, the result's value is the `Raised` exception.

    Grouping saves work. ``is_torch_version(">=", "2.5")`` runs once for each version, but gives two groups. The much
    larger code that calls it then runs only twice.
    """
    return _run(world, compute, meant, 0, {}).results


def _run(
    world: World,
    compute: "Computation",
    meant: bool,
    call_depth: int,
    unfinished: _Unfinished,
    only_complete: bool = False,
) -> _Run:
    groups: dict[object, Result] = {}
    remaining, steps, deepest = world.api.timeline.everything, 0, call_depth
    while remaining:
        ev = Evaluation(*world, remaining.bit_length() - 1, remaining, meant, unfinished, only_complete, call_depth)
        try:
            value = compute(ev)
        except Raised as raised:
            value = raised.with_traceback(None)
        remaining &= ~ev.alike
        steps, deepest = max(steps, ev.steps), max(deepest, ev.deepest)
        key = (repr(value), ev.traits) if remaining or groups else None
        groups[key] = Result(ev.alike | (groups[key].points if key in groups else 0), value, ev.traits)
    return _Run(list(groups.values()), steps, deepest - call_depth)


@dataclass(slots=True)
class Evaluation:
    """One run of a computation, on one assumed version of torch.

    Only `_run` creates evaluations. It then copies `alike` and `traits` into a `Result`.
    """

    api: Api
    resolver: Resolver
    dependence: Dependence
    strict: bool
    point: int
    """The assumed torch version, as an index into the timeline's list of versions."""
    alike: int
    """The bit set of torch versions on which the evaluation would have gone the same way so far, and need not rerun."""
    meant: bool
    """If true, version strings behave as their author meant: ``"2.10" < "2.5"`` is false, though Python says true."""
    unfinished: _Unfinished
    only_complete: bool
    """If true, the evaluation raises `_GivenUp` where it would be cut short. See `_MAX_UNFINISHED`."""
    call_depth: int
    deepest: int = 0
    """The greatest `call_depth` that this evaluation has needed, counting the cached results that it used."""
    steps: int = 0
    traits: int = 0

    def step(self, count: int = 1) -> None:
        self.steps += count
        if self.steps > _MAX_STEPS:
            raise OutOfSteps

    def may_call(self) -> bool:
        """Return whether the limit on nested calls allows another one, and record that it was needed."""
        self._needs_depth(1)
        return self.call_depth < _MAX_CALL_DEPTH

    def _needs_depth(self, depth: int) -> None:
        self.deepest = max(self.deepest, self.call_depth + depth)
        if self.only_complete and self.deepest > _MAX_CALL_DEPTH:
            raise _GivenUp

    def _run_anew(self, key: object, compute: "Computation") -> _Run:
        world = World(self.api, self.resolver, self.dependence, self.strict)
        only_complete = self.only_complete or len(self.unfinished) >= _MAX_UNFINISHED
        self.unfinished[key] = None
        try:
            return _run(world, compute, self.meant, self.call_depth, self.unfinished, only_complete)
        except _GivenUp:
            if self.only_complete:
                raise
            unknown = Result(self.api.timeline.everything, UNKNOWN, MAY_RAISE | ACTS * self.strict)
            return _Run([unknown], 0, _MAX_CALL_DEPTH + 1)
        finally:
            del self.unfinished[key]

    def traced(self, compute: Callable[[], Any]) -> tuple[Any, int]:
        """Run `compute`, and return its result with the `traits` bits that this call alone set."""
        before, self.traits = self.traits, 0
        try:
            return compute(), self.traits
        finally:
            self.traits |= before

    def remembered(self, module: Module, key: object, compute: "Computation", *, is_call: bool = False) -> Any:
        """Return the result of `compute` for the assumed torch version, caching it in `module` under `key`.

        The result must not depend on what the cache already holds, or a verdict would depend on which files were
        checked earlier. A run is *cut short* if it nests calls too deeply, or if it needs the result of a run that is
        still going on, which it then sees as `UNKNOWN`. Where that happens depends on the question being answered, so
        such a run is kept in `unfinished`, for this question only.

        The steps of a call count as the caller's, even if the call is cached. A variable has its own limit of steps.
        """
        cache, key = module.cache, ("strict", key) if self.strict else key
        run = cache.get(key) or cache.get((key, self.meant))
        if run and self.call_depth + run.depth <= _MAX_CALL_DEPTH:
            self.step(run.steps * is_call)
        elif (module, key) in self.unfinished:
            self._needs_depth(_MAX_CALL_DEPTH + 1)
            return UNKNOWN
        elif not (run := self.unfinished.get((module, key, self.call_depth))):
            run = self._run_anew((module, key), compute)
            if is_cut_short := self.call_depth + run.depth > _MAX_CALL_DEPTH:
                self.unfinished[module, key, self.call_depth] = run
            else:
                cache[(key, self.meant) if any(result.traits & AS_TEXT for result in run.results) else key] = run
            self.step(run.steps * (is_call or is_cut_short))
        self._needs_depth(run.depth)
        points, value, traits = next(result for result in run.results if result.points >> self.point & 1)
        self.alike &= points
        self.traits |= traits
        if isinstance(value, Raised):
            raise Raised(value.name, value.on_purpose)
        return value

    def version(self) -> str:
        self.traits |= READ_VERSION
        self.alike &= 1 << self.point
        return self.api.timeline.points[self.point].version

    def version_of(self, package: str) -> Any:
        """Return the version of `package`, torchvision or torchaudio, that goes with the assumed torch version."""
        self.version()
        self.traits |= READ_COMPANION
        return self.api.companion_at(package, self.point) or UNSURE

    def is_version(self, text: str) -> bool:
        """Return whether `text` is the assumed torch version.

        Calling `version` makes the evaluation hold for that version alone. This method lets all versions that give the
        same answer share one evaluation.
        """
        return self._is_among(self.api.timeline.by_version.get(text, 0))

    def _is_among(self, points: int) -> bool:
        is_among = bool(points >> self.point & 1)
        self.alike &= points if is_among else ~points
        return is_among

    def as_meant(self, result: Any) -> bool:
        """Return whether to use `result` in place of what Python gives for an operation on a version string.

        `result` is what the author meant, such as False for ``"2.10" < "2.5"``. It is None if the operation cannot go
        wrong. See `operations`.
        """
        if result is None or not self.traits & READ_VERSION:
            return False
        self.traits |= AS_TEXT
        return self.meant

    def compare(self, sign: str, left: Any, right: Any) -> Any:
        if not (is_plain(left) and is_plain(right)):
            return UNKNOWN
        if self.as_meant(meant := operations.compare_as_meant(sign, left, right)):
            return meant
        return operations.run(getattr(operator, sign), left, right)

    def _exists(self, name: Name) -> Any:
        """Return whether the assumed torch version has `name`: True, False or an `Unknown`."""
        found = self.api.lookup(name)
        if found.present == self.api.timeline.recorded:
            return True
        is_foreign = self.api.is_foreign(name)
        if found.present:
            self.traits |= USED_CHANGED if found.missing else 0
        elif (is_foreign or not found.missing) and "_C" not in name:  # The database omits parts of torch's own `_C`.
            self.traits |= USED_FOREIGN
        if is_foreign:
            return UNKNOWN
        if self._is_among(self.api.timeline.extended(found.present)):
            return True
        return False if self._is_among(self.api.timeline.extended(found.missing)) else UNSURE

    def answers_to(self, name: Name) -> Any:
        """Return what ``hasattr`` gives for the torch name `name`.

        If every release in the database has the name, the check is assumed to be for still older releases, and is false
        on those.
        """
        timeline = self.api.timeline
        self.traits |= 0 if self.api.is_foreign(name) else READ_VERSION
        if name[1:-1] in _OF_THE_BUILD or name[1] in ("_C", "distributed") or name[-1] == "__warningregistry__":
            self.traits |= READ_BUILD
        if self.strict and any(each.is_module for each in self.api.lookup(name).namespaces(timeline.recorded)):
            self.traits |= 0 if ".".join(name) in strict.LOADED_WITH_TORCH else READ_LOADED
        if self.api.lookup(name).present == timeline.recorded:
            return self._is_among(timeline.everything & ~timeline.past)
        return self._exists(name)

    def torch_name(self, name: Name, exception: str) -> Any:
        """Return the value of the torch name `name`, or raise `exception` in the evaluated code if it is missing."""
        if name in (("torch", "__version__"), ("torch", "torch_version", "__version__")):
            return TorchVersion(self.version())
        if name[1:] == ("__name__",):  # as in `importlib.metadata.version(torch.__name__)`
            return name[0]
        if name == ("torch", "version", "__version__"):
            return self.version()
        if name[0] != "torch" and name[1:] in (("__version__",), ("version", "__version__")):
            return self.version_of(name[0])
        if name[-1] in _DESCRIPTIONS or name[1:] == COMMIT or (name[0] != "torch" and "__version__" in name):
            return UNSURE
        if name[0] != "torch" and exception == "ModuleNotFoundError":
            self.traits |= MAY_RAISE  # torchvision or torchaudio may not be installed.
            if len(name) == 1:
                return TorchName(name)
        found, exists = self.api.lookup(name), self._exists(name)
        self.traits |= USED_TORCH if len(name) > 1 else 0
        if exists is False:
            raise Raised(exception)
        if exists is not True:
            self.traits |= MAY_RAISE | UNSURE_RAISE
        # A value directly in `torch` or in a class is an object such as a dtype or an enum member. A value elsewhere is
        # a setting, which may be None or false.
        is_object = len(name) == 2 or found.in_class or not found.is_plain_value
        return TorchName(name) if is_object and not name[-1].startswith("has_") else TorchValue(name)

    def check_keywords(self, name: Name, keywords: dict[str, Any]) -> None:
        for keyword in keywords:
            if rejects := self.api.keyword(name, keyword)[1]:
                self.traits |= USED_CHANGED
                if self._is_among(self.api.timeline.extended(rejects)):
                    raise Raised("TypeError")

    def any_object_has(self, member: str, classes: Sequence[Name] = _COMMON_CLASSES) -> Any:
        """Return the result of ``hasattr(obj, member)`` for an object of unknown type.

        The object may be of one of the torch `classes`. If only some releases that have such a class give it the
        member, the result may depend on torch's version, and is `UNSURE`.
        """
        found = ((self.api.lookup(owner), self.api.lookup((*owner, INSTANCE, member))) for owner in classes)
        return UNSURE if any(each.present and each.missing & owner.present for owner, each in found) else UNKNOWN


Computation = Callable[[Evaluation], Any]
