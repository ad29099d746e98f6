"""The error for a project whose files do not give an answer."""

from .secrets import without_secrets


class ProjectError(Exception):
    """A file of the project cannot be read, or not with certainty. The message names the file and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))  # the message may quote a requirement whose address has a password
