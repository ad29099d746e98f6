"""Names that the project adds to torch itself, as in ``if not hasattr(nn, "Buffer"): nn.Buffer = our_own``."""

import re

from .project import Project


class Patches:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._known: dict[tuple[str, str], bool] = {}

    def adds(self, owner: str, member: str) -> bool:
        """Whether any file assigns to ``owner.member``, where `owner` is the last part of a torch name."""
        if (owner, member) not in self._known:
            spellings = [owner, "F"] if owner == "functional" else [owner]
            contents = map(self._project.content, self._project.mentioning(member))
            self._known[owner, member] = any(
                _assigns(content, spelling.encode(), member.encode()) for content in contents for spelling in spellings
            )
        return self._known[owner, member]


def _assigns(content: bytes, owner: bytes, member: bytes) -> bool:
    """This reads the text and not the syntax tree, to spare parsing every file that has the word."""
    assignment = rb"""%b(?:\.%b *=(?!=)|, *["']%b["'] *, *(?!None|False))""" % (owner, member, member)
    for match in re.finditer(assignment, content):
        before = content[content.rfind(b"\n", 0, match.start()) + 1 : match.start()]
        if re.fullmatch(rb"\s*(\w+\.)*" if match[0].endswith(b"=") else rb"\s*setattr\((\w+\.)*", before):
            # Code that saves the original, to wrap it or to put it back, needs torch to have it.
            return not re.search(rb"= *(\w+\.)*%b\.%b\s*$" % (owner, member), content, re.MULTILINE)
    return False
