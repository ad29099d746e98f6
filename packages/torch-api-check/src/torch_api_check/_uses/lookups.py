"""Following a name from one file into the project's other modules, to see whether it leads to torch."""

import ast
import functools
import re

from .._data.api import INSTANCE, Api, Name
from .._guards.conditions import Conditions
from .._guards.values import Foreign, OwnClass, TorchName
from .._source.scopes import Module, Scope, start
from .bindings import Class

# Projects re-export torch's modules under these names, to make the import optional or lazy.
_MODULE_NAMES = {"torch", "th", "nn", "F", "functional", "dist", "distributed", "optim", "Tensor", "Module"}
_COMMON_BASES: list[Name] = [
    ("torch", "nn", "Module"),
    ("torch", "Tensor"),
    ("torch", "optim", "Optimizer"),
    ("torch", "optim", "lr_scheduler", "LRScheduler"),
    ("torch", "utils", "data", "DataLoader"),
]
_ADDS_NO_METHODS = re.compile(r"(.*\.)?(object|ABC|Generic|Protocol)")


@functools.lru_cache(maxsize=2**16)
def _differs(api: Api, bases: Name | None, member: str) -> bool:
    """Whether releases differ in this member of a class, or of any class that projects often inherit from."""
    for base in [bases] if bases else _COMMON_BASES:
        found = api.lookup((*base, INSTANCE, member))
        if found.present and (
            found.missing & api.lookup(base).present or len(found.entries) > 1 or "\t" in min(found.entries)
        ):
            return True
    return False


class ProjectLookups:
    def __init__(self, api: Api, conditions: Conditions, module: Module) -> None:
        self._api, self._conditions, self._module = api, conditions, module
        self._ancestries: dict[Class, list[object]] = {}

    def reexported(self, node: ast.ImportFrom, name: str) -> Name | None:
        """The torch name that ``from .compat import nn`` stands for."""
        if name not in _MODULE_NAMES:
            return None
        interpreter = self._conditions.interpreter
        path = interpreter.project.imported_from(self._module.path, node)
        value = path and self._conditions.once(lambda: interpreter.module_variable(path, name))
        return value.name if isinstance(value, TorchName) else None

    def public_members(self, module: Name) -> set[str]:
        """What ``from module import *`` may bind."""
        return {name for name in self._api.attributes(module, self._api.timeline.recorded) if name[0] != "_"}

    def inherited(self, cls: Class, member: str, *, through_super: bool) -> Name | None:
        """The torch class from which `cls` gets a member. None also if all releases agree on that member."""
        if member == "__init__":
            if not (through_super and cls.base):
                return None
        elif not _differs(self._api, cls.base, member):
            return None
        defined = re.compile(
            rf"""def {member}\b|\b{member}\s*(:[^=\n]+)?=(?!=)|^\s*{member}:|["']{member}["']\s*,""", re.M
        )
        found = None
        for ancestor in self._ancestry(cls)[through_super:]:
            if isinstance(ancestor, TorchName):
                found = found or ancestor.name
                if self._api.lookup((*found, INSTANCE, member)).missing == 0:
                    break
            elif isinstance(ancestor, Scope):
                assert isinstance(ancestor.node, ast.ClassDef)
                if defined.search(ancestor.module.lines_of(ancestor.node)):
                    return None
            elif not (found or (isinstance(ancestor, Foreign) and _ADDS_NO_METHODS.fullmatch(ancestor.name))):
                return None
        return found

    def _ancestry(self, cls: Class) -> list[object]:
        if cls not in self._ancestries:
            conditions, node = self._conditions, cls.node
            scope = self._module.scope_at(start(node))
            value = OwnClass(scope.child(node)) if isinstance(node, ast.ClassDef) else conditions.value(node, scope)
            found = (
                conditions.once(lambda: list(conditions.interpreter.ancestry(value.scope)))
                if isinstance(value, OwnClass)
                else None
            )
            # Python puts a base that several classes share after the last of them.
            shared = found if isinstance(found, list) else []
            self._ancestries[cls] = [item for index, item in enumerate(shared) if item not in shared[index + 1 :]]
        return self._ancestries[cls]
