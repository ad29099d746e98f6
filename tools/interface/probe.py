"""`python probe.py NAME` prints the commands and pytest plugins of an installed distribution, one item per line.

This script runs by path in that distribution's environment, so it imports nothing from `tools`.
"""

import argparse
import ast
import contextlib
import importlib.metadata
import io
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock


def command_items(words: list[str], main: Callable[[], object]) -> Iterator[str]:
    """Yield the options, choices, exit statuses and subcommands of the command that begins with `words`."""
    parser, command = _parser_of(words, main), " ".join(words)
    yield f"command {command}"
    _, _, statuses = (parser.epilog or "").partition("Exit status")
    yield from (f"command {command}: exit status {status}" for status in re.findall(r"[:,;] (\d+) ", statuses))
    # A command that takes names as positional arguments cannot have subparsers. It lists its subcommands in the epilog
    # of its help instead.
    for name in re.findall(r"`%\(prog\)s (\w+)", parser.epilog or ""):
        yield from command_items([*words, name], main)
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name in action.choices:
                yield from command_items([*words, name], main)
        else:
            yield from (f"command {command}: {item}" for item in _argument_items(action))


def _parser_of(words: list[str], main: Callable[[], object]) -> argparse.ArgumentParser:
    """Run the command `words` with --help, and return the argparse parser that prints the help.

    The command has to run, because it may build a subcommand's parser only when that subcommand is chosen.
    """
    with (
        mock.patch.object(sys, "argv", [*words, "--help"]),
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        main()
    if not print_help.called:
        sys.exit(f"`{' '.join(words)} --help` did not reach an argparse parser, so its options cannot be recorded.")
    parser: argparse.ArgumentParser = print_help.call_args.args[0]
    return parser


def _argument_items(action: argparse.Action) -> Iterator[str]:
    for option in action.option_strings:
        if not isinstance(action, argparse._HelpAction):
            yield f"option {option}" + ("" if action.nargs == 0 else " VALUE")
            yield from (f"option {option} {choice}" for choice in action.choices or ())
    if not action.option_strings:
        yield "positional arguments"
        yield from (f"positional argument {choice}" for choice in action.choices or ())


class _PytestState:
    """A pytest plugin that records all registered markers, options, settings and hooks."""

    def __init__(self) -> None:
        self.items: set[str] = set()

    def pytest_collection_finish(self, session: Any) -> None:
        config = session.config
        for line in config.getini("markers"):
            self.items.update(marker_items(line))
        for group in (*config._parser._groups, config._parser._anonymous):
            for option in group.options:
                for name in option.names():
                    self.items.add(f"pytest option {name}")
                    self.items.update(f"pytest option {name} {each}" for each in option.attrs().get("choices") or ())
        self.items.update(f"pytest setting {name}" for name in config._parser._inidict)
        self.items.update(f"pytest hook {name}" for name, hook in vars(config.hook).items() if hook.spec)


def marker_items(line: str) -> Iterator[str]:
    """Yield the snapshot items for `line`, which is one line of the output of `pytest --markers`.

    >>> print(*marker_items("slow(seconds, *, why=None): takes long"), sep="\\n")
    pytest marker slow
    pytest marker slow: argument seconds, at position 1
    pytest marker slow: argument why
    pytest marker slow: argument why, optional
    """
    name, _, parameters = line.partition(":")[0].strip().partition("(")
    yield f"pytest marker {name}"
    try:
        function: Any = ast.parse(f"def marker({parameters or ')'}: ...").body[0]
    except SyntaxError:  # some of pytest's built-in markers have a signature that is not valid Python
        return
    positional, keywords = [*function.args.posonlyargs, *function.args.args], function.args.kwonlyargs
    optional = positional[len(positional) - len(function.args.defaults) :]
    optional += [each for each, default in zip(keywords, function.args.kw_defaults, strict=True) if default]
    yield from (f"pytest marker {name}: argument {each.arg}, at position {n}" for n, each in enumerate(positional, 1))
    yield from (f"pytest marker {name}: argument {each.arg}" for each in keywords)
    yield from (f"pytest marker {name}: argument {each.arg}, optional" for each in optional)


def plugin_items(module: str) -> set[str]:
    """Return the markers, options, settings, hooks and fixtures that the plugin `module` adds to pytest."""
    import pytest

    def state(*arguments: str) -> set[str]:
        found = _PytestState()
        with tempfile.TemporaryDirectory() as empty, contextlib.redirect_stdout(io.StringIO()) as output:
            status = pytest.main(["--fixtures", "-c", os.devnull, f"--rootdir={empty}", empty, *arguments], [found])
        if status != pytest.ExitCode.OK:
            sys.exit(f"pytest did not start with the plugin {module}:\n{output.getvalue()}")
        fixtures = re.findall(r"^(\w+)(?: \[\w+ scope\])? -- ", output.getvalue(), re.MULTILINE)
        return found.items | {f"pytest fixture {name}" for name in fixtures}

    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PY_COLORS="0")
    without = state()
    return state("-p", module) - without


def distribution_items(name: str) -> Iterator[str]:
    for entry in importlib.metadata.distribution(name).entry_points:
        if entry.group == "console_scripts":
            yield from command_items([entry.name], entry.load())
        elif entry.group == "pytest11":
            yield f"pytest plugin {entry.name}"
            yield from plugin_items(entry.module)


if __name__ == "__main__":
    sys.path.pop(0)  # drop this script's folder, whose modules could hide others of the same name
    print(*sorted(distribution_items(sys.argv[1])), sep="\n")
