"""Queries the database and the resolver for the syntax tree's visitors, parsing as few other files as possible."""

import ast
import functools
import re
from collections.abc import Iterable

from .._data.api import INSTANCE, Api, Name
from .._data.calls import added_parameters
from .._names.loaders import loaded_by
from .._names.meanings import Foreign, OwnClass, OwnModule, TorchName
from .._names.outline import Definition
from .._names.resolver import Resolver
from .._source.scopes import Function, Module, Scope, last_name, start, statements_in
from .bindings import IMPORTED, VERSION, Class, Value
from .records import shape_of

_COMMON_BASES: list[Name] = [
    ("torch", "nn", "Module"),
    ("torch", "Tensor"),
    ("torch", "optim", "Optimizer"),
    ("torch", "optim", "lr_scheduler", "LRScheduler"),
    ("torch", "utils", "data", "DataLoader"),
]
_CONSTRUCTOR = re.compile(rb"\n    def __init__\(")
ADDS_NO_METHODS = {Foreign(name) for name in ("object", "abc.ABC", "typing.Generic", "typing.Protocol")}


@functools.lru_cache(maxsize=2**10)
def _members(api: Api, cls: Name) -> set[str]:
    return api.attributes(cls, api.timeline.recorded)


def _owners(api: Api, bases: Name | None, member: str) -> list[Name]:
    """Return the torch classes that have `member` in some release, out of `bases` or else `_COMMON_BASES`."""
    return [base for base in ([bases] if bases else _COMMON_BASES) if member in _members(api, base)]


@functools.lru_cache(maxsize=2**16)
def _differs(api: Api, bases: Name | None, member: str) -> bool:
    """Return whether `member` of the torch class `bases` differs between releases. None tries `_COMMON_BASES`."""
    for base in _owners(api, bases, member):
        found = api.lookup((*base, INSTANCE, member))
        if found.present and (found.missing & api.lookup(base).present or found.varies):
            return True
    return False


@functools.lru_cache(maxsize=2**16)
def _has_grown(api: Api, bases: Name | None, method: str) -> bool:
    """Return whether torch added a parameter to `method` of the class `bases`. None tries `_COMMON_BASES`."""
    return any(added_parameters(api, (*base, INSTANCE, method)) for base in _owners(api, bases, method))


