"""The rules for C++ and CUDA files. They report a header, a name or an argument that a supported release lacks."""

import bisect
import os
import re
from collections.abc import Collection
from pathlib import Path

from .._cpp import names
from .._cpp.directives import Region, directives_in, regions, without_comments, without_strings
from .._cpp.names import Mention
from .._cpp.project import CppProject
from .._data.api import Api
from .._findings import Finding, Need, Place, Unchecked
from .._guards.builds import Builds
from .._source.text import Unreadable, read_bytes
from .outcome import Outcome
from .wording import lifetime, remedy

_MAX_BYTES = 100 * 2**20
_IGNORE = re.compile(r"(?://|/\*)\s*torch-api\s*:\s*ignore\b(?:\s*\[([^\]]*))?", re.IGNORECASE)


def check(
    path: Path, root: Path, api: Api, project: CppProject, builds: Builds, supported: int, rules: Collection[str]
) -> Outcome:
    """Check the C++ or CUDA file at `path`. Raises `Unreadable` if the file cannot be read."""
    content = read_bytes(path, _MAX_BYTES)
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise Unreadable("it is saved as UTF-16. Save it as UTF-8")
    if not names.MENTIONS_TORCH.search(content):
        return Outcome()
    file = _File(path, content, api, builds, supported, rules)
    # If the path names another kind of device, the file is compiled against that device's build of torch, which has
    # headers and names that the database lacks.
    is_for_another_build = names.OF_ANOTHER_BUILD.search(Path(os.path.relpath(path, root)).as_posix())

    for header in names.headers(api, file.directives):
        if header.lacks and (header.has or not is_for_another_build) and not project.has_header(header.text):
            file.add_missing(header, "The header ")
    for name in names.names(api, file.code):
        if (name.has or not is_for_another_build) and file.is_compiled(name, project):
            file.add_missing(name, "", "the project may declare it itself" * project.may_declare(name.word))
    for call in names.dispatches_on_a_type(api, file.code):
        message = f"The `AT_DISPATCH` macros do not accept `type()` on {api.timeline.describe(call.lacks)}"
        file.add(call, "missing-argument", message, "Write `scalar_type()`, which works on every release.")
    return file.outcome


class _File:
    def __init__(
        self, path: Path, content: bytes, api: Api, builds: Builds, supported: int, rules: Collection[str]
    ) -> None:
        self._builds = builds
        self._path, self._api, self._supported, self._rules = path, api, supported, rules
        source = re.sub(r"\r\n?", "\n", content.decode("utf-8-sig", errors="replace"))
        self._lines, self._starts = source.split("\n"), [0, *(match.end() for match in re.finditer("\n", source))]
        self.directives = directives_in(code := without_comments(source))
        self.code = without_strings(code)
        self._regions = list(regions(api, self.directives))
        self.outcome = Outcome()

    def is_compiled(self, mention: Mention, project: CppProject) -> bool:
        """Return False if `mention` is in a preprocessor directive, unless it is in the body of a used macro."""
        index = bisect.bisect_right(self.directives, mention.offset, key=lambda each: each.start) - 1
        if index < 0 or mention.offset >= (directive := self.directives[index]).end:
            return True
        macro = re.match(r"\s*(\w+)", directive.rest) if directive.word == "define" else None
        return macro is not None and macro[1] != mention.text and project.uses_macro(macro[1])

    def add_missing(self, mention: Mention, noun: str, doubt: str = "") -> None:
        failing = self._reached(mention) & self._supported
        message = f"{noun}`{mention.text}` {lifetime(self._api, mention.has, failing)}"
        advice = remedy(self._api.timeline, failing, mention.has) if mention.has else "Replace it, or remove it."
        if failing and not doubt:
            doubt = self._builds.excuse(failing, mention.has)
        self.add(mention, "missing-name", message, advice, doubt)

    def _region(self, mention: Mention) -> Region:
        return self._regions[bisect.bisect_right(self._regions, mention.offset, key=lambda each: each.start) - 1]

    def _reached(self, mention: Mention) -> int:
        return mention.lacks & self._region(mention).reached

    def add(self, mention: Mention, rule: str, message: str, advice: str, doubt: str = "") -> None:
        """Report `mention` for the releases that lack it and compile its line.

        If `doubt` gives a reason why the code may still work, list the mention as unchecked with that reason instead.
        """
        line, timeline = bisect.bisect_right(self._starts, mention.offset), self._api.timeline
        if (ignore := _IGNORE.search(self._lines[line - 1])) and (ignore[1] is None or rule in ignore[1]):
            return
        column = mention.offset - self._starts[line - 1] + 1
        place = Place(self._path, 0, line, column, column + len(mention.text), self._lines[line - 1])
        region, failing = self._region(mention), 0 if doubt else self._reached(mention)
        if too_old := failing & timeline.before_last(mention.has):
            self.outcome.needs.append((timeline.labels(timeline.after(too_old))[0], Need(place, mention.text)))
        wanted = self._supported if rule in self._rules else 0
        if unsure := mention.lacks & region.possible & ~failing & wanted:
            reason = doubt or f"`{region.doubt}` may guard it, but could not be worked out"
            self.outcome.unchecked.append(Unchecked(place, mention.text, tuple(timeline.labels(unsure)), reason))
        if failing & wanted:
            versions = tuple(timeline.labels(failing & wanted))
            self.outcome.findings.append(Finding(place, rule, mention.text, versions, message, advice))
