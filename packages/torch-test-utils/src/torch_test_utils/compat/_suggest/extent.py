"""Works out for which folders, modules and functions the results include every test.

A pattern in the registry may name only those. Any other pattern might match a test that never ran.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ..._common.selector import ROOT, lineage
from ..._core.results import Selected


class _Seen:
    """The part of the suite that one run collected."""

    def __init__(self, paths: Iterable[str], left_out: Iterable[str]) -> None:
        self.paths, self.left_out = set(paths), set(left_out)
        self._incomplete = {holder for name in self.left_out for holder in (ROOT, *lineage(name))}

    def has_all_of(self, name: str) -> bool:
        holders = [ROOT, *lineage(name)]
        return name not in self._incomplete and self.left_out.isdisjoint(holders) and not self.paths.isdisjoint(holders)


class Extent:
    def __init__(self, selections: Collection[Selected], never_imported: Collection[str]) -> None:
        """``never_imported`` lists the modules that failed to import or were skipped in every run, so their tests are
        unknown.
        """
        # Results files from older versions of torch-test-utils do not say which tests were selected. Assume that they
        # cover the whole suite.
        runs = [_Seen(each.paths, each.left_out) for each in selections] or [_Seen([ROOT], [])]
        # A test is unknown only if every run left it out. With shards, each run leaves out tests that another run has.
        left_out = set().union(*(run.left_out for run in runs))
        unknown = {name for name in left_out if not any(run.has_all_of(name) for run in runs)}
        self._runs = [_Seen(run.paths, [*(run.left_out & unknown), *never_imported]) for run in runs]

    def has_all_of(self, name: str) -> bool:
        return any(run.has_all_of(name) for run in self._runs)
