"""Takes release notes from the text of a changelog, which is headed either by dates or by versions."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from ._errors import ReleaseError

_DATED = re.compile(r"^## +\d{4}-\d\d-\d\d\s*$", re.MULTILINE)
_UNDERLINE = re.compile(r"""([-=~^"'`*+#_.])\1{2,}""")
_PLAIN_HEADING = re.compile(r"((version|release) )?v?\d+\.\d\S*($| +[-(\d])", re.IGNORECASE)
_VERSION = re.compile(r"(?<![\w.])v?(\d+(?:\.\d+)+(?:[-.]?(?:alpha|beta|rc|a|b|post|dev)\.?\d*)*)(?!\w|\.\w)", re.I)


@dataclass(frozen=True)
class _Item:
    package: str
    text: str
    line: int

    @property
    def key(self) -> tuple[str, str]:
        """The value by which an item is recognised in an older version of the changelog.

        It ignores line breaks and the date heading, so rewrapping or moving an item does not make it count as new.
        """
        return self.package, " ".join(self.text.split()[1:])


@dataclass(frozen=True)
class _Heading:
    title: str
    level: int
    start: int
    body_start: int

    @property
    def version(self) -> Version | None:
        match = _VERSION.search(self.title)
        try:
            return Version(match[1]) if match else None
        except InvalidVersion:
            return None


def is_dated(text: str) -> bool:
    """Return whether the changelog's sections are headed by dates (`## 2024-07-15`) instead of versions."""
    return _DATED.search(text) is not None


def dated_notes(
    file: str, package: str, now: str, at_last_release: str, is_package: Callable[[str], bool], *, alone: bool
) -> str:
    """Return the list items for `package` that are in the changelog text `now` but not in the text `at_last_release`.

    `alone` means that the changelog covers only this package. Its items then need no `### PACKAGE` heading.
    """
    owner = package if alone else None
    seen = (
        Counter(item.key for item in _items(file, at_last_release, owner)) if is_dated(at_last_release) else Counter()
    )
    news = []
    # Go from the oldest item at the bottom to the top. If an item's text appears twice, the newer copy then counts as
    # new.
    for item in reversed(_items(file, now, owner)):
        seen[item.key] -= 1
        if seen[item.key] >= 0:
            continue
        if not is_package(item.package):
            raise ReleaseError(f"{file}:{item.line}: there is no package {item.package!r}. Correct the heading above.")
        if item.package == package:
            news.append(item.text.rstrip())
    return "\n".join(reversed(news))


def _items(file: str, markdown: str, owner: str | None) -> list[_Item]:
    """Parse the list items under the `## DATE` and `### PACKAGE` headings. Text above the first date is ignored."""
    items: list[_Item] = []
    dated, package, in_item = False, None, False
    for number, line in enumerate(map(str.rstrip, markdown.splitlines()), 1):
        if line.startswith("## "):
            _check_date(line[3:].strip(), f"{file}:{number}")
            dated, package, in_item = True, owner, False
        elif line.startswith("### ") and dated:
            package, in_item = owner or canonicalize_name(line[4:].strip(" `")), False
        elif package is not None and re.match(r"[-*+] ", line):
            items.append(_Item(package, line, number))
            in_item = True
        elif in_item and not line.startswith("#"):
            last = items.pop()
            items.append(_Item(last.package, f"{last.text}\n{line}", last.line))
        elif line and (dated or line.startswith("##")):
            raise ReleaseError(
                f"{file}:{number}: {line!r} would be in no package's release notes. "
                "Write changes as `- ` items under `## YYYY-MM-DD` and `### PACKAGE`."
            )
    return items


def _check_date(text: str, place: str) -> None:
    try:
        date.fromisoformat(text)
    except ValueError:
        raise ReleaseError(
            f"{place}: the heading {text!r} is not a date, as the others are. Write `## YYYY-MM-DD`."
        ) from None


def version_notes(file: str, text: str, version: Version, is_for_package: Callable[[str], bool]) -> str:
    """Return the changelog section whose heading has `version`, or else the section headed "Unreleased".

    `text` may be Markdown, reStructuredText or plain text. Several packages may share one changelog, so
    `is_for_package` is called with each heading to ask whether it is about the package being released.
    """
    lines = [line.rstrip() for line in text.splitlines()]
    headings = list(_headings(lines))
    if all(each.version is None for each in headings):
        # No marked-up heading has a version, so assume plain text: treat each line that starts with a version as a
        # heading.
        headings += (_Heading(line, 9, at, at + 1) for at, line in enumerate(lines) if _PLAIN_HEADING.match(line))
        headings.sort(key=lambda each: each.start)
    ours = [each for each in headings if is_for_package(each.title)]
    unreleased = [each for each in ours if "unreleased" in each.title.lower() and each.version is None]
    # A pre-release such as 2.0rc1 often has no section of its own, so fall back on the section for 2.0.
    versioned = [each for wanted in (version, Version(version.base_version)) for each in ours if each.version == wanted]
    for heading in versioned + unreleased:
        # Some changelogs put minor releases one level above patch releases. So a heading that starts with a version
        # ends the section, whatever its level.
        later = (each for each in headings if each.start > heading.start)
        ends = (each.start for each in later if each.level <= heading.level or _VERSION.match(each.title.lstrip("[")))
        if notes := "\n".join(lines[heading.body_start : next(ends, len(lines))]).strip("\n"):
            return notes
    raise ReleaseError(f"{file} has no notes under a heading with the version {version}, or under `Unreleased`.")


def _headings(lines: list[str]) -> Iterator[_Heading]:
    # In reStructuredText, a heading's level depends on the order in which the underline styles first appear.
    styles: list[tuple[str, bool]] = []
    in_code = False
    for number, (above, line, below) in enumerate(zip(["", *lines], lines, [*lines[1:], ""], strict=False)):
        # A row of backticks usually opens a Markdown code block. But directly under a title, it is a reStructuredText
        # underline.
        is_underline = bool(_UNDERLINE.fullmatch(line)) and len(line) >= len(above) > 3
        if line.lstrip().startswith("```") and (in_code or not is_underline):
            in_code = not in_code
        elif in_code:
            continue
        elif marks := re.match(r"(#{1,6}) +(.*)", line):
            yield _Heading(marks[2], len(marks[1]), number, number + 1)
        elif line and _UNDERLINE.fullmatch(below) and below != "```" and not re.match(r"\s|[-*+] ", line):
            style = (below[0], above == below)
            styles += [style] * (style not in styles)
            yield _Heading(line, styles.index(style) + 1, number - (above == below), number + 2)
