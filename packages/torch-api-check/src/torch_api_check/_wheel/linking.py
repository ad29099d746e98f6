"""What the dynamic loader would not find, if a wheel's libraries were loaded after ``import torch``.

Python loads an extension with all its symbols at once, and torch keeps its own out of the global scope. So a symbol
must come from a library that the extension needs, directly or through others.
"""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .elf import Library
from .exports import Build, Exports
from .names import (
    CUDA_LIBRARY,
    RENAMED_LIBRARY,
    RUNTIME_LIBRARY,
    RUNTIME_SYMBOL,
    STABLE_SYMBOL,
    TORCH_LIBRARY,
    TORCH_SYMBOL,
)


class Missing(NamedTuple):
    name: str
    needed_by: str
    instead: str | None = None
    """For a library, the release's own version of it. For a symbol, the library that has it but is not linked."""


@dataclass
class Outcome:
    """Whether a wheel loads on one release, and what it is missing there."""

    build: Build
    missing_libraries: list[Missing] = field(default_factory=list)
    missing_symbols: list[Missing] = field(default_factory=list)
    torch_symbols: set[str] = field(default_factory=set)
    """All the symbols that the wheel needs from torch, found or not."""
    other_libraries: set[str] = field(default_factory=set)
    """The libraries needed from the system or from another package, which are not checked."""
    other_symbols: set[str] = field(default_factory=set)
    """The needed symbols that are not torch's by their names, and for which no library could be found."""
    unlinked: set[str] = field(default_factory=set)
    """The wheel's libraries that use torch's symbols, but link to none of its libraries."""

    @property
    def loads(self) -> bool:
        return not self.missing_libraries and not self.missing_symbols


@dataclass
class _Scope:
    """The libraries in which the loader looks for one library's symbols."""

    own: set[Library] = field(default_factory=set)
    outside: set[str] = field(default_factory=set)
    """The names that the wheel's libraries ask for, and that the wheel does not provide."""


class Linker:
    def __init__(self, libraries: Sequence[Library], exports: Exports, *, brings_cuda: bool) -> None:
        """`brings_cuda` says that the wheel requires NVIDIA's packages itself, so that it does not rely on torch's."""
        self._libraries, self._exports, self._brings_cuda = libraries, exports, brings_cuda
        self._by_name: dict[str, list[Library]] = defaultdict(list)
        for library in libraries:
            for name in library.names:
                self._by_name[name].append(library)
        self._wanted = {library: set(self._wanted_by(library)) for library in libraries}
        wanted = {symbol for symbols in self._wanted.values() for symbol in symbols}
        self._definers: dict[str, set[Library]] = defaultdict(set)
        for library in libraries:
            for symbol in wanted & library.defined:
                self._definers[symbol].add(library)
        self._known = set(filter(exports.knows, wanted))

    def _wanted_by(self, library: Library) -> Iterator[str]:
        """The symbols that a library may need from torch or the wheel.

        These are its undefined symbols, except the runtimes' and those whose version shows them to be a third party's.
        """
        for symbol, source in library.undefined.items():
            is_third_party = source and source not in self._by_name and not TORCH_LIBRARY.match(source)
            if not is_third_party and not RUNTIME_SYMBOL.match(symbol):
                yield symbol

    def outcome(self, build: Build) -> Outcome:
        outcome = Outcome(build)
        # A library that torch has loaded hides the wheel's copy of the same name.
        libraries = [each for each in self._libraries if not each.names & build.libraries.keys()]
        closures = {library: self._closure(library, build) for library in libraries}
        for library in libraries:
            # A library that another one pulls in also sees that one's dependencies. An extension module is loaded
            # directly, by Python.
            is_module = f"PyInit_{posixpath.basename(library.path).partition('.')[0]}" in library.defined
            loaders = [closures[library]] if is_module else [each for each in closures.values() if library in each.own]
            scope = _Scope(
                set().union(*(each.own for each in loaders)), set().union(*(each.outside for each in loaders))
            )
            self._find_libraries(library, closures[library], outcome)
            self._find_symbols(library, scope, outcome)
        outcome.missing_libraries.sort()
        outcome.missing_symbols.sort()
        return outcome

    def _closure(self, root: Library, build: Build) -> _Scope:
        scope, waiting = _Scope({root}), [root]
        while waiting:
            library = waiting.pop()
            for name in map(posixpath.basename, library.needed):
                if name in build.libraries or name not in self._by_name:
                    scope.outside.add(name)
                    continue
                folder, copies = posixpath.dirname(library.path), self._by_name[name]
                nearest = [each for each in copies if posixpath.dirname(each.path) == folder] or copies
                waiting += set(nearest) - scope.own
                scope.own.update(nearest)
        return scope

    def _find_libraries(self, library: Library, closure: _Scope, outcome: Outcome) -> None:
        libraries = outcome.build.libraries
        brought = {*libraries, *(name for needed in libraries.values() for name in needed)} - {"libcuda.so.1"}
        for name in closure.outside.intersection(map(posixpath.basename, library.needed)) - brought:
            stem = name.partition(".so")[0]
            other_version = min((each for each in brought if each.partition(".so")[0] == stem), default=None)
            is_torchs_copy = RENAMED_LIBRARY.match(name) and any(name in b.libraries for b in self._exports.builds)
            if TORCH_LIBRARY.match(name) or is_torchs_copy:
                outcome.missing_libraries.append(Missing(name, library.path))
            elif CUDA_LIBRARY.match(name) and other_version and not self._brings_cuda:
                outcome.missing_libraries.append(Missing(name, library.path, other_version))
            elif not RUNTIME_LIBRARY.match(name):
                outcome.other_libraries.add(name)

    def _find_symbols(self, library: Library, scope: _Scope, outcome: Outcome) -> None:
        linked = _with_needed({name for name in scope.outside if TORCH_LIBRARY.match(name)}, outcome.build)
        has_third_party = any(
            not any(kind.match(name) for kind in (TORCH_LIBRARY, CUDA_LIBRARY, RUNTIME_LIBRARY))
            for name in scope.outside - outcome.build.libraries.keys()
        )
        for symbol in self._wanted[library]:
            definers = self._definers.get(symbol, set())
            is_known, is_stable = symbol in self._known, STABLE_SYMBOL.match(symbol)
            # A package may load one of its libraries globally, for the others to use without linking to it.
            if definers & scope.own or (definers and not is_known):
                continue
            # A third party may have a name that torch exports too, such as BLAS's sgemm_.
            if (
                TORCH_SYMBOL.match(symbol)
                or (is_stable and (is_known or linked))
                or (not has_third_party and (is_known or is_stable))
            ):
                outcome.torch_symbols.add(symbol)
                exporters = self._exports.exporters(symbol, outcome.build)
                if not linked:
                    outcome.unlinked.add(library.path)
                if not (exporters & linked if linked else exporters):
                    outcome.missing_symbols.append(Missing(symbol, library.path, min(exporters, default=None)))
            elif has_third_party:
                continue
            elif linked and symbol.startswith("_Z"):  # as when a source file was left out of the build
                outcome.missing_symbols.append(Missing(symbol, library.path))
            else:
                outcome.other_symbols.add(symbol)


def _with_needed(names: set[str], build: Build) -> set[str]:
    more = {needed for name in names for needed in build.libraries.get(name, ())} - names
    return _with_needed(names | more, build) if more else names
