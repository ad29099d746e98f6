"""Follows a name to its definition. The results depend neither on torch's version nor on how a name is spelled."""

import ast
import builtins
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from .._data.api import COMPANIONS, PACKAGES, Name
from .._source.project import Project, has_word
from .._source.scopes import Function, Module, Scope, decorator_names, last_name, own_bindings, statements_in
from .meanings import Foreign, Meaning, OwnClass, OwnModule, TorchName, Variable

Import = ast.Import | ast.ImportFrom

_MAX_ANCESTORS = 50
_WHOLE_PACKAGES = {TorchName((package,)) for package in PACKAGES}
_STAR_IMPORT = re.compile(rb"import[\s\\]*\*")
IMPORTING_FUNCTIONS = ("import_module", "importorskip", "__import__")


def module_named_in(call: ast.expr) -> TorchName | None:
    """Return the torch module that `call` imports, as ``pytest.importorskip("torch")`` does, or None."""
    match call:
        case ast.Call(args=[ast.Constant(value=str(text))]) if last_name(call.func) in IMPORTING_FUNCTIONS:
            name = tuple(text.split("."))
            is_exact = last_name(call.func) != "__import__" or len(name) == 1
            return TorchName(name) if name[0] in PACKAGES and is_exact and all(name) else None
    return None


def _is_tried(node: Import, scope: Scope, name: str) -> bool:
    """Return whether the import `node` is in the body of a ``try``, and nothing outside the ``try`` binds `name`."""
    binders = scope.binders[name]
    return len(binders) == 1 and isinstance(binders[0], ast.Try) and node in binders[0].body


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
        self._torch_exports: dict[tuple[Path, str], Name | None] = {}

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
        imported, others = set[Meaning](), set[Meaning]()
        for node in definitions:
            if isinstance(node, Import):
                aliases = zip(node.names, own_bindings(node), strict=True)
                imported.update(self.imported(scope.module, node, alias) for alias, bound in aliases if bound == name)
            elif isinstance(node, ast.ClassDef):
                others.add(OwnClass(scope.child(node)))
            elif not (isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)):
                others.add(variable)
            elif not (isinstance(node.value, ast.Constant) and node.value.value is None):
                alias_of = module_named_in(node.value) or self.expression(node.value, scope)
                others.add(variable if alias_of is None or isinstance(alias_of, Variable) else alias_of)
        first, is_torch = (
            next(iter(definitions), None),
            not others and all(isinstance(each, TorchName) for each in imported),
        )
        if len(imported) > 1 and is_torch and isinstance(first, Import) and _is_tried(first, scope, name):
            return self.imported(scope.module, first, first.names[list(own_bindings(first)).index(name)])
        # If one branch imports torch, a mock or a lazy loader in another branch is only a substitute, and is ignored.
        if len(imported) == 1 and imported <= _WHOLE_PACKAGES and not scope.parent:
            return imported.pop()
        # If another definition sets the variable to None, only a torch name is still resolved. Anything else stays a
        # `Variable`, because a later test for None may be a version guard.
        found = imported | others
        only = found.pop() if len(found) == 1 else variable
        return only if isinstance(only, TorchName) or len(definitions) == 1 else variable

    def star_source(self, module: Module, name: str) -> OwnModule | None:
        """Return the project's module from which an ``import *`` in `module` brings `name`, or None."""
        if "*" not in module.scope.binders:
            return None
        key = ("*", name)
        if key not in module.cache:
            module.cache[key] = None
            module.cache[key] = next((each for each in self._starred(module) if self._offers(each, name)), None)
        source: OwnModule | None = module.cache[key]
        return source

    def _starred(self, module: Module) -> list[OwnModule]:
        if "*" not in module.cache:
            # Skip the imports under TYPE_CHECKING: they never run, and may gather every module of a large library.
            running = [
                each for each in module.scope.binders["*"] if last_name(getattr(each, "test", None)) != "TYPE_CHECKING"
            ]
            imports = (node for node in statements_in(running) if isinstance(node, ast.ImportFrom))
            nodes = reversed([node for node in imports if node.names[0].name == "*"])
            sources = (self.module(module.path, node.module or "", node.level) for node in nodes)
            module.cache["*"] = [source for source in sources if isinstance(source, OwnModule)]
        starred: list[OwnModule] = module.cache["*"]
        return starred

    def _offers(self, source: OwnModule, name: str) -> bool:
        content = self.project.content(source.path)
        if hasattr(builtins, name) or not (has_word(content, name.encode()) or _STAR_IMPORT.search(content)):
            return False
        module = self.project.load(source.path)
        return module is not None and (name in module.scope.binders or bool(self.star_source(module, name)))

    def torch_export(self, source: OwnModule, name: str) -> Name | None:
        """Return the torch name that the project's module `source` re-exports as `name`, or None."""
        key = (source.path, name)
        if key not in self._torch_exports:
            self._torch_exports[key] = None
            # Most imported names are defined by a top-level `def` or `class`. A text search shows that without parsing
            # the module.
            content, word = self.project.content(source.path), name.encode()
            is_defined = any(form % word in content for form in (b"\ndef %b(", b"\nclass %b(", b"\nclass %b:"))
            if not is_defined and (has_word(content, word) or _STAR_IMPORT.search(content)):
                self._torch_exports[key] = self._exported(source, name)
        return self._torch_exports[key]

    def _exported(self, source: OwnModule, name: str) -> Name | None:
        module = self.project.load(source.path)
        match module.scope.definitions(name) if module else []:
            case [ast.ImportFrom() as node] if module:
                further = self.module(module.path, node.module or "", node.level)
                if isinstance(further, OwnModule):
                    original = next(alias.name for alias in node.names if (alias.asname or alias.name) == name)
                    return self.torch_export(further, original)
            case []:
                starred = module and self.star_source(module, name)
                return self.torch_export(starred, name) if starred else None
        meaning = self.member(source, name)
        return meaning.name if isinstance(meaning, TorchName) else None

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
