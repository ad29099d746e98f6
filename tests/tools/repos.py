"""Real git repositories that hold this repository's tools and some small packages."""

import os
import shutil
import subprocess
import sys

from tests.sure_release import repos
from tests.sure_release.repos import CORE, run
from tools.tomlfile import read_toml
from tools.workspace import ROOT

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
README = '# {name}\n\n```python\nfrom {module} import greet\n\nassert greet("you") == "Hello you!"\n```\n'


class Repo(repos.Repo):
    @classmethod
    def with_tools(cls, path, *, packages=()):
        """Create a repository at `path` with uncommitted copies of our tools, our settings and the named `packages`."""
        wanted = ["common", "tools", "noxfile.py", "matrix.toml", "pyproject.toml", ".git*", "LICENSE", ":!.github"]
        wanted += ["packages/sure-release/src/sure_release/scheme.py", *(f"packages/{name}" for name in packages)]
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *wanted]
        for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
            if (ROOT / name).is_file():
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(ROOT / name, path / name)
        repo, settings = cls.create(path), (ROOT / "pyproject.toml").read_text(encoding="utf-8")
        for absent in read_toml(ROOT / "pyproject.toml")["tool"]["sure-release"]["package"].keys() - set(packages):
            settings = settings.replace(f"[tool.sure-release.package.{absent}]", f"[tool.absent.{absent}]")
        repo.write("pyproject.toml", settings)
        return repo

    def add_package(self, name):
        module, folder = name.replace("-", "_"), f"packages/{name}"
        self.write(f"{folder}/pyproject.toml", PYPROJECT.format(name=name))
        self.write(f"{folder}/README.md", README.format(name=name, module=module))
        self.write(f"{folder}/src/{module}/__init__.py", INIT)
        self.write(f"{folder}/src/{module}/_core.py", CORE)
        self.write(f"{folder}/src/{module}/py.typed", "")
        shutil.copyfile(ROOT / "LICENSE", self.path / folder / "LICENSE")
        shutil.copyfile(ROOT / "packages/frontend-hooks/setup.py", self.path / folder / "setup.py")


def new_environment(path):
    run(sys.executable, "-m", "uv", "venv", "--no-project", "--python", sys.executable, path)
    return path / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
