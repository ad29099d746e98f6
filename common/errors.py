"""The error for a project whose files do not give an answer."""


class ProjectError(Exception):
    """A file of the project cannot be read, or not with certainty. The message names the file and the remedy."""
