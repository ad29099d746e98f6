"""`version = "commit-time"`, and the other settings."""

import hashlib
import shutil
import sys

import pytest

from tests.sure_release.repos import (
    BACKENDS,
    CORE,
    FIRST_VERSION,
    SECOND_DATE,
    SECOND_VERSION,
    pyproject,
    run,
)

SCHEME = '[tool.sure-release]\nversion = "commit-time"\n'
USES_STAMP = "from ._setup_info_generated import version as __version__\n"
POETRY = """\
[build-system]
requires = ["poetry-core"]
build-backend = "poetry.core.masonry.api"
[tool.poetry]
name = "demo"
version = "0"
"""
SETUP = '''\
"""A docstring."""
from __future__ import annotations
from setuptools import setup
setup(name="demo", version="0.1", packages=["demo"], package_dir={"": "src"})
'''
DECLARATIONS = {name: {"pyproject.toml": pyproject(version=None, backend=name, more=SCHEME)} for name in BACKENDS} | {
    "poetry": {"pyproject.toml": POETRY + SCHEME},
    "setuptools": {"pyproject.toml": SCHEME, "setup.py": SETUP},
}


def stamp(repo, version=FIRST_VERSION):
    return f"version = '{version}'\nlong_version = '{version}+git.{repo.head[:7]}'\n".encode()


@pytest.mark.parametrize("backend", DECLARATIONS)
def test_any_back_end_gets_the_version_and_the_file_though_git_ignores_it(empty, backend):
    empty.add_package()
    files = {"src/demo/__init__.py": USES_STAMP, ".gitignore": "_setup_info_generated.py\n"}
    empty.commit(files=files | DECLARATIONS[backend])
    empty.release()
    assert f"Version: {FIRST_VERSION}\n".encode() in empty.wheel()["METADATA"]
    assert empty.wheel()["demo/_setup_info_generated.py"] == stamp(empty)
    assert empty.manifest["packages"][0]["tag"] == f"v{FIRST_VERSION}"
    assert empty.git("status", "--porcelain", "--ignored") == "!! dist/"


