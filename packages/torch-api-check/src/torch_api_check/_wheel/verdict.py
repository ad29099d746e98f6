"""Checks one wheel or shared library against every known torch release, and holds the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .._common.releases import MINORS
from .._common.versions import Specifier, dotted, parse_release
from .contents import read_contents
from .exports import Exports
from .linking import Linker, Outcome
from .names import STABLE_SYMBOL
from .requirement import allowed_patches, brings_cuda, on_torch, patches_of, requirement_for, shares_a_python


@dataclass(frozen=True)
class Verdict:
    path: str
    libraries: list[str]
    outcomes: list[Outcome]
    """The result on each known torch minor release, oldest first."""
    stable_abi: bool
    requirements: list[str]
    """The wheel's requirements on torch, or the ``--torch`` range that replaces them."""
    allowed: list[str] | None
    """The known torch minors that `requirements` allow. None for a lone library that was checked without a range."""
    suggestion: str | None
    """A corrected torch requirement. None if no change is needed, or if no suitable release loads the file."""

    @property
    def loads_on(self) -> list[str]:
        return [each.build.minor for each in self.outcomes if each.loads]

    @property
    def wrongly_allowed(self) -> list[str]:
        return [minor for minor in self.allowed or () if minor not in self.loads_on]

    @property
    def uses_torch(self) -> bool:
        return any(each.torch_symbols or not each.loads for each in self.outcomes)

    @property
    def is_beyond_database(self) -> bool:
        """True if the file uses torch but allows none of the releases in the database."""
        return self.uses_torch and self.allowed == []

    @property
    def exit_status(self) -> int:
        return 2 if self.is_beyond_database else 1 if self.wrongly_allowed or not self.loads_on else 0


def judge(path: str, exports: Exports, torch: Specifier | None = None, exclude: Sequence[str] = ()) -> Verdict:
    contents = read_contents(Path(path), exclude)
    linker = Linker(contents.libraries, exports, brings_cuda=brings_cuda(contents))
    outcomes = {parse_release(build.minor): linker.outcome(build) for build in exports.builds}
    minors = [minor for minor in outcomes if minor in MINORS]
    symbols = {symbol for outcome in outcomes.values() for symbol in outcome.torch_symbols}
    stable_abi = bool(symbols) and all(map(STABLE_SYMBOL.match, symbols))

    patches = [patch for minor in minors for patch in patches_of(minor)]
    allowed = allowed_patches(contents, minors) if torch is None else list(filter(torch.matches, patches))
    is_promised = torch is not None or contents.requirements is not None
    loading = [patch for patch in patches if outcomes[patch[:2]].loads]
    suggestion = None
    if loading and is_promised and not set(allowed) <= set(loading):
        installable = [patch for patch in loading if shares_a_python(contents, patch[:2])]
        if good := [patch for patch in allowed if patch in loading] or installable:
            suggestion = requirement_for(good, minors, is_open=stable_abi and good[-1] == patches[-1])
    return Verdict(
        path,
        [library.path for library in contents.libraries],
        list(outcomes.values()),
        stable_abi,
        list(map(str, on_torch(contents))) if torch is None else [f"--torch {torch}"],
        list(dict.fromkeys(dotted(patch[:2]) for patch in allowed)) if is_promised else None,
        suggestion,
    )
