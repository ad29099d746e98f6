"""What a release reads from and writes to the git repository."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from common.files import MAX_BYTES
from tools.commands import git
from tools.errors import ToolError
from tools.versioning import Stamp


@dataclass(frozen=True)
class Commit:
    hash: str
    time: int

    @property
    def stamp(self) -> Stamp:
        return Stamp.of(self.time, self.hash)


@dataclass(frozen=True)
class Tag:
    name: str
    version: Version
    commit: str


def tag_name(package: str, version: str) -> str:
    return f"{package}-v{version}"


class History:
    def __init__(self, root: Path) -> None:
        if not (root / ".git").exists():
            raise ToolError(f"{root} is not a git clone. A release needs the history and its tags: use `git clone`.")
        self.root = root
        commit, time = git(root, "log", "-1", "--no-show-signature", "--format=%H %ct").split()
        self.head = Commit(commit, int(time))

    def uncommitted(self) -> list[str]:
        """Changed, staged and untracked files, as lines of `git status --short`."""
        return git(
            self.root, "-c", "core.quotePath=false", "status", "--porcelain", "--untracked-files=all"
        ).splitlines()

    def export(self, commit: str, folder: Path) -> Path:
        """Unpack a commit into `folder`, with the same bytes whatever this clone's settings are."""
        settings = ["-c", "core.autocrlf=false", "-c", "core.eol=lf", "-c", "core.attributesFile="]
        with tempfile.TemporaryDirectory() as scratch:
            # A zip, since unpacking one gives no file a mode or time of its own.
            archive = Path(scratch, "tree.zip")
            git(self.root, *settings, "archive", "--format=zip", "--output", archive, commit)
            shutil.unpack_archive(archive, folder)
        for line in filter(None, git(self.root, "ls-tree", "-r", "-z", commit, "--", "packages/").split("\0")):
            path = line.partition("\t")[2]
            if not (line.startswith("100") and (folder / path).is_file()):
                raise ToolError(
                    f"{path} is a symbolic link, a submodule or marked export-ignore, so a build would get it wrong. "
                    "Commit it as a plain file."
                )
        return folder

    def tags(self, package: str) -> list[Tag]:
        """The package's release tags, oldest version first."""
        prefix = tag_name(package, "")
        listing = git(
            self.root, "tag", "--list", f"{prefix}*", "--format=%(refname:strip=2) %(*objectname) %(objectname)"
        )
        found = []
        for line in listing.splitlines():
            name, commit, *_ = line.split()
            try:
                found.append(Tag(name, Version(name.removeprefix(prefix)), commit))
            except InvalidVersion:
                continue  # another package whose name starts with this prefix, such as "scope-viewer"
        return sorted(found, key=lambda tag: tag.version)

    def changed_since(self, tag: Tag, package: str) -> bool:
        return bool(
            git(self.root, "diff-tree", "-r", "--name-only", tag.commit, self.head.hash, "--", f"packages/{package}/")
        )

    def package_names(self) -> set[str]:
        """The packages of HEAD and of its past, whose changelog items stay when they are removed."""
        log = ("log", "--no-show-signature", "--format=", "--name-only", "--no-renames", self.head.hash)
        return {path.split("/")[1] for path in git(self.root, *log, "--", ":(glob)packages/*/pyproject.toml").split()}

    def read(self, commit: str, path: str) -> str:
        """A committed file's text, or "" if that commit lacks it."""
        if not git(self.root, "ls-tree", commit, "--", path):
            return ""
        if int(git(self.root, "cat-file", "-s", f"{commit}:{path}")) > MAX_BYTES:
            raise ToolError(f"{path} in commit {commit[:7]} is larger than the limit of {MAX_BYTES >> 20} MiB.")
        return git(self.root, "cat-file", "blob", f"{commit}:{path}")

    def tag(self, name: str, notes: str) -> None:
        """Put an annotated tag on HEAD unless it is there already."""
        if git(self.root, "tag", "--list", name, "--points-at", self.head.hash):
            return
        command = ("tag", "--annotate", "--cleanup=whitespace", "--file=-", name, self.head.hash)
        git(self.root, *command, stdin=f"{name}\n\n{notes}", env=self._tagger())

    def tags_on_origin(self) -> dict[str, str]:
        """The commit of each tag that origin has."""
        listing = (line.split("\t") for line in git(self.root, "ls-remote", "--tags", "origin").splitlines())
        # An annotated tag has two lines. The later one, NAME^{}, gives its commit.
        return {ref.removeprefix("refs/tags/").removesuffix("^{}"): commit for commit, ref in listing}

    def push(self, tags: Sequence[Tag]) -> None:
        git(self.root, "push", "origin", *(f"refs/tags/{tag.name}" for tag in tags))

    def _tagger(self) -> dict[str, str]:
        try:
            git(self.root, "var", "GIT_COMMITTER_IDENT")
        except ToolError:
            # A fresh CI machine has no identity, and by now the upload has happened.
            name, email = git(self.root, "log", "-1", "--no-show-signature", "--format=%cn%n%ce", self.head.hash).split(
                "\n"
            )
            return {"GIT_COMMITTER_NAME": name, "GIT_COMMITTER_EMAIL": email}
        return {}
