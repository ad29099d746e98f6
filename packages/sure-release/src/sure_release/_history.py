"""What a release reads from and writes to the user's git repository. Paths are relative to its top."""

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path, PurePosixPath

from ._commands import git, git_bytes
from ._errors import ReleaseError

SUBMODULE_MODE, LINK_MODE = "160000", "120000"


@dataclass(frozen=True)
class Commit:
    hash: str
    time: int


@dataclass(frozen=True)
class Entry:
    """A file or submodule of a commit."""

    mode: str
    object: str


class History:
    def __init__(self, folder: Path) -> None:
        """Open the repository that `folder` is in."""
        try:
            self.root = Path(git(folder, "rev-parse", "--show-toplevel"))
            self.head = self.commit("HEAD")
        except ReleaseError as error:
            raise ReleaseError(
                f"{folder} is not a git clone with a commit. A release needs the history and its tags: "
                f"use `git clone`, or commit the project.\n{error}"
            ) from None
        self._entries: dict[str, dict[PurePosixPath, Entry]] = {}

    def commit(self, revision: str) -> Commit:
        commit, time = git(self.root, "log", "-1", "--no-show-signature", "--format=%H %ct", revision, "--").split()
        return Commit(commit, int(time))

    def entries(self, commit: str) -> dict[PurePosixPath, Entry]:
        if commit not in self._entries:
            lines = (line.partition("\t") for line in git(self.root, "ls-tree", "-r", "-z", commit).split("\0") if line)
            self._entries[commit] = {PurePosixPath(path): Entry(*about.split()[::2]) for about, _, path in lines}
        return self._entries[commit]

    def read_many(self, commit: str, paths: Iterable[PurePosixPath]) -> dict[PurePosixPath, bytes]:
        """The contents of those of `paths` that are files of the commit."""
        entries = self.entries(commit)
        wanted = [path for path in paths if path in entries and entries[path].mode != SUBMODULE_MODE]
        if not wanted:
            return {}
        request = "".join(f"{entries[path].object}\n" for path in wanted)
        answer, contents = BytesIO(git_bytes(self.root, "cat-file", "--batch", stdin=request)), {}
        for path in wanted:
            # Each answer is a line "HASH blob SIZE", the content and a line feed.
            size = answer.readline().split()[-1]
            if not size.isdigit():
                raise ReleaseError(f"This clone lacks {path} of commit {commit[:7]}. Run `git fetch`, or clone again.")
            contents[path] = answer.read(int(size) + 1)[:-1]
        return contents

    def read(self, commit: str, path: PurePosixPath) -> bytes:
        """A committed file's content, which is empty if that commit lacks the file."""
        return self.read_many(commit, [path]).get(path, b"")

    def uncommitted(self, outputs: Collection[Path]) -> list[str]:
        """Changed, staged and untracked files, as lines of `git status --short`.

        Untracked files in `outputs`, which are files or folders of build products, do not count.
        """
        options = ("--porcelain", "-z", "--no-renames", "--untracked-files=all", "--ignore-submodules=none")
        lines = filter(None, git(self.root, "--no-optional-locks", "status", *options).split("\0"))
        ignored = [output.resolve() for output in outputs]
        return [
            line
            for line in lines
            if not (line.startswith("??") and any(map((self.root / line[3:]).is_relative_to, ignored)))
        ]

    def differs(self, commit: str, paths: Iterable[PurePosixPath], but: Iterable[PurePosixPath]) -> bool:
        """Whether HEAD differs from `commit` in `paths`, leaving out the folders in `but`."""
        specs = [*(f":(literal){path}" for path in paths), *(f":(literal,exclude){path}" for path in but)]
        return bool(git(self.root, "diff-tree", "-r", "--name-only", commit, self.head.hash, "--", *specs))

    @functools.cached_property
    def former_folder_names(self) -> set[str]:
        """The names of the folders that have ever held a pyproject.toml."""
        log = ("log", "--no-show-signature", "--format=", "--name-only", "--no-renames", self.head.hash)
        paths = git(self.root, *log, "--", ":(glob)**/pyproject.toml").splitlines()
        return {PurePosixPath(path).parent.name for path in paths}

    @functools.cached_property
    def is_shallow(self) -> bool:
        return git(self.root, "rev-parse", "--is-shallow-repository") == "true"

    @functools.cached_property
    def tags(self) -> dict[str, str]:
        """The commit of each tag."""
        listing = git(
            self.root, "for-each-ref", "refs/tags", "--format=%(refname:strip=2) %(*objectname) %(objectname)"
        )
        return {words[0]: words[1] for words in map(str.split, listing.splitlines())}

    def tag(self, name: str, notes: str) -> None:
        """Put an annotated tag on HEAD unless it is there already."""
        if self.tags.get(name) != self.head.hash:
            command = ("tag", "--annotate", "--cleanup=whitespace", "--file=-", name, self.head.hash)
            git(self.root, *command, stdin=f"{name}\n\n{notes}", env=self._tagger())
            self.tags[name] = self.head.hash

    def tags_on_origin(self) -> dict[str, str]:
        """The commit of each tag that origin has."""
        listing = (line.split("\t") for line in git(self.root, "ls-remote", "--tags", "origin").splitlines())
        # An annotated tag has two lines. The later one, NAME^{}, gives its commit.
        return {ref.removeprefix("refs/tags/").removesuffix("^{}"): commit for commit, ref in listing}

    def push(self, tags: Sequence[str]) -> None:
        git(self.root, "push", "origin", *(f"refs/tags/{tag}" for tag in tags))

    def _tagger(self) -> dict[str, str]:
        try:
            git(self.root, "var", "GIT_COMMITTER_IDENT")
        except ReleaseError:
            # A fresh CI machine has no identity. Failing here would leave an upload untagged, so borrow HEAD's.
            committer = git(self.root, "log", "-1", "--no-show-signature", "--format=%cn%n%ce", self.head.hash)
            name, _, email = committer.partition("\n")
            return {"GIT_COMMITTER_NAME": name, "GIT_COMMITTER_EMAIL": email}
        return {}
