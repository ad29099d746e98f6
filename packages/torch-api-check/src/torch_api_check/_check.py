"""Runs a check: divides the files among worker processes, and merges their results."""

import functools
import gc
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ._data.api import Api
from ._data.releases import numbers
from ._errors import CheckError
from ._findings import Need, Place, Report, Unchecked
from ._job import Job, Part, PathArgument
from ._rules.checker import Checker
from ._rules.outcome import Outcome, withdraw_blocked_fixes

# The least source code for each worker process. For less, starting the process costs more time than it saves.
_BYTES_PER_PROCESS = 2 * 2**20
_MAX_PROCESSES = 8
# Visiting a syntax tree takes up to four frames for each level of nesting, and each `elif` or `+` in a chain adds a
# level.
_RECURSION_LIMIT = 5000

_Apis = Callable[[tuple[Path, ...]], Api]
"""A function that loads the API database together with the given files from ``torch-api record``."""
_Edited = Mapping[Path, bytes] | None
"""Under ``--fix``, the new content of each file that has been fixed so far. None in a plain check."""
_LINK = "it is a link to a folder, which is followed only if you name it"


class _Task(NamedTuple):
    path: Path
    part: Part
    supported: int
    rules: frozenset[str]


def check(
    paths: Sequence[PathArgument] = (),
    *,
    torch: str | None = None,
    recordings: Sequence[PathArgument] = (),
    jobs: int | None = 1,
) -> Report:
    """Check source files against a range of torch releases, as ``torch-api check`` does.

    Args:
        paths: Files and folders. By default, the working directory.
        torch: The releases to check, such as ``">=2.4"``. By default, what the project declares.
        recordings: Files from ``torch-api record``, to check against as well.
        jobs: The most processes to use. None means one for each core, up to eight.

    Raises:
        CheckError: If the settings, the range or a recording cannot be read, or there are no files.
    """
    run = Run([paths] if isinstance(paths, (str, os.PathLike)) else paths, torch, recordings, jobs)
    return run.report(run.outcomes(run.paths))


class Run:
    """The files that one command checks, each with its torch releases and its enabled rules.

    ``--fix`` uses one `Run` to check the files several times.
    """

    def __init__(
        self, paths: Sequence[PathArgument], torch: str | None, recordings: Sequence[PathArgument], jobs: int | None
    ) -> None:
        job = self._job = Job(paths, recordings)
        apis = self._apis = functools.cache(Api)
        self._jobs, self.paths = jobs, job.listing.files
        folders = dict.fromkeys(path.parent for path in self.paths)
        parts = {folder: job.part_of(folder) for folder in folders}
        ranges = {folder: job.range_of(folder, torch, apis(parts[folder].recordings).timeline) for folder in folders}
        self._scope = " ".join(dict.fromkeys(chosen.sentence for chosen in ranges.values()))
        self._tasks = {}
        for path in self.paths:
            folder = path.parent
            self._tasks[path] = _Task(path, parts[folder], ranges[folder].points, job.settings.of(folder).rules)

    def outcomes(self, paths: Sequence[Path], edited: _Edited = None) -> dict[Path, Outcome]:
        work = [self._tasks[path] for path in paths]
        return dict(zip(paths, _outcomes(work, self._job.only_files, edited, self._apis, self._jobs), strict=True))

    def report(self, outcomes: Mapping[Path, Outcome]) -> Report:
        withdraw_blocked_fixes(outcomes)
        listing = self._job.listing
        report = Report(scope=self._scope, failures=dict(listing.unreadable))
        unchecked = [Unchecked(Place(link, 0, 0, 0, 0, ""), "", (), _LINK) for link in listing.links]
        needs: list[tuple[str, Need]] = []
        for path, outcome in outcomes.items():
            if outcome.failure:
                report.failures[path] = outcome.failure
            report.files += not outcome.failure
            report.findings += outcome.findings
            unchecked += outcome.unchecked
            needs += outcome.needs
        report.findings.sort()
        report.unchecked = tuple(sorted(unchecked))
        timeline = self._apis(()).timeline
        oldest = timeline.labels(timeline.shipped)[0]
        report.minimum = max((minimum for minimum, _ in needs), key=numbers, default=oldest)
        report.needs = sorted({need for minimum, need in needs if minimum == report.minimum})
        return report


@contextmanager
def tuned_interpreter() -> Iterator[None]:
    """Allow deep recursion, and collect garbage less often.

    The collector otherwise spends as long on scanning the syntax trees as the parser does on building them.
    """
    limit, thresholds = sys.getrecursionlimit(), gc.get_threshold()
    sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
    gc.set_threshold(5_000_000, 1000, 1000)
    try:
        yield
    finally:
        # Move all new objects to the oldest generation, or the collector would scan them as soon as it runs again.
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        sys.setrecursionlimit(limit)
        gc.set_threshold(*thresholds)


def _check_share(only_files: bool, edited: _Edited, share: Sequence[_Task], apis: _Apis | None = None) -> list[Outcome]:
    apis = apis or functools.cache(Api)
    outcomes: dict[Path, Outcome] = {}
    with tuned_interpreter():
        for part, tasks in itertools.groupby(sorted(share, key=lambda task: task.part), lambda task: task.part):
            checker = Checker(apis(part.recordings), part.root, only_files=only_files, edited=edited)
            for task in tasks:
                outcomes[task.path] = checker.check(task.path, task.supported, task.rules)
            checker.release()
    return [outcomes[task.path] for task in share]


def _outcomes(work: list[_Task], only_files: bool, edited: _Edited, apis: _Apis, jobs: int | None) -> list[Outcome]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    sizes = [os.path.getsize(task.path) for task in work]
    count = min(jobs or min(cores, _MAX_PROCESSES), sum(sizes) // _BYTES_PER_PROCESS, len(work))
    if count <= 1:
        return _check_share(only_files, edited, work, apis)
    import multiprocessing
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor  # imported late, since it is slow

    # Give each process consecutive files, since files in one folder tend to import the same modules.
    shares: list[list[_Task]] = [[] for _ in range(count)]
    done, total = 0, sum(sizes) + 1
    for item, size in zip(work, sizes, strict=True):
        shares[done * count // total].append(item)
        done += size
    pool, others = ProcessPoolExecutor(count), set(multiprocessing.active_children())
    try:
        results = pool.map(functools.partial(_check_share, only_files, edited), shares)
        return [outcome for share in results for outcome in share]
    except BrokenProcessPool:
        raise CheckError("a worker process died, perhaps for lack of memory. Try again with --jobs 1.") from None
    # Kill the workers. Otherwise, after Ctrl-C or SIGTERM, `pool.shutdown` would wait for them to finish.
    except BaseException:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        raise
    finally:
        pool.shutdown()
