"""The one error that the command shows without a traceback."""


class CheckError(Exception):
    """The job cannot be done as asked. The message gives the cause and the remedy."""
