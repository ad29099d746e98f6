"""Compares a package's public API with that of its last release."""

import builtins
import logging
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import griffe
from packaging.version import Version

from . import _layout
from ._api_reading import Code, Sources
from ._archives import SOURCE_SUFFIXES, Wheel
from ._console import warn
from ._errors import ReleaseError, listing
from ._history import History
from ._settings import TABLE, Settings
from ._tree import Tree

# Matches the value of a module attribute such as `logger = getLogger(...)` or `T = TypeVar(...)`. These attributes have
# public names, but no user imports them, so removing one does not count as an API break.
_INCIDENTAL = re.compile(r"(\w+\.)?(getLogger|get_logger|TypeVar|ParamSpec|TypeVarTuple)\(")


@dataclass(frozen=True, order=True)
class Break:
    name: str
    what: str


def announces_breaks(old: Version, new: Version, settings: Settings) -> bool:
    """Return whether going from version `old` to `new` tells users to expect API breaks.

    Examples that do: 1.4 to 2.0, 0.4 to 0.5, 0.0.4 to 0.0.5, and 2.0rc1 to 2.0.
    """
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
    """Return the Python files that a wheel built from the earlier `commit` would contain, by their path in the wheel.

    `commit` is not built. Its layout is inferred from where the files of `wheel`, which was built from HEAD, lie in the
    repository.
    """
    files = history.entries(commit).keys()
    then = [path for path in files if path.suffix in SOURCE_SUFFIXES]
    now, name = set(tree.files), wheel.metadata.name
    # If `folder` had no Python files in the earlier commit, the package has moved, so search the whole repository.
    within = folder if any(path.is_relative_to(folder) for path in then) else PurePosixPath()
    earlier = {}
    for root, source in _layout.sources(wheel, tree, folder).items():
        if any(path.is_relative_to(source) for path in then):
            earlier[root] = source
            continue
        # The module `demo.py` may have become the package `demo/` since that commit, or the reverse. Try both forms.
        for form in (root, root.with_suffix("" if root.suffix else ".py")):
            if place := _layout.locate(form, then, within):
                earlier[form] = place
                break
    for root, place in _layout.implied_sources(files, folder, name, earlier, has_roots=bool(earlier)).items():
        if now.isdisjoint((place, place / _layout.INIT)):
            earlier[root] = place
    names = {
        path: root / path.relative_to(place)
        for root, place in earlier.items()
        for path in then
        if path.is_relative_to(place)
    }
    # Ignore a file that HEAD still has but that the new wheel lacks. Either the build leaves it out on purpose, or
    # `check_contents` reports it as missing.
    shipped = [path for path, name in names.items() if name in wheel.files or path not in now]
    return {names[path]: content for path, content in history.read_many(commit, shipped).items()}


def find_breaks(old: Sources, new: Wheel, accepted: Collection[str]) -> set[Break]:
    """Return the API changes from the sources `old` to the wheel `new` that could break a user's program.

    Changes to the objects and modules named in `accepted` are left out.
    """
    compiled = {_layout.module_of(path) for path in new.files if path.suffix != ".py"} - {None}
    compiled -= set(map(_layout.module_of, new.sources))
    old = {
        path: text for path, text in old.items() if not (_layout.is_test(path) or _layout.module_of(path) in compiled)
    }
    current = {path: text for path, text in new.sources.items() if not _layout.is_test(path)}
    if old.items() <= current.items():
        return set()
    logging.getLogger("griffe").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="api-") as scratch, _griffe_errors(new.metadata.name):
        before, after = Code(old, Path(scratch, "old")), Code(current, Path(scratch, "new"))
        breaks: set[Break] = set()
        for root in _layout.roots(old, new.metadata.name):
            name = ".".join(_layout.module_of(root) or root.parts)
            if any(part.startswith("_") for part in name.split(".")) or before.find(name) is None:
                continue
            if after.find(name) is not None:
                breaks.update(_compare(name, before, after))
            elif not any(path.is_relative_to(root) for path in current):
                breaks.add(Break(name, "The import package is gone"))
        names = {*accepted, *filter(None, map(before.defining_path, accepted))}
        for path in sorted(before.unread() | after.unread()):
            warn(f"The API check passed over {path}, which this Python cannot parse.")
    return {each for each in breaks if not any(f"{each.name}.".startswith(f"{name}.") for name in names)}


