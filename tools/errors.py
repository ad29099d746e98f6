"""The exception that the tools print as a plain message, without a traceback."""


class ToolError(Exception):
    """A problem that the person running the tool can fix. The message gives the cause and the remedy."""
