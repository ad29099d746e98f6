"""How a command gives up."""


class CommandError(Exception):
    """The command cannot do its job. The message is for the user, and the exit status is 2."""


class NoResult(Exception):
    """One torch release says nothing about the test: it did not install, say, or the test did not get to run."""


def quoted(output: str, lines: int = 25) -> str:
    """Indent the end of another program's output, to go below a message."""
    return "".join(f"\n    {line}".rstrip(" ") for line in output.strip().splitlines()[-lines:])
