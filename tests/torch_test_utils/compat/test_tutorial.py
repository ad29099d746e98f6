"""docs/tutorial.md, followed from top to bottom with the real torch releases that it names."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tools.workspace import ROOT
from torch_test_utils.compat._cleanup import remove_folder
from torch_test_utils.compat._envs.venv import find_uv


def comparable(text):
    """Drop what differs by machine and by day: seconds, the Python, and torch's patch and build."""
    text = re.sub(r"(\b2\.[0-9]+)\.[0-9]+(\+\w+)?", r"\1", text)
    return [line.rstrip() for line in re.sub(r"[0-9]+ s\b|(?<=Python )3\.[0-9]+|py3\.[0-9]+", "_", text).splitlines()]


def follow(block, variables):
    """Run a block's command, check that it prints the lines shown in their order, and return its exit status."""
    command, _, shown = block.removeprefix("$ ").partition("\n")
    program, *arguments = shlex.split(command)
    done = subprocess.run(
        [Path(sys.executable).with_name(program), *arguments],
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    printed = iter(comparable(done.stdout))
    for line in comparable(shown):
        assert line == "..." or line in printed, f"`{command}` does not print {line!r}, but:\n{done.stdout}"
    return done.returncode


@pytest.mark.skipif(
    sys.platform != "linux" or sys.version_info[:2] not in ((3, 11), (3, 12)),
    reason="the page shows the output on Linux, with a Python that both of its releases have wheels for",
)
def test_the_commands_print_what_the_page_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The other nox sessions put the same two releases into this cache.
    cache = subprocess.check_output([find_uv(), "cache", "dir", "--color=never"], encoding="utf-8").strip()
    variables = os.environ | {"UV_CACHE_DIR": cache, "PYTEST_ADDOPTS": ""}
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    statuses = []
    for kind, name, continued, block in re.findall(
        r'(?ms)^```(\w+)(?: title="([^",]+)(, continued)?")?\n(.*?)^```', page
    ):
        if name:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            with open(name, "a" if continued else "w", encoding="utf-8") as file:
                file.write(block)
        elif kind == "console":
            statuses.append(follow(block, variables))
    remove_folder(tmp_path / ".torch-compat")

    assert statuses == [1, 0, 1, 0, 0, 0]
