"""Reads a package's Python source with griffe, for the comparison of its API. The code is not run."""

import ast
import codecs
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import griffe

from . import _layout

Sources = Mapping[PurePosixPath, bytes]
"""Python files by their path in a wheel."""

_VARIADIC_NAMES = {griffe.ParameterKind.var_positional: "*args", griffe.ParameterKind.var_keyword: "**kwargs"}


class Code:
    """The code of one release."""

    def __init__(self, sources: Sources, folder: Path) -> None:
        self._sources = sources
        for path in {path.with_suffix(".py") for path in sources}:
            # Put the text of a `.pyi` stub before its module's code, in one file, so that the code's definitions win.
            # griffe's own merging of stubs fails on names that are imported from another top-level package.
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
                continue  # `unread` reports it
        loader.resolve_aliases(implicit=False, external=False)
        self._modules = loader.modules_collection
        for module in self._modules.members.values():
            self._adjust(module)

    def _adjust(self, module: griffe.Module) -> None:
        """Bring griffe's reading of a module in line with what programs can rely on."""
        for name, member in module.members.items():
            if isinstance(member, griffe.Module):
                self._adjust(member)
            elif isinstance(member, griffe.Object):
                _drop_unusable_names(member)
            elif not module.exports and not self.defining_path(member.path):
                member.public = False  # another project's name, which `from ... import *` can bring along
            elif not module.exports and module.is_init_module and member.runtime and not name.startswith("_"):
                member.public = True  # a package without `__all__` offers what it imports from its own modules

    def find(self, name: str) -> griffe.Object | griffe.Alias | None:
        try:
            found: griffe.Object | griffe.Alias = self._modules.get_member(name)
        except (KeyError, ValueError, griffe.AliasResolutionError, griffe.CyclicAliasError):
            return None
        return found

    def defining_path(self, name: str) -> str | None:
        """Where the object that is imported as `name` is defined, if it is defined in this code."""
        try:
            return found.canonical_path if (found := self.find(name)) is not None else None
        except (griffe.AliasResolutionError, griffe.CyclicAliasError):
            return None

    def public_classes(self, module: str) -> Iterator[tuple[str, griffe.Class]]:
        """Each public class of the module and its public submodules, with the dotted name by which users import it."""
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
        """Whether a module's `__getattr__` may supply the name, as it does for lazy imports and deprecated names."""
        parent, _, attribute = name.rpartition(".")
        module = self.find(parent) if parent else None
        if not isinstance(module, griffe.Module) or "__getattr__" not in module.members:
            return False
        return re.search(rf"""["']{re.escape(attribute)}["']""", module.source) is not None


def _drop_unusable_names(subject: griffe.Object) -> None:
    """Give a fixed name to each parameter that no caller passes by name, so that renaming it is no change."""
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
