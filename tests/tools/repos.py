"""Real git repositories that hold this repository's tools and some small packages."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tools.workspace import ROOT

# 13:51:07 UTC, on the next day by the committer's clock.
FIRST_DATE, FIRST_VERSION = "2024-07-16T01:51:07+12:00", "1.20240715.135107"
SECOND_DATE, SECOND_VERSION = "2024-08-01T00:05:07+00:00", "1.20240801.507"

PYPROJECT = """\
[build-system]
requires = ["setuptools>=77", "setuptools-scm>=10"]
build-backend = "setuptools.build_meta"

[project]
name = "{name}"
dynamic = ["version"]
readme = "README.md"
license = "MIT"
license-files = ["LICENSE"]
"""
INIT = """\
from ._core import greet
from ._setup_info_generated import long_version as __long_version__
from ._setup_info_generated import version as __version__

__all__ = ["__long_version__", "__version__", "greet"]
"""
CORE = 'def greet(name, punctuation="!"):\n    return "Hello " + name + punctuation\n'
README = '# {name}\n\n```python\nfrom {module} import greet\n\nassert greet("you") == "Hello you!"\n```\n'


def environment(**extra):
    """No git settings, credentials or version overrides of whoever runs the tests."""
    foreign = ("GIT_", "TWINE_", "SETUPTOOLS_SCM", "PYTHONPATH", "PYTEST_", "WHEELS_DIR")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(foreign) or k == "GIT_SSL_CAINFO"}
    isolated = {
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "PYTHON_KEYRING_BACKEND": "keyring.backends.null.Keyring",
    }
    return {name: value for name, value in (kept | isolated | extra).items() if value is not None}


def run(*command, cwd=None, check=True, umask=-1, **variables):
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
        umask=umask,
    )
    assert not (check and done.returncode), done.stdout
    return done


@dataclass
class Repo:
    path: Path

    @classmethod
    def create(cls, path, *, real_packages=False):
        """An uncommitted copy of the tools, alone or with our packages."""
        wanted = ["common", "tools", "noxfile.py", "matrix.toml", "pyproject.toml", ".git*", "LICENSE", ":!.github"]
        wanted += ["packages", "CHANGELOG.md"] if real_packages else []
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *wanted]
        for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
            if (ROOT / name).is_file():
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(ROOT / name, path / name)
        repo = cls(path)
        repo.git("init", "--quiet", "--initial-branch=main")
        return repo

    def git(self, *args, **variables):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        return run("git", *identity, *args, cwd=self.path, **variables).stdout.strip()

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text, encoding="utf-8")

    def add_package(self, name):
        module, folder = name.replace("-", "_"), f"packages/{name}"
        self.write(f"{folder}/pyproject.toml", PYPROJECT.format(name=name))
        self.write(f"{folder}/README.md", README.format(name=name, module=module))
        self.write(f"{folder}/src/{module}/__init__.py", INIT)
        self.write(f"{folder}/src/{module}/_core.py", CORE)
        self.write(f"{folder}/src/{module}/py.typed", "")
        shutil.copyfile(ROOT / "LICENSE", self.path / folder / "LICENSE")
        shutil.copyfile(ROOT / "packages/frontend-hooks/setup.py", self.path / folder / "setup.py")

    def commit(self, date):
        self.git("add", "--all")
        dates = {"GIT_COMMITTER_DATE": date, "GIT_AUTHOR_DATE": "2001-02-03T04:05:06+00:00"}
        self.git("commit", "--quiet", "--allow-empty", "--message=Change", **dates)

    def clone(self, path, *options):
        run("git", "clone", "--quiet", *options, self.path.as_uri(), path)
        return Repo(path)

    def copy(self, path):
        """With its ignored files too, such as dist/."""
        return Repo(shutil.copytree(self.path, path))

    def release(self, *args, check=True, **variables):
        return run(sys.executable, "-m", "tools.release", *args, cwd=self.path, check=check, **variables)

    @property
    def head(self):
        return self.git("rev-parse", "HEAD")

    @property
    def tags(self):
        return self.git("tag").split()

    @property
    def dist(self):
        return {file.name: file.read_bytes() for file in (self.path / "dist").iterdir()}


def new_environment(path):
    run(sys.executable, "-m", "uv", "venv", "--no-project", "--python", sys.executable, path)
    return path / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
