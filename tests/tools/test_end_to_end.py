"""A new package, through `nox -s release` to a loopback index and back through pip."""

import os
import sys
from contextlib import closing

from tests.sure_release.repos import FIRST_VERSION, run
from tests.sure_release.servers import PASSWORD, LoopbackIndex
from tests.tools.repos import Repo, new_environment


def test_a_new_folder_is_released_by_nox_and_installs(tmp_path):
    repo = Repo.with_tools(tmp_path / "repo", packages=["sure-release"])
    repo.add_package("new-package")
    repo.commit(files={"CHANGELOG.md": "## 2024-07-15\n"})
    with closing(LoopbackIndex(tmp_path / "index")) as index:
        release = ["-s", "release", "--", "--upload", "--repository-url", index.url_with_password, "new-package"]
        run(sys.executable, "-m", "nox", "--install-only", *release, cwd=repo.path)
        assert index.requests == []
        assert PASSWORD not in run(sys.executable, "-m", "nox", "-R", *release, cwd=repo.path).stdout
        assert repo.tags == [f"new-package-v{FIRST_VERSION}"]
        assert index.files == {name: data for name, data in repo.dist.items() if name != "manifest.json"}

        python = new_environment(tmp_path / "env")
        pip = [sys.executable, "-m", "pip", "--isolated", "--python", python, "install", "--no-deps", "--no-cache-dir"]
        only_ours = ["--disable-pip-version-check", "--index-url", f"{index.url_with_password}simple/"]
        run(*pip, *only_ours, "new-package", PIP_CONFIG_FILE=os.devnull)
    (generated,) = (tmp_path / "env").rglob("new_package/_setup_info_generated.py")
    assert generated.read_text().endswith(f"long_version = '{FIRST_VERSION}+git.{repo.head[:7]}'\n")
