"""Several packages that require each other."""

import re

import pytest

from tests.sure_release.repos import CORE, SECOND_DATE, pyproject

WORKSPACE = '[tool.uv.workspace]\nmembers = ["libs/*"]\nexclude = ["libs/old"]\n'
# Names that are on no index, so that a sibling can only come from the workspace.
APP, LIB = "sure-sample-app", "sure-sample-lib"
NEEDS_LIB = f'dependencies = ["{LIB}"]\n'
APP_CORE = "libs/app/src/sure_sample_app/_core.py"


def required(metadata):
    return [line.replace(" ", "") for line in re.findall(r"^Requires-Dist: (.*)", metadata.decode(), re.MULTILINE)]


@pytest.fixture
def workspace(empty):
    empty.add_package("libs/app", APP, version="2.0", more=NEEDS_LIB)
    empty.add_package("libs/lib", LIB, version="0.3")
    empty.commit(files={"pyproject.toml": WORKSPACE, APP_CORE: f"import sure_sample_lib\n{CORE}"})
    return empty


def test_dependencies_go_first_and_an_unpinned_sibling_gets_a_lower_bound(workspace, index):
    workspace.add_package("libs/old", "excluded")
    workspace.add_package("libs/secret", "secret", more='classifiers = ["Private :: Do Not Upload"]')
    workspace.commit(files={"libs/scripts/pyproject.toml": '[project]\nname = "scripts"\nversion = "0"\n'})
    workspace.release()
    workspace.upload(index, "--prebuilt")
    assert [name.partition("-")[0] for name in index.attempts] == ["sure_sample_lib"] * 2 + ["sure_sample_app"] * 2
    assert workspace.tags == [f"{APP}-v2.0", f"{LIB}-v0.3"]
    sdist = workspace.sdist("sure_sample_app")
    assert required(workspace.wheel("sure_sample_app")["METADATA"]) == required(sdist["PKG-INFO"]) == [f"{LIB}>=0.3"]
    assert f'"{LIB}>=0.3"'.encode() in sdist["pyproject.toml"]

    workspace.commit(SECOND_DATE, {"libs/app/pyproject.toml": pyproject(APP, "2.1", NEEDS_LIB)})
    assert f"Skip {LIB}" in workspace.release().stdout
    workspace.upload(index, "--prebuilt")
    assert required(workspace.wheel()["METADATA"]) == [f"{LIB}>=0.3"] and len(index.files) == 6


@pytest.mark.parametrize("is_tagged", [False, True])
def test_a_package_whose_sibling_would_not_be_on_the_index_is_refused(workspace, index, is_tagged):
    if is_tagged:
        workspace.git("tag", f"{LIB}-v0.3")
    (index.packages / "sure_sample_lib-0.2.tar.gz").write_bytes(b"too old")
    workspace.release(APP)
    assert f"requires `{LIB}>=0.3`, which this index does not have" in workspace.refusal(index, "--prebuilt")


def test_a_sibling_that_is_not_released_is_checked_as_users_will_get_it(workspace):
    workspace.git("tag", f"{LIB}-v0.3")
    files = {"libs/lib/src/sure_sample_lib/new.py": "", APP_CORE: f"import sure_sample_lib.new\n{CORE}"}
    workspace.commit(SECOND_DATE, files)
    output = workspace.error(APP)
    assert f"{LIB} has changed since {LIB}-v0.3" in output and "No module named 'sure_sample_lib.new'" in output


SETUP = f"""\
from setuptools import setup
setup(name="{APP}", version="2.0", install_requires=["{LIB}"], extras_require={{"all": ["{LIB}[x]; os_name != 'x'"]}})
"""
POETRY = f"""\
[build-system]
requires = ["poetry-core"]
build-backend = "poetry.core.masonry.api"
[tool.poetry]
name = "{APP}"
version = "2.0"
[tool.poetry.dependencies]
{LIB} = {{ path = "../lib", develop = true }}
"""
EXTRAS = f'dependencies = ["Sure_Sample.Lib<1"]\noptional-dependencies.old = ["{LIB}>=0.1"]'


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"pyproject.toml": None, "setup.py": SETUP}, [f"{LIB}>=0.3", f'{LIB}[x]>=0.3;os_name!="x"andextra=="all"']),
        ({"pyproject.toml": POETRY}, [f"{LIB}(>=0.3)"]),
        ({"pyproject.toml": pyproject(APP, "2.0", EXTRAS)}, ["Sure_Sample.Lib<1,>=0.3", f'{LIB}>=0.1;extra=="old"']),
    ],
    ids=["setup.py", "Poetry's path", "own bounds"],
)
def test_the_bound_is_written_however_the_requirement_is_declared(workspace, files, expected):
    listed = {"pyproject.toml": '[tool.sure-release]\npackages = ["libs/*"]\n'}
    workspace.commit(files=listed | {f"libs/app/{name}": text for name, text in files.items()})
    workspace.release()
    assert required(workspace.wheel("sure_sample_app")["METADATA"]) == expected


def test_packages_that_share_their_tags_are_tagged_once_all_are_published(workspace, index):
    workspace.commit(files={"libs/app/pyproject.toml": pyproject(APP, "0.3", NEEDS_LIB)})
    workspace.git("tag", "v0.3")
    files = {
        "libs/app/pyproject.toml": pyproject(APP, "0.4", NEEDS_LIB),
        "libs/lib/pyproject.toml": pyproject(LIB, "0.4"),
    }
    workspace.commit(SECOND_DATE, files)
    workspace.release(LIB)
    assert f"v0.4 would also mark {APP} as released" in workspace.refusal(index, "--prebuilt")
    workspace.release()
    index.on_upload = lambda name, store: "429 Later" if "app" in name else None
    assert workspace.upload(index, "--prebuilt", check=False).returncode == 1 and workspace.tags == ["v0.3"]
    index.on_upload = lambda *_: None
    workspace.upload(index, "--prebuilt")
    assert workspace.tags == ["v0.3", "v0.4"]


def test_a_change_in_a_member_is_no_change_of_the_package_at_the_top(empty):
    empty.add_package(more=WORKSPACE)
    empty.add_package("libs/lib", LIB)
    empty.commit()
    for tag in ("demo-v1.0", f"{LIB}@1.0"):
        empty.git("tag", tag)
    empty.commit(SECOND_DATE, {"libs/lib/pyproject.toml": pyproject(LIB, "1.1")})
    empty.release()
    assert [each["tag"] for each in empty.manifest["packages"]] == [f"{LIB}@1.1"]


def test_a_member_is_released_from_the_top_and_with_its_settings(workspace):
    assert "belongs to the workspace" in workspace.error(cwd="libs/app")
    workspace.commit(files={"libs/lib/pyproject.toml": pyproject(LIB, more="[tool.sure-release]")})
    assert "libs/lib/pyproject.toml: [tool.sure-release] would be ignored here" in workspace.error()


def test_a_private_sibling_is_not_taken_for_the_package_of_that_name_on_the_index(workspace, index):
    private = pyproject(LIB, "0.3", 'classifiers = ["Private :: Do Not Upload"]')
    workspace.commit(files={"libs/lib/pyproject.toml": private})
    (index.packages / "sure_sample_lib-5.0.tar.gz").write_bytes(b"a stranger's")
    workspace.release()
    assert "may be a stranger's" in workspace.refusal(index, "--prebuilt")
