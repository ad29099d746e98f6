"""Ordinary projects with no settings: back ends, layouts, versions and tags."""

import subprocess
import sys
import time

import pytest

from sure_release import _console
from tests.sure_release.repos import CORE, INIT, SECOND_DATE, Repo, pyproject, run

FILES = ["demo-1.0-py3-none-any.whl", "demo-1.0.tar.gz"]
SETUP = """\
from setuptools import find_packages, setup

setup(name="Demo", version=open("VERSION").read().strip(), packages=find_packages())
"""


def test_a_dry_run_builds_and_an_upload_publishes_those_bytes_and_tags(demo, index):
    output = demo.release().stdout
    assert "upload  demo-1.0.tar.gz" in output and "warning" not in output
    assert (demo.tags, demo.git("status", "--porcelain")) == ([], "")
    planned = {name: demo.dist[name] for name in FILES}
    assert "flit-core" in demo.manifest["packages"][0]["build_tools"]
    demo.upload(index)
    assert (index.files, demo.tags) == (planned, ["v1.0"])


def test_a_bare_setup_py_in_a_flat_layout_gives_the_same_bytes_in_any_clone(empty, tmp_path):
    files = {"setup.py": SETUP, "VERSION": "1.0\n", "MANIFEST.in": "include VERSION\n", "tests/test_a.py": ""}
    empty.commit(files=files | {"demo/__init__.py": INIT, "demo/_core.py": CORE})
    assert "has no long description" in empty.release().stdout
    assert sorted(empty.dist) == [*FILES, "manifest.json"]

    other = empty.clone(tmp_path / "a longer pâth" / "clone", "--depth=1", "--config=core.autocrlf=true")
    other.write("demo/_core.py", "raise SystemExit")
    other.write("demo/secret.py", "")
    other.write(".git/info/attributes", "_core.py export-ignore\n")
    (tmp_path / "options.cfg").write_text("[egg_info]\ntag_build = dev\n")
    hostile = {"TZ": "Asia/Kathmandu", "SOURCE_DATE_EPOCH": "5", "DIST_EXTRA_CONFIG": str(tmp_path / "options.cfg")}
    output = other.release(umask=0o077, **hostile).stdout
    assert other.dist == empty.dist
    assert "warning: The tree is dirty" in output and "demo/secret.py" in output


def test_a_single_module_in_a_folder_of_a_larger_repository(empty):
    empty.commit(files={"python/pyproject.toml": pyproject(), "python/README.md": "#", "python/demo.py": CORE})
    assert "HEAD has no pyproject.toml or setup.py" in empty.error()
    empty.release(cwd="python")
    assert (empty.path / "python/dist" / FILES[0]).is_file()


def test_a_version_from_a_tag_can_be_released_before_the_tag_exists(empty, index):
    more = '[tool.hatch.version]\nsource = "vcs"'
    empty.add_package(version=None, backend="hatch", requires=["hatch-vcs"], more=more)
    empty.commit()
    empty.git("tag", "v1.0")
    empty.commit(SECOND_DATE, {"src/demo/more.py": ""})
    assert "is not a version to publish" in empty.release(SETUPTOOLS_SCM_PRETEND_VERSION="9").stdout
    assert "pass --as-version" in empty.refusal(index, "--prebuilt")
    empty.release("--as-version", "1.1")
    assert empty.tags == ["v1.0"]
    empty.upload(index, "--prebuilt")
    assert (sorted(index.files), empty.tags) == ([name.replace("1.0", "1.1") for name in FILES], ["v1.0", "v1.1"])


def test_setuptools_scm_finds_the_tag_and_the_data_files(empty, index):
    empty.add_package(version=None, backend="setuptools", requires=["setuptools-scm"], more="[tool.setuptools_scm]")
    empty.commit(files={"src/demo/table.csv": "1,2\n"})
    empty.git("tag", "1.0")
    empty.release()
    empty.upload(index, "--prebuilt")
    assert (sorted(index.files), empty.tags, empty.wheel()["demo/table.csv"]) == (FILES, ["1.0"], b"1,2\n")


