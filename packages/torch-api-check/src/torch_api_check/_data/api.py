"""Looks up a dotted name in the API database: which torch releases have it, with which keywords and defaults.

A *point* is one torch version. A set of points is an integer *mask* with one bit for each (see `_data.releases`). An
*entry* is a string that describes a member of a module or class. Its first letter gives the kind, such as ``m`` for a
module, ``c`` for a class and ``f`` for a function (see `_recorder`).
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from . import signature
from .archive import SHIPPED, Archive
from .behaviour import HIDDEN_DEFAULTS, STAND_INS
from .releases import Timeline, bits, numbers

Name = tuple[str, ...]
"""A dotted name as a tuple, such as ``("torch", "nn")``. `INSTANCE` after a class means an object of that class."""
INSTANCE = "()"
Entries = dict[str, int]
"""Maps each description of a member, such as ``"mtorch.nn"``, to a bit mask of the torch versions where it holds."""

COMPANIONS = ("torchvision", "torchaudio")
"""The libraries that are released together with torch. The database files each under the matching torch release."""
PACKAGES = ("torch", *COMPANIONS)

_DEVICE_WORDS = "npu|hpu|mlu|neuron|musa|xla|tpu|sdaa|supa|gcu|maca|ipu|dml|txda|xpu|hccl|cncl|mccl|privateuseone"
_ADDED_BY_A_VENDOR = re.compile(rf"(?i:(?:^|[._]|(?<=Group))(?:{_DEVICE_WORDS})(?:$|[._]))|^torch\.(?:_C|version)\.")
# These folders of torch hold no Python module, so the database lacks them. Python can still import them.
_DATA_FOLDERS = {("torch", name) for name in ("bin", "include", "lib", "share")}
_DEVICE_FUNCTIONS = {
    "is_available", "device_count", "current_device", "set_device", "synchronize", "empty_cache", "manual_seed_all",
    "get_device_properties", "get_device_capability", "get_device_name",
}  # fmt: skip
# Before torch supported these devices itself, the vendor's package added modules such as `torch.xpu` to torch.
_ONCE_A_VENDORS = {"xpu", "mtia", "hpu"}
# Any library may register operators and classes under these names. Only ``torch.ops.aten`` is torch's own.
_REGISTRIES = (("torch", "ops"), ("torch", "classes"))
_ATEN = ("torch", "ops", "aten")
_LISTED_APART: dict[Name, str] = {_ATEN: "otorch.ops:aten", **{(name,): f"m{name}" for name in COMPANIONS}}
"""Names that may not have been recorded for a release, each with the database's description of it (see `_recorder`)."""
_HEADERS = "<include>"
_CPP = "<cpp>"
# The __getattr__ of nn.Module answers only for parameters, buffers and submodules, never for a method.
_MODULE_CLASS = "torch.nn.modules.module:Module"


def dotted(name: Name) -> str:
    return ".".join(part for part in name if part != INSTANCE)


@dataclass
class Lookup:
    """What the database knows about one dotted name.

    `present` and `missing` are bit masks of torch versions. For a version in neither mask, the answer is unknown.
    """

    entries: Entries = field(default_factory=dict)
    missing: int = 0
    """A bit mask of the torch versions that certainly lack the name, or a module or class that leads to it."""
    in_class: bool = False

    @property
    def present(self) -> int:
        mask = 0
        for points in self.entries.values():
            mask |= points
        return mask

    @property
    def is_class(self) -> bool:
        return any(entry[0] == "c" for entry in self.entries)

    @property
    def is_plain_value(self) -> bool:
        return all(entry[0] in "va" for entry in self.entries)

    @property
    def is_set_on_objects(self) -> bool:
        """True if, in some torch release, the name is an instance attribute that a constructor sets."""
        return "a" in self.entries

    @property
    def as_module(self) -> int:
        return sum(points for entry, points in self.entries.items() if entry[0] == "m")

    @property
    def varies(self) -> bool:
        """True if the name's kind or signature differs between torch releases, or if some release deprecates it."""
        return len(self.entries) > 1 or any("\t" in entry for entry in self.entries)

    def namespaces(self, points: int) -> list["Namespace"]:
        """Return the modules or classes that hold this name's members in the torch versions `points`.

        The list is empty if the name is a function or a plain value.
        """
        entries = (entry.partition("\t")[0] for entry, mask in self.entries.items() if mask & points)
        return [Namespace(entry[1:], entry[0] == "m", entry[0] == "c") for entry in entries if entry[0] in "mco"]


