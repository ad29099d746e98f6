"""The command line of torch-api."""

import argparse
import atexit
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from . import __long_version__
from ._check import Run, check
from ._data.api import Api
from ._errors import CheckError
from ._findings import Report
from ._formats import FORMATS, counted, printable, shown
from ._job import Job
from ._source.settings import SettingsByFolder


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    # Exit faster, by keeping the garbage collector from scanning the loaded API database at shutdown.
    atexit.register(gc.freeze)
    if sys.stdout is None:
        _complain("the standard output is closed. Redirect it to a file, or to /dev/null.")
        return 2
    for stream in (sys.stdout, sys.stderr):
        # On Windows, the default encoding of a redirected stream lacks most characters.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Make SIGTERM unwind the stack as Ctrl-C does, which ends our child processes and removes our temporary files.
    is_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number)) if is_main else None
    try:
        status: int = options.run(options)
        sys.stdout.flush()
        return status
    except CheckError as error:
        _complain(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        # Send stdout to the null device. Otherwise Python would fail again when it flushes buffered output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # The reader closed the pipe, as `| head` does.
            return 141
        _complain(f"cannot use {error.filename or 'the output'}: {error.strerror or error}.")
        return 2
    finally:
        if before is not None:
            signal.signal(signal.SIGTERM, before)


def _complain(message: str) -> None:
    print(f"torch-api: error: {printable(message)}".replace("##[", "# #["), file=sys.stderr)


def _name_failures(failures: Mapping[Path, str]) -> None:
    for path, cause in failures.items():
        _complain(f"{shown(path)} was not checked: {cause}")


def _check(options: argparse.Namespace) -> int:
    if options.jobs is not None and options.jobs < 1:
        raise CheckError(f"--jobs is {options.jobs}. Give a number of processes from 1 up.")
    if options.fix or options.diff:
        return _fix(options)
    if options.unsafe_fixes:
        raise CheckError("--unsafe-fixes does nothing alone. Add --fix, or --diff to see the changes first.")
    return _print(check(options.paths, torch=options.torch, recordings=options.recording, jobs=options.jobs), options)


def _fix(options: argparse.Namespace) -> int:
    from ._fix import fix

    if options.diff and options.format != "text":
        raise CheckError(f"--diff prints a patch, and so cannot print {options.format}. Leave out one of the two.")
    run = Run(options.paths, options.torch, options.recording, options.jobs)
    report, changes = fix(run, unsafe=options.unsafe_fixes, write=not options.diff)
    for path, cause in changes.refused.items():
        _complain(f"{shown(path)} was not fixed: {cause}.")
    tally = f"{counted(sum(changes.counts.values()), 'finding')} in {counted(len(changes.after), 'file')}"
    if options.diff:
        _name_failures(report.failures)
        sys.stdout.buffer.writelines(changes.diff())
        print(printable(report.scope), f"Would fix {tally}.", sep="\n", file=sys.stderr)
        return 2 if report.failures or changes.refused else int(bool(changes.after))
    status = _print(report, options)
    print(f"Fixed {tally}.", file=sys.stderr if options.format in ("json", "sarif") else sys.stdout)
    return 2 if changes.refused else status


def _print(report: Report, options: argparse.Namespace) -> int:
    _name_failures(report.failures)
    if options.format in ("json", "sarif") and report.scope:
        print(printable(report.scope), file=sys.stderr)
    print(FORMATS[options.format](report, options.show_unchecked))
    return report.exit_status


def _api(options: argparse.Namespace) -> Api:
    recordings = [*SettingsByFolder().of(Path.cwd()).recordings, *options.recording]
    return Api(list(dict.fromkeys(path.absolute() for path in recordings)))


def _history(options: argparse.Namespace) -> int:
    from ._history import history

    print(*history(_api(options), options.name), sep="\n")
    return 0


def _diff(options: argparse.Namespace) -> int:
    from . import _diff

    job = Job(options.paths, options.recording) if options.paths else None
    parts = [job.part_of(folder) for folder in dict.fromkeys(path.parent for path in job.listing.files)] if job else []
    api = Api(list(dict.fromkeys(path for part in parts for path in part.recordings))) if parts else _api(options)
    old, new = _diff.release(api, options.old), _diff.release(api, options.new)
    lines, failures = _diff.of_source(api, old, new, job) if job else (_diff.of_api(api, old, new), {})
    _name_failures(failures)
    print(f"From torch {api.timeline.describe(old)} to {api.timeline.describe(new)}:", *lines, sep="\n")
    return 2 if failures else 0


def _record(options: argparse.Namespace) -> int:
    from ._data.record import record_into

    version = record_into(options.output, options.python)
    print(f"Recorded torch {version} in {options.output}.")
    print(f"Check against it with `torch-api check --recording {options.output}`.")
    return 0


def _wheel(options: argparse.Namespace) -> int:
    from ._wheel.command import run

    return run(options, _complain)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-api",
        description="Find what in your source breaks on which PyTorch release, without installing torch.",
        epilog="Exit status: 0 on success, 1 if a check finds an error, 2 if the job could not be done.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__long_version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        name: str, run: Callable[[argparse.Namespace], int], summary: str, statuses: str
    ) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        added = commands.add_parser(
            name, help=summary, description=description, epilog=f"Exit status: {statuses}.", allow_abbrev=False
        )
        added.set_defaults(run=run)
        if run not in (_record, _wheel):
            added.add_argument(
                "--recording",
                type=Path,
                action="append",
                default=[],
                metavar="FILE",
                help="also use this file from `torch-api record`",
            )
        return added

    sub = command(
        "check",
        _check,
        "check source against a range of torch releases",
        "0 if there is no error, 1 if there is, 2 if the job or a file could not be done",
    )
    sub.add_argument("paths", nargs="*", metavar="PATH", help="files and folders (default: the working directory)")
    sub.add_argument(
        "--torch", metavar="SPEC", help="releases such as '>=2.4,<2.10' (default: the project's requirement)"
    )
    sub.add_argument("--format", choices=FORMATS, default="text", help="default: text")
    sub.add_argument("--show-unchecked", action="store_true", help="list what was left unchecked, with the reason")
    sub.add_argument("--fix", action="store_true", help="repair what can be repaired without a change in behaviour")
    sub.add_argument(
        "--diff", action="store_true", help="print the fixes as a patch and write nothing; status 1 if any"
    )
    sub.add_argument("--unsafe-fixes", action="store_true", help="also make the fixes that could change behaviour")
    sub.add_argument("--jobs", type=int, metavar="N", help="the most processes to use (default: one a core, up to 8)")

    sub = command(
        "history", _history, "show when a name came, changed and went", "0 if some release has the name, 2 if none has"
    )
    sub.add_argument("name", metavar="NAME", help="such as torch.load or nn.Module.compile")

    sub = command(
        "diff",
        _diff,
        "list what changed between two releases",
        "0 whether or not anything changed, 2 if the job or a file could not be done",
    )
    sub.add_argument("old", metavar="A", help="a release, such as 2.4")
    sub.add_argument("new", metavar="B", help="another release")
    sub.add_argument("paths", nargs="*", metavar="PATH", help="list only what this code uses")

    sub = command(
        "wheel",
        _wheel,
        "say on which torch releases a built wheel or shared library loads",
        "0 if it loads on each release that it allows, 1 if not, 2 if a file could not be checked",
    )
    sub.add_argument("files", nargs="+", metavar="FILE", help="wheels and shared libraries for Linux on x86-64")
    sub.add_argument("--torch", metavar="SPEC", help="releases that must load it (default: the wheel's requirement)")
    sub.add_argument("--exclude", action="append", default=[], metavar="GLOB", help="leave out these files of a wheel")
    sub.add_argument("--format", choices=("text", "json"), default="text", help="default: text")

    sub = command(
        "record", _record, "record the API of an installed torch, such as a nightly", "0 if it was recorded, 2 if not"
    )
    sub.add_argument(
        "output",
        type=Path,
        nargs="?",
        default=Path("torch-api-recording.zip"),
        metavar="FILE",
        help="default: %(default)s",
    )
    sub.add_argument(
        "--python", default=sys.executable, help="the interpreter that has this torch (default: the running one)"
    )
    return parser
