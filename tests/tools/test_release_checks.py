"""What this repository's settings and extra checks add to a release."""

import pytest

from sure_release._changelog import dated_notes
from tests.sure_release.repos import CORE, SECOND_DATE
from tests.tools.repos import INIT, PYPROJECT
from tools.tomlfile import read_toml
from tools.workspace import ROOT, find_packages

ONE = "packages/sample-one"
SOURCE = f"{ONE}/src/sample_one"
FAULTS = {
    "example": ({f"{SOURCE}/_core.py": CORE.replace("Hello", "Bye")}, ['example.py", line 6']),
    "files": (
        {f"{SOURCE}/table.csv": "1,2\n", f"{ONE}/src/stray.py": "", f"{SOURCE}/py.typed": None},
        ["the wheel lacks sample_one/table.csv", "the wheel has stray.py", "py.typed is not committed"],
    ),
    "version": ({f"{SOURCE}/__init__.py": INIT + "__version__ = '0.1'\n"}, ["reports ['0.1'"]),
    "twine": (
        {f"{ONE}/pyproject.toml": PYPROJECT.format(name="sample-one").replace('readme = "README.md"\n', "")},
        ["`long_description` missing"],
    ),
    "changelog": ({"CHANGELOG.md": "## 2024-08-01\n### sample-onee\n- Lost.\n"}, ["no package 'sample-onee'"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_package_stops_the_release(repo, fault):
    files, messages = FAULTS[fault]
    repo.add_package("sample-two")
    repo.commit(SECOND_DATE, files)
    output = repo.error("sample-one")
    assert [message for message in messages if message not in output] == []
    assert repo.dist == {}


def test_a_change_of_the_common_code_is_a_change_of_each_package_that_ships_it():
    settings = read_toml(ROOT / "pyproject.toml")["tool"]["sure-release"]["package"]
    watching = {name for name, own in settings.items() if "common" in own.get("extra-paths", ())}
    assert watching == {each.name for each in find_packages() if (each.source / "_common").is_dir()} != set()


def test_our_changelog_gives_release_notes():
    names, text = [package.name for package in find_packages()], (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert any(dated_notes("CHANGELOG.md", name, text, "", names.__contains__, alone=False) for name in names)
