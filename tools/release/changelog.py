"""Release notes: a package's entries in CHANGELOG.md that its last release did not have."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from datetime import date

from tools.errors import ToolError

NO_NOTES = "No changes are listed in the changelog."


@dataclass(frozen=True)
class Entry:
    package: str
    text: str
    line: int

    @property
    def key(self) -> tuple[str, str]:
        """Wrapping an entry again, or moving it to another date, does not make it news."""
        return self.package, " ".join(self.text.split()[1:])


def parse(markdown: str) -> list[Entry]:
    """Read `## DATE`, `### PACKAGE` and list items. Prose above the first date is passed over."""
    entries: list[Entry] = []
    dated, package, in_entry = False, None, False
    for number, line in enumerate(markdown.removeprefix("\ufeff").splitlines(), 1):
        line = line.rstrip()
        if line.startswith("## "):
            _check_date(line[3:].strip(), number)
            dated, package, in_entry = True, None, False
        elif line.startswith("### ") and dated:
            package, in_entry = line[4:].strip(" `"), False
        elif package is not None and re.match(r"[-*+] ", line):
            entries.append(Entry(package, line, number))
            in_entry = True
        elif in_entry and not line.startswith("#"):
            last = entries.pop()
            entries.append(Entry(last.package, f"{last.text}\n{line}", last.line))
        elif line and (dated or line.startswith("##")):
            raise ToolError(
                f"CHANGELOG.md:{number}: {line!r} would be in no package's release notes. "
                "Write changes as `- ` items under `## YYYY-MM-DD` and `### PACKAGE`."
            )
    return entries


def _check_date(text: str, number: int) -> None:
    try:
        date.fromisoformat(text)
    except ValueError:
        raise ToolError(
            f"CHANGELOG.md:{number}: the heading {text!r} is not a date. "
            "A commit cannot know its own version, so write `## YYYY-MM-DD`."
        ) from None


def release_notes(package: str, now: str, at_last_release: str, known_packages: Collection[str]) -> str:
    """The items that `now` has for the package and `at_last_release` had not."""
    seen = Counter(entry.key for entry in parse(at_last_release))
    news = []
    # From the bottom, so that of two equal items the newer one counts as new.
    for entry in reversed(parse(now)):
        seen[entry.key] -= 1
        if seen[entry.key] >= 0:
            continue
        if entry.package not in known_packages:
            raise ToolError(
                f"CHANGELOG.md:{entry.line}: there is no package {entry.package!r}. "
                f"Put the item under one of {', '.join(sorted(known_packages))}."
            )
        if entry.package == package:
            news.append(entry.text.rstrip())
    return "\n".join(reversed(news)) or NO_NOTES
