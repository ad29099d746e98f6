"""missing-name, for an ``#include`` of a header of torch that a supported release lacks."""

import bisect
import functools
import os
import re
from collections.abc import Collection
from pathlib import Path

from .._data.api import Api
from .._findings import Finding, Need, Place, Unchecked
from .._includes.directives import includes
from .._source.files import list_folder
from .._source.text import read_bytes
from .outcome import Outcome
from .wording import lifetime, remedy

RULE = "missing-name"

_MAX_BYTES = 100 * 2**20
_FOLDERS = "torch|ATen|c10|caffe2|TH|THC|THCUNN"
_INCLUDED = re.compile(rf"""include\s*[<"]((?:{_FOLDERS})/[^<>"\n]+)[>"]""".encode())
_OF_ANOTHER_BUILD = re.compile(r"(?i:(?:^|[/_])(?:hip|rocm|miopen|mps|metal|xpu|vulkan|npu|mlu|musa))")
_IGNORE = re.compile(rf"(?://|/\*)\s*torch-api\s*:\s*ignore(?:\s*\[[^\]]*{RULE}|(?!\s*\[))", re.IGNORECASE)


class Headers:
    """Checks the C++ and CUDA files of one project."""

    def __init__(self, api: Api, root: Path) -> None:
        self._api, self._root = api, root

    @functools.cached_property
    def _own_files(self) -> list[str]:
        return [path.as_posix() for path in list_folder(self._root).files]

    def _may_be_missing(self, header: str, path: Path) -> bool:
        has, lacks = self._api.header(header)
        # A file for another kind of device is compiled against a build of torch that has further headers.
        for_another_build = _OF_ANOTHER_BUILD.search(Path(os.path.relpath(path, self._root)).as_posix())
        if not lacks or _OF_ANOTHER_BUILD.search(header) or (for_another_build and not has):
            return False
        return not any(own.endswith(f"/{header}") for own in self._own_files)

    def check(self, path: Path, supported: int, rules: Collection[str]) -> Outcome:
        """Check the ``#include`` lines of one file. Raises `Unreadable` if the file cannot be read."""
        api, timeline, outcome = self._api, self._api.timeline, Outcome()
        content = read_bytes(path, _MAX_BYTES)
        named = {header.decode(errors="replace") for header in _INCLUDED.findall(content)}
        suspects = {header for header in named if self._may_be_missing(header, path)}
        if not suspects:
            return outcome
        source = re.sub(r"\r\n?", "\n", content.decode("utf-8-sig", errors="replace"))
        lines, starts = source.split("\n"), [0, *(match.end() for match in re.finditer("\n", source))]
        for header, offset, reached, possible, doubt in includes(api, source):
            line = bisect.bisect_right(starts, offset)
            if header not in suspects or _IGNORE.search(lines[line - 1]):
                continue
            column = offset - starts[line - 1] + 1
            place = Place(path, 0, line, column, column + len(header), lines[line - 1])
            has, lacks = api.header(header)
            if too_old := lacks & reached & timeline.before_last(has):
                outcome.needs.append((timeline.labels(timeline.after(too_old))[0], Need(place, header)))
            lacks &= supported if RULE in rules else 0
            if unsure := lacks & possible & ~reached:
                reason = f"`{doubt}` may guard it, but could not be worked out"
                outcome.unchecked.append(Unchecked(place, header, tuple(timeline.labels(unsure)), reason))
            if failing := lacks & reached:
                message = f"The header `{header}` {lifetime(api, has, failing)}"
                advice = remedy(timeline, failing, has) if has else "Correct the name, or remove the line."
                outcome.findings.append(Finding(place, RULE, header, tuple(timeline.labels(failing)), message, advice))
        return outcome
