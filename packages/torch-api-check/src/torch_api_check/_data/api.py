"""Questions about a dotted name: which releases have it, with which keywords and defaults.

A *point* is one version of torch, and a set of points is an integer with one bit for each (see `_data.releases`).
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
"""A dotted name, split. The part `INSTANCE` after a class stands for an object of that class."""
INSTANCE = "()"
Entries = dict[str, int]
"""Each entry that a member has had, with the mask of the points at which it has it."""

COMPANIONS = ("torchvision", "torchaudio")
"""The libraries that are released together with torch. Each is recorded under the torch release that it goes with."""
PACKAGES = ("torch", *COMPANIONS)

_DEVICE_WORDS = "npu|hpu|mlu|neuron|musa|xla|tpu|sdaa|supa|gcu|maca|ipu|dml|xpu|hccl|cncl|mccl|privateuseone"
_ADDED_BY_A_VENDOR = re.compile(rf"(?i:(?:^|[._]|(?<=Group))(?:{_DEVICE_WORDS})(?:$|[._]))|^torch\.(?:_C|version)\.")
# Python can import these folders of torch, although they hold no module and so were not recorded.
_DATA_FOLDERS = {("torch", name) for name in ("bin", "include", "lib", "share")}
_DEVICE_FUNCTIONS = {
    "is_available", "device_count", "current_device", "set_device", "synchronize", "empty_cache", "manual_seed_all",
}  # fmt: skip
# Before torch had these devices, each vendor's package added its own to torch.
_ONCE_A_VENDORS = {"xpu", "mtia", "hpu"}
# Any library may register operators and classes in these, except under ``torch.ops.aten``.
_REGISTRIES = (("torch", "ops"), ("torch", "classes"))
_ATEN = ("torch", "ops", "aten")
_LISTED_APART: dict[Name, str] = {_ATEN: "otorch.ops:aten", **{(name,): f"m{name}" for name in COMPANIONS}}
"""The names that a recording may leave out altogether, each with its entry."""
_HEADERS = "<include>"
_CPP = "<cpp>"
# The __getattr__ of nn.Module answers only for parameters, buffers and submodules, never for a method.
_MODULE_CLASS = "torch.nn.modules.module:Module"


def dotted(name: Name) -> str:
    return ".".join(part for part in name if part != INSTANCE)


@dataclass
class Lookup:
    """What the database knows of one name. At a point in neither `present` nor `missing`, it knows nothing."""

    entries: Entries = field(default_factory=dict)
    missing: int = 0
    """The points at which the name, or a prefix of it, is certainly absent."""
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
        """Whether, in any release, the name is an attribute that a constructor sets."""
        return "a" in self.entries

    @property
    def as_module(self) -> int:
        return sum(points for entry, points in self.entries.items() if entry[0] == "m")

    @property
    def varies(self) -> bool:
        """Whether the releases that have the name differ in its signature, or any has deprecated it."""
        return len(self.entries) > 1 or any("\t" in entry for entry in self.entries)

    def namespaces(self, points: int) -> list["Namespace"]:
        """The modules or classes that list this name's members at `points`. Empty for a function or a plain value."""
        entries = (entry.partition("\t")[0] for entry, mask in self.entries.items() if mask & points)
        return [Namespace(entry[1:], entry[0] == "m", entry[0] == "c") for entry in entries if entry[0] in "mco"]


class Namespace(NamedTuple):
    name: str
    """Such as ``torch.nn`` for a module, or ``torch.nn.modules.linear:Linear`` for a class."""
    is_module: bool
    is_class: bool


