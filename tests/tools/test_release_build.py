"""A release without --upload: what it builds, checks and skips."""

import hashlib
import json

import pytest

from tests.tools.repos import CORE, FIRST_VERSION, INIT, PYPROJECT, SECOND_DATE, SECOND_VERSION

ONE = "packages/sample-one"
SOURCE = f"{ONE}/src/sample_one"


def archives(module, version):
    return [f"{module}-{version}-py3-none-any.whl", f"{module}-{version}.tar.gz"]


def test_dist_holds_the_build_and_its_manifest(built):
    dist = built.dist
    manifest = json.loads(dist.pop("manifest.json"))
    assert sorted(dist) == archives("sample_one", FIRST_VERSION) + archives("sample_two", FIRST_VERSION)
    assert (manifest["format_version"], manifest["commit"]) == (1, built.head)
    assert [(each["name"], each["version"], each["notes"]) for each in manifest["packages"]] == [
        ("sample-one", FIRST_VERSION, "- The first greeting."),
        ("sample-two", FIRST_VERSION, "- The second greeting."),
    ]
    listed = {name: digest for each in manifest["packages"] for name, digest in each["files"].items()}
    assert listed == {name: hashlib.sha256(data).hexdigest() for name, data in dist.items()}
    assert (built.tags, built.git("status", "--porcelain")) == ([], "")


def test_another_clone_gives_the_same_bytes_even_when_dirty(built, tmp_path):
    other = built.clone(tmp_path / "a longer pâth" / "clone", "--depth=1", "--config=core.autocrlf=true")
    other.write(f"{SOURCE}/_core.py", "raise SystemExit")
    other.write(f"{SOURCE}/secret.py", "")
    other.write("dist/stale-1.0.tar.gz", "")
    output = other.release(
        umask=0o077, TZ="Asia/Kathmandu", SOURCE_DATE_EPOCH="5", SETUPTOOLS_SCM_PRETEND_VERSION="9"
    ).stdout
    assert other.dist == built.dist
    assert "warning: The tree is dirty" in output and f"{SOURCE}/secret.py" in output
    assert f"upload  sample_one-{FIRST_VERSION}.tar.gz" in output and "Nothing was uploaded" in output


