"""One commit gives one version, by every route into a build."""

import shutil
import sys

import pytest

from tests.sure_release.repos import FIRST_DATE, FIRST_VERSION, SECOND_DATE, SECOND_VERSION, run
from tests.tools.repos import Repo, new_environment
from tools.versioning import Stamp, UnknownVersion, read_stamp
from tools.workspace import ROOT, find_packages

PACKAGE = "packages/sample-one"
REPORT = """
import importlib.metadata, pathlib, sample_one
print(importlib.metadata.version("sample-one"), sample_one.__version__, sample_one.__long_version__)
print(pathlib.Path(sample_one.__file__).with_name("_setup_info_generated.py").read_text(), end="")
"""


def install(tool, python, *arguments, check=True):
    command = ["uv", "pip", "install", "--python", python] if tool == "uv" else ["pip", "--python", python, "install"]
    return run(sys.executable, "-m", *command, "--no-deps", *arguments, check=check, TZ="America/Los_Angeles")


def unrelated_repository(path):
    repo = Repo.with_tools(path)
    repo.commit("2020-01-01T00:00:00+00:00")
    return repo


def archive(repo, tmp_path):
    """Unpacked inside another repository, which must not be asked."""
    repo.git("archive", "--output", tmp_path / "tree.zip", "HEAD")
    tree = unrelated_repository(tmp_path / "outer").path / "tree"
    shutil.unpack_archive(tmp_path / "tree.zip", tree)
    return tree