def test_the_sdist_builds_alone_with_another_leading_number_and_place(empty, tmp_path):
    settings = SCHEME + 'leading-number = 3\nversion-file = "src/demo/_about.py"\ntag = "release/{name}/{version}"'
    empty.add_package(more=settings)
    empty.commit()
    empty.release()
    version = f"3{FIRST_VERSION[1:]}"
    assert empty.manifest["packages"][0]["tag"] == f"release/demo/{version}"
    sdist = shutil.copy(empty.path / f"dist/demo-{version}.tar.gz", tmp_path)
    run(sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--target", tmp_path / "site", sdist)
    assert (tmp_path / "site/demo/_about.py").read_bytes() == stamp(empty, version)
    assert (tmp_path / f"site/demo-{version}.dist-info").is_dir()


def test_it_replaces_a_dynamic_version_in_a_file_from_windows_and_finds_a_namespace_package(empty):
    more = '[tool.hatch.version]\nsource = "vcs"\n[project.urls]\nHome = "https://example.invalid"\n'
    more += f'[tool.hatch.build.targets.wheel]\npackages = ["src/acme"]\n{SCHEME}'
    empty.add_package(layout="src/acme/")
    text = pyproject(version=None, backend="hatch", requires=["hatch-vcs"], more=more)
    (empty.path / "pyproject.toml").write_text(text, newline="\r\n")
    empty.commit()
    empty.release()
    assert empty.wheel(f"demo-{FIRST_VERSION}")["acme/demo/_setup_info_generated.py"] == stamp(empty)


def test_the_version_command(repo, demo):
    assert repo.release("version").stdout == repo.release("version", "Sample_One").stdout == f"{FIRST_VERSION}\n"
    repo.write("new.txt", "")
    assert repo.release("version", "--long").stdout == f"{FIRST_VERSION}+git.{repo.head[:7]}.dirty\n"
    assert demo.release("version").stdout == "1.0\n"
    demo.commit(files={"pyproject.toml": pyproject(version=None), "src/demo/__init__.py": "__version__ = '1.5'"})
    assert demo.release("version").stdout == "1.5\n"


def test_dist_holds_the_build_and_its_manifest(built):
    dist, manifest = built.dist, built.manifest
    assert (manifest["format_version"], manifest["commit"]) == (2, built.head)
    assert [(each["name"], each["version"], each["notes"]) for each in manifest["packages"]] == [
        ("sample-one", FIRST_VERSION, "- The first greeting."),
        ("sample-two", FIRST_VERSION, "- The second greeting."),
    ]
    listed = {name: digest for each in manifest["packages"] for name, digest in each["files"].items()}
    del dist["manifest.json"]
    assert len(listed) == 4 and listed == {name: hashlib.sha256(data).hexdigest() for name, data in dist.items()}


@pytest.fixture
def released(repo):
    repo.git("tag", f"sample-one-v{FIRST_VERSION}")
    repo.git("tag", "--annotate", "--message=Notes", f"sample-two-v{FIRST_VERSION}")
    return repo


def built_names(repo):
    return [each["name"] for each in repo.manifest["packages"]]


def test_an_unchanged_package_is_skipped_unless_named(released):
    released.commit(
        SECOND_DATE, {"packages/sample-one/src/sample_one/_core.py": CORE.replace('"!"', '"!", loud=False')}
    )
    released.git("tag", "sample-one-v1.20240715.90000", "HEAD~")  # later as text, but lower as a version
    released.git("tag", "sample-one-viewer-v1.20240730.1")
    output = released.release().stdout
    assert f"Build sample-one: changed since sample-one-v{FIRST_VERSION}" in output
    assert f"Skip sample-two: unchanged since sample-two-v{FIRST_VERSION}" in output
    assert built_names(released) == ["sample-one"]
    released.release("Sample_Two")
    assert built_names(released) == ["sample-two"] and len(released.dist) == 5
    assert released.manifest["packages"][0]["version"] == SECOND_VERSION


def test_building_one_package_keeps_the_files_of_the_other_until_the_next_commit(built, index):
    before = {name: content for name, content in built.dist.items() if name != "manifest.json"}
    for name in ("sample-one", "sample-two"):
        assert "warning" not in built.release(name).stdout
        assert before.items() < built.dist.items() and len(built.dist) == len(before) + 1
    built.upload(index, "--prebuilt")
    assert sorted(index.files) == sorted(name for name in before if name.startswith("sample_two"))
    built.commit(SECOND_DATE)
    built.release("sample-two")
    assert before.keys().isdisjoint(built.dist)


def test_nothing_changed(released):
    released.commit(SECOND_DATE)
    assert "No package has changed" in released.release().stdout
    assert list(released.dist) == ["manifest.json"]


def test_a_change_in_an_extra_path_is_a_change_of_the_package(released):
    settings = (released.path / "pyproject.toml").read_text()
    settings += '[tool.sure-release.package.sample-two]\nextra-paths = ["common"]\n'
    released.commit(SECOND_DATE, {"pyproject.toml": settings, "common/shared.py": ""})
    released.release()
    assert built_names(released) == ["sample-two"]


def test_a_repository_without_packages_is_an_error(built):
    before = built.dist
    built.commit(SECOND_DATE, {"packages": None})
    assert "`packages` has 'packages/*', but HEAD has no packages there" in built.error()
    assert built.dist == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[tool.sure-release]\nversion = "1.2"', '`version` is \'1.2\'. Write "project" or "commit-time"'),
        ("[tool.sure-release]\nskip_checks = []", "unknown key `skip_checks`. Did you mean `skip-checks`?"),
        ('[tool.sure-release]\nskip-checks = ["apis"]', "Write a list with some of api, contents"),
        ('[tool.sure-release]\npackages = "libs/*"', "Write a list of folders"),
        ('[tool.sure-release]\ntag = "v{number}"', "Write a tag name with {version}"),
        ('[tool.sure-release]\ntag = "my {version}"', "Write a tag name with {version}"),
        ('[tool.sure-release]\nextra-checks = ["x {whel}"]', "They may use {name}"),
        ('[tool.sure-release]\nchangelog = "../x.md"', "Write a path inside the project"),
        ('[tool.sure-release]\nchangelog = "x.md"', "Commit x.md, or correct `changelog`"),
        ("[tool.sure-release]\nleading-number = 2", 'has no effect by itself. Add version = "commit-time"'),
        ("[tool.sure-release.package.dem]", "package.dem] names no package. Use one of demo"),
        ('[tool.sure-release]\nextra-paths = ["comon"]', "`extra-paths` has 'comon', but HEAD has no comon"),
        (SCHEME + 'version-file = "demo/_v.py"', "`version-file` has 'demo/_v.py', but HEAD has no demo."),
        ('[tool.sure-release]\ncheck-requirements = ["pytest numpy"]', "Write a list of requirements"),
        ("[tool.sure_release]", "[tool.sure_release] would be ignored"),
        ("[tool.sure-release]\nversion = commit-time", "cannot be read: Invalid value (at line 12"),
    ],
)
def test_a_mistake_in_the_settings_gets_file_key_and_remedy(demo, text, message):
    demo.commit(files={"pyproject.toml": pyproject(more=text)})
    output = demo.error()
    assert message in output and "pyproject.toml" in output
