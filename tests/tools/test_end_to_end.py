"""Our own packages and a fourth one, through nox to a loopback index and back through pip."""

import os
import sys

from tests.tools.repos import FIRST_DATE, FIRST_VERSION, Repo, new_environment, run
from tests.tools.servers import PASSWORD
from tools.suite import package_arguments
from tools.workspace import find_packages


def test_a_new_folder_is_released_and_installed_with_the_rest(tmp_path, index):
    repo = Repo.create(tmp_path / "repo", real_packages=True)
    repo.add_package("fourth-package")
    repo.commit(FIRST_DATE)
    packages = find_packages(repo.path)
    assert {package.name for package in packages} == {"fourth-package"} | {each.name for each in find_packages()}
    assert str(repo.path / "packages/fourth-package") in package_arguments(packages)

    release = ["-s", "release", "--", "--upload", "--repository-url", index.url_with_password]
    assert PASSWORD not in run(sys.executable, "-m", "nox", *release, cwd=repo.path).stdout
    assert repo.tags == [f"{package.name}-v{FIRST_VERSION}" for package in packages]
    assert index.files == {name: data for name, data in repo.dist.items() if name != "manifest.json"}
    assert sum(each.endswith(".whl") for each in package_arguments(packages, repo.path / "dist")) == len(packages)

    python = new_environment(tmp_path / "env")
    pip = [sys.executable, "-m", "pip", "--isolated", "--python", python, "install", "--no-deps", "--no-cache-dir"]
    only_ours = ["--disable-pip-version-check", "--index-url", f"{index.url_with_password}simple/"]
    run(*pip, *only_ours, *(package.name for package in packages), PIP_CONFIG_FILE=os.devnull)
    for package in packages:
        (generated,) = (tmp_path / "env").rglob(f"{package.import_name}/_setup_info_generated.py")
        assert generated.read_text().endswith(f"long_version = '{FIRST_VERSION}+git.{repo.head[:7]}'\n")