class Lookups:
    def __init__(self, api: Api, resolver: Resolver, module: Module) -> None:
        self._api, self._resolver, self._module = api, resolver, module

    def source_of(self, node: ast.ImportFrom) -> TorchName | OwnModule | Foreign:
        return self._resolver.module(self._module.path, node.module or "", node.level)

    def member(self, source: TorchName | OwnModule | Foreign, name: str, origin: ast.stmt | None = None) -> Value:
        """Return the torch name or the project's module that `name` refers to in the module `source`, or `IMPORTED`."""
        if isinstance(source, Foreign):
            return IMPORTED
        if isinstance(source, TorchName):
            return VERSION if name == "__version__" else TorchName((*source.name, name), origin)
        if isinstance(exported := self._resolver.origin(source, name), TorchName):
            return TorchName(exported.name, origin)
        return self._resolver.submodule(source, name) or IMPORTED

    def starred(self, name: str) -> Value:
        """Return what `name` refers to if an ``import *`` from a module of the project provides it."""
        source = self._resolver.star_source(self._module, name)
        return source and self.member(source, name)

    def replaced_by(self, source: OwnModule, names: Iterable[str]) -> dict[str, Value]:
        """Return those of the variables `names` that ``from source import *`` binds to the project's own code."""
        own = (name for name in names if isinstance(self._resolver.origin(source, name), Definition))
        return {name: IMPORTED for name in own if self._resolver.star_definer([source], name, set())}

    def global_from_torch(self, name: str) -> TorchName | None:
        meaning = self._resolver.name(name, self._module.scope)
        return meaning if isinstance(meaning, TorchName) else None

    def imported(self, node: ast.Import, alias: ast.alias) -> Value:
        """Return what `alias` in the import `node` refers to: a torch name, a module of the project, or `IMPORTED`."""
        meaning = self._resolver.imported(self._module, node, alias)
        if isinstance(meaning, TorchName):
            return TorchName(meaning.name, node)
        return meaning if isinstance(meaning, OwnModule) else IMPORTED

    def torch_import(self, name: str, node: ast.stmt) -> TorchName | None:
        """Return the torch name that `name` stands for after `node`, if only some branches of `node` import that."""
        return self._resolver.torch_import(name, statements_in([node]), self._module)

    def loaded_by(self, node: ast.Assign) -> dict[str, TorchName]:
        return loaded_by(node, self._module.scope_at(start(node)), self._resolver)

    def imported_base(self, node: ast.expr) -> Name | None:
        """Return the torch class that the imported class `node` inherits from, or None for `_COMMON_BASES`."""
        definition = self._resolver.imported_definition(node, self._module)
        base = definition and self._resolver.torch_base(definition)
        return None if base in _COMMON_BASES else base

    def is_class(self, name: Name) -> bool:
        return self._api.lookup(name).is_class

    def public_members(self, module: Name) -> set[str]:
        """Return the names that ``from module import *`` may bind."""
        return {name for name in self._api.attributes(module, self._api.timeline.recorded) if name[0] != "_"}

    def overridden(self, cls: Class, method: str) -> Name | None:
        """Return the torch class whose `method` is overridden by `cls`, if torch may have added a parameter to it."""
        if method == "__init__" or not _has_grown(self._api, cls.base, method):
            return None
        return self.inherited(cls, method, through_super=True)

    def inherited(self, cls: Class, member: str, *, through_super: bool, call: ast.Call | None = None) -> Name | None:
        """Return the torch class from which `cls` inherits `member`.

        Returns None if there is no such class, or if the member is the same in all releases and so needs no check.
        """
        if member == "__init__":
            if not (through_super and (cls.base or (call and self._may_construct_a_torch_base(cls, call)))):
                return None
        elif not _differs(self._api, cls.base, member):
            return None
        scope = self._module.scope_at(start(cls.node))
        node = cls.node
        meaning = (
            OwnClass(scope.child(node)) if isinstance(node, ast.ClassDef) else self._resolver.expression(node, scope)
        )
        found = None
        ancestors = self._resolver.ancestry(meaning.scope)[through_super:] if isinstance(meaning, OwnClass) else []
        for ancestor in ancestors:
            if isinstance(ancestor, TorchName):
                # Python searches a class only after its subclasses. The resolver cannot order torch's classes that
                # way, since it does not know their bases, so skip a class whose subclass is still to come.
                later = ancestors[ancestors.index(ancestor) + 1 :]
                if any(type(each) is TorchName and self._api.is_subclass(each.name, ancestor.name) for each in later):
                    continue
                # A class without a constructor of its own, such as Dataset, passes the call on to the next base.
                is_followed = not ADDS_NO_METHODS.issuperset(later)
                if member == "__init__" and is_followed and lacks_a_constructor(self._api, ancestor.name):
                    return None
                found = found or ancestor.name
                if self._api.lookup((*found, INSTANCE, member)).missing == 0:
                    break
            elif isinstance(ancestor, OwnClass):
                if _defines(ancestor.scope, member):
                    return None
            elif not (found or ancestor in ADDS_NO_METHODS):
                return None
        return found

    def _may_construct_a_torch_base(self, cls: Class, call: ast.Call) -> bool:
        """Return whether `call`, a call of ``super().__init__``, may go to the constructor of a torch class.

        This quick test avoids parsing the file of an imported base class. It gives False if the call has no arguments
        to check, or if the base class visibly defines its own constructor.
        """
        if not any(shape_of(call)[:2]):
            return False
        base = next(iter(getattr(cls.node, "bases", ())), None)
        base = base.value if isinstance(base, ast.Subscript) else base
        if definition := base and self._resolver.imported_definition(base, self._module):
            return not definition.has_match(_CONSTRUCTOR)
        for node in self._module.scope.definitions(last_name(base)):
            if isinstance(node, ast.ClassDef):
                return "__init__" not in self._module.scope.child(node).binders
        return True


def lacks_a_constructor(api: Api, cls: Name) -> bool:
    """Return whether the torch class `cls` has no ``__init__`` in some release."""
    return bool(api.lookup(cls).present & ~api.lookup((*cls, "__init__")).present)


def _defines(cls: Scope, member: str) -> bool:
    """Return whether `cls` may define `member`: as a method, an attribute, or with a call like ``register_buffer``."""
    assert isinstance(cls.node, ast.ClassDef)
    cache, key = cls.module.cache, ("defines", cls, member)
    if key not in cache:
        inside = cls.module.nodes_near(member, within=cls.node)
        cache[key] = member in cls.binders or any(sets(node, member) for node in inside)
    return bool(cache[key])


def sets(node: ast.AST, member: str) -> bool:
    """Return whether `node` may give some object an attribute called `member`."""
    if isinstance(node, ast.Call):
        return any(isinstance(argument, ast.Constant) and argument.value == member for argument in node.args[:-1])
    if isinstance(node, Function):
        return node.name == member
    return last_name(node) == member and isinstance(getattr(node, "ctx", None), ast.Store)
