"""The state of one evaluation: the version of torch that it assumes, and what it has read and done so far.

A *point* is one version of torch, and a set of points is an integer with one bit for each (see `_data.releases`). A
value is *unsure* if it is not known but may depend on torch's version.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._data.api import INSTANCE, Api, Name
from .._names.dependence import Dependence
from .._names.meanings import TorchName
from .._names.resolver import Resolver
from .._source.scopes import Module
from . import operations, strict
from .values import UNKNOWN, UNSURE, Raised, TorchValue, TorchVersion, is_plain

# A *trait* is a fact about how an evaluation went, such as that it read torch's version. Each trait is one bit.
READ_VERSION = 1
"""It asked for torch's version, or whether torch has a name. Merely using a name does not count."""
AS_TEXT = 2
"""It handled the version in a way that may not be what was meant."""
MAY_RAISE = 4
"""Something in it may raise, for a reason that is not known."""
UNSURE_RAISE = 8
"""It uses torch in a way that may raise on some versions, such as a call whose arguments are not checked."""
UNSURE_EXIT = 16
"""It raises on purpose, under a condition that depends on the version but could not be worked out."""
USED_TORCH = 32
"""It looked up a name inside torch."""
READ_INSTALL = 64
"""It asked whether torch is installed."""
READ_BUILD = 128
"""It asked for a name that some builds of one release have and others lack."""
ACTS = 256
"""It may have done more than work out a value. This trait and those below are set only by a strict evaluation."""
CHANGEABLE = 512
"""It read a flag or called a helper that other code may replace."""
READ_NIGHTLY = 1024
"""It asked whether torch is a build between releases."""
READ_LOADED = 2048
"""It asked for a module that is an attribute of its package only once something has imported it."""
READ_COMPANION = 4096
"""It read the version of torchvision or torchaudio. Any evaluation sets this trait."""
RAISING = MAY_RAISE | UNSURE_RAISE | UNSURE_EXIT

_MAX_STEPS = 20_000
_COMMON_CLASSES: list[Name] = [("torch", "Tensor"), ("torch", "nn", "Module"), ("torch", "optim", "Optimizer")]
#: Attributes that tell what a torch object has, and so differ between releases.
_DESCRIPTIONS = {"__doc__", "__dict__", "__code__", "__all__", "__members__", "__dataclass_fields__", "__annotations__"}

#: The modules whose contents depend on how torch was built.
_OF_THE_BUILD = {("version",), ("cuda", "nccl"), ("backends", "cudnn"), ("backends", "mkldnn")}


class OutOfSteps(Exception):
    """The evaluation has taken too long, as it would on an endless loop."""


class Result(NamedTuple):
    """What a computation gives at some points."""

    points: int
    value: Any
    traits: int


class World(NamedTuple):
    """What every evaluation may read."""

    api: Api
    resolver: Resolver
    dependence: Dependence
    strict: bool = False
    """Whether to also look for side effects and changing variables, as a fix needs. See `strict`."""


def at_every_point(
    world: World, compute: "Computation", *, meant: bool = False, outer: "Evaluation | None" = None
) -> list[Result]:
    """Group all points by what `compute` gives there. An exception of the evaluated code is given as a value.

    ``is_torch_version(">=", "2.5")`` runs once for each point, but gives two groups. The much larger code that calls it
    then runs only twice.
    """
    groups: dict[object, Result] = {}
    steps, depth = (outer.steps, outer.call_depth) if outer else (0, 0)
    remaining = world.api.timeline.everything
    while remaining:
        ev = Evaluation(*world, remaining.bit_length() - 1, remaining, meant, steps, depth)
        try:
            value = compute(ev)
        except Raised as raised:
            value = raised.with_traceback(None)
        remaining &= ~ev.alike
        if outer:
            outer.steps = max(outer.steps, ev.steps)
        key = (repr(value), ev.traits) if remaining or groups else None
        groups[key] = Result(ev.alike | (groups[key].points if key in groups else 0), value, ev.traits)
    return list(groups.values())


