"""Follows a name to its definition. The results depend neither on torch's version nor on how a name is spelled."""

import ast
import builtins
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._data.api import COMPANIONS, Name
from .._source.project import Project, has_word
from .._source.scopes import (
    Function,
    Module,
    Scope,
    decorator_names,
    index_of,
    last_name,
    own_bindings,
    start,
    statements_in,
)
from .loaders import WHOLE_PACKAGES, loaded_by, module_named_in
from .meanings import Foreign, Meaning, OwnClass, OwnModule, TorchName, Variable
from .outline import Definition, find_definition

Import = ast.Import | ast.ImportFrom

_MAX_ANCESTORS = 50
_PLAIN_BASES = {"nn.Module", "torch.nn.Module", "object"}
_STAR_IMPORT = re.compile(rb"import[\s\\]*\*")


def _original(node: ast.ImportFrom, variable: str) -> str:
    """Return the name that `node` imports as `variable`."""
    return next(alias.name for alias in node.names if (alias.asname or alias.name) == variable)


def _is_passed_on(module: Module, name: str) -> bool:
    """Return whether `module` can have `name` only from a single ``from ... import``."""
    definitions = module.scope.definitions(name)
    return len(definitions) < 2 and all(isinstance(node, ast.ImportFrom) for node in definitions)


def _merged(lines: list[list[Meaning]]) -> Iterator[Meaning]:
    """Merge `lines`, the method resolution orders of a class's bases, so that no class precedes its subclasses."""
    while lines := [line for line in lines if line]:
        free = (line[0] for line in lines if not any(line[0] in other[1:] for other in lines))
        yield (first := next(free, lines[0][0]))
        lines = [[each for each in line if each != first] for line in lines]


