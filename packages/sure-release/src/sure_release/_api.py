"""Compares a package's public API with that of its last release. The code is read, not run."""

import logging
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import griffe
from packaging.version import Version

from . import _layout
from ._archives import SOURCE_SUFFIXES, Wheel
from ._console import warn
from ._errors import listing
from ._history import History
from ._settings import Settings
from ._tree import Tree

Sources = Mapping[PurePosixPath, bytes]
"""Python files by their path in a wheel."""

# Module attributes of these kinds have public names by convention, but no program imports them.
_INCIDENTAL = re.compile(r"(\w+\.)?(getLogger|get_logger|TypeVar|ParamSpec|TypeVarTuple)\(")


@dataclass(frozen=True, order=True)
class Break:
    name: str
    what: str


def announces_breaks(old: Version, new: Version, settings: Settings) -> bool:
    """Whether the step between two versions tells users to expect breaks: 1.4 to 2.0, 0.4 to 0.5, or 0.0.4 to 0.0.5."""
    if old.is_prerelease and Version(old.base_version) == Version(new.base_version):
        return True
    significant = 1 if old.major or settings.by_commit_time else 2 if old.minor else 3
    before, after = ((each.epoch, *(each.major, each.minor, each.micro)[:significant]) for each in (old, new))
    return after > before


def describe(breaks: Collection[Break], release: str, settings: Settings) -> str:
    step = "raise `leading-number`" if settings.by_commit_time else "take a major version step (below 1.0, a minor one)"
    return listing(
        f"HEAD breaks the public API of {release}:",
        (f"{each.name}: {each.what}" for each in sorted(breaks)),
        f"Restore the old behaviour, or {step}. To accept a change, pass --accept-api-change with its name.",
    )


def committed_sources(history: History, commit: str, wheel: Wheel, tree: Tree, folder: PurePosixPath) -> Sources:
    """The files that an earlier commit would have put into the wheel, judging by where today's files came from."""
    then = [path for path in history.entries(commit) if path.suffix in SOURCE_SUFFIXES and path.is_relative_to(folder)]
    now, sources, name = set(tree.files), _layout.sources(wheel, tree, folder), wheel.metadata.name
    earlier = {}
    for root, source in sources.items():
        is_there = any(path.is_relative_to(source) for path in then)
        if place := (source if is_there else _layout.locate(root, then, folder)):
            earlier[root] = place
    for place in _layout.committed_packages(then, folder):
        # In a flat layout, a folder that is gone counts only if it has the package's name or seems to be renamed.
        was_shipped = place.parent != folder or _layout.spelled_like(place.name, name) or not earlier
        if was_shipped and place / _layout.INIT not in now and not _layout.is_auxiliary(place.name):
            earlier.setdefault(PurePosixPath(place.name), place)
    names = {
        path: root / path.relative_to(place)
        for root, place in earlier.items()
        for path in then
        if path.is_relative_to(place)
    }
    # A file that is still committed but not in the wheel is left out on purpose, or is the contents check's to report.
    shipped = [path for path, name in names.items() if name in wheel.files or path not in now]
    return {names[path]: content for path, content in history.read_many(commit, shipped).items()}


def find_breaks(old: Sources, new: Wheel, accepted: Collection[str]) -> set[Break]:
    """What could break a program written against `old`, except in the objects and modules named in `accepted`."""
    compiled = {_layout.module_of(path) for path in new.files if path.suffix != ".py"} - {None}
    compiled -= set(map(_layout.module_of, new.sources))
    old = {
        path: text for path, text in old.items() if not (_layout.is_test(path) or _layout.module_of(path) in compiled)
    }
    current = {path: text for path, text in new.sources.items() if not _layout.is_test(path)}
    if old.items() <= current.items():
        return set()
    logging.getLogger("griffe").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="api-") as scratch:
        before, after = _Code(old, Path(scratch, "old")), _Code(current, Path(scratch, "new"))
        breaks: set[Break] = set()
        for root in _layout.roots(old, new.metadata.name):
            name = ".".join(_layout.module_of(root) or root.parts)
            if any(part.startswith("_") for part in name.split(".")) or (old_module := before.find(name)) is None:
                continue
            if (new_module := after.find(name)) is not None:
                breaks.update(_compare(old_module, new_module, after))
            elif not any(path.is_relative_to(root) for path in current):
                breaks.add(Break(name, "The import package is gone"))
        names = {*accepted, *filter(None, map(before.defining_path, accepted))}
        for path in sorted(before.unread() | after.unread()):
            warn(f"The API check passed over {path}, which this Python cannot parse.")
    return {each for each in breaks if not any(f"{each.name}.".startswith(f"{name}.") for name in names)}


