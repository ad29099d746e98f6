"""Formats the results of ``torch-api wheel`` as text or JSON."""

import functools
import itertools
import json
from collections.abc import Collection, Iterator, Mapping, Sequence

from pydemumble import demangle  # type: ignore[import-untyped]

from .._formats import counted, printable
from .linking import Missing, Outcome
from .names import CXX11_STRING
from .verdict import Verdict

JSON_FORMAT = 1
_SHOWN, _SHOWN_IN_JSON = 3, 20
_MAX_MANGLED, _MAX_LINE = 2000, 300
_BUILDS = "PyPI's builds of torch for Linux on x86-64, at each minor's last patch"
_NOT_SUFFICIENT = (
    "Loading is necessary, not sufficient: outside the stable ABI, a type's layout can change while its symbols stay."
)


@functools.cache
def _demangled(symbol: str) -> str:
    can_be = symbol.startswith("_Z") and symbol.isascii() and len(symbol) <= _MAX_MANGLED
    return (str(demangle(symbol)) if can_be else "") or symbol


def _runs(minors: Collection[str], verdict: Verdict) -> str:
    """Format the torch releases `minors` as ranges, such as "2.4 to 2.6, 2.16"."""
    known = [each.build.minor for each in verdict.outcomes]
    runs = [list(run) for is_in, run in itertools.groupby(known, minors.__contains__) if is_in]
    return ", ".join(run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs)


def _some(names: Collection[str]) -> str:
    more = len(names) - 2 * _SHOWN
    return ", ".join(sorted(names)[: 2 * _SHOWN]) + (f" and {more} more" if more > 0 else "")


def _distinct(missing: Sequence[Missing]) -> list[Missing]:
    """Keep only the first item for each name in the sorted list `missing`."""
    return [next(same) for _, same in itertools.groupby(missing, lambda each: each.name)]


def _has_other_abi(outcome: Outcome) -> bool:
    names = [each.name for each in outcome.missing_symbols if each.name in outcome.torch_symbols]
    # "Ss" is the old ABI's mangling of std::string. Demangle to confirm, since an identifier may contain it too.
    if outcome.build.cxx11_abi:
        return any("Ss" in name and "std::string" in _demangled(name) for name in names)
    return any(map(CXX11_STRING.search, names))


def _causes(outcome: Outcome, verdict: Verdict) -> Iterator[str]:
    def needed_by(missing: Missing) -> str:
        return f", needed by {missing.needed_by}" if len(verdict.libraries) > 1 else ""

    for each in _distinct(outcome.missing_libraries)[:_SHOWN]:
        yield f"no library {each.name}{needed_by(each)}" + (f" (torch brings {each.instead})" if each.instead else "")
    for each in _distinct(outcome.missing_symbols)[:_SHOWN]:
        name = _demangled(each.name)
        name = name if len(name) <= _MAX_LINE else f"{name[:_MAX_LINE]}..."
        yield f"no symbol {name}{needed_by(each)}" + (
            f" (link to {each.instead}, which has it)" if each.instead else ""
        )
    if _has_other_abi(outcome):
        abi, flag = ("C++11", 1) if outcome.build.cxx11_abi else ("old C++", 0)
        yield f"torch has the {abi} ABI here (_GLIBCXX_USE_CXX11_ABI={flag}), unlike this file"


def _notes(verdict: Verdict) -> Iterator[str]:
    if not verdict.uses_torch:
        yield f"It has no compiled code{' that uses torch' if verdict.libraries else ''}."
    if verdict.stable_abi:
        yield "It uses only torch's stable ABI, which later releases are meant to keep."
    relevant = [each for each in verdict.outcomes if each.loads] or verdict.outcomes[-1:]
    if unlinked := {path for each in relevant for path in each.unlinked}:
        yield (
            f"{_some(unlinked)} links to no library of torch's. It loads only where those were loaded with "
            "RTLD_GLOBAL, which `import torch` does not do."
        )
    if libraries := {name for each in relevant for name in each.other_libraries}:
        yield f"Not checked, since they come from neither the file nor torch: {_some(libraries)}."
    if symbols := {name for each in relevant for name in each.other_symbols}:
        yield f"Not checked, since the system must define them: {_some(set(map(_demangled, symbols)))}."


