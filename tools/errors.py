"""The one error that the tools show to a person without a traceback."""


class ToolError(Exception):
    """Something that the person running the tool can put right. The message gives the cause and the remedy."""
