"""The commands of the README and of the tutorial run, and print what those pages show."""

import os
import re
import shlex
import sys
from pathlib import Path

from tests.sure_release.repos import LOGIN, run
from tests.sure_release.servers import PASSWORD, USER
from tools.workspace import ROOT

BLOCK = re.compile(r"^```(sh|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page, wanted):
    return [text for kind, text in BLOCK.findall((ROOT / page).read_text(encoding="utf-8")) if kind == wanted]


def test_the_readme(demo, index):
    for line in "".join(blocks("packages/sure-release/README.md", "sh")).splitlines():
        command, *arguments = shlex.split(line, comments=True)
        assert command == "sure-release"
        demo.release(*arguments, *["--repository-url", index.url] * ("--upload" in arguments), **LOGIN)
    assert (len(index.files), demo.tags) == (2, ["v1.0"])
    assert (demo.path / ".github/workflows/release.yml").is_file()


def test_the_tutorial(tmp_path, index):
    page = "docs/sure-release-tutorial.md"
    script = "".join(blocks(page, "sh")).replace("http://127.0.0.1:8080/", index.url)
    script = script.replace("=me ", f"={USER} ").replace("=any\n", f"={PASSWORD}\n")
    assert script.count("--upload") == script.count(f"--upload --repository-url {index.url}")
    identity = {
        f"GIT_{role}_{key}": "test@example.invalid" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")
    }
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    output = run("bash", "-ec", script, cwd=tmp_path, PATH=path, **identity).stdout

    shown = [re.escape(line).replace("…", r"\w+") for line in "".join(blocks(page, "console")).splitlines()]
    assert re.search(r"\n(?:.*\n)*?".join(shown), output), output
    assert len(index.files) == 4