def sdist(repo, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--sdist", "--outdir", tmp_path, repo.path / PACKAGE)
    shutil.rmtree(repo.path / "tools")
    return tmp_path / f"sample_one-{SECOND_VERSION}.tar.gz"


def sdist_in_packages_of_another_repository(repo, tmp_path):
    folder = unrelated_repository(tmp_path / "outer").path / "packages"
    shutil.unpack_archive(sdist(repo, tmp_path), folder)
    return folder / f"sample_one-{SECOND_VERSION}"


ROUTES = {
    "directory": lambda repo, _: [repo.path / PACKAGE],
    "editable": lambda repo, _: ["--editable", repo.path / PACKAGE],
    "git URL": lambda repo, _: [f"git+{repo.path.as_uri()}#subdirectory={PACKAGE}"],
    "sdist": lambda repo, tmp: [sdist(repo, tmp)],
    "archive": lambda repo, tmp: [archive(repo, tmp) / PACKAGE],
    "shallow": lambda repo, tmp: [repo.clone(tmp / "shallow", "--depth=1").path / PACKAGE],
    "unpacked sdist": lambda repo, tmp: [sdist_in_packages_of_another_repository(repo, tmp)],
}


@pytest.mark.parametrize("tool", ["pip", "uv"])
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_gives_the_same_version(repo, tmp_path, tool, route):
    repo.commit(SECOND_DATE)
    repo.git("tag", "v99.0")
    long_version = f"{SECOND_VERSION}+git.{repo.head[:7]}"
    python = new_environment(tmp_path / "env")
    install(tool, python, *ROUTES[route](repo, tmp_path))
    assert run(python, "-c", REPORT, cwd=tmp_path / "env").stdout == (
        f"{SECOND_VERSION} {SECOND_VERSION} {long_version}\n"
        f"version = '{SECOND_VERSION}'\nlong_version = '{long_version}'\n"
    )


def test_uv_builds_our_packages_again_after_a_commit(tmp_path):
    repo, python = Repo.with_tools(tmp_path / "repo", packages=["frontend-hooks"]), new_environment(tmp_path / "env")
    for date, version in ((FIRST_DATE, FIRST_VERSION), (SECOND_DATE, SECOND_VERSION)):
        repo.commit(date)
        assert f"+ frontend-hooks=={version}" in install("uv", python, repo.path / "packages/frontend-hooks").stdout
    assert repo.git("status", "--porcelain") == ""


def test_a_deleted_module_is_not_shipped_from_an_earlier_build(repo, tmp_path):
    repo.write(f"{PACKAGE}/build/lib/sample_one/stale.py", "")
    python = new_environment(tmp_path / "env")
    install("uv", python, repo.path / PACKAGE)
    assert "No module named 'sample_one.stale'" in run(python, "-c", "import sample_one.stale", check=False).stdout


def test_time_is_the_committers_in_utc(repo):
    assert read_stamp(repo.path) == (FIRST_VERSION, f"{FIRST_VERSION}+git.{repo.head[:7]}")


def test_zeros_are_dropped_from_the_time_but_not_from_the_hash():
    assert Stamp.of(1721001600, "0123456789") == ("1.20240715.0", "1.20240715.0+git.0123456")


def test_worktree(repo, tmp_path):
    repo.git("worktree", "add", "--detach", tmp_path / "linked")
    expected = read_stamp(repo.path)
    repo.commit(SECOND_DATE)
    assert read_stamp(tmp_path / "linked") == expected


def test_a_git_hook_of_another_repository_changes_nothing(repo, tmp_path, monkeypatch):
    expected, other = read_stamp(repo.path), unrelated_repository(tmp_path / "other")
    monkeypatch.setenv("GIT_DIR", str(other.path / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(other.path / ".git/index"))
    assert read_stamp(repo.path) == expected


@pytest.mark.parametrize("change", ["edited", "staged", "untracked"])
def test_uncommitted_changes_are_dirty(repo, change):
    repo.git("config", "status.showUntrackedFiles", "no")
    repo.write("LICENSE" if change == "edited" else "new.py", "changed")
    if change == "staged":
        repo.git("add", "new.py")
    assert read_stamp(repo.path) == (FIRST_VERSION, f"{FIRST_VERSION}+git.{repo.head[:7]}.dirty")


@pytest.mark.parametrize(
    ("copied", "package", "remedy"),
    [(PACKAGE, ".", "install its sdist or wheel"), (".", PACKAGE, "Build from one of those or from an sdist")],
)
def test_a_copy_without_git_says_what_to_do(repo, tmp_path, copied, package, remedy):
    copy = unrelated_repository(tmp_path / "outer").path / "vendor/deep/copy"
    shutil.copytree(repo.path / copied, copy, ignore=shutil.ignore_patterns(".git"))
    done = run(sys.executable, "-m", "build", "--no-isolation", "--wheel", copy / package, check=False)
    assert done.returncode and "cannot tell the version" in done.stdout and remedy in done.stdout


def test_another_projects_archive_does_not_stamp_a_vendored_copy(repo, tmp_path):
    outer = Repo(tmp_path / "outer")
    shutil.copytree(repo.path, outer.path / "vendor", ignore=shutil.ignore_patterns(".git"))
    outer.git("init", "--quiet")
    outer.commit(SECOND_DATE)
    outer.git("archive", "--output", tmp_path / "outer.zip", "HEAD")
    shutil.unpack_archive(tmp_path / "outer.zip", tmp_path / "unpacked")
    with pytest.raises(UnknownVersion, match="of this project"):
        read_stamp(tmp_path / "unpacked/vendor")


@pytest.mark.parametrize("first_line", ["", "project: another\n", "project: torch-infra" + "\n" * 5000])
def test_a_foreign_or_huge_archival_file_is_not_used(tmp_path, first_line):
    commit = "1" * 40
    text = f"{first_line}node: {commit}\nnode-date: 2020-01-01T00:00:00+00:00\ndescribe-name: 7-0-g{commit}\n"
    (tmp_path / ".git_archival.txt").write_text(text)
    with pytest.raises(UnknownVersion, match="of this project"):
        read_stamp(tmp_path)


def test_no_commit_means_no_version(tmp_path):
    with pytest.raises(UnknownVersion, match="clone that has a commit"):
        read_stamp(Repo.with_tools(tmp_path).path)


@pytest.mark.parametrize(
    ("value", "error"), [("1.2.3", "not a long version"), ("1.20200101.1+git.abcdef0", "contradicts")]
)
def test_a_stray_pretend_version_is_refused(repo, monkeypatch, value, error):
    monkeypatch.setenv("SETUPTOOLS_SCM_PRETEND_VERSION", value)
    with pytest.raises(UnknownVersion, match=error):
        read_stamp(repo.path)


def test_a_tree_without_history_can_be_told_its_version(tmp_path, monkeypatch):
    monkeypatch.setenv("SETUPTOOLS_SCM_PRETEND_VERSION", "1.20200101.1+git.0bcdef0")
    assert read_stamp(tmp_path) == ("1.20200101.1", "1.20200101.1+git.0bcdef0")


def test_the_copies_in_each_package_agree():
    packages = find_packages()
    assert {(each.path / "LICENSE").read_bytes() for each in packages} == {(ROOT / "LICENSE").read_bytes()}
    # There is one setup.py for the packages that ship common/, and one for the others.
    assert len({((each.source / "_common").is_dir(), (each.path / "setup.py").read_bytes()) for each in packages}) == 2