class Namespace(NamedTuple):
    name: str
    """Such as ``torch.nn`` for a module, or ``torch.nn.modules.linear:Linear`` for a class."""
    is_module: bool
    is_class: bool


class Api:
    """The API database that ships with the package, merged with the user's files from ``torch-api record``."""

    def __init__(self, recordings: Sequence[Path] = ()) -> None:
        self._archives = [Archive(path) for path in (SHIPPED, *recordings)]
        shipped, *own = self._archives
        taken = {release.label for release in shipped.releases}
        for archive in own:
            for index, release in enumerate(archive.releases):
                while release.label in taken:  # Two builds report the same version, so make the label unique.
                    release = archive.releases[index] = release._replace(label=f"{release.label}'")
                taken.add(release.label)
        self.timeline = Timeline(shipped.releases, [release for archive in own for release in archive.releases])
        self._points: dict[tuple[Archive, int], int] = {}
        self._namespaces: dict[str, dict[str, Entries]] = {}
        self._lookups: dict[Name, Lookup] = {("torch",): Lookup({"mtorch": self.timeline.recorded})}

    def namespaces(self) -> list[str]:
        return sorted({name for archive in self._archives for name in archive.names()})

    def members(self, namespace: str) -> dict[str, Entries]:
        if namespace not in self._namespaces:
            members = self._namespaces[namespace] = {}
            for archive in self._archives:
                for member, entry, releases in archive.members(namespace):
                    if (archive, releases) not in self._points:
                        labels = (archive.releases[bit].label for bit in bits(releases))
                        self._points[archive, releases] = sum(self.timeline.masks[label] for label in labels)
                    entries = members.setdefault(member, {})
                    entries[entry] = entries.get(entry, 0) | self._points[archive, releases]
        return self._namespaces[namespace]

    def _entries(self, namespace: str, member: str, mask: int) -> Iterator[tuple[str, int]]:
        for entry, points in self.members(namespace).get(member, {}).items():
            if points & mask:
                yield entry, points & mask

    def _search_order(self, namespace: str, mask: int) -> Iterator[tuple[list[str], int]]:
        for alias, points in self._entries(namespace, "<alias>", mask):
            yield [alias], points
            mask &= ~points
        for bases, points in self._entries(namespace, "<bases>", mask):
            yield [namespace, *bases.split()], points
            mask &= ~points
        if mask:
            yield [namespace], mask

    def lookup(self, name: Name) -> Lookup:
        if name not in self._lookups:
            self._lookups[name] = self._look_up(name)
        return self._lookups[name]

    def _look_up(self, name: Name) -> Lookup:
        if apart := _LISTED_APART.get(name):
            recorded = sum(self.members(apart[1:]).get("<self>", {}).values())
            return Lookup({apart: recorded} if recorded else {})
        parent, member = self.lookup(name[:-1]), name[-1]
        if member == INSTANCE:
            return Lookup({entry: mask for entry, mask in parent.entries.items() if entry[0] == "c"}, parent.missing)
        found = Lookup(missing=parent.missing)
        if len(name) > 2 and name[:2] in _REGISTRIES and name[:3] != _ATEN:
            return found
        for entry, mask in parent.entries.items():
            if entry[0] in "mco":
                found.in_class |= entry[0] == "c"
                for order, points in self._search_order(entry[1:].partition("\t")[0], mask):
                    self._search(order, member, points, found, on_instance=name[-2] == INSTANCE)
        # A module can still be imported by its full name where a function of the same name shadows it or its parent
        # package. So look for a module in the versions where nothing was found yet.
        hidden = self.timeline.recorded & ~found.present
        if name[:2] == _ATEN[:2]:
            # torch.ops.aten looks like a module, but as such it lists only the operators that were already used.
            hidden = 0
        for holder, points in self._modules(name[:-1], hidden & ~parent.as_module):
            self._search([holder], member, points, found, on_instance=False)
        for module, points in self._modules(name, hidden & ~found.present):
            found.entries[f"m{module}"] = found.entries.get(f"m{module}", 0) | points
        found.missing &= ~found.present
        # The recorder finds attributes in a constructor's source, and overlooks some ways of setting them. So an
        # attribute does not count as missing between two releases that both have it.
        if found.is_set_on_objects:
            found.missing &= ~(self.timeline.from_oldest(found.present) & self.timeline.before_last(found.present))
        # The database omits dunder names that every module or object has, such as __file__ and __init__. So do not
        # report those as missing.
        if member.startswith("__") and (not found.present or hasattr(object, member)):
            found.missing = parent.missing
        return found

    def _modules(self, name: Name, mask: int) -> Iterator[tuple[str, int]]:
        """Yield each module that ``import name`` gives in the torch versions `mask`, with the versions that give it."""
        namespace = ".".join(name)
        for alias, points in self._entries(namespace, "<alias>", mask):
            yield alias, points
            mask &= ~points
        for _, points in self._entries(namespace, "<self>", mask):
            yield namespace, points

    def _search(self, order: list[str], member: str, mask: int, found: Lookup, *, on_instance: bool) -> None:
        uncertain = 0
        for namespace in order:
            for entry, points in self._entries(namespace, member, mask):
                entry = "v" if entry[1:] in STAND_INS else entry
                if entry == "?" or (entry == "a" and not on_instance):
                    uncertain |= points
                else:
                    found.entries[entry] = found.entries.get(entry, 0) | points
                    mask &= ~points
            uncertain |= self.members(namespace).get("<self>", {}).get("?", 0)
            for attributes, points in self._entries(namespace.partition(":")[0], "<set>", mask) if on_instance else ():
                uncertain |= points if member in attributes.split() else 0
            if on_instance and namespace != _MODULE_CLASS:
                uncertain |= sum(self.members(namespace).get("__getattr__", {}).values())
        found.missing |= mask & ~uncertain

    def hidden_by_a_function(self, name: Name) -> int:
        """Return the torch versions in which the module `name` is shadowed by its own function of the same name.

        This happens when a package runs ``from .map import map``. ``from pkg.map import x`` still works then, but
        ``pkg.map.x`` does not.
        """
        own = self.members(".".join(name)).get(name[-1], {})
        entries = self.lookup(name).entries.items()
        return sum(points & own.get(entry, 0) for entry, points in entries if entry[0] in "fv")

    def is_subclass(self, cls: Name, base: Name) -> bool:
        """Return whether the class `cls` is `base`, or inherits from it, in any torch release."""
        recorded = self.timeline.recorded
        wanted = {each.name for each in self.lookup(base).namespaces(recorded)}
        orders = (self._search_order(each.name, recorded) for each in self.lookup(cls).namespaces(recorded))
        return any(not wanted.isdisjoint(order) for found in orders for order, _ in found)

    def not_callable(self, name: Name) -> int:
        """Return a bit mask of the torch versions in which `name` is a module that cannot be called."""
        if not (modules := self.lookup(name).as_module):
            return 0
        return modules & ~self.lookup((*name, "__call__")).present

    def header(self, path: str) -> tuple[int, int]:
        """Return bit masks of the torch versions that have and that lack the header `path`, such as ``ATen/ATen.h``."""
        headers = self.members(_HEADERS)
        has = sum(headers.get(f"<{path}>", {}).values())
        return has, sum(headers.get("<self>", {}).values()) & ~has

    def cpp_word(self, word: str) -> tuple[int, int]:
        """Return bit masks of the torch versions whose headers do and do not contain the identifier `word`."""
        words = self.members(_CPP)
        has = sum(words.get(word, {}).values())
        return has, sum(words.get("<self>", {}).values()) & ~has

    def cpp_standards(self) -> dict[int, int]:
        """Map each minimum C++ standard, such as 17, to a bit mask of the torch versions whose headers require it."""
        return {int(entry[1:]): points for entry, points in self.members(_CPP).get("<standard>", {}).items()}

    def version_of(self, package: str, label: str) -> str:
        """Return the minor version of torchvision or torchaudio that goes with the torch release `label`, or ""."""
        found = self._entries(package, "<version>", self.timeline.masks[label])
        return next((".".join(entry[1:].split(".")[:2]) for entry, _ in found), "")

    def companion_at(self, package: str, index: int) -> str:
        """Return the version of torchvision or torchaudio that goes with the torch at ``timeline.points[index]``.

        Returns "" if `package` was not recorded with that torch.
        """
        timeline, point = self.timeline, 1 << index
        if point & timeline.past:
            return "0.1.0"
        points = next((mask for mask in timeline.masks.values() if mask & point), timeline.newest)
        recorded = next((numbers(entry[1:]) for entry, _ in self._entries(package, "<version>", points)), ())
        if len(recorded) < 3:
            return ""
        # The database has only the last patch of each torch minor. Each torch patch comes with one patch of the
        # library, so count back from the recorded version.
        later_patches = (points >> index + 1).bit_count()
        return f"{recorded[0]}.{recorded[1]}.{max(recorded[2] - later_patches, 0)}"

    def is_foreign(self, name: Name) -> bool:
        """Return whether `name` is in no torch release, but another package may add it, as with ``torch.npu``."""
        for length in range(2, len(name) + 1):
            found = self.lookup(name[:length])
            if not found.present:
                like_a_device = length == 2 and not _DEVICE_FUNCTIONS.isdisjoint(name[2:3])
                is_unlisted = found.in_class or name[:length] in _DATA_FOLDERS
                return is_unlisted or like_a_device or bool(_ADDED_BY_A_VENDOR.search(dotted(name[:length])))
        return False

    def missing(self, name: Name) -> int:
        """Return a bit mask of the torch versions on which using `name` fails."""
        mask = self.lookup(name).missing
        if mask and self.is_foreign(name):
            return self.missing(name[:-1])
        return mask

    def first_absent(self, name: Name, points: int) -> Name:
        """Return the shortest prefix of the dotted `name` that is missing in any of the torch versions `points`."""
        starts = (name[:length] for length in range(2, len(name) + 1))
        return next(start for start in starts if self.lookup(start).missing & points)

    def unrecorded(self, name: Name, known: int) -> int:
        """Return a bit mask of the torch versions for which the database cannot tell whether a module has `name`.

        The first `known` parts of `name` are assumed to exist.
        """
        for length in range(max(known, 1) + 1, len(name) + 1):
            owner, found = self.lookup(name[: length - 1]), self.lookup(name[:length])
            is_listed = any(not each.is_class for each in owner.namespaces(self.timeline.recorded))
            unknown = owner.present & ~found.present & ~self.missing(name[:length])
            if unknown and is_listed and not name[length - 1].startswith("__"):
                return unknown
        return 0

    def came_from_a_vendor(self, name: Name, points: int) -> bool:
        """Return whether a device vendor's package supplies `name` in the torch versions `points`, which lack it.

        ``torch.xpu.is_available()`` does not count. Code calls it to detect the device, so that call also runs where
        the vendor's package is not installed.
        """
        return self.first_absent(name, points)[-1].lower() in _ONCE_A_VENDORS and name[-1] != "is_available"

    def rejects_assignment(self, name: Name) -> bool:
        """Return whether `name` is a setting of a configuration object that raises on assigning an unknown setting."""
        if name[:2] in _REGISTRIES:
            return False
        return name[-2] == "config" or any(entry[0] == "o" for entry in self.lookup(name[:-1]).entries)

    def attributes(self, name: Name, mask: int, *, inherited: bool = True) -> set[str]:
        """Return the members that the module or class `name` has in any of the torch versions `mask`."""
        return {
            member
            for entry, points in self.lookup(name).entries.items()
            if entry[0] in "mco"
            for order, where in self._search_order(entry[1:].partition("\t")[0], points & mask)
            for namespace in (order if inherited else order[:1])
            for member, entries in self.members(namespace).items()
            if member[0] != "<" and any(kind != "?" and held & where for kind, held in entries.items())
        }

    def signatures(self, name: Name) -> Iterator[tuple[signature.Signature, int]]:
        """Yield each known signature of the function or class `name`, with a bit mask of its torch versions."""
        # The database omits an `__init__` that comes from `object`, so use the class's own signature there.
        if name[-1] == "__init__" and name[-2] != INSTANCE:
            inherited = self.lookup(name[:-1]).present & ~self.lookup(name).present
            yield from ((each, points & inherited) for each, points in self.signatures(name[:-1]) if points & inherited)
        for entry, mask in self.lookup(name).entries.items():
            entry = entry.partition("\t")[0]
            for text, points in self._entries(entry[1:], "<call>", mask) if entry[0] == "c" else [(entry, mask)]:
                if text[0] == "f" and name[-1] != INSTANCE and (parsed := signature.parse(text[1:])):
                    yield parsed, points

    def keyword(self, name: Name, keyword: str) -> tuple[int, int]:
        """Return bit masks of the torch versions in which `name` has the parameter `keyword`, and that reject it."""
        has = rejects = known = native = 0
        for parsed, points in self.signatures(name):
            known |= points
            native |= points if parsed.positional is None else 0
            if keyword in parsed.keywords:
                has |= points
            elif not parsed.takes_any_keyword:
                rejects |= points
        # In some builds, such as 2.7's, the compiler splits the strings that hold C++ signatures, so they could not be
        # recorded. If the releases before and after such a build agree about the keyword, assume that it does too.
        unread = self.lookup(name).present & ~known if native else 0
        minors = [mask for mask in self.timeline.masks.values() if mask & self.timeline.shipped] if unread else []
        for before, between, after in zip(minors, minors[1:], minors[2:], strict=False):
            if between & unread and native & before and native & after:
                has |= between if has & before and has & after else 0
                rejects |= between if rejects & before and rejects & after else 0
        return has, rejects

    def defaults(self, name: Name) -> dict[str, dict[str, int]]:
        """Return ``{parameter: {literal default: bit mask of torch versions}}`` for the function or class `name`."""
        found: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        for parsed, points in self.signatures(name):
            for parameter, default in parsed.defaults.items():
                found[parameter][default.removesuffix(".0")] |= points
        if hidden := HIDDEN_DEFAULTS.get(dotted(name)):
            line = self.timeline
            since = line.recorded & line.matching(f">={hidden.since}")
            found[hidden.parameter] = {hidden.before: line.recorded & ~since, hidden.after: since}
        return found

    def deprecation(self, name: Name) -> tuple[int, str]:
        """Return a bit mask of the torch versions that deprecate `name`, and the latest suggested replacement or ""."""
        mask, replacement = 0, ""
        for entry, points in sorted(self.lookup(name).entries.items(), key=lambda item: item[1]):
            marks = [(entry, points)]
            if entry[0] in "mc" and "\t" not in entry:
                marks = sorted(self._entries(entry[1:], "<self>", points), key=lambda item: item[1])
            for mark, where in marks:
                if "\t" in mark:
                    mask |= where
                    replacement = mark.partition("\t")[2] or replacement
        return mask, replacement
