"""The entry point: runs a release, `sure-release version` or `sure-release init`, and prints any error."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ._console import redact, say
from ._errors import ReleaseError
from ._options import Parser, add_python_option, parse_options
from ._project import Project


def main(arguments: Sequence[str] | None = None, *, prog: str = "sure-release") -> int:
    """Run the `sure-release` command in the current folder, and return its exit code.

    Args:
        arguments: The command-line arguments. The default is `sys.argv[1:]`.
        prog: The command's name in help and error messages. Set it if you wrap sure-release in a command of your own.
    """
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        # Each subcommand imports its modules lazily, because the libraries that a release needs take a second to load.
        if words[:1] == ["version"]:
            _print_version(words[1:], f"{prog} version")
        elif words[:1] == ["init"]:
            from ._workflow import init

            init(words[1:], f"{prog} init")
        else:
            options = parse_options(words, prog)
            from ._release import release

            release(Project(Path.cwd()), options, prog)
    except (ReleaseError, OSError) as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again: it uploads only what is missing.", file=sys.stderr)
        return 1
    return 0


def _print_version(arguments: Sequence[str], prog: str) -> None:
    from packaging.utils import canonicalize_name

    from ._workspace import Workspace

    parser = Parser(
        prog, "Print the version that HEAD is released as. If packages differ in it, print a line for each."
    )
    parser.add_argument("package", nargs="?", metavar="PACKAGE", help="print the version of this package alone")
    parser.add_argument("--long", action="store_true", help="add the commit's hash to a commit-time version")
    add_python_option(parser)
    options, project = parser.parse(arguments), Project(Path.cwd())

    def stamped(name: str) -> str | None:
        if not (settings := project.settings.of(name)).by_commit_time:
            return None
        stamp = settings.stamp(project.history.head, dirty=bool(project.history.uncommitted([project.dist])))
        return stamp.long_version if options.long else stamp.version

    if not (options.package or project.settings.by_package) and (version := stamped("")):
        return say(version)
    with tempfile.TemporaryDirectory(prefix="sure-release-", ignore_cleanup_errors=True) as scratch:
        workspace = Workspace(project, Path(scratch), options.python)
        names = [str(canonicalize_name(options.package))] if options.package else list(workspace.packages)
        if names[0] not in workspace.packages:
            raise ReleaseError(f"HEAD has no package {options.package}. Choose from {', '.join(workspace.packages)}.")
        versions = {name: stamped(name) or str(workspace.version(workspace.packages[name])) for name in names}
    is_one = len(set(versions.values())) == 1
    say(versions[names[0]] if is_one else "\n".join(f"{name} {version}" for name, version in versions.items()))
