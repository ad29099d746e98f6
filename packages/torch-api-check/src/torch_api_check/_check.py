"""A whole check: find the files and the range of releases, share the files among processes, and merge the results."""

import functools
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ._common.project import read_project
from ._common.releases import patches_in
from ._common.support import supported_torch
from ._common.versions import typed_range
from ._data.api import Api
from ._data.releases import Timeline
from ._errors import CheckError, reading
from ._findings import Need, Report
from ._rules.checker import Checker, Outcome
from ._source.files import find_files
from ._source.project import Project
from ._source.settings import Settings, find_root, read_settings

# Below this much source for each process, starting it costs more than it saves.
_BYTES_PER_PROCESS = 2 * 2**20
_MAX_PROCESSES = 8
# The walk takes up to four frames for each level of nesting, and a chain of `elif` or `+` is one level a link.
_RECURSION_LIMIT = 5000

PathArgument = str | os.PathLike[str]


class Job(NamedTuple):
    settings: Settings
    files: list[Path]
    recordings: list[Path]
    only_files: bool
    """Whether the user named files and no folder."""

    @classmethod
    def of(cls, paths: Sequence[PathArgument], recordings: Sequence[PathArgument]) -> "Job":
        given = [Path(path) for path in paths] or [Path()]
        settings = read_settings(given)
        files, excluded = find_files(given, settings.root, settings.exclude)
        only_files = all(path.is_file() for path in given)
        # pre-commit names the files of a commit, all of which may be excluded.
        if not files and not (excluded and only_files):
            cause = (
                "All are excluded by [tool.torch-api]"
                if excluded
                else "Virtual environments and what git ignores are skipped"
            )
            raise CheckError(
                f"no Python files or notebooks in {', '.join(map(str, given))}. {cause}; name another path."
            )
        own = dict.fromkeys(Path(path).absolute() for path in (*settings.recordings, *recordings))
        return cls(settings, files, list(own), only_files)

    def checker(self, api: Api) -> Checker:
        return Checker(api, Project(self.settings.root, self.files), self.settings.rules, only_files=self.only_files)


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
    job = Job.of([paths] if isinstance(paths, (str, os.PathLike)) else paths, recordings)
    api = Api(job.recordings)
    timeline = api.timeline
    ranges = _ranges(job, torch, timeline)
    work = [(path, ranges[path.parent].points) for path in job.files]
    report = Report(scope=" ".join(dict.fromkeys(chosen.sentence for chosen in ranges.values())))
    needs: list[tuple[int, Need]] = []
    for path, outcome in zip(job.files, _outcomes(job, api, work, jobs), strict=True):
        if outcome.failure:
            report.failures[path] = outcome.failure
        report.findings += outcome.findings
        needs += outcome.needs
    report.findings.sort()
    report.files = len(job.files) - len(report.failures)

    too_old = max((point for point, _ in needs), default=None)
    report.minimum = timeline.labels(timeline.shipped if too_old is None else timeline.after(1 << too_old))[0]
    report.needs = sorted({need for point, need in needs if point == too_old})
    return report


class _Range(NamedTuple):
    points: int
    sentence: str


def _ranges(job: Job, torch: str | None, timeline: Timeline) -> dict[Path, _Range]:
    """The range for each folder. In a repository of several projects, each has its own requirement."""

    def chosen(releases: Sequence[tuple[int, ...]], wanted: str) -> _Range:
        points = timeline.select(releases, wanted)
        return _Range(points, f"Checked against torch {timeline.describe(points)} ({wanted}).")

    def typed(text: str, origin: str) -> _Range:
        try:
            specifier = typed_range(text)
        except ValueError:
            raise CheckError(f"{origin}: {text!r} is not a version range. Write one such as '>=2.4,<2.10'.") from None
        return chosen(patches_in(specifier), f"torch{specifier if specifier.clauses else ''}, from {origin}")

    @functools.cache
    def of_project(root: Path) -> _Range:
        with reading(root):
            support = supported_torch(read_project(root))
        if support:
            return chosen(support.releases(), support.described(os.path.relpath(root / support.file)))
        if root != job.settings.root:
            return of_project(job.settings.root)
        releases = timeline.describe(timeline.recorded)
        return _Range(
            timeline.recorded,
            f"Found no torch requirement, so checked all releases ({releases}). Narrow that with --torch.",
        )

    folders = dict.fromkeys(path.parent for path in job.files)
    if torch is not None:
        return dict.fromkeys(folders, typed(torch, "--torch"))
    if job.settings.torch is not None:
        return dict.fromkeys(folders, typed(job.settings.torch, "[tool.torch-api]"))
    return {folder: of_project(find_root(folder)) for folder in folders}


@contextmanager
def tuned_interpreter() -> Iterator[None]:
    """Allow deep recursion, and collect garbage less often: scanning syntax trees takes as long as building them."""
    limit, thresholds = sys.getrecursionlimit(), gc.get_threshold()
    sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
    gc.set_threshold(2_000_000, 1000, 1000)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
        gc.set_threshold(*thresholds)


def _check_share(job: Job, share: Sequence[tuple[Path, int]], api: Api | None = None) -> list[Outcome]:
    checker = job.checker(api or Api(job.recordings))
    outcomes = []
    with tuned_interpreter():
        for path, supported in share:
            outcomes.append(checker.check(path, supported))
            gc.collect(0)  # The file's tree is garbage now, and still in the processor's cache.
    return outcomes


def _outcomes(job: Job, api: Api, work: list[tuple[Path, int]], jobs: int | None) -> list[Outcome]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    sizes = [path.stat().st_size for path in job.files]
    count = min(jobs or min(cores, _MAX_PROCESSES), sum(sizes) // _BYTES_PER_PROCESS, len(work))
    if count <= 1:
        return _check_share(job, work, api)
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor  # slow to import

    # Each process takes a run of neighbouring files, since those import the same modules.
    shares: list[list[tuple[Path, int]]] = [[] for _ in range(count)]
    done, total = 0, sum(sizes) + 1
    for item, size in zip(work, sizes, strict=True):
        shares[done * count // total].append(item)
        done += size
    try:
        with ProcessPoolExecutor(count) as pool:
            return [outcome for share in pool.map(functools.partial(_check_share, job), shares) for outcome in share]
    except BrokenProcessPool:
        raise CheckError("a worker process died, perhaps for lack of memory. Try again with --jobs 1.") from None
