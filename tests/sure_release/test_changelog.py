"""Release notes from changelogs that are headed by dates or by versions."""

import pytest
from packaging.version import Version

from sure_release import ReleaseError
from sure_release._changelog import dated_notes, version_notes
from tests.sure_release.repos import SECOND_DATE, pyproject

OLD = "## 2024-07-15\n\n### one\n\n- Faster.\n- An item that\n  was wrapped.\n\n### two\n\n- Other.\n"
NEW = "## 2024-08-01\n\n### one\n\n- New,\n  on two lines:\n\n  - nested\n- Faster.\n\n"
TITLE = "# Changelog\n\nSome prose.\n\n"


def notes(package, now, before="", alone=False):
    return dated_notes("CHANGELOG.md", package, now, before, {"one", "two"}.__contains__, alone=alone)


@pytest.mark.parametrize("saved", [str, lambda text: text.replace("\n", " \r\n")])
def test_notes_are_the_packages_new_items(saved):
    assert notes("one", saved(TITLE + NEW + OLD), OLD) == "- New,\n  on two lines:\n\n  - nested\n- Faster."
    assert notes("two", saved(TITLE + NEW + OLD), OLD) == ""


def test_a_second_release_on_one_day_gets_only_its_own_items():
    assert notes("two", OLD + "- Later that day.\n", OLD) == "- Later that day."


def test_tidying_old_items_is_not_news():
    assert notes("one", OLD.replace("that\n  was", "that was").replace("- ", "* ").replace("15", "16"), OLD) == ""


def test_a_single_package_needs_no_heading():
    assert notes("one", "## 2024-08-01\n- A.\n### Fixed\n- B.\n", alone=True) == "- A.\n- B."


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("## 1.2.3\n", "CHANGELOG.md:1: the heading '1.2.3' is not a date"),
        ("## 2024-08-01\n- Lost.\n", "CHANGELOG.md:2: '- Lost.' would be in no package's release notes"),
        ("### one\n- Lost.\n", "CHANGELOG.md:1: '### one' would be in no"),
        ("## 2024-08-01\n### onee\n- Lost.\n", "CHANGELOG.md:3: there is no package 'onee'"),
    ],
)
def test_an_item_that_would_be_lost_is_an_error(text, message):
    with pytest.raises(ReleaseError, match=message):
        notes("one", text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "# Log\n## [Unreleased]\n- No.\n## [1.2.0] - 2024-08-01\n### Added\n- A.\n\n## [1.1.0]\n- No.",
            "### Added\n- A.",
        ),
        ("## v1.2.1\n- No.\n## v1.2 (2024-08-01)\n```\n# 1.1\n```\n## v1.1\n- No.", "```\n# 1.1\n```"),
        ("# 1.2.0rc1\n- No.\n# 1.2.0\n- A.\n## [1.1.9](https://example.invalid/1.1.8...1.1.9)\n- No.", "- A."),
        (
            "Changes\n=======\n\nVersion 1.2\n-----------\n\nFixes\n~~~~~\n\n- A.\n\nVersion 1.1\n-----------\n",
            "Fixes\n~~~~~\n\n- A.",
        ),
        ("=====\n1.2.0\n=====\n- A.\n\n=====\n1.1.0\n=====\n- No.", "- A."),
        ("1.2 (2024-08-01)\n\n* Runs on\n3.13 too.\n\n1.1 (2024-07-15)\n\n* No.", "* Runs on\n3.13 too."),
        ("## Unreleased\n- A.\n## demo 1.1\n- No.", "- A."),
    ],
)
def test_the_usual_layouts_headed_by_version(text, expected):
    for saved in (text, text.replace("\n", " \r\n")):
        assert version_notes("CHANGES", saved, Version("1.2"), lambda title: True) == expected


def test_the_notes_become_the_message_of_the_tag(demo, index):
    demo.commit(files={"docs/changes.md": "\ufeff## 1.0\n\n### Added\n\n- #1 is `$(text)`.\n"})
    demo.upload(index)
    assert demo.git("tag", "--list", "v1.0", "--format=%(contents:body)") == "### Added\n\n- #1 is `$(text)`."


def test_a_changelog_that_cannot_be_read_stops_the_release_only_if_it_is_required(demo):
    (demo.path / "NEWS").write_bytes("Née".encode("latin-1"))
    demo.commit()
    assert "warning: demo gets no release notes. NEWS cannot be read: it is not UTF-8" in demo.release().stdout
    required = pyproject(more="[tool.sure-release]\nrequire-changelog = true")
    demo.commit(SECOND_DATE, {"pyproject.toml": required, "NEWS": "## 0.9\n- Old.\n"})
    assert "NEWS has no notes under a heading with the version 1.0" in demo.error()
