"""Reading commits and tags from the user's git repository, and creating tags. Paths are relative to its root."""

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
    """One line of `git ls-tree`: the mode and object hash of a file or submodule in a commit."""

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
        """Return the content that each of `paths` has in `commit`. Paths that are not files there are left out."""
        entries = self.entries(commit)
        wanted = [path for path in paths if path in entries and entries[path].mode != SUBMODULE_MODE]
        if not wanted:
            return {}
        request = "".join(f"{entries[path].object}\n" for path in wanted)
        answer, contents = BytesIO(git_bytes(self.root, "cat-file", "--batch", stdin=request)), {}
        for path in wanted:
            # For each object, `git cat-file --batch` prints the line "HASH blob SIZE", then the content, then a
            # newline.
            size = answer.readline().split()[-1]
            if not size.isdigit():
                raise ReleaseError(f"This clone lacks {path} of commit {commit[:7]}. Run `git fetch`, or clone again.")
            contents[path] = answer.read(int(size) + 1)[:-1]
        return contents

    def read(self, commit: str, path: PurePosixPath) -> bytes:
        """Return the content of the file `path` in `commit`, or empty bytes if the commit has no such file."""
        return self.read_many(commit, [path]).get(path, b"")

    def uncommitted(self, outputs: Collection[Path]) -> list[str]:
        """Return the changed, staged and untracked files, as lines of `git status --short`.

        `outputs` are files or folders of build products, such as dist/. Untracked files in them are left out.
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
        """Return whether HEAD differs from `commit` in any of `paths`, ignoring the folders in `but`."""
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
        """Maps the name of each local tag to the hash of its commit."""
        listing = git(
            self.root, "for-each-ref", "refs/tags", "--format=%(refname:strip=2) %(*objectname) %(objectname)"
        )
        return {words[0]: words[1] for words in map(str.split, listing.splitlines())}

    def tag(self, name: str, notes: str) -> None:
        """Create the annotated tag `name` on HEAD, with `notes` as its message, unless HEAD has that tag already."""
        if self.tags.get(name) != self.head.hash:
            command = ("tag", "--annotate", "--cleanup=whitespace", "--file=-", name, self.head.hash)
            git(self.root, *command, stdin=f"{name}\n\n{notes}", env=self._tagger())
            self.tags[name] = self.head.hash

    def tags_on_origin(self) -> dict[str, str]:
        """Return the commit hash of each tag on the remote `origin`, by the tag's name."""
        listing = (line.split("\t") for line in git(self.root, "ls-remote", "--tags", "origin").splitlines())
        # `git ls-remote` prints two lines for an annotated tag. The second, NAME^{}, has the commit's hash, and
        # overwrites the first in this dict.
        return {ref.removeprefix("refs/tags/").removesuffix("^{}"): commit for commit, ref in listing}

    def push(self, tags: Sequence[str]) -> None:
        git(self.root, "push", "origin", *(f"refs/tags/{tag}" for tag in tags))

    def _tagger(self) -> dict[str, str]:
        try:
            git(self.root, "var", "GIT_COMMITTER_IDENT")
        except ReleaseError:
            # git has no user name or email, as on a fresh CI machine. Failing here would leave a published release
            # without its tag, so use the identity of HEAD's committer.
            committer = git(self.root, "log", "-1", "--no-show-signature", "--format=%cn%n%ce", self.head.hash)
            name, _, email = committer.partition("\n")
            return {"GIT_COMMITTER_NAME": name, "GIT_COMMITTER_EMAIL": email}
        return {}
