import pytest

from tools.errors import ToolError
from tools.release.changelog import NO_NOTES, release_notes
from tools.workspace import ROOT, find_packages

OLD = "## 2024-07-15\n\n### one\n\n- Faster.\n- An item that\n  was wrapped.\n\n### two\n\n- Other.\n"
NEW = "## 2024-08-01\n\n### one\n\n- New,\n  on two lines:\n\n  - nested\n- Faster.\n\n"
TITLE = "# Changelog\n\nSome prose.\n\n"


def notes(package, now, before=""):
    return release_notes(package, now, before, known_packages={"one", "two"})


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", " \r\n")])
def test_notes_are_the_packages_new_items(saved):
    assert notes("one", saved(TITLE + NEW + OLD), OLD) == "- New,\n  on two lines:\n\n  - nested\n- Faster."
    assert notes("two", saved(TITLE + NEW + OLD), OLD) == NO_NOTES


def test_a_second_release_on_one_day_gets_only_its_own_items():
    assert notes("two", OLD + "- Later that day.\n", OLD) == "- Later that day."


def test_tidying_old_items_is_not_news():
    assert notes("one", OLD.replace("that\n  was", "that was").replace("- ", "* ").replace("15", "16"), OLD) == NO_NOTES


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
    with pytest.raises(ToolError, match=message):
        notes("one", text)


def test_our_changelog_gives_release_notes():
    names, text = [package.name for package in find_packages()], (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert any(release_notes(name, text, "", names) != NO_NOTES for name in names)
