"""The errors with which a command gives up, and helpers for their messages."""

import re

_MAX_LINE = 600


class CommandError(Exception):
    """The command cannot do its job. The message is for the user, and the exit status is 2."""


class NoResult(Exception):
    """Raised when a torch release gives no test result, as when it does not install or the test never runs."""

    def __init__(self, reason: str, details: str = "") -> None:
        """``details`` are the words of another program, such as the installer, to show below the reason."""
        super().__init__(f"{reason}:{quoted(details)}" if details else reason)
        self.reason, self.details = reason, details


def one_line(text: str) -> str:
    """Join another program's report into one line without its tree drawing, and shorten it in the middle."""
    line = " ".join(re.sub(r"[\u00d7\u2500-\u25ff]", " ", text).split())
    half = _MAX_LINE // 2
    return line if len(line) <= _MAX_LINE else f"{line[:half]} ... {line[-half:]}"


def quoted(output: str, lines: int = 25) -> str:
    """Indent the end of another program's output, to go below a message."""
    return "".join(f"\n    {line}".rstrip(" ") for line in output.strip().splitlines()[-lines:])