@dataclass(slots=True)
class Evaluation:
    """One run of a computation, on one assumed version of torch.

    Only `at_every_point` makes these. It copies `alike` and `traits` into a `Result`.
    """

    api: Api
    resolver: Resolver
    dependence: Dependence
    strict: bool
    point: int
    """The index in the timeline of the version that is assumed."""
    alike: int
    """The points at which the evaluation so far would have gone the same way, and so need not be repeated."""
    meant: bool
    """Whether operations on version text do what their author meant, in place of what Python does."""
    steps: int
    call_depth: int
    traits: int = 0

    def step(self) -> None:
        self.steps += 1
        if self.steps > _MAX_STEPS:
            raise OutOfSteps

    def traced(self, compute: Callable[[], Any]) -> tuple[Any, int]:
        """Run `compute`. Returns its result, and the traits that it added, apart from those of earlier work."""
        before, self.traits = self.traits, 0
        try:
            return compute(), self.traits
        finally:
            self.traits |= before

    def remembered(self, module: Module, key: object, compute: "Computation") -> Any:
        """The result of `compute` at this point, from the module's cache. A circular definition is unknown."""
        cache, key = module.cache, ("strict", key) if self.strict else key
        results = cache.get(key) or cache.get((key, self.meant))
        if results is None:
            cache[key] = [Result(self.api.timeline.everything, UNKNOWN, 0)]
            try:
                results = at_every_point(
                    World(self.api, self.resolver, self.dependence, self.strict), compute, meant=self.meant, outer=self
                )
            finally:
                del cache[key]
            cache[(key, self.meant) if any(result.traits & AS_TEXT for result in results) else key] = results
        points, value, traits = next(result for result in results if result.points >> self.point & 1)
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
        """The version of the torchvision or torchaudio that goes with the assumed torch."""
        self.version()
        self.traits |= READ_COMPANION
        return self.api.companion_at(package, self.point) or UNSURE

    def is_version(self, text: str) -> bool:
        """Whether `text` is the assumed version. Unlike a call of `version`, this keeps the other points together."""
        return self._is_among(self.api.timeline.by_version.get(text, 0))

    def _is_among(self, points: int) -> bool:
        is_among = bool(points >> self.point & 1)
        self.alike &= points if is_among else ~points
        return is_among

    def as_meant(self, result: Any) -> bool:
        """Whether to use `result`, which is what the author of an operation on version text meant it to give.

        `result` is None if the operation cannot be mistaken. See `operations`.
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
        """Whether this point has a torch name: True, False or an unknown."""
        found = self.api.lookup(name)
        if found.present == self.api.timeline.recorded:
            return True
        if self.api.is_foreign(name):
            return UNKNOWN
        if self._is_among(self.api.timeline.extended(found.present)):
            return True
        return False if self._is_among(self.api.timeline.extended(found.missing)) else UNSURE

    def answers_to(self, name: Name) -> Any:
        """The result of ``hasattr`` for a torch name. If every recorded release has it, the test is
        for older releases.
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
        """The value of a torch name. Raises `exception` in the evaluated code if this point lacks it."""
        if name in (("torch", "__version__"), ("torch", "torch_version", "__version__")):
            return TorchVersion(self.version())
        if name == ("torch", "version", "__version__"):
            return self.version()
        if name[0] != "torch" and name[1:] in (("__version__",), ("version", "__version__")):
            return self.version_of(name[0])
        if name[-1] in _DESCRIPTIONS or (name[0] != "torch" and "__version__" in name):
            return UNSURE
        if name[0] != "torch" and exception == "ModuleNotFoundError":
            self.traits |= MAY_RAISE  # torchvision or torchaudio may not be installed.
            if len(name) == 1:
                return TorchName(name)
        found = self.api.lookup(name)
        exists = self._exists(name) if found.present or found.missing else UNKNOWN
        self.traits |= USED_TORCH if len(name) > 1 else 0
        if exists is False:
            raise Raised(exception)
        if exists is not True:
            self.traits |= MAY_RAISE | UNSURE_RAISE
        # Values directly in torch or in a class are dtypes and members of enums. Elsewhere they are settings.
        is_object = len(name) == 2 or found.in_class or not found.is_plain_value
        return TorchName(name) if is_object and not name[-1].startswith("has_") else TorchValue(name)

    def check_keywords(self, name: Name, keywords: dict[str, Any]) -> None:
        for keyword in keywords:
            if (rejects := self.api.keyword(name, keyword)[1]) and self._is_among(self.api.timeline.extended(rejects)):
                raise Raised("TypeError")

    def any_object_has(self, member: str) -> Any:
        """The result of ``hasattr`` on an object of unknown type.

        The object may be torch's, so the result is unsure if only some releases give a common class this member.
        """
        found = (self.api.lookup((*owner, INSTANCE, member)) for owner in _COMMON_CLASSES)
        return UNSURE if any(each.present and each.missing for each in found) else UNKNOWN


Computation = Callable[[Evaluation], Any]
