import textwrap

import pytest

from common.project import read_project
from common.support import supported_torch
from common.versions import dotted


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text), encoding="utf-8")

    return write


@pytest.fixture
def ends(write, tmp_path):
    """The oldest and the newest release that a project of these files supports. An open end is left out."""

    def ends(files):
        write(files)
        support = supported_torch(read_project(tmp_path))
        if support is None:
            return None
        first, *_, last = support.releases() * 2
        return f"{dotted(first)} to {dotted(last) if last[2] < 99 else ''}".strip()

    return ends
