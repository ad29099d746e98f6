"""The lowest layer of the interpreter: the torch version being assumed, and what depends on it."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from .._data.api import INSTANCE, Api, Name
from .._source.project import Project
from .._source.scopes import Module
from . import operations
from .values import UNKNOWN, UNSURE, Raised, TorchName, TorchVersion, is_plain

# The traits of an evaluation, as bits.
READ_VERSION = 1
"""It depends on torch's version."""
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
RAISING = MAY_RAISE | UNSURE_RAISE | UNSURE_EXIT

_MAX_STEPS = 20_000
_COMMON_CLASSES: list[Name] = [("torch", "Tensor"), ("torch", "nn", "Module"), ("torch", "optim", "Optimizer")]
#: Attributes that tell what a torch object has, and so differ between releases.
_DESCRIPTIONS = {"__doc__", "__dict__", "__code__", "__all__", "__members__", "__dataclass_fields__", "__annotations__"}


class OutOfSteps(Exception):
    pass


class Result(NamedTuple):
    """What a computation gives at some points."""

    points: int
    value: Any
    traits: int


class Machine:
    def __init__(self, api: Api, project: Project) -> None:
        self.api, self.project = api, project
        self.start(0)

    def start(self, point: int, *, meant: bool = False) -> None:
        """Begin an evaluation for one point. With `meant`, operations on version text do what their author meant."""
        self.point, self.meant = point, meant
        self.traits = 0
        self.alike = self.api.timeline.everything
        """The points at which the evaluation so far would have gone the same way. They need none of their own."""
        self._steps = 0

    def step(self) -> None:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise OutOfSteps

    def traced(self, compute: Callable[[], Any]) -> tuple[Any, int]:
        """The result, and the traits of this computation alone."""
        before, self.traits = self.traits, 0
        try:
            return compute(), self.traits
        finally:
            self.traits |= before

    def remembered(self, module: Module, key: object, compute: Callable[[], Any]) -> Any:
        """The result of `compute` at this point, from the module's cache. A circular definition is unknown."""
        cache = module.cache
        results = cache.get(key) or cache.get((key, self.meant))
        if results is None:
            cache[key] = [Result(self.api.timeline.everything, UNKNOWN, 0)]
            try:
                results = self._at_every_point(compute)
            finally:
                del cache[key]
            cache[(key, self.meant) if any(result.traits & AS_TEXT for result in results) else key] = results
        points, value, traits = next(result for result in results if result.points >> self.point & 1)
        self.alike &= points
        self.traits |= traits
        if isinstance(value, Raised):
            raise Raised(value.name)
        return value

    def _at_every_point(self, compute: Callable[[], Any]) -> list[Result]:
        """Group all points by their result.

        ``is_torch_version(">=", "2.5")`` runs once for each point, but gives two groups. The much larger code that
        calls it then runs only twice.
        """
        state = self.point, self.traits, self.alike
        steps = most_steps = self._steps
        groups: dict[object, Result] = {}
        remaining = self.api.timeline.everything
        try:
            while remaining:
                self.point, self.traits, self.alike, self._steps = remaining.bit_length() - 1, 0, remaining, steps
                try:
                    value = compute()
                except Raised as raised:
                    value = Raised(raised.name)
                remaining &= ~self.alike
                most_steps = max(most_steps, self._steps)
                key = (repr(value), self.traits) if remaining or groups else None
                groups[key] = Result(self.alike | (groups[key].points if key in groups else 0), value, self.traits)
        finally:
            self.point, self.traits, self.alike = state
        self._steps = most_steps
        return list(groups.values())

    def version(self) -> str:
        self.traits |= READ_VERSION
        self.alike &= 1 << self.point
        return self.api.timeline.points[self.point].version

    def _is_among(self, points: int) -> bool:
        is_among = bool(points >> self.point & 1)
        self.traits |= READ_VERSION
        self.alike &= points if is_among else ~points
        return is_among

    def as_meant(self, result: Any) -> bool:
        """Whether to use `result`, the meant form of an operation, which is None if the operation has no such form."""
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

    def exists(self, name: Name) -> Any:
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
        """``hasattr`` of a torch name. If every recorded release has it, the question is about older ones."""
        timeline = self.api.timeline
        if self.api.lookup(name).present == timeline.recorded:
            return self._is_among(timeline.everything & ~timeline.past)
        return self.exists(name)

    def torch_name(self, name: Name, exception: str) -> Any:
        """The value of a torch name. Raises `exception` in the interpreted code if this point lacks it."""
        if name in (("torch", "__version__"), ("torch", "torch_version", "__version__")):
            return TorchVersion(self.version())
        if name == ("torch", "version", "__version__"):
            return self.version()
        if name[-1] in _DESCRIPTIONS:
            return UNSURE
        found = self.api.lookup(name)
        exists = self.exists(name) if found.present or found.missing else UNKNOWN
        self.traits |= USED_TORCH if len(name) > 1 else 0
        if exists is False:
            raise Raised(exception)
        if exists is not True:
            self.traits |= MAY_RAISE | UNSURE_RAISE
        # Values directly in torch or in a class are dtypes and members of enums. Elsewhere they are settings.
        is_object = len(name) == 2 or found.in_class or any(entry[0] != "v" for entry in found.entries)
        return TorchName(name, is_object and not name[-1].startswith("has_"))

    def check_keywords(self, name: Name, keywords: dict[str, Any]) -> None:
        for keyword in keywords:
            if (rejects := self.api.keyword(name, keyword)[1]) and self._is_among(self.api.timeline.extended(rejects)):
                raise Raised("TypeError")

    def any_object_has(self, member: str) -> Any:
        """``hasattr`` of an object of unknown type. It is taken for a torch object if releases differ in `member`."""
        for owner in _COMMON_CLASSES:
            found = self.api.lookup((*owner, INSTANCE, member))
            if found.present and found.missing:
                return self.exists((*owner, INSTANCE, member)) and UNSURE
        return UNKNOWN