class _Code:
    """One side of the comparison, loaded with griffe."""

    def __init__(self, sources: Sources, folder: Path) -> None:
        self._sources = sources
        for path, content in sources.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
            for package in path.parents[:-1]:
                (folder / package / _layout.INIT).touch()  # griffe passes over a subfolder that has none
        loader = griffe.GriffeLoader(search_paths=[folder], allow_inspection=False)
        for top in {module[0] for module in map(_layout.module_of, sources) if module}:
            try:
                loader.load(top, try_relative_path=False)
            except (griffe.LoadingError, ImportError):
                continue  # `unread` reports it
        loader.resolve_aliases(implicit=False, external=False)
        self._modules = loader.modules_collection
        for module in self._modules.members.values():
            self._publish_imports(module)

    def _publish_imports(self, module: griffe.Module) -> None:
        """Count what a package without `__all__` imports from its own code as public. griffe counts it as private."""
        for name, member in module.members.items():
            if isinstance(member, griffe.Module):
                self._publish_imports(member)
            elif isinstance(member, griffe.Alias) and module.is_init_module and not module.exports:
                is_own = member.target_path.partition(".")[0] in self._modules.members
                if is_own and member.runtime and not name.startswith("_") and self.defining_path(member.path):
                    member.public = True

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


def _parses(source: bytes) -> bool:
    try:
        compile(source.decode("utf-8-sig"), "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    return True


def _compare(old: griffe.Object | griffe.Alias, new: griffe.Object | griffe.Alias, code: _Code) -> Iterator[Break]:
    for found in griffe.find_breaking_changes(old, new):
        subject = found.obj
        if found.kind is griffe.BreakageKind.RETURN_CHANGED_TYPE:
            continue  # griffe reports this only for a dropped annotation, which no program notices
        if found.kind is griffe.BreakageKind.OBJECT_REMOVED:
            is_incidental = isinstance(subject, griffe.Attribute) and _INCIDENTAL.match(str(subject.value))
            if is_incidental or code.serves_lazily(subject.path):
                continue
        if found.kind is griffe.BreakageKind.CLASS_REMOVED_BASE and _is_harmless_loss(subject, found.old_value[0]):
            continue
        values = (found.old_value, found.new_value)
        parameter = next((value.name for value in values if isinstance(value, griffe.Parameter)), None)
        yield Break(subject.path, found.kind.value + (f" ({parameter})" if parameter else ""))


def _is_harmless_loss(cls: griffe.Object | griffe.Alias, base: str | griffe.Expr) -> bool:
    """Whether a class that no longer lists this base still derives from it, or no program can have relied on it.

    griffe reports by itself each inherited member that goes with the base.
    """
    path = base if isinstance(base, str) else base.canonical_path
    name = path.rpartition(".")[2]
    if name in ("object", "Generic", "ABC") or name.startswith("_"):
        return True
    # Bases are compared by their last name, since a class may move to another module.
    try:
        ancestors = [cls, *cls.mro()] if isinstance(cls, griffe.Class) else []
    except ValueError:  # griffe finds no order for the bases
        return False
    bases = (
        each if isinstance(each, str) else each.canonical_path for ancestor in ancestors for each in ancestor.bases
    )
    return any(each.rpartition(".")[2] == name for each in bases)
