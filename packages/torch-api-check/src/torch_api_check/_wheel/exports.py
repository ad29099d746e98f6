"""The database of what each torch release provides to an extension.

The file is JSON, compressed with xz::

    {"format": 1,
     "builds": [{"version": "2.4.1", "cxx11_abi": false, "libraries": {NAME: [NEEDED, ...]}}, ...],
     "symbols": {LIBRARY: {"names": [SYMBOL, ...], "builds": [MASK, ...]}}}

A mask has one bit for each entry of ``builds``, and says in which of them the library exports that symbol.
"""

import json
import lzma
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from .._common.files import write_atomically
from .._common.versions import dotted, release_of
from .._errors import CheckError
from .elf import Library
from .names import CXX11_STRING, RUNTIME_SYMBOL, TORCH_LIBRARY

FORMAT = 1
SHIPPED = Path(__file__).with_name("torch-exports.json.xz")


@dataclass(frozen=True)
class Build:
    """One torch minor release, as PyPI's build of its last patch."""

    version: str
    cxx11_abi: bool
    libraries: dict[str, list[str]]
    """Maps each library in torch/lib to the libraries that it links to."""

    @property
    def minor(self) -> str:
        return dotted(release_of(self.version)[:2])


class Exports:
    def __init__(self, path: Path | None = SHIPPED) -> None:
        """Read the database at `path`, or start an empty database if `path` is None."""
        self.builds: list[Build] = []
        self._masks: dict[str, dict[str, int]] = {}
        if path is None:
            return
        try:
            stored = json.loads(lzma.decompress(path.read_bytes()))
            if stored["format"] != FORMAT:
                raise ValueError(f"it has format {stored['format']}, not {FORMAT}")
        except (OSError, ValueError, lzma.LZMAError) as error:
            raise CheckError(f"cannot read {path}: {error}. Install torch-api-check again.") from None
        self.builds = [Build(**build) for build in stored["builds"]]
        for library, columns in stored["symbols"].items():
            self._masks[library] = dict(zip(columns["names"], columns["builds"], strict=True))

    def knows(self, symbol: str) -> bool:
        return any(symbol in masks for masks in self._masks.values())

    def exporters(self, symbol: str, build: Build) -> set[str]:
        bit = self.builds.index(build)
        return {library for library, masks in self._masks.items() if masks.get(symbol, 0) >> bit & 1}

    def record(self, version: str, libraries: Iterable[Library]) -> None:
        """Add torch `version`, given the `libraries` in its torch/lib. Replace any build of the same minor."""
        needed: dict[str, list[str]] = {}
        symbols: dict[str, list[str]] = {}
        for library in libraries:
            needed |= dict.fromkeys(library.names, sorted(library.needed))
            if TORCH_LIBRARY.fullmatch(library.path):
                # Skip the names that nvcc exports from anonymous namespaces, since no other library can refer to them.
                usable = (name for name in library.defined if "_GLOBAL__N_" not in name)
                symbols[library.path] = [name for name in usable if not RUNTIME_SYMBOL.match(name)]
        build = Build(version, any(map(CXX11_STRING.search, symbols["libc10.so"])), needed)

        older = sum(release_of(each.minor) < release_of(build.minor) for each in self.builds)
        replaced = sum(each.minor == build.minor for each in self.builds)
        self.builds[older : older + replaced] = [build]
        for library_name in self._masks.keys() | symbols.keys():
            masks = {
                name: mask >> (older + replaced) << (older + 1) | mask & ((1 << older) - 1)
                for name, mask in self._masks.get(library_name, {}).items()
            }
            masks |= {name: masks.get(name, 0) | 1 << older for name in symbols.get(library_name, ())}
            self._masks[library_name] = {name: mask for name, mask in masks.items() if mask}

    def write(self, path: Path) -> None:
        """Write the database. The same builds always give the same bytes."""
        symbols = {
            library: {"names": sorted(masks), "builds": [masks[name] for name in sorted(masks)]}
            for library, masks in self._masks.items()
            if masks
        }
        stored = {"format": FORMAT, "builds": list(map(asdict, self.builds)), "symbols": symbols}
        write_atomically(path, lzma.compress(json.dumps(stored, sort_keys=True, separators=(",", ":")).encode()))