def test_a_post_release_that_was_made_up_for_an_untagged_commit_is_not_for_publishing(empty):
    more = '[tool.hatch.version]\nsource = "vcs"\n'
    more += 'raw-options = { version_scheme = "post-release", local_scheme = "no-local-version" }'
    empty.add_package(version=None, backend="hatch", requires=["hatch-vcs"], more=more)
    empty.commit()
    empty.git("tag", "v1.0")
    empty.commit(SECOND_DATE, {"src/demo/more.py": ""})
    assert "demo 1.0.post1 is not a version to publish" in empty.release().stdout


def test_as_version_cannot_override_a_written_version(demo):
    assert "was built as 1.0, in spite of --as-version" in demo.error("--as-version", "2")


@pytest.mark.parametrize(("old", "new"), [("0.9", "1.0"), ("demo-0.9", "demo-1.0")])
def test_a_new_tag_looks_like_the_last(demo, old, new):
    for name in (old, "v0.1", "2024", "2024-07", "2.x", "other-v5.0"):
        demo.git("tag", name)
    demo.commit(SECOND_DATE, {"src/demo/more.py": ""})
    output = demo.release().stdout
    assert f"changed since {old}\n" in output and "warning" not in output
    assert demo.manifest["packages"][0]["tag"] == new


def test_a_version_that_was_not_raised_is_refused(demo, index):
    demo.git("tag", "v1.0.0")
    demo.commit(SECOND_DATE, {"src/demo/more.py": ""})
    output = demo.release().stdout
    assert "warning: v1.0.0 is taken by commit" in output and "--upload would be refused because of 1 " in output
    assert "Give the package a new version" in demo.refusal(index, "--prebuilt")


def test_a_fix_to_an_older_series_must_be_asked_for(demo, index):
    demo.release()
    (index.packages / "demo-2.0.tar.gz").write_bytes(b"newer")
    assert "pass --backport" in demo.refusal(index, "--prebuilt")
    demo.upload(index, "--prebuilt", "--backport")
    assert demo.tags == ["v1.0"]


def test_a_submodule_is_built_at_its_recorded_commit_and_its_absence_forbids_the_upload(demo, index, tmp_path):
    vendor = Repo.create(tmp_path / "vendor")
    vendor.commit(files={"__init__.py": "VALUE = 1\n"})
    demo.git("-c", "protocol.file.allow=always", "submodule", "add", vendor.path, "src/demo/vendor")
    demo.commit()
    demo.write("src/demo/vendor/__init__.py", "VALUE = 2\n")
    assert "The tree is dirty" in demo.release().stdout
    assert demo.wheel()["demo/vendor/__init__.py"] == b"VALUE = 1\n"

    without = demo.clone(tmp_path / "without")
    without.release()
    assert "git submodule update --init" in without.refusal(index, "--prebuilt")


def test_a_build_without_a_submodule_is_not_kept_once_that_is_checked_out(demo, tmp_path):
    data = Repo.create(tmp_path / "data")
    data.commit(files={"table.csv": "1,2\n"})
    allow = ("-c", "protocol.file.allow=always")
    demo.git(*allow, "submodule", "add", data.path, "src/demo/data")
    demo.commit()
    clone = demo.clone(tmp_path / "clone")
    clone.release()
    clone.git(*allow, "submodule", "update", "--init")
    assert "warning" not in clone.release().stdout
    assert clone.wheel()["demo/data/table.csv"] == b"1,2\n"


def test_a_link_is_followed_only_inside_the_commit(demo, tmp_path):
    demo.git("mv", "README.md", "real.md")
    (demo.path / "README.md").symlink_to("real.md")
    demo.commit()
    demo.release()
    assert b"# demo" in demo.wheel()["METADATA"]
    (tmp_path / "private.txt").write_text("")
    (demo.path / "src/demo/data.txt").symlink_to(tmp_path / "private.txt")
    demo.commit()
    assert "src/demo/data.txt is a symbolic link" in demo.error()


