"""Refuses to compare results from different versions of the project, where its own bugs would be blamed on torch."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from ..._common.text import command_line, listed, printable, shown
from ..._core.results import Run
from .._errors import CommandError
from .._report.runs import name_of

_NAMED_BY_RUN = re.compile(r"torch-(.+)-py(3\.[0-9.]+)(?:-([a-z]+))?(?:-([0-9]+)of([0-9]+))?")
ANYWAY = "If those files cannot affect any test, add --ignore-source-changes."


def changed_files(old: Run, new: Run) -> list[str]:
    """List the project files that changed between the runs ``old`` and ``new``.

    Older results files have no file hashes. The list is empty if either run comes from such a file.
    """
    if old.sources is None or new.sources is None:
        return []
    pairs = ((name, old.sources.get(name, ""), new.sources.get(name, "")) for name in {*old.sources, *new.sources})
    changed = sorted(name for name, before, after in pairs if before != after and None not in (before, after))
    test_ids = "\n".join([*old.tests, *new.tests]) if changed else ""
    return [name for name in changed if not _is_only_prose(name, test_ids)]


def _is_only_prose(name: str, test_ids: str) -> bool:
    """Tell whether the file ``name`` is documentation that no test appears to use.

    A page is in use if a test's id names it, as the id of a doctest does, or if it lies in a folder of tests.
    """
    *folders, file = name.split("/")
    return file.endswith((".md", ".rst", ".html")) and file not in test_ids and {"test", "tests"}.isdisjoint(folders)


def refuse_stale(files: Mapping[Path, Run]) -> None:
    """Raise CommandError if any run in ``files`` tested different source code from the most recent run.

    The message gives the commands that would bring those results up to date.
    """
    runs = {path: run for path, run in files.items() if run.tests and run.sources is not None}
    if not runs:
        return
    latest = max(runs, key=lambda path: (runs[path].started, path.stat().st_mtime_ns))
    outputs = {name for run in runs.values() for name, stamp in (run.sources or {}).items() if stamp is None}
    lines = []
    for path, run in runs.items():
        if changed := [name for name in changed_files(run, runs[latest]) if name not in outputs]:
            lines += [f"  {_shown(path)} ({name_of(run)}) differs in {listed(changed, 3)}", f"    {_remedy(path)}"]
    if lines:
        lead = f"the source changed before {_shown(latest)} was written, so a new failure may be the project's own."
        raise CommandError("\n".join(map(printable, [lead, "Run these again, or remove their files:", *lines, ANYWAY])))


def _shown(path: Path) -> str:
    return shown(path, Path.cwd())


def _remedy(path: Path) -> str:
    found = _NAMED_BY_RUN.fullmatch(path.stem)
    if found is None:
        return command_line("pytest", f"--torch-results={_shown(path)}")
    words = ["torch-compat", "run", "--torch", found[1], "--python", found[2]]
    words += ["--device", found[3]] if found[3] else []
    words += ["--shard", f"{found[4]}/{found[5]}"] if found[4] else []
    return command_line(*words, *(["--results", _shown(path.parent)] if _shown(path.parent) != "results" else []))
