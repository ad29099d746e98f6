"""The lowest layer of the interpreter: the torch version being assumed, and what depends on it."""

import operator
from collections.abc import Callable
from typing import Any

from .._data.api import INSTANCE, Api, Name
from .._source.project import Project
from .._source.scopes import Module
from . import operations
from .values import UNKNOWN, UNSURE, Raised, TorchName, TorchVersion, is_plain

# The traits of an evaluation, as bits.
READ_VERSION = 1
"""It depends on torch's version, so it must be repeated for each."""
AS_TEXT = 2
"""It handled the version in a way that may not be what was meant."""
MAY_RAISE = 4
"""Something in it may raise, for a reason that is not known."""
UNSURE_RAISE = 8
"""It uses torch in a way that may raise on some versions, such as a call whose arguments are not checked."""
UNSURE_EXIT = 16
"""It raises on purpose, under a condition that depends on the version but could not be worked out."""
RAISING = MAY_RAISE | UNSURE_RAISE | UNSURE_EXIT

_MAX_STEPS = 20_000
_COMMON_CLASSES: list[Name] = [("torch", "Tensor"), ("torch", "nn", "Module"), ("torch", "optim", "Optimizer")]


class OutOfSteps(Exception):
    pass


class Machine:
    def __init__(self, api: Api, project: Project) -> None:
        self.api, self.project = api, project
        self.start(0)

    def start(self, point: int, *, meant: bool = False) -> None:
        """Begin an evaluation for one point. With `meant`, operations on version text do what their author meant."""
        self.point, self.meant = point, meant
        self.traits = 0
        self._steps = 0
        self._bit = self.api.timeline.nearest_recorded(point)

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
        """Compute once, or once a point if the result depends on the version. A circular definition is unknown."""
        cache, key_here = module.cache, (key, self.point, self.meant)
        found = cache.get(key) or cache.get(key_here)
        if found is None:

            def outcome() -> Any:
                try:
                    return compute()
                except Raised as raised:
                    return Raised(raised.name)

            cache[key] = (UNKNOWN, 0)
            try:
                found = self.traced(outcome)
            finally:
                del cache[key]
            cache[key_here if found[1] & READ_VERSION else key] = found
        self.traits |= found[1]
        if isinstance(found[0], Raised):
            raise Raised(found[0].name)
        return found[0]

    def version(self) -> str:
        self.traits |= READ_VERSION
        return self.api.timeline.points[self.point].version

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
        self.traits |= READ_VERSION
        return True if found.present & self._bit else False if found.missing & self._bit else UNSURE

    def torch_name(self, name: Name, exception: str) -> Any:
        """The value of a torch name. Raises `exception` in the interpreted code if this point lacks it."""
        if name in (("torch", "__version__"), ("torch", "torch_version", "__version__")):
            return TorchVersion(self.version())
        if name == ("torch", "version", "__version__"):
            return self.version()
        if name[-1] in ("__doc__", "__dict__", "__code__", "__all__", "__members__"):
            return UNSURE
        found = self.api.lookup(name)
        exists = self.exists(name) if found.present or found.missing else UNKNOWN
        if exists is False:
            raise Raised(exception)
        if exists is not True:
            self.traits |= MAY_RAISE | UNSURE_RAISE
        # Values directly in torch or in a class are dtypes and members of enums. Elsewhere they are settings.
        is_object = len(name) == 2 or found.in_class or any(entry[0] != "v" for entry in found.entries)
        return TorchName(name, is_object and not name[-1].startswith("has_"))

    def check_keywords(self, name: Name, keywords: dict[str, Any]) -> None:
        for keyword in keywords:
            if rejects := self.api.keyword(name, keyword)[1]:
                self.traits |= READ_VERSION
                if rejects & self._bit:
                    raise Raised("TypeError")

    def any_object_has(self, member: str) -> Any:
        """``hasattr`` of an object of unknown type. It is taken for a torch object if releases differ in `member`."""
        for owner in _COMMON_CLASSES:
            found = self.api.lookup((*owner, INSTANCE, member))
            if found.present and found.missing:
                return self.exists((*owner, INSTANCE, member)) and UNSURE
        return UNKNOWN
