"""Each check catches the fault that is planted for it."""

from pathlib import PurePosixPath

import pytest

from sure_release._layout import implied_sources
from tests.sure_release.repos import CORE, SECOND_DATE, pyproject

LEAVE_OUT = '[tool.flit.sdist]\nexclude = ["src/demo/%s"]\n'
FAULTS = {
    "undeclared dependency": ({"src/demo/_core.py": f"import twine\n{CORE}"}, "No module named 'twine'"),
    "module that the sdist lacks": (
        {"src/demo/sub/more.py": "", "pyproject.toml": pyproject(more=LEAVE_OUT % "sub")},
        "lacks these committed files:\n  src/demo/sub/more.py\n",
    ),
    "second import package": ({"src/other/__init__.py": ""}, 'not-shipped = ["src/other"]'),
    "top-level module": ({"src/helper.py": ""}, 'not-shipped = ["src/helper.py"]'),
    "README": (
        {"README.rst": "Title\n===\n`broken", "pyproject.toml": pyproject().replace(".md", ".rst")},
        "An index would not show the description",
    ),
    "requirement": (
        {"pyproject.toml": pyproject(more='dependencies = ["packaging<1,>2"]')},
        "demo does not install",
    ),
    "LFS pointer": ({"src/demo/a.bin": "version https://git-lfs.github.com/spec/v1\n"}, "Git LFS pointers"),
    "back end": ({"pyproject.toml": pyproject().replace("flit_core.buildapi", "nothing")}, "Building demo failed"),
    "own check": (
        {"pyproject.toml": pyproject(more="[tool.sure-release]\nextra-checks = ['python -c \"exit(3)\"']")},
        "An extra check of demo failed",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_package_stops_the_release_and_leaves_nothing_to_upload(demo, fault):
    files, message = FAULTS[fault]
    demo.commit(SECOND_DATE, files)
    assert message in demo.error()
    assert demo.dist == {}


def test_a_failed_check_removes_the_files_of_the_commit_before(built):
    built.commit(SECOND_DATE, {"packages/sample-one/src/sample_one/_core.py": "raise SystemExit(1)"})
    built.error("sample-one")
    assert built.dist == {}


def test_tests_and_listed_files_may_be_left_out_and_missing_data_is_pointed_out(demo):
    more = '[tool.flit.sdist]\nexclude = ["src/demo/tests", "src/demo/drafts", "src/demo/*.csv"]\n'
    more += '[tool.sure-release]\nnot-shipped = ["src/demo/drafts"]'
    files = dict.fromkeys(["src/demo/tests/test_a.py", "src/demo/drafts/a.py", "src/demo/table.csv"], "")
    demo.commit(files=files | {"pyproject.toml": pyproject(more=more)})
    assert "lacks src/demo/table.csv. " in demo.release().stdout


@pytest.mark.parametrize("was_shipped", [False, True])
def test_a_folder_of_scripts_may_be_missing_only_if_the_last_release_lacked_it_too(demo, was_shipped):
    leave_out = LEAVE_OUT % "scripts"
    demo.commit(files={"src/demo/scripts/a.py": "", "pyproject.toml": pyproject(more="" if was_shipped else leave_out)})
    demo.git("tag", "v1.0")
    demo.commit(SECOND_DATE, {"pyproject.toml": pyproject(version="1.1", more=leave_out)})
    done = demo.release(check=False)
    assert done.returncode == was_shipped and "src/demo/scripts/a.py" in done.stdout


@pytest.mark.parametrize(
    ("committed", "shipped", "missing"),
    [
        ("src/acme/plots/__init__.py", {}, "src/acme/plots"),
        ("acme/plots/__init__.py docs/conf.py", {}, "acme/plots"),
        ("acme_plots.py setup.py versioneer.py", {}, "acme_plots.py"),
        ("other/__init__.py tests/__init__.py", {}, "other"),
        ("src/acme/a.py src/acme/b.py", {"acme/a.py": "src/acme/a.py"}, "src/acme/b.py"),
        ("acme/a/__init__.py acme/b/__init__.py ci/__init__.py", {"acme/a": "acme/a"}, "acme/b"),
        ("src/__init__.py src/acme_plots/__init__.py", {"src": "src"}, "src/acme_plots"),
        ("src/__init__.py src/sub/__init__.py", {"plots": "src"}, ""),
        ("plots/__init__.py src/generate.py ci/__init__.py", {"plots": "plots"}, ""),
        ("src/acme_plots/__init__.py acme_plots.py src/test_a.py", {"acme_plots": "src/acme_plots"}, ""),
        ("src/a/__init__.py src/member/pyproject.toml src/member/b/__init__.py", {"a": "src/a"}, ""),
    ],
)
def test_which_code_the_layout_says_that_a_wheel_lacks(committed, shipped, missing):
    files, known = (
        list(map(PurePosixPath, committed.split())),
        {PurePosixPath(k): PurePosixPath(v) for k, v in shipped.items()},
    )
    found = implied_sources(files, PurePosixPath(), "acme-plots", known, has_roots=bool(known))
    assert list(map(str, found.values())) == missing.split()


def test_the_empty_wheel_that_find_packages_gives_for_a_namespace_package_is_refused(empty):
    setup = 'from setuptools import *\nsetup(name="acme-plots", packages=find_packages("src"), package_dir={"": "src"})'
    empty.commit(files={"setup.py": setup, "src/acme/plots/__init__.py": CORE})
    assert "lacks these committed files:\n  src/acme/plots/__init__.py" in empty.error()


def test_a_check_can_be_left_out(demo):
    more = '[tool.sure-release]\nskip-checks = ["install", "contents"]'
    demo.commit(files={"pyproject.toml": pyproject(more=more), "src/demo/_core.py": "1/0", "src/other/__init__.py": ""})
    demo.release()


CHECK = """\
import os, sys, demo, iniconfig
assert "site-packages" in demo.__file__ and os.path.isfile(sys.argv[3])
with open(os.environ["LOG"], "w") as log:
    print(*sys.argv[1:3], sys.argv[4], os.environ["SURE_RELEASE_ACCEPTED"], "TWINE_PASSWORD" in os.environ, file=log)
"""


def test_an_extra_check_runs_with_the_installed_wheel_and_without_credentials(demo, tmp_path):
    first = demo.head
    demo.git("tag", "v0.9")
    more = '[tool.sure-release]\nextra-checks = ["python check.py {name} {version} {wheel} {previous}"]\n'
    more += 'check-requirements = ["iniconfig"]'
    demo.commit(SECOND_DATE, {"pyproject.toml": pyproject(more=more), "check.py": CHECK})
    demo.release("--accept-api-change=x", LOG=str(tmp_path / "log"), TWINE_PASSWORD="secret")
    assert (tmp_path / "log").read_text() == f"demo 1.0 {first} x False\n"
