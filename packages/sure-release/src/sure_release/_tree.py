"""A checkout of one commit in a temporary folder, where files can be edited and builds can run.

It is a git clone instead of a `git archive`, because back ends such as setuptools-scm ask git for the version and the
list of files.
"""

import os
from pathlib import Path, PurePosixPath

from ._commands import git, git_bytes
from ._errors import ReleaseError
from ._history import LINK_MODE, SUBMODULE_MODE, Commit, History

# Git settings for the temporary clone. They make the checked-out files independent of the user's git configuration, and
# keep the user's git hooks from running.
_CONFIG = (
    "core.autocrlf=false",
    "core.eol=lf",
    f"core.attributesFile={os.devnull}",
    f"core.excludesFile={os.devnull}",
    f"core.hooksPath={os.devnull}",
    "core.fsmonitor=false",
    "core.symlinks=true",
    "submodule.recurse=false",
    "submodule.active=.",
    "tag.gpgSign=false",
)
UMASK = 0o022
"""The umask for checkouts and builds. A wheel records file modes, so the user's own umask would change its bytes."""


class Tree:
    def __init__(self, history: History, commit: Commit, root: Path) -> None:
        self.root, self.commit = root, commit
        self.files: list[PurePosixPath] = []
        """The paths of the committed files, including the files of submodules."""
        self.links: list[PurePosixPath] = []
        self.absent_submodules: list[PurePosixPath] = []
        """The submodules whose commit is missing from the user's clone. Their folders in this checkout are empty."""
        self.edits: dict[PurePosixPath, tuple[bytes | None, bytes]] = {}
        """For each file that `edit` wrote: its committed content (None for a new file), and its new content."""
        self._clones: list[Path] = []
        self._added_tags: list[str] = []
        self._check_out(history, commit.hash, PurePosixPath())

    def _check_out(self, history: History, commit: str, folder: PurePosixPath) -> None:
        clone, config = self.root / folder, [f"--config={setting}" for setting in _CONFIG]
        git(history.root, "clone", "--quiet", "--shared", "--no-checkout", "--template=", *config, history.root, clone)
        git_bytes(clone, "checkout", "--quiet", "--detach", commit, umask=UMASK)
        self._clones.append(clone)
        for path, entry in history.entries(commit).items():
            if entry.mode != SUBMODULE_MODE:
                self.files.append(folder / path)
                self.links += [folder / path] * (entry.mode == LINK_MODE)
            elif submodule := _submodule(history.root / path, entry.object):
                self._check_out(submodule, entry.object, folder / path)
            else:
                self.absent_submodules.append(folder / path)

    def read(self, path: PurePosixPath) -> bytes:
        """Return the current content of the file `path` in this checkout, or empty bytes if there is no such file."""
        return (self.root / path).read_bytes() if (self.root / path).is_file() else b""

    def edit(self, path: PurePosixPath, content: bytes) -> None:
        """Write `content` to `path`, and hide the change from `git status`.

        Tools such as setuptools-scm would give a dirty checkout a different version.
        """
        file = self.root / path
        if path not in self.edits:
            if file.is_file():
                git(file.parent, "update-index", "--assume-unchanged", "--", file.name)
            else:
                (self.root / ".git/info").mkdir(exist_ok=True)
                with (self.root / ".git/info/exclude").open("a", encoding="utf-8") as exclude:
                    exclude.write(f"/{path}\n")
            self.edits[path] = (file.read_bytes() if file.is_file() else None, content)
        self.edits[path] = (self.edits[path][0], content)
        file.parent.mkdir(parents=True, exist_ok=True)
        # Delete the file first, so that writing does not follow a symbolic link and change its target.
        file.unlink(missing_ok=True)
        file.write_bytes(content)

    def add_tag(self, name: str) -> None:
        """Create the tag `name` in this temporary clone only.

        It is annotated, since `git describe` prefers such tags.
        """
        identity = {"GIT_COMMITTER_NAME": "sure-release", "GIT_COMMITTER_EMAIL": "sure-release@example.invalid"}
        git(self.root, "tag", "--force", "--annotate", f"--message={name}", name, env=identity)
        self._added_tags.append(name)

    def reset(self) -> None:
        """Undo all edits and delete all build products, so that one package's build cannot affect the next package."""
        for path, (committed, _) in self.edits.items():
            if committed is not None:
                git((self.root / path).parent, "update-index", "--no-assume-unchanged", "--", path.name)
        if self._added_tags:
            git(self.root, "tag", "--delete", *set(self._added_tags))
        self.edits, self._added_tags = {}, []
        for clone in self._clones:
            git_bytes(clone, "reset", "--quiet", "--hard", umask=UMASK)
            git(clone, "clean", "-ffdxq")


def _submodule(folder: Path, commit: str) -> History | None:
    if not (folder / ".git").exists():
        return None
    try:
        history = History(folder)
        history.commit(commit)
    except ReleaseError:
        return None
    return history
