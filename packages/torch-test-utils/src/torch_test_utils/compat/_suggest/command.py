"""The command-line options and the entry point of ``torch-compat suggest``."""

from __future__ import annotations

import argparse
from collections.abc import Collection
from pathlib import Path

from ..._common.gate import GateError
from ..._common.registry import DEFAULT_NAME, Registry, load_registry
from ..._common.text import counted, listed, printable
from ..._common.versions import Release
from ..._core.results import Run
from .._envs.options import add_environment_options
from .._errors import CommandError
from .._report.runs import load_files
from .._run.probe import probe
from .boundaries import find_boundaries
from .editing import write_changes
from .evidence import Evidence
from .narrowing import Probe, can_narrow, narrow
from .plan import Plan, adopt_boundaries, make_plan
from .staleness import ANYWAY, changed_files, refuse_stale
from .wording import describe

EPILOG = (
    "With --narrow, environments are made as by `torch-compat run`, and arguments after -- go to pytest. "
    "Exit status: 0 done, whether or not anything has to change, 2 error."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="RESULTS", help="a results file, or a folder to search for *.json")
    add("--write", action="store_true", help="make the changes in the registry, keeping its comments and order")
    add("--registry", type=Path, metavar="FILE", help=f"default: the one that the runs used, or else {DEFAULT_NAME}")
    add("--narrow", action="store_true", help="install untested releases and run the tests, to find each boundary")
    add("--gate-library", action="store_true", help="also gate tests that fail because the library uses a missing name")
    add("--ignore-source-changes", action="store_true", help="compare the runs even if they tested different source")
    add_environment_options(parser)


def run(options: argparse.Namespace) -> int:
    files = load_files(options.paths)
    runs = list(files.values())
    if not options.ignore_source_changes:
        refuse_stale(files)
    path = options.registry or _registry_of(runs)
    try:
        registry = load_registry(path, str(path)) if path.exists() else Registry(str(path), exists=False)
    except GateError as error:
        raise CommandError(str(error)) from error
    evidence = Evidence(runs)
    if not evidence.tests:
        raise CommandError("no run has results of tests on a torch release; `torch-compat report` shows why")
    plan = make_plan(registry, evidence, options.gate_library)
    adopt_boundaries(plan, find_boundaries(plan.library))
    if options.narrow:
        boundaries = plan.boundaries
        plan = narrow(plan, registry, _probe_of_same_source(options, runs))
        adopt_boundaries(plan, boundaries)
    print(*describe(plan), sep="\n")
    if options.write and plan.changes:
        write_changes(path, plan.changes)
    print(*(f"# {printable(line)}" for line in _conclusion(plan, path, options)), sep="\n")
    return 0


def _probe_of_same_source(options: argparse.Namespace, runs: list[Run]) -> Probe:
    def checked(release: Release, tests: Collection[str], python: str | None, device: str | None) -> Run:
        result = probe(options, release, tests, python, device)
        changed = set.intersection(*(set(changed_files(run, result)) for run in runs if run.tests))
        if changed and not options.ignore_source_changes:
            raise CommandError(
                f"{listed(sorted(changed), 3)} changed after the runs, so --narrow would compare different source. "
                f"Run `torch-compat run` again. {ANYWAY}"
            )
        return result

    return checked


def _registry_of(runs: list[Run]) -> Path:
    names = {run.registry or DEFAULT_NAME for run in runs if run.tests}
    if len(names) > 1:
        raise CommandError(f"the runs used different registries ({', '.join(sorted(names))}); give --registry")
    path = Path(names.pop() if names else DEFAULT_NAME)
    files = {test.partition("::")[0] for run in runs for test in run.tests}
    roots = (folder for folder in (Path.cwd(), *Path.cwd().parents) if any((folder / file).exists() for file in files))
    if (root := next(roots, Path.cwd())) != Path.cwd():
        raise CommandError(f"pytest reads the registry in {root}; run suggest there, or give --registry")
    # The path comes from results files, which are untrusted, and --write would modify it. So refuse a path outside the
    # project.
    if not path.resolve().is_relative_to(Path.cwd().resolve()) and path != Path(DEFAULT_NAME):
        raise CommandError(f"the runs used the registry {path}, outside this folder; name it with --registry")
    return path


def _conclusion(plan: Plan, path: Path, options: argparse.Namespace) -> list[str]:
    changes = counted(len(plan.changes), "change")
    if not plan.changes:
        lines = [f"Nothing to change in {path}."]
    elif options.write:
        lines = [f"Wrote {changes} to {path}."]
    else:
        lines = [f"{changes} for {path}. Add --write to make them."]
    if not options.narrow and (untested := can_narrow(plan)):
        lines.append(f"Untested releases lie beside a boundary of {counted(untested, 'gate')}. --narrow tries them.")
    return lines