def _conclusion(verdict: Verdict) -> Iterator[str]:
    stated = " and ".join(f"`{line}`" for line in verdict.requirements)
    if verdict.wrongly_allowed:
        subject = f"{stated} allows" if stated else "it does not require torch, and so allows"
        yield f"error: {subject} torch {_runs(verdict.wrongly_allowed, verdict)}, which cannot load it."
    if verdict.suggestion:
        yield f"Require this instead: {verdict.suggestion}"
    elif verdict.exit_status == 1:
        yield "No requirement can help. Build it against one of PyPI's releases of torch."
    elif verdict.exit_status == 0 and verdict.allowed and verdict.uses_torch:
        yield f"It loads on each known release that {stated or 'its metadata'} allows."


def _lines(verdict: Verdict) -> Iterator[str]:
    loading = f"torch {_runs(verdict.loads_on, verdict)}" if verdict.loads_on else "no known release of torch"
    yield f"{verdict.path}: loads on {loading}"
    for causes, same in itertools.groupby(verdict.outcomes, lambda each: list(_causes(each, verdict))):
        if causes:
            outcomes = list(same)
            counts = sorted({len(_distinct(each.missing_symbols)) for each in outcomes})
            fewest = f"{counts[0]} to " if len(counts) > 1 else ""
            total = f" ({fewest}{counted(counts[-1], 'symbol')} missing)" if counts[-1] > _SHOWN else ""
            yield f"  fails on {_runs([each.build.minor for each in outcomes], verdict)}{total}:"
            yield from (f"    {cause}" for cause in causes)
    yield from (f"  {line}" for line in (*_notes(verdict), *_conclusion(verdict)))


def as_text(verdicts: Sequence[Verdict]) -> str:
    first, last = (verdicts[0].outcomes[index].build.minor for index in (0, -1))
    lines = [line for verdict in verdicts for line in (*_lines(verdict), "")]
    lines += [f"Known are {_BUILDS}, from {first} to {last}.", _NOT_SUFFICIENT]
    return "\n".join(printable(line).replace("##[", "# #[") for line in lines)


def _failure(outcome: Outcome) -> dict[str, object]:
    symbols = _distinct(outcome.missing_symbols)
    return {
        "libraries": [{"name": each.name, "needed_by": each.needed_by} for each in outcome.missing_libraries],
        "symbols": [
            {"name": _demangled(each.name), "mangled": each.name, "needed_by": each.needed_by}
            for each in symbols[:_SHOWN_IN_JSON]
        ],
        "symbol_count": len(symbols),
        "other_cxx_abi": _has_other_abi(outcome),
    }


def as_json(verdicts: Sequence[Verdict], failures: Mapping[str, str]) -> str:
    wheels = [
        {
            "path": verdict.path,
            "loads_on": verdict.loads_on,
            "fails_on": {each.build.minor: _failure(each) for each in verdict.outcomes if not each.loads},
            "stable_abi": verdict.stable_abi,
            "libraries": verdict.libraries,
            "requirements": verdict.requirements,
            "wrongly_allowed": verdict.wrongly_allowed,
            "suggested_requirement": verdict.suggestion,
            "notes": list(_notes(verdict)),
        }
        for verdict in verdicts
    ]
    unread = [{"path": path, "cause": cause} for path, cause in failures.items()]
    about = f"Known are {_BUILDS}. {_NOT_SUFFICIENT}"
    return json.dumps({"format": JSON_FORMAT, "wheels": wheels, "failures": unread, "about": about}, indent=2)
