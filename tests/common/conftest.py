import textwrap

import pytest

from common.project import read_project
from common.support import supported_torch
from common.versions import dotted


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Change to an empty directory, and return a function that writes a dict of files into it."""
    monkeypatch.chdir(tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text), encoding="utf-8")

    return write


@pytest.fixture
def ends(write, tmp_path):
    """Return a function that writes a project's files and returns its torch range as "OLDEST to NEWEST".

    NEWEST is left out if the range has no upper bound.
    """

    def ends(files):
        write(files)
        support = supported_torch(read_project(tmp_path))
        if support is None:
            return None
        first, *_, last = support.releases() * 2
        return f"{dotted(first)} to {dotted(last) if last[2] < 99 else ''}".strip()

    return ends
