"""Removes the imports that other fixes have left unused. An import that was already unused is kept.

The edits go into a `Draft`, which collects the edits of one fix.
"""

import ast
import contextlib
import re
import sys
from collections.abc import Iterator

from .._evaluation.strict import LOADED_WITH_TORCH
from .._names.importers import importers, is_inside
from .._names.meanings import Foreign, Meaning, OwnModule, TorchName
from .._names.resolver import Import, Resolver
from .._source.scopes import Module, last_name, own_bindings, start, statements_in
from . import branches
from .edits import Draft, Fix, NoFix

#: Packages that nobody imports for a side effect, so removing an unused import of them is safe.
_QUIET = sys.stdlib_module_names - {"readline", "rlcompleter", "site"}
_QUIET |= {"packaging", "pkg_resources", "importlib_metadata", "pytest", "lightning_utilities"}


def left_unused(module: Module, before: ast.Module, resolver: Resolver) -> Iterator[Fix]:
    """Yield a fix for each import that other fixes have left unused in `module`. `before` is its original tree."""
    tree = module.scope.node
    if module.path.name in ("__init__.py", "conftest.py"):  # Other files may rely on the imports in these two files.
        return
    in_type_comments = re.findall(r"\w+", " ".join(re.findall(r"#\s*type:(.*)", module.text.source)))
    freed = _names_read(before) - _names_read(tree) - set(in_type_comments)
    for node in [each for each in ast.walk(tree) if isinstance(each, Import)] if freed else ():
        for alias, name in zip(node.names, own_bindings(node), strict=True):
            if name in freed and alias.asname != alias.name:
                with contextlib.suppress(NoFix):
                    yield _remove(Draft(module), node, alias, name, resolver)


def _names_read(tree: ast.AST) -> set[str]:
    """Return the names that `tree` reads, including those in doctests, in quoted annotations and in ``__all__``."""
    names: set[str] = set()
    quoting: list[ast.AST] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.arg):  # A test's parameter may refer to an imported pytest fixture.
            names.add(node.arg)
        # A subscript may quote a name, as in `List["Name"]` and `globals()["Name"]`.
        elif isinstance(node, ast.Subscript):
            quoting.append(node.slice)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and ">>>" in node.value:
            quoting.append(node)
        quoting += filter(None, (getattr(node, "annotation", None), getattr(node, "returns", None)))
        is_call = isinstance(node, ast.Call) and last_name(node.func) in ("cast", "eval", "exec", "skipif", "TypeVar")
        if is_call or (isinstance(node, ast.stmt) and "__all__" in own_bindings(node)):
            quoting.append(
                node.args[0] if isinstance(node, ast.Call) and last_name(node.func) == "skipif" and node.args else node
            )
    strings = (part.value for node in quoting for part in ast.walk(node) if isinstance(part, ast.Constant))
    return names | {word for text in strings if isinstance(text, str) for word in re.findall(r"\w+", text)}


def _remove(draft: Draft, node: Import, alias: ast.alias, name: str, resolver: Resolver) -> Fix:
    module, around = draft.module, draft.ancestors(node)
    scope = module.scope_at(start(node))
    # Keep an import under `try` or `with`, since its purpose may be to test whether the import fails.
    is_probe = any(isinstance(each, ast.With) or hasattr(each, "handlers") for each in around)
    if (
        is_probe
        or isinstance(scope.node, ast.ClassDef)
        or any("noqa" in line for line in draft.lines[node.lineno - 1 : node.end_lineno])
    ):
        raise NoFix
    if scope.parent is None and _is_taken_from(module, name, resolver):
        raise NoFix
    draft.claim(node.lineno, node.end_lineno)
    if _may_have_an_effect(module, node, alias, resolver):
        draft.risks("importing the module may have an effect")
    if len(node.names) > 1:
        draft.remove_item(alias, list(node.names))
    else:
        for comment in draft.comments(draft.start(node), (draft.end(node)[0], sys.maxsize)):
            draft.insert_line(node.lineno, draft.indent(node.lineno) + comment)
        branches.remove_statement(draft, node)
    return draft.done()


def _is_taken_from(module: Module, name: str, resolver: Resolver) -> bool:
    """Return whether another file of the project imports, reads or patches `name` through `module`."""
    project, stem = resolver.project, module.path.stem
    dotted_path = re.compile(rb"\b%b\.%b\b" % (re.escape(stem.encode()), name.encode()))
    if any(dotted_path.search(project.content(path)) for path in project.mentioning(stem)):
        return True
    for other, node in importers(resolver, module.path):
        source = (
            resolver.module(other.path, node.module or "", node.level) if isinstance(node, ast.ImportFrom) else None
        )
        # The other file imports the whole module, perhaps under an alias, so search it for `.name` or `"name"`.
        if source != OwnModule(module.path):
            if re.search(rf"""[."']{name}\b""", other.text.source):
                return True
        elif any(alias.name == name for alias in node.names) or (
            node.names[0].name == "*" and "__all__" not in module.scope.binders
        ):
            return True
    return False


def _may_have_an_effect(module: Module, node: Import, alias: ast.alias, resolver: Resolver) -> bool:
    """Return whether the program may rely on a side effect of importing `alias` in the statement `node`."""
    written, level = (alias.name, 0) if isinstance(node, ast.Import) else (node.module or "", node.level)
    source = resolver.module(module.path, written, level)
    package = written.partition(".")[0]
    if _loads_what_is_still_read(module, written, source, alias, resolver):
        return True
    if isinstance(source, OwnModule):
        inner = None if isinstance(node, ast.Import) else resolver.submodule(source, alias.name)
        is_loaded_anyway = source.path.name == "__init__.py" and is_inside(module.path, source.path.parent)
        stays = is_loaded_anyway or (isinstance(node, ast.ImportFrom) and len(node.names) > 1)
        loaded = (resolver.project.load(each.path) for each in (inner, None if stays else source) if each)
        return any(_acts_on_import(each) for each in loaded if each)
    if isinstance(source, Foreign):
        others = (each for each in module.scope.node.body if isinstance(each, ast.ImportFrom))
        stays = any(each.module == written and each.names != [alias] for each in others)
        return package not in _QUIET and not stays
    # `import torch.utils.checkpoint` has an effect: other modules can then use that submodule without importing it.
    return isinstance(node, ast.Import) and not alias.asname and "." in written


def _loads_what_is_still_read(
    module: Module, written: str, source: Meaning, alias: ast.alias, resolver: Resolver
) -> bool:
    """Return whether `module` still reads, as an attribute, a submodule that the import of `alias` loads.

    For example, ``from xml.etree import ElementTree`` is what makes ``xml.etree.ElementTree`` work after ``import
    xml``.
    """
    loaded = [source, resolver.member(source, alias.name)]
    for word in {written.rpartition(".")[2], alias.name} - {""}:
        for node in module.nodes_near(word):
            if isinstance(node, ast.Attribute) and node.attr == word:
                meaning = resolver.expression(node, module.scope_at(start(node)))
                is_always_there = isinstance(meaning, TorchName) and ".".join(meaning.name) in LOADED_WITH_TORCH
                if meaning in loaded and not is_always_there:
                    return True
    return False


def _acts_on_import(module: Module) -> bool:
    for node in statements_in(module.scope.node.body):
        is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        patches = isinstance(node, ast.Assign) and isinstance(node.targets[0], (ast.Attribute, ast.Subscript))
        decorators = {last_name(getattr(each, "func", each)) for each in getattr(node, "decorator_list", ())}
        if is_call or patches or any("register" in name for name in decorators):
            return True
    return False