FAULTS = {
    "example": (f"{SOURCE}/_core.py", CORE.replace("Hello", "Bye"), 'example.py", line 6'),
    "no example": (f"{ONE}/README.md", "# sample-one\n", "has no example to run"),
    "undeclared dependency": (f"{SOURCE}/_core.py", f"import twine\n{CORE}", "No module named 'twine'"),
    "data file": (f"{SOURCE}/table.csv", "1,2\n", "the wheel lacks sample_one/table.csv"),
    "stray module": (f"{ONE}/src/stray.py", "", "the wheel has stray.py"),
    "version": (f"{SOURCE}/__init__.py", INIT + "__version__ = '0.1'\n", "reports ['0.1'"),
    "local version": (
        f"{ONE}/setup.py",
        f"from setuptools import setup\nsetup(version='{SECOND_VERSION}+git.abc')\n",
        f"should be named sample_one-{SECOND_VERSION}-py3",
    ),
    "twine": (
        f"{ONE}/pyproject.toml",
        PYPROJECT.format(name="sample-one").replace('readme = "README.md"\n', ""),
        "`long_description` missing",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_package_stops_the_release_and_leaves_nothing_to_upload(built, fault):
    name, text, message = FAULTS[fault]
    built.write(name, text)
    built.commit(SECOND_DATE)
    done = built.release(check=False)
    assert done.returncode == 1 and message in done.stdout
    assert built.dist == {}


def test_a_sibling_that_a_package_needs_comes_from_the_commit(repo):
    repo.write(f"{ONE}/pyproject.toml", PYPROJECT.format(name="sample-one") + 'dependencies = ["Sample_Two"]\n')
    repo.write(f"{SOURCE}/_core.py", f"import sample_two\nassert sample_two.__version__ == {SECOND_VERSION!r}\n{CORE}")
    repo.commit(SECOND_DATE)
    repo.release("sample-one")
    assert sorted(repo.dist) == ["manifest.json", *archives("sample_one", SECOND_VERSION)]


def test_a_symbolic_link_is_not_shipped_as_the_text_of_its_target(repo):
    (repo.path / ONE / "LICENSE").unlink()
    (repo.path / ONE / "LICENSE").symlink_to("../../LICENSE")
    repo.commit(SECOND_DATE)
    assert f"{ONE}/LICENSE is a symbolic link" in repo.release(check=False).stdout


def test_a_local_export_ignore_cannot_drop_a_module(repo):
    repo.write(".git/info/attributes", "_core.py export-ignore\n")
    assert (
        f"{SOURCE}/_core.py is a symbolic link, a submodule or marked export-ignore" in repo.release(check=False).stdout
    )


@pytest.fixture
def released(repo):
    repo.git("tag", f"sample-one-v{FIRST_VERSION}")
    repo.git("tag", "--annotate", "--message=Notes", f"sample-two-v{FIRST_VERSION}")
    return repo


def test_an_unchanged_package_is_skipped_unless_named(released):
    released.write(f"{SOURCE}/_core.py", CORE.replace('"!"', '"!", loud=False'))
    released.commit(SECOND_DATE)
    assert f"Skip sample-two: unchanged since sample-two-v{FIRST_VERSION}" in released.release().stdout
    assert sorted(released.dist) == ["manifest.json", *archives("sample_one", SECOND_VERSION)]
    released.release("Sample_Two")
    assert sorted(released.dist) == ["manifest.json", *archives("sample_two", SECOND_VERSION)]


def test_a_repository_without_packages_is_an_error(built):
    before = built.dist
    built.git("rm", "-r", "--quiet", "packages")
    built.commit(SECOND_DATE)
    done = built.release(check=False)
    assert done.returncode == 1 and "HEAD has no packages" in done.stdout
    assert built.dist == before


def test_nothing_changed(released):
    released.commit(SECOND_DATE)
    assert "No package has changed" in released.release().stdout
    assert list(released.dist) == ["manifest.json"]


def test_tags_are_ordered_as_versions_not_as_text(released):
    released.write(f"{SOURCE}/more.py", "")
    released.commit(SECOND_DATE)
    released.git("tag", "sample-one-v1.20240715.90000", "HEAD")
    released.git("tag", "sample-one-viewer-v1.20240730.1", "HEAD")
    assert f"changed since sample-one-v{FIRST_VERSION}" in released.release().stdout


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("_core.py", CORE.replace("name", "who"), "greet: Parameter was removed (name)"),
        ("_core.py", CORE.replace('="!"', ""), "greet: Parameter is now required (punctuation)"),
        ("__init__.py", INIT.replace(', "greet"', "").replace("from ._core import greet", ""), "sample_one.greet: "),
    ],
)
def test_an_api_break_stops_the_release(released, name, text, message):
    released.write(f"{SOURCE}/{name}", text)
    released.commit(SECOND_DATE)
    done = released.release(check=False)
    assert done.returncode == 1 and f"breaks the public API of sample-one-v{FIRST_VERSION}" in done.stdout
    assert message in done.stdout


def test_a_harmless_api_change_can_be_accepted_by_the_name_reported(released):
    released.write(f"{SOURCE}/_core.py", CORE.replace('"!"', "chr(33)"))
    released.commit(SECOND_DATE)
    (line,) = [line for line in released.release(check=False).stdout.splitlines() if "default was changed" in line]
    released.release("--accept-api-change", line.split(":")[0].strip())
    assert f"sample_one-{SECOND_VERSION}.tar.gz" in released.dist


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
    ],
)
def test_bad_arguments_are_explained_and_dist_is_kept(built, arguments, message):
    before = built.dist
    done = built.release(*arguments, check=False)
    assert done.returncode == 1 and message in done.stdout
    assert "Traceback" not in done.stdout and "hunter2" not in done.stdout
    assert built.dist == before