class Resolver:
    def __init__(self, project: Project) -> None:
        self.project = project
        self._submodules: dict[tuple[OwnModule, str], OwnModule | None] = {}
        self._origins: dict[tuple[Path, str], TorchName | Definition | None] = {}
        self._torch_bases: dict[tuple[Path, str], Name | None] = {}

    def module(self, importer: Path, name: str, level: int = 0) -> TorchName | OwnModule | Foreign:
        """Return what ``import name`` finds in the file `importer`. `level` counts the dots of a relative import."""
        first = name.partition(".")[0]
        if not level and first == "torch":
            return TorchName(tuple(name.split(".")))
        path = None if not level and first in sys.stdlib_module_names else self.project.find(importer, name, level)
        # Python prefers an installed package to a project folder of the same name that has no __init__.py, such as
        # packaging/.
        if path and not level and path.suffix != ".py" and (first in COMPANIONS or not any(path.glob("*.py"))):
            path = None
        if path:
            return OwnModule(path)
        return TorchName(tuple(name.split("."))) if not level and first in COMPANIONS else Foreign(name)

    def imported(self, module: Module, node: Import, alias: ast.alias) -> Meaning:
        """Return what `alias`, one of the names in the import statement `node`, refers to."""
        if isinstance(node, ast.Import):
            return self.module(module.path, alias.name if alias.asname else alias.name.partition(".")[0])
        source = self.module(module.path, node.module or "", node.level)
        if isinstance(source, OwnModule) and source.path == module.path:  # `from . import x` in an __init__.py
            return self.submodule(source, alias.name)
        return self.member(source, alias.name)

    def expression(self, node: ast.expr, scope: Scope) -> Meaning:
        """Return what `node` refers to, if it is a name or a chain of attributes such as ``a.b.c``."""
        if isinstance(node, ast.Name):
            return self.name(node.id, scope)
        if isinstance(node, ast.Attribute):
            return self.member(self.expression(node.value, scope), node.attr)
        return None

    def name(self, name: str, scope: Scope) -> Meaning:
        if holder := scope.holder(name):
            return self._defined(name, holder)
        source = self.star_source(scope.module, name)
        return self.member(source, name) if source else Foreign(name)

    def member(self, owner: Meaning, name: str) -> Meaning:
        if isinstance(owner, TorchName):
            return TorchName((*owner.name, name))
        if isinstance(owner, Foreign):
            return Foreign(f"{owner.name}.{name}")
        if isinstance(owner, OwnClass):
            classes = (each.scope for each in self.ancestry(owner.scope) if isinstance(each, OwnClass))
            home = next((cls for cls in classes if name in cls.binders or name in cls.setters), None)
            if home is None:
                return None
            return Variable(home, name) if name in home.setters else self._defined(name, home)
        if not isinstance(owner, OwnModule):
            return None
        if module := self.project.load(owner.path):
            if name in module.scope.binders:
                return self._defined(name, module.scope) or self.submodule(owner, name)
            if not self.submodule(owner, name) and (source := self.star_source(module, name)):
                return self.member(source, name)
        return self.submodule(owner, name)

    def submodule(self, package: OwnModule, name: str) -> OwnModule | None:
        if (package, name) not in self._submodules:
            folder = package.path.parent if package.path.name == "__init__.py" else package.path
            path = None if folder.suffix == ".py" else self.project.submodule(folder, name)
            self._submodules[package, name] = OwnModule(path) if path else None
        return self._submodules[package, name]

    def _defined(self, name: str, scope: Scope) -> Meaning:
        cache, key = scope.module.cache, (Resolver, scope, name)
        if key not in cache:
            cache[key] = None  # A circular definition finds this None, which ends the recursion.
            cache[key] = self._agreed_definition(name, scope)
        meaning: Meaning = cache[key]
        return meaning

    def _agreed_definition(self, name: str, scope: Scope) -> Meaning:
        """Return what `name` refers to if all its definitions in `scope` agree, and otherwise a plain `Variable`."""
        if name in scope.parameters:
            if name == scope.receiver and scope.parent:
                return OwnClass(scope.parent, is_instance="classmethod" not in decorator_names(scope.node))
            return Variable(scope, name)
        variable, definitions = Variable(scope, name), scope.definitions(name)
        writers = () if scope.parent else scope.module.reassigned_globals.get(name, ())
        definitions = [*definitions, *(node for function in writers for node in function.definitions(name))]
        found, loaded = set[Meaning](), set[Meaning]()
        for node in definitions:
            if isinstance(node, Import):
                found.add(self._bound_by(node, name, scope.module))
            elif isinstance(node, ast.ClassDef):
                found.add(OwnClass(scope.child(node)))
            elif isinstance(node, ast.Assign) and name in (modules := loaded_by(node, scope, self)):
                loaded.add(modules[name])
            elif not (isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)):
                found.add(variable)
            elif not (isinstance(node.value, ast.Constant) and node.value.value is None):
                alias_of = module_named_in(node.value) or self.expression(node.value, scope)
                found.add(variable if alias_of is None or isinstance(alias_of, Variable) else alias_of)
        found |= loaded
        # If a failed import falls back to a substitute, such as a mock, the name stays a `Variable`, because a later
        # test of it may be a version guard. A whole package, such as `torch`, is in every release and is resolved.
        if len(found) > 1 and (preferred := self.torch_import(name, definitions, scope.module)):
            is_package = preferred in WHOLE_PACKAGES and not scope.parent
            if is_package or all(isinstance(each, TorchName) for each in found):
                return TorchName(preferred.name)
        # If another definition sets the variable to None, only a torch name is still resolved, for the same reason.
        only = found.pop() if len(found) == 1 else variable
        is_sure = len(definitions) == 1 or all(isinstance(node, Import) for node in definitions)
        return only if is_sure or isinstance(only, TorchName) else variable

    def _bound_by(self, node: Import, name: str, module: Module) -> Meaning:
        aliases = dict(zip(own_bindings(node), node.names, strict=True))
        return self.imported(module, node, aliases[name])

    def torch_import(self, name: str, statements: Iterable[ast.stmt], module: Module) -> TorchName | None:
        """Return the torch name that the variable `name` stands for, if only some of its definitions import that.

        The definitions are those among `statements`. Any that is not an import, such as a mock or a lazy loader, is
        only a substitute, and is ignored. So is another import from torch in the ``except`` of a tried import.
        """
        imports = [node for node in statements if isinstance(node, Import) and name in own_bindings(node)]
        meanings = [self._bound_by(node, name, module) for node in imports]
        if not (imports and isinstance(first := meanings[0], TorchName) and set(map(type, meanings)) == {TorchName}):
            return None
        if len(set(meanings)) == 1:
            return TorchName(first.name, imports[0] if len(imports) == 1 else None)
        tries = (node for node in module.nodes_near(name) if isinstance(node, ast.Try) and imports[0] in node.body)
        is_tried = any(index_of([node], start(imports[-1])) is not None for node in tries)
        return TorchName(first.name, imports[0]) if is_tried else None

    def star_source(self, module: Module, name: str) -> OwnModule | None:
        """Return the project's module that defines `name`, if a chain of ``import *`` brings it into `module`."""
        if "*" not in module.scope.binders:
            return None
        key = ("*", name)
        if key not in module.cache:
            module.cache[key] = self.star_definer(self._starred(module), name, {module.path})
        source: OwnModule | None = module.cache[key]
        return source

    def _starred(self, module: Module) -> list[OwnModule]:
        if "*" not in module.cache:
            # Skip the imports under TYPE_CHECKING: they never run, and may gather every module of a large library.
            running = [
                each
                for each in module.scope.binders.get("*", ())
                if last_name(getattr(each, "test", None)) != "TYPE_CHECKING"
            ]
            imports = (node for node in statements_in(running) if isinstance(node, ast.ImportFrom))
            nodes = reversed([node for node in imports if node.names[0].name == "*"])
            sources = (self.module(module.path, node.module or "", node.level) for node in nodes)
            module.cache["*"] = [source for source in sources if isinstance(source, OwnModule)]
        starred: list[OwnModule] = module.cache["*"]
        return starred

    def star_definer(self, sources: Iterable[OwnModule], name: str, seen: set[Path]) -> OwnModule | None:
        """Return the module that defines `name`, following ``import *`` from the first of `sources` that offers it.

        `seen` collects the modules that were searched, since modules may import each other.
        """
        for source in () if hasattr(builtins, name) else sources:
            content, is_new = self.project.content(source.path), source.path not in seen
            seen.add(source.path)
            may_offer = is_new and (has_word(content, name.encode()) or _STAR_IMPORT.search(content))
            module = self.project.load(source.path) if may_offer else None
            if module is None or not module.may_export(name):
                continue
            if name in module.scope.binders:
                return source
            if definer := self.star_definer(self._starred(module), name, seen):
                return source if self.submodule(source, name) else definer
        return None

    def origin(self, source: OwnModule, name: str) -> TorchName | Definition | None:
        """Follow `name` in the project's module `source` through re-exports, to a torch name or to its definition.

        Unlike `member`, this does not parse the module that defines a function or class.
        """
        key = (source.path, name)
        if key not in self._origins:
            self._origins[key] = None
            content, word = self.project.content(source.path), name.encode()
            if definition := find_definition(source, content, name):
                self._origins[key] = definition
            elif (has_word(content, word) or _STAR_IMPORT.search(content)) and (
                module := self.project.load(source.path)
            ):
                found = (
                    self._imported_origin(module, name) if _is_passed_on(module, name) else self.member(source, name)
                )
                self._origins[key] = found if isinstance(found, (TorchName, Definition)) else None
        return self._origins[key]

    def _imported_origin(self, module: Module, name: str) -> TorchName | Definition | None:
        """Return the `origin` of `name`, if one ``from ... import`` at the top level of `module` binds it."""
        match module.scope.definitions(name):
            case [ast.ImportFrom() as node]:
                source = self.module(module.path, node.module or "", node.level)
                original = _original(node, name)
                if isinstance(source, TorchName):
                    return TorchName((*source.name, original))
                return self.origin(source, original) if isinstance(source, OwnModule) else None
            case [] if not self.submodule(OwnModule(module.path), name) and (starred := self.star_source(module, name)):
                return self.origin(starred, name)
        return None

    def imported_definition(self, node: ast.expr, module: Module) -> Definition | None:
        """Return the function or class that the name `node` refers to, if `module` imports it from the project."""
        name = last_name(node)
        if isinstance(node, ast.Attribute):
            owner = self._imported_module(node.value, module)
            found = self.origin(owner, name) if isinstance(owner, OwnModule) else None
        else:
            found = self._imported_origin(module, name)
        return found if isinstance(found, Definition) else None

    def _imported_module(self, node: ast.expr, module: Module) -> OwnModule | None:
        """Return the project's module that `node`, such as ``models.base``, names. This parses no other file."""
        if isinstance(node, ast.Attribute):
            package = self._imported_module(node.value, module)
            return package and self.submodule(package, node.attr)
        name = last_name(node)
        match module.scope.definitions(name):
            case [ast.ImportFrom() as statement]:
                source = self.module(module.path, statement.module or "", statement.level)
                return self.submodule(source, _original(statement, name)) if isinstance(source, OwnModule) else None
            case [ast.Import() as statement, *_] if isinstance(
                found := self._bound_by(statement, name, module), OwnModule
            ):
                return found
        return None

    def torch_base(self, cls: Definition) -> Name | None:
        """Return the first torch class among the ancestors of `cls`, or None.

        If that class is nn.Module, the result may be None too, which saves parsing the modules of the ancestors.
        """
        key = (cls.module.path, cls.name)
        if key not in self._torch_bases:
            self._torch_bases[key] = None
            meaning = None if self._has_only_plain_bases(cls) else self.member(cls.module, cls.name)
            ancestors = self.ancestry(meaning.scope) if isinstance(meaning, OwnClass) else []
            self._torch_bases[key] = next((each.name for each in ancestors if isinstance(each, TorchName)), None)
        return self._torch_bases[key]

    def _has_only_plain_bases(self, cls: Definition) -> bool:
        """Return whether text searches show that `cls` inherits from no torch class other than nn.Module."""
        if (bases := cls.bases()) is None:
            return False
        for name in set(bases) - _PLAIN_BASES:
            base: TorchName | Definition | None = find_definition(cls.module, cls.content, name)
            if not base and (imported := cls.import_of(name)):
                source = self.module(cls.module.path, *imported)
                if isinstance(source, Foreign):
                    continue
                base = self.origin(source, name) if isinstance(source, OwnModule) else None
            if not isinstance(base, Definition) or self.torch_base(base) not in (None, ("torch", "nn", "Module")):
                return False
        return True

    def functions(self, meaning: Meaning) -> list[Scope]:
        """Return the project's functions that the resolved name `meaning` may refer to."""
        if not isinstance(meaning, Variable):
            return []
        scope, found = meaning.scope, []
        for node in scope.definitions(meaning.name):
            if isinstance(node, Function):
                found.append(scope.child(node))
        return found

    def ancestry(self, cls: Scope) -> list[Meaning]:
        """Return `cls` and then its ancestors, in method resolution order."""
        cache, key = cls.module.cache, ("ancestry", cls)
        if key not in cache:
            cache[key] = [OwnClass(cls)]
            cache[key] = [OwnClass(cls), *_merged(list(self._lines_of_bases(cls)))][:_MAX_ANCESTORS]
        ancestry: list[Meaning] = cache[key]
        return ancestry

    def own_ancestry(self, cls: Scope) -> list[Scope]:
        """Return `cls` and those of its ancestors that the project defines."""
        return [each.scope for each in self.ancestry(cls) if isinstance(each, OwnClass)]

    def _lines_of_bases(self, cls: Scope) -> Iterator[list[Meaning]]:
        """Yield the `ancestry` of each base of `cls`. For a base from outside the project, yield just that base."""
        assert isinstance(cls.node, ast.ClassDef)
        assert cls.parent is not None
        for base in cls.node.bases:
            meaning = self.expression(base.value if isinstance(base, ast.Subscript) else base, cls.parent)
            yield self.ancestry(meaning.scope) if isinstance(meaning, OwnClass) else [meaning]
