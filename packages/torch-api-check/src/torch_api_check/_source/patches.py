"""Names that the project adds to torch itself, as in ``if not hasattr(nn, "Buffer"): nn.Buffer = our_own``."""

import re

from .project import Project


class Patches:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._known: dict[tuple[str, str, bool], bool] = {}

    def adds(self, owner: str, member: str, anywhere: bool) -> bool:
        """Whether a file assigns to ``owner.member``, where `owner` is the last part of a torch name.

        Unless `anywhere` is true, only the checked files count, which spares reading the rest of the project.
        """
        key, project = (owner, member, anywhere), self._project
        if key not in self._known:
            spellings = [owner, "F"] if owner == "functional" else [owner]
            contents = (
                map(project.content, project.mentioning(member)) if anywhere else project.checked_contents.values()
            )
            self._known[key] = any(
                _assigns(content, spelling.encode(), member.encode()) for content in contents for spelling in spellings
            )
        return self._known[key]


def _assigns(content: bytes, owner: bytes, member: bytes) -> bool:
    """This reads the text and not the syntax tree, to spare parsing every file that has the word."""
    if member not in content:
        return False
    assignment = rb"""%b(?:\.%b *=(?!=)|, *["']%b["'] *, *(?!None|False))""" % (owner, member, member)
    for match in re.finditer(assignment, content):
        before = content[content.rfind(b"\n", 0, match.start()) + 1 : match.start()]
        if re.fullmatch(rb"\s*(\w+\.)*" if match[0].endswith(b"=") else rb"\s*setattr\((\w+\.)*", before):
            # Code that saves the original, to wrap it or to put it back, needs torch to have it.
            return not re.search(rb"= *(\w+\.)*%b\.%b\s*$" % (owner, member), content, re.MULTILINE)
    return False
