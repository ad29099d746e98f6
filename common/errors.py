"""The exception raised when a project's files cannot be read or understood."""

from .secrets import without_secrets


class ProjectError(Exception):
    """A project file is unreadable, or its meaning is uncertain. The message names the file and says how to fix it."""

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))  # The message may quote a requirement whose URL contains a password.