def test_nothing_in_dist_is_lost_but_the_files_of_an_earlier_release(demo):
    theirs = {"demo-0.9.tar.gz": "old", "manifest.json": "{}", FILES[1]: "by hand", "notes/a.txt": "a"}
    for name, text in theirs.items():
        demo.write(f"dist/{name}", text)
    assert "dirty" not in demo.release().stdout
    demo.commit(SECOND_DATE, {"pyproject.toml": pyproject(version="1.1")})
    demo.release()
    kept = {"demo-0.9.tar.gz": b"old", "manifest.json.old": b"{}", f"{FILES[1]}.old": b"by hand"}
    ours = {"manifest.json", *(name.replace("1.0", "1.1") for name in FILES)}
    assert {name: data for name, data in demo.dist.items() if name not in ours} == kept
    assert (demo.path / "dist/notes/a.txt").is_file()


RANDOM_BACKEND = """\
import os, pathlib
from flit_core import buildapi
from flit_core.buildapi import build_sdist

def build_wheel(*arguments, **options):
    assert not any(name.startswith("TWINE_") for name in os.environ)
    pathlib.Path("src/demo/built.py").write_text(f"ID = {os.urandom(8)}")
    return buildapi.build_wheel(*arguments, **options)
"""


def test_a_build_that_does_not_repeat_is_reported_and_resumed_from_its_files(demo, index):
    own_backend = pyproject(more='[tool.flit.sdist]\ninclude = ["backend.py"]').replace(
        '"flit_core.buildapi"', '"backend"\nbackend-path = ["."]'
    )
    demo.commit(files={"pyproject.toml": own_backend, "backend.py": RANDOM_BACKEND})
    index.on_upload = lambda name, store: "429 Later" if name == FILES[1] else None
    assert "two builds gave different bytes" in demo.upload(index, check=False).stdout
    index.on_upload, index.attempts = lambda *_: None, []
    assert "The files in dist/ are kept" in demo.upload(index).stdout
    assert (index.attempts, demo.tags) == (FILES[1:], ["v1.0"])
    assert index.files == {name: demo.dist[name] for name in FILES}


def test_a_second_build_of_a_commit_uses_the_recorded_tools(demo):
    demo.release()
    recorded = demo.dist["manifest.json"].decode()
    version = demo.manifest["packages"][0]["build_tools"]["flit-core"]
    demo.write("dist/manifest.json", recorded.replace(f'"{version}"', '"3.9.0"'))
    (demo.path / "dist" / FILES[1]).unlink()
    demo.release()
    assert b"flit 3.9.0" in demo.wheel()["WHEEL"]


def test_a_long_step_keeps_reporting(monkeypatch, capsys):
    monkeypatch.setattr(_console, "_FIRST_REPORT", 0.01)
    output, deadline = "", time.monotonic() + 60
    with _console.progress("Building demo"):
        while output.count("so far") < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
            output += capsys.readouterr().out
    assert output.startswith("Building demo\n  Building demo: ") and output.count("so far") >= 2


def test_outside_a_clone(tmp_path):
    done = run(
        sys.executable, "-m", "sure_release", cwd=tmp_path, check=False, GIT_CEILING_DIRECTORIES=str(tmp_path.parent)
    )
    assert done.returncode == 1 and "is not a git clone" in done.stdout and "Traceback" not in done.stdout


def test_it_needs_neither_torch_nor_a_sibling():
    code = "import sys, sure_release._release, sure_release._workflow; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "sure_release._index" in loaded and not [name for name in loaded if name.startswith(("torch", "tools"))]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sample-three"], "HEAD has no package sample-three. Choose from sample-one, sample-two"),
        (["--uplo"], "unknown option --uplo"),
        (["--repository-url", ""], "--repository-url: is empty"),
        (["--repository", "a", "--repository-url", "http://127.0.0.1:1/"], "not allowed with"),
        (["--repository", "unheard-of"], "Missing 'unheard-of' section"),
        (["--password=hunter2"], "unknown option --password."),
        (["--push-tags"], "--push-tags needs"),
        (["--as-version", "next"], "invalid version value"),
        (["--wheels", "nowhere"], "holds no wheels"),
        (["--no-local-wheel"], "needs --wheels"),
        (["--python", "/no/python"], "Check --python"),
    ],
)
def test_bad_arguments_are_explained_and_dist_is_kept(built, arguments, message):
    before = built.dist
    output = built.error(*arguments)
    assert message in output and "hunter2" not in output
    assert built.dist == before
