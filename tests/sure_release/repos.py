"""Creates real git repositories with small projects in them, and runs sure-release on them."""

import base64
import contextlib
import io
import json
import os
import shutil
import subprocess
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from tests.sure_release.servers import PASSWORD, USER

# FIRST_DATE is July 15, 13:51:07 in UTC, but already July 16 in the committer's time zone.
FIRST_DATE, FIRST_VERSION = "2024-07-16T01:51:07+12:00", "1.20240715.135107"
SECOND_DATE, SECOND_VERSION = "2024-08-01T00:05:07+00:00", "1.20240801.507"
LOGIN = {"TWINE_USERNAME": USER, "TWINE_PASSWORD": PASSWORD}

BACKENDS = {
    "flit": ("flit_core>=3.9", "flit_core.buildapi"),
    "hatch": ("hatchling", "hatchling.build"),
    "pdm": ("pdm-backend", "pdm.backend"),
    "poetry": ("poetry-core", "poetry.core.masonry.api"),
    "setuptools": ("setuptools", "setuptools.build_meta"),
    "uv": ("uv_build", "uv_build"),
}
INIT = 'from ._core import greet\n\n__all__ = ["greet"]\n'
CORE = 'def greet(name, punctuation="!"):\n    return "Hello " + name + punctuation\n'


def pyproject(name="demo", version="1.0", more="", backend="flit", requires=()):
    """Return the text of a pyproject.toml. `version=None` makes the version dynamic. flit is the quickest backend."""
    requirement, module = BACKENDS[backend]
    return (
        f'[build-system]\nrequires = {json.dumps([requirement, *requires])}\nbuild-backend = "{module}"\n\n'
        f'[project]\nname = "{name}"\ndescription = "Greets"\nreadme = "README.md"\nrequires-python = ">=3.8"\n'
        + (f'version = "{version}"\n' if version else 'dynamic = ["version"]\n')
        + f"{more}\n"
    )


def environment(**extra):
    """Return os.environ plus `extra`, without the developer's git settings, credentials and version overrides."""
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
    def create(cls, path):
        path.mkdir(parents=True, exist_ok=True)
        repo = cls(path)
        repo.git("init", "--quiet", "--initial-branch=main")
        return repo

    def git(self, *args, **variables):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        return run("git", *identity, *args, cwd=self.path, **variables).stdout.strip()

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text, encoding="utf-8")

    def add_package(self, folder=".", name="demo", layout="src/", **options):
        module = f"{folder}/{layout}{name.replace('-', '_')}"
        self.write(f"{folder}/pyproject.toml", pyproject(name, **options))
        self.write(f"{folder}/README.md", f"# {name}\n")
        self.write(f"{module}/__init__.py", INIT)
        self.write(f"{module}/_core.py", CORE)

    def commit(self, date=FIRST_DATE, files=None):
        for name, text in (files or {}).items():
            if text is None:
                self.git("rm", "-r", "--quiet", "--force", name)
            else:
                self.write(name, text)
        self.git("add", "--all")
        dates = {"GIT_COMMITTER_DATE": date, "GIT_AUTHOR_DATE": "2001-02-03T04:05:06+00:00"}
        self.git("commit", "--quiet", "--allow-empty", "--message=Change", **dates)

    def clone(self, path, *options):
        run("git", "clone", "--quiet", *options, self.path.as_uri(), path)
        return type(self)(path)

    def copy(self, path):
        """Copy the repository to `path`, including git-ignored files such as dist/."""
        return type(self)(shutil.copytree(self.path, path, symlinks=True))

    def release(self, *args, check=True, cwd=".", umask=0o022, **variables):
        """Run sure-release with `args` in this process, which saves a second of imports each time."""
        from sure_release import main

        words, output, before = list(map(str, args)), io.StringIO(), os.getcwd()
        assert "--upload" not in words or "127.0.0.1" in " ".join(words) or "ours" in words, "name a loopback index"
        os.chdir(self.path / cwd)
        umask = os.umask(umask)
        try:
            with mock.patch.dict(os.environ, environment(**variables), clear=True):
                with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                    status = main(words)
        finally:
            os.chdir(before)
            os.umask(umask)
        assert not (check and status), output.getvalue()
        return subprocess.CompletedProcess(words, status, output.getvalue())

    def upload(self, index, *args, **options):
        """Release to `index`, and check that the output does not contain the password, plain or encoded."""
        done = self.release("--upload", "--repository-url", index.url, *args, **LOGIN | options)
        for secret in (PASSWORD, base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()):
            assert secret not in done.stdout
        return done

    def error(self, *args, **options):
        done = self.release(*args, check=False, **options)
        assert done.returncode == 1, done.stdout
        return done.stdout

    def refusal(self, index, *args, **options):
        """Try an upload to `index`, assert that it fails before sending or tagging anything, and return its output."""
        tags, index.attempts = self.tags, []
        done = self.upload(index, *args, check=False, **options)
        assert (done.returncode, index.attempts, self.tags) == (1, [], tags), done.stdout
        return done.stdout

    @property
    def head(self):
        return self.git("rev-parse", "HEAD")

    @property
    def tags(self):
        return self.git("tag").split()

    @property
    def dist(self):
        return {file.name: file.read_bytes() for file in (self.path / "dist").glob("[!.]*") if file.is_file()}

    @property
    def manifest(self):
        return json.loads(self.dist["manifest.json"])

    def wheel(self, prefix=""):
        """Return the files in the only wheel in dist/ whose name starts with `prefix`."""
        (path,) = (self.path / "dist").glob(f"{prefix}*.whl")
        with zipfile.ZipFile(path) as archive:
            return {name.rpartition(".dist-info/")[2]: archive.read(name) for name in archive.namelist()}

    def sdist(self, prefix=""):
        (path,) = (self.path / "dist").glob(f"{prefix}*.tar.gz")
        with tarfile.open(path) as archive:
            return {each.name.partition("/")[2]: archive.extractfile(each).read() for each in archive if each.isfile()}
