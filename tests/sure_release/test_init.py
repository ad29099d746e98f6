"""`sure-release init github`."""

import shutil
import sys
from pathlib import Path

import yaml

from tests.sure_release.repos import run
from tools.actionlint import find_actionlint

PATH = ".github/workflows/release.yml"


def test_the_workflows_pass_actionlint_and_zizmor(demo):
    assert "SURE_RELEASE_SOURCE" in demo.release("init", "github").stdout
    demo.add_package("sub: folder", "other", version=None, requires=["setuptools-scm"])
    demo.commit()
    source = "git+https://example.invalid/a.git@0123#subdirectory=b"
    other = demo.path / ".github/workflows/other.yml"
    demo.release("init", "github", "--install-from", source, "--output", other, cwd="sub: folder")
    zizmor = shutil.which("zizmor", path=Path(sys.executable).parent)
    run(find_actionlint(), PATH, other, cwd=demo.path)
    run(zizmor, "--offline", "--strict-collection", PATH, other, cwd=demo.path)

    workflow = yaml.safe_load(other.read_text())
    assert workflow["env"] == {"SOURCE": source}
    assert [name for name, job in workflow["jobs"].items() if "id-token" in job["permissions"]] == ["publish"]
    build = workflow["jobs"]["build"]["steps"][2]
    assert "--as-version" in build["run"] and build["working-directory"] == "sub: folder"


def test_nothing_is_overwritten_unasked(demo):
    demo.release("init", "github")
    assert "is up to date" in demo.release("init", "github").stdout
    demo.write(PATH, "mine")
    assert "--force" in demo.error("init", "github") and (demo.path / PATH).read_text() == "mine"
    demo.release("init", "github", "--force")
    assert "id-token: write" in (demo.path / PATH).read_text()


def test_a_password_stays_out_of_the_workflow(demo):
    for credentials in ("me:S3CRET", "S3CRET"):
        output = demo.error("init", "github", "--install-from", f"git+https://{credentials}@example.invalid/a.git")
        assert "S3CRET" not in output and not (demo.path / PATH).exists()
