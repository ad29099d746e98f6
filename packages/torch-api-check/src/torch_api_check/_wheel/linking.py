"""Predicts which libraries and symbols would be missing if a wheel were loaded after ``import torch``.

Python resolves all of an extension's symbols when it loads the extension, and torch does not load its libraries with
``RTLD_GLOBAL``. So each symbol must come from a library that the extension links to, directly or indirectly.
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
    """For a missing library, the version that torch has instead. For a symbol, an unlinked library that has it."""


@dataclass
class Outcome:
    """The result of simulating the load of a wheel on one torch release, with everything that is missing."""

    build: Build
    missing_libraries: list[Missing] = field(default_factory=list)
    missing_symbols: list[Missing] = field(default_factory=list)
    torch_symbols: set[str] = field(default_factory=set)
    """All the symbols that the wheel needs from torch, found or not."""
    other_libraries: set[str] = field(default_factory=set)
    """The libraries needed from the system or from another package, which are not checked."""
    other_symbols: set[str] = field(default_factory=set)
    """The needed symbols that do not look like torch's, and that no known library defines."""
    unlinked: set[str] = field(default_factory=set)
    """The wheel's libraries that use torch's symbols without linking to any torch library."""

    @property
    def loads(self) -> bool:
        return not self.missing_libraries and not self.missing_symbols


@dataclass
class _Scope:
    """The libraries in which the loader looks for one library's symbols."""

    own: set[Library] = field(default_factory=set)
    outside: set[str] = field(default_factory=set)
    """The names of the libraries that the wheel links to but does not provide."""


class Linker:
    def __init__(self, libraries: Sequence[Library], exports: Exports, *, brings_cuda: bool) -> None:
        """`brings_cuda` says that the wheel requires NVIDIA's packages itself instead of relying on torch's."""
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
        """Yield the undefined symbols of `library` that may have to come from torch or from the wheel.

        That excludes the symbols of runtimes such as libstdc++, and versioned symbols of a third party's library.
        """
        for symbol, source in library.undefined.items():
            is_third_party = source and source not in self._by_name and not TORCH_LIBRARY.match(source)
            if not is_third_party and not RUNTIME_SYMBOL.match(symbol):
                yield symbol

    def outcome(self, build: Build) -> Outcome:
        outcome = Outcome(build)
        # Skip the wheel's copy of a library that torch has too. The loader reuses the one that torch already loaded.
        libraries = [each for each in self._libraries if not each.names & build.libraries.keys()]
        closures = {library: self._closure(library, build) for library in libraries}
        for library in libraries:
            # A library that is loaded as another's dependency can also use that other library's dependencies. An
            # extension module cannot rely on this, since Python loads it directly.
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
            # Accept a symbol from a linked library of the wheel. If torch never had the symbol, also accept it from an
            # unlinked one, since the package may load that library with RTLD_GLOBAL.
            if definers & scope.own or (definers and not is_known):
                continue
            # Decide whether the symbol must come from torch. That torch exports it is not enough if the wheel links to
            # a third party's library, which may define the same name, such as BLAS's sgemm_.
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
            # No library can define this C++ symbol. A source file may have been left out of the build.
            elif linked and symbol.startswith("_Z"):
                outcome.missing_symbols.append(Missing(symbol, library.path))
            else:
                outcome.other_symbols.add(symbol)


def _with_needed(names: set[str], build: Build) -> set[str]:
    more = {needed for name in names for needed in build.libraries.get(name, ())} - names
    return _with_needed(names | more, build) if more else names
