"""The exceptions that end a torch-compat command, and helpers for formatting their messages."""

import re

_MAX_LINE = 600


class CommandError(Exception):
    """The command cannot do its job. The message is for the user, and the exit status is 2."""


class NoResult(Exception):
    """Raised when a torch release gives no test result, as when it does not install or the test never runs."""

    def __init__(self, reason: str, details: str = "") -> None:
        """``details`` is the output of another program, such as uv, to show below ``reason``."""
        super().__init__(f"{reason}:{quoted(details)}" if details else reason)
        self.reason, self.details = reason, details


def one_line(text: str) -> str:
    """Join ``text``, such as an error from uv, into one line.

    Drop box-drawing characters, and cut the middle if it is long.
    """
    line = " ".join(re.sub(r"[\u00d7\u2500-\u25ff]", " ", text).split())
    half = _MAX_LINE // 2
    return line if len(line) <= _MAX_LINE else f"{line[:half]} ... {line[-half:]}"


def quoted(output: str, lines: int = 25) -> str:
    """Return the last ``lines`` lines of a program's ``output``, indented for appending to an error message."""
    return "".join(f"\n    {line}".rstrip(" ") for line in output.strip().splitlines()[-lines:])