@contextmanager
def _griffe_errors(package: str) -> Iterator[None]:
    try:
        yield
    except (griffe.GriffeError, RecursionError) as error:
        raise ReleaseError(
            f"The API of {package} could not be compared: {error}\n"
            f'To release without that check, add "api" to `skip-checks` under [{TABLE}].'
        ) from None


def _compare(name: str, before: Code, after: Code) -> Iterator[Break]:
    old, new = before.find(name), after.find(name)
    assert old is not None and new is not None
    for found in griffe.find_breaking_changes(old, new):
        if not _is_harmless(found, before, after):
            values = (found.old_value, found.new_value)
            parameter = next((value.name for value in values if isinstance(value, griffe.Parameter)), None)
            yield Break(found.obj.path, found.kind.value + (f" ({parameter})" if parameter else ""))
    for path, old_class in before.public_classes(name):
        if isinstance(new_class := after.find(after.defining_path(path) or path), griffe.Class):
            for base in _ancestors(old_class) - _ancestors(new_class):
                yield Break(new_class.path, f"Base class was removed ({base})")


def _is_harmless(found: griffe.Breakage, before: Code, after: Code) -> bool:
    subject = found.obj
    match found.kind:
        case griffe.BreakageKind.RETURN_CHANGED_TYPE:
            return True  # griffe reports this only when a return annotation was removed
        case griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE:
            # Changing a value, such as that of `__version__`, is not an API break. Only some griffe releases report it.
            return True
        case griffe.BreakageKind.CLASS_REMOVED_BASE:
            return True  # `_compare` checks base classes itself, because griffe ignores indirect bases
        case griffe.BreakageKind.OBJECT_CHANGED_KIND:
            # griffe classifies an assignment such as `old_name = new_name` as an attribute, even if `new_name` is a
            # function or class. Replacing a function with such an alias, or the reverse, breaks no caller.
            sides = (subject, before.find(subject.path))
            values = (
                each.value for each in sides if isinstance(each, griffe.Attribute) and "module-attribute" in each.labels
            )
            return any(isinstance(value, griffe.ExprName | griffe.ExprAttribute) for value in values)
        case griffe.BreakageKind.OBJECT_REMOVED:
            defined = before.find(before.defining_path(subject.path) or subject.path) or subject
            is_incidental = isinstance(subject, griffe.Attribute) and bool(_INCIDENTAL.match(str(subject.value)))
            # A method that was defined under `if TYPE_CHECKING` never existed at run time, so removing it breaks
            # nothing.
            only_for_types = not defined.runtime and isinstance(defined.parent, griffe.Class)
            return is_incidental or only_for_types or after.serves_lazily(subject.path)
    return False


def _ancestors(cls: griffe.Class) -> set[str]:
    """Return the names of the direct and indirect base classes of `cls` that users may rely on, as in `isinstance`.

    The names have no module prefix, so that moving a base class to another module does not count as a change.
    """
    try:
        classes = [cls, *cls.mro()]
    except ValueError:  # griffe cannot compute the MRO
        classes = [cls]
    paths = (base if isinstance(base, str) else base.canonical_path for each in classes for base in each.bases)
    names = {path.rpartition(".")[2] for path in paths} - {"object", "Generic", "ABC"}
    # Add the bases of built-in classes, so that changing a base from Exception to ValueError does not look like
    # removing Exception.
    builtin = (getattr(builtins, name, None) for name in names)
    names |= {base.__name__ for each in builtin if isinstance(each, type) for base in each.__mro__[:-1]}
    return {name for name in names if not name.startswith("_")}
