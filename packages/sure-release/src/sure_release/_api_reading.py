"""Reads a package's Python source with griffe, for the comparison of its API. The code is not run."""

import ast
import codecs
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import griffe

from . import _layout

Sources = Mapping[PurePosixPath, bytes]
"""The contents of Python files, by their path in a wheel."""

_VARIADIC_NAMES = {griffe.ParameterKind.var_positional: "*args", griffe.ParameterKind.var_keyword: "**kwargs"}


class Code:
    """The Python source of one release of a package, as parsed by griffe."""

    def __init__(self, sources: Sources, folder: Path) -> None:
        self._sources = sources
        for path in {path.with_suffix(".py") for path in sources}:
            # Merge a `.pyi` stub and its module into one file, stub first, so that the module's definitions override
            # the stub's. griffe can merge stubs itself, but fails on names that are imported from another top-level
            # package.
            parts = (sources.get(each, b"").removeprefix(codecs.BOM_UTF8) for each in (path.with_suffix(".pyi"), path))
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(b"\n".join(parts))
            for package in path.parents[:-1]:
                (folder / package / _layout.INIT).touch()  # griffe skips a subfolder without `__init__.py`
        loader = griffe.GriffeLoader(search_paths=[folder], allow_inspection=False)
        for top in sorted({module[0] for module in map(_layout.module_of, sources) if module}):
            try:
                loader.load(top, try_relative_path=False)
            except (griffe.LoadingError, ImportError):
                # The method `unread` lists the files that could not be parsed, and the caller warns about them.
                continue
        loader.resolve_aliases(implicit=False, external=False)
        self._modules = loader.modules_collection
        for module in self._modules.members.values():
            self._adjust(module)

    def _adjust(self, module: griffe.Module) -> None:
        """Correct which names griffe takes to be public in `module`, and which parameter names it compares."""
        for name, member in module.members.items():
            if isinstance(member, griffe.Module):
                self._adjust(member)
            elif isinstance(member, griffe.Object):
                _drop_unusable_names(member)
            elif not module.exports and not self.defining_path(member.path):
                # A name that is imported from another project, as by `from ... import *`, is not part of this project's
                # API.
                member.public = False
            elif not module.exports and module.is_init_module and member.runtime and not name.startswith("_"):
                # An `__init__.py` without `__all__` re-exports the names that it imports from the project's own
                # modules.
                member.public = True

    def find(self, name: str) -> griffe.Object | griffe.Alias | None:
        try:
            found: griffe.Object | griffe.Alias = self._modules.get_member(name)
        except (KeyError, ValueError, griffe.AliasResolutionError, griffe.CyclicAliasError):
            return None
        return found

    def defining_path(self, name: str) -> str | None:
        """Return the dotted path of the definition of `name`, or None if it is imported from another project."""
        try:
            return found.canonical_path if (found := self.find(name)) is not None else None
        except (griffe.AliasResolutionError, griffe.CyclicAliasError):
            return None

    def public_classes(self, module: str) -> Iterator[tuple[str, griffe.Class]]:
        """Yield each public class of `module` and its public submodules, with the dotted name that users import."""
        found = self.find(module)
        for member in found.members.values() if isinstance(found, griffe.Module) else ():
            if not member.is_public:
                continue
            if isinstance(member, griffe.Module):
                yield from self.public_classes(member.path)
            elif isinstance(defined := self.find(self.defining_path(member.path) or member.path), griffe.Class):
                yield member.path, defined

    def unread(self) -> set[PurePosixPath]:
        modules = ((path, _layout.module_of(path)) for path in self._sources)
        absent = [path for path, module in modules if module and self.find(".".join(module)) is None]
        return {path for path in absent if not _parses(self._sources[path])}

    def serves_lazily(self, name: str) -> bool:
        """Return whether a module-level `__getattr__` may provide the dotted `name`, as for lazy or deprecated imports.

        This is a guess: the module must define `__getattr__` and mention the name in a string.
        """
        parent, _, attribute = name.rpartition(".")
        module = self.find(parent) if parent else None
        if not isinstance(module, griffe.Module) or "__getattr__" not in module.members:
            return False
        return re.search(rf"""["']{re.escape(attribute)}["']""", module.source) is not None


def _drop_unusable_names(subject: griffe.Object) -> None:
    """Give a fixed name to each parameter that callers never pass by keyword, such as `self` or `*args`.

    Renaming such a parameter is then not reported as an API change.
    """
    for member in subject.members.values():
        if isinstance(member, griffe.Object):
            _drop_unusable_names(member)
    if isinstance(subject, griffe.Function):
        is_method = isinstance(subject.parent, griffe.Class) and "staticmethod" not in subject.labels
        is_operator = subject.is_special and subject.name not in ("__init__", "__new__", "__call__")
        for position, parameter in enumerate(subject.parameters):
            if parameter.kind in _VARIADIC_NAMES:
                parameter.name = _VARIADIC_NAMES[parameter.kind]
            elif is_method and position == 0:
                parameter.name, parameter.kind = "self", griffe.ParameterKind.positional_only
            elif is_operator and parameter.kind is not griffe.ParameterKind.keyword_only:
                parameter.name, parameter.kind = f"argument {position}", griffe.ParameterKind.positional_only


def _parses(source: bytes) -> bool:
    try:
        ast.parse(source.decode("utf-8-sig"))
    except (SyntaxError, ValueError):
        return False
    return True
