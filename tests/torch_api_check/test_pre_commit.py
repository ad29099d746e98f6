"""The hook, installed and run by pre-commit itself."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("pre_commit")

ROOT = Path(__file__).parents[2]


def git(folder, *arguments):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def test_the_hook_installs_and_reports(project, tmp_path, tmp_path_factory):
    # pre-commit fetches one commit and no tags, so the hook must build without the repository's history.
    hooks = tmp_path_factory.mktemp("hooks")
    for name in git(ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (hooks / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, hooks / name)
    for step in (["init"], ["commit", "--allow-empty", "-m", "First"], ["add", "."], ["commit", "-m", "Second"]):
        git(hooks, *step)
    config = f"repos:\n- repo: {hooks}\n  rev: {git(hooks, 'rev-parse', 'HEAD')}  hooks:\n  - id: torch-api\n"
    project({".pre-commit-config.yaml": config, "model.py": "import torch\ntorch.nn.Buffer\n"})
    git(tmp_path, "init")
    git(tmp_path, "add", ".")
    variables = os.environ | {"PRE_COMMIT_HOME": str(tmp_path_factory.mktemp("pre-commit"))}

    def run():
        command = [sys.executable, "-m", "pre_commit", "run", "--all-files"]
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    failed = run()
    assert failed.returncode == 1 and "model.py:2:1" in failed.stdout, failed.stdout
    project({"model.py": "import torch\ntorch.nn.Linear\n"})
    assert run().returncode == 0