class Api:
    """The shipped database, together with any recordings of the user's."""

    def __init__(self, recordings: Sequence[Path] = ()) -> None:
        self._archives = [Archive(path) for path in (SHIPPED, *recordings)]
        shipped, *own = self._archives
        taken = {release.label for release in shipped.releases}
        for archive in own:
            for index, release in enumerate(archive.releases):
                while release.label in taken:  # two builds that report the same version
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
        # A module is importable by its full name even where a function of the same name hides it or its parent.
        hidden = self.timeline.recorded & ~found.present
        if name[:2] == _ATEN[:2]:
            hidden = 0  # torch.ops.aten poses as a module, which holds only the operators that have been used.
        for holder, points in self._modules(name[:-1], hidden & ~parent.as_module):
            self._search([holder], member, points, found, on_instance=False)
        for module, points in self._modules(name, hidden & ~found.present):
            found.entries[f"m{module}"] = found.entries.get(f"m{module}", 0) | points
        found.missing &= ~found.present
        # The recordings leave out what every module or object has, such as __file__ and __init__.
        if member.startswith("__") and (not found.present or hasattr(object, member)):
            found.missing = parent.missing
        return found

    def _modules(self, name: Name, mask: int) -> Iterator[tuple[str, int]]:
        """The modules that ``import name`` gives."""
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
        """The points at which `name` is a module, but its package has bound the name to the module's function of that
        name.

        ``from NAME import x`` still works there, but ``NAME.x`` does not.
        """
        own = self.members(".".join(name)).get(name[-1], {})
        entries = self.lookup(name).entries.items()
        return sum(points & own.get(entry, 0) for entry, points in entries if entry[0] in "fv")

    def not_callable(self, name: Name) -> int:
        """The points at which `name` is a module, and calling it fails."""
        if not (modules := self.lookup(name).as_module):
            return 0
        return modules & ~self.lookup((*name, "__call__")).present

    def header(self, path: str) -> tuple[int, int]:
        """The points that have a header file, such as ``ATen/ATen.h``, and those that lack it."""
        headers = self.members(_HEADERS)
        has = sum(headers.get(f"<{path}>", {}).values())
        return has, sum(headers.get("<self>", {}).values()) & ~has

    def cpp_word(self, word: str) -> tuple[int, int]:
        """The points whose headers have an identifier anywhere, and those whose headers do not."""
        words = self.members(_CPP)
        has = sum(words.get(word, {}).values())
        return has, sum(words.get("<self>", {}).values()) & ~has

    def cpp_standards(self) -> dict[int, int]:
        """Each oldest C++ that torch's headers accept, such as 17, with its points."""
        return {int(entry[1:]): points for entry, points in self.members(_CPP).get("<standard>", {}).items()}

    def version_of(self, package: str, label: str) -> str:
        """The minor of torchvision or torchaudio that was recorded with a release of torch. Empty if none was."""
        found = self._entries(package, "<version>", self.timeline.masks[label])
        return next((".".join(entry[1:].split(".")[:2]) for entry, _ in found), "")

    def companion_at(self, package: str, index: int) -> str:
        """The version of torchvision or torchaudio at one point. Empty if its recording lacks that library."""
        timeline, point = self.timeline, 1 << index
        if point & timeline.past:
            return "0.1.0"
        points = next((mask for mask in timeline.masks.values() if mask & point), timeline.newest)
        recorded = next((numbers(entry[1:]) for entry, _ in self._entries(package, "<version>", points)), ())
        if len(recorded) < 3:
            return ""
        # A minor is recorded from its last patch, and each patch of torch comes with one of the library.
        later_patches = (points >> index + 1).bit_count()
        return f"{recorded[0]}.{recorded[1]}.{max(recorded[2] - later_patches, 0)}"

    def is_foreign(self, name: Name) -> bool:
        """Whether `name` starts with something that no release has, but that another package may well add."""
        for length in range(2, len(name) + 1):
            found = self.lookup(name[:length])
            if not found.present:
                like_a_device = length == 2 and not _DEVICE_FUNCTIONS.isdisjoint(name[2:3])
                is_unlisted = found.in_class or name[:length] in _DATA_FOLDERS
                return is_unlisted or like_a_device or bool(_ADDED_BY_A_VENDOR.search(dotted(name[:length])))
        return False

    def missing(self, name: Name) -> int:
        """The points at which using `name` fails."""
        mask = self.lookup(name).missing
        if mask and self.is_foreign(name):
            return self.missing(name[:-1])
        return mask

    def first_absent(self, name: Name, points: int) -> Name:
        """The shortest prefix of the dotted `name` that any of the points lacks."""
        starts = (name[:length] for length in range(2, len(name) + 1))
        return next(start for start in starts if self.lookup(start).missing & points)

    def unrecorded(self, name: Name, known: int) -> int:
        """The points at which the database cannot tell whether a module has `name`.

        The first `known` parts of the name are taken to exist.
        """
        for length in range(max(known, 1) + 1, len(name) + 1):
            owner, found = self.lookup(name[: length - 1]), self.lookup(name[:length])
            is_listed = any(not each.is_class for each in owner.namespaces(self.timeline.recorded))
            unknown = owner.present & ~found.present & ~self.missing(name[:length])
            if unknown and is_listed and not name[length - 1].startswith("__"):
                return unknown
        return 0

    def came_from_a_vendor(self, name: Name, points: int) -> bool:
        """Whether `name` is for a device whose vendor's package added it to these releases.

        ``torch.xpu.is_available()`` does not count: code calls it to find out, so it runs without that package too.
        """
        return self.first_absent(name, points)[-1].lower() in _ONCE_A_VENDORS and name[-1] != "is_available"

    def rejects_assignment(self, name: Name) -> bool:
        """Whether `name` belongs to a configuration object that raises when an unknown setting is assigned."""
        if name[:2] in _REGISTRIES:
            return False
        return name[-2] == "config" or any(entry[0] == "o" for entry in self.lookup(name[:-1]).entries)

    def attributes(self, name: Name, mask: int, *, inherited: bool = True) -> set[str]:
        """The members that the module or class `name` has at any of the points."""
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
        """Each known signature of a function or a class's constructor, with its points."""
        if name[-1] == "__init__" and name[-2] != INSTANCE:  # The recordings leave out the one that `object` has.
            inherited = self.lookup(name[:-1]).present & ~self.lookup(name).present
            yield from ((each, points & inherited) for each, points in self.signatures(name[:-1]) if points & inherited)
        for entry, mask in self.lookup(name).entries.items():
            entry = entry.partition("\t")[0]
            for text, points in self._entries(entry[1:], "<call>", mask) if entry[0] == "c" else [(entry, mask)]:
                if text[0] == "f" and name[-1] != INSTANCE and (parsed := signature.parse(text[1:])):
                    yield parsed, points

    def keyword(self, name: Name, keyword: str) -> tuple[int, int]:
        """The points at which `name` has this parameter, and those at which it rejects the keyword."""
        has = rejects = known = native = 0
        for parsed, points in self.signatures(name):
            known |= points
            native |= points if parsed.positional is None else 0
            if keyword in parsed.keywords:
                has |= points
            elif not parsed.takes_any_keyword:
                rejects |= points
        # The compiler of some builds, such as 2.7's, cuts up the text of C++ signatures. Such a release counts as its
        # two neighbours do, if they agree.
        unread = self.lookup(name).present & ~known if native else 0
        minors = [mask for mask in self.timeline.masks.values() if mask & self.timeline.shipped] if unread else []
        for before, between, after in zip(minors, minors[1:], minors[2:], strict=False):
            if between & unread and native & before and native & after:
                has |= between if has & before and has & after else 0
                rejects |= between if rejects & before and rejects & after else 0
        return has, rejects

    def defaults(self, name: Name) -> dict[str, dict[str, int]]:
        """For each parameter, its literal defaults and their points."""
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
        """The points at which `name` is deprecated, and the replacement that the newest of them names, if any."""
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
