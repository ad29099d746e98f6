"""A gate: what is expected of a test on some torch releases, whether a marker or the registry says so."""

from __future__ import annotations

import pkgutil
import re
from dataclasses import dataclass, replace

from .selector import Selector
from .versions import Ranges, Release

GPUS = ("cuda", "mps", "xpu")
DEVICES = ("cpu", *GPUS)
PLATFORMS = {"linux": "linux", "macos": "macos", "darwin": "macos", "windows": "windows", "win32": "windows"}
"""Maps each accepted spelling of a platform to the name that gates and results use."""
GITHUB_ISSUE = re.compile(r"([\w.-]+/[\w.-]+)#([0-9]+)", re.ASCII)


class GateError(ValueError):
    """A gate or the registry is malformed. ``key`` is the setting at fault, if one is."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class Gate:
    place: str
    """The file and line at which the gate is written, for whoever has to edit it."""
    action: str
    """``xfail``, ``skip``, or ``track`` for a registry entry that names no versions."""
    issue: str | None = None
    url: str | None = None
    reason: str = ""
    case: str | None = None
    registered: bool = False
    torch: Ranges | None = None
    # The default covers wrong results and torch's own errors, so that a typo in the test is not taken for the bug.
    raises: tuple[type[BaseException] | str, ...] = (AssertionError, RuntimeError)
    match: re.Pattern[str] | None = None
    device: tuple[str, ...] = ()
    platform: tuple[str, ...] = ()
    python: Ranges | None = None
    strict: bool = True
    """Whether a pass under the gate fails the test."""
    selector: Selector | None = None
    """Chooses the tests that get this gate without carrying a marker."""
    untested: Ranges | None = None
    """Releases beside the gate's boundaries on which its tests were never run. It does not affect any test."""

    @property
    def name(self) -> str:
        return f"{self.issue} ({self.case})" if self.case else self.issue or "no issue"

    @property
    def scope(self) -> str:
        """Where the gate applies, in words."""
        text = f"torch {self.torch}" if self.torch and str(self.torch) != "*" else "every torch"
        text += "".join(f" on {' or '.join(names)}" for names in (self.device, self.platform) if names)
        return text + (f" with Python {self.python}" if self.python else "") + ("" if self.strict else ", not strict")

    @property
    def expectation(self) -> str:
        kinds = " or ".join(self.raised_names)
        return f"{kinds} matching {self.match.pattern!r}" if self.match else kinds

    @property
    def raised_names(self) -> tuple[str, ...]:
        return tuple(kind if isinstance(kind, str) else kind.__name__ for kind in self.raises)

    def portable(self) -> Gate:
        """Return the gate with names in place of classes, for a process that cannot import them."""
        return replace(self, raises=self.raised_names)

    def fits(self, python: Release, platform: str, device: str) -> bool:
        """Tell whether the gate's conditions other than the torch version hold."""
        return (
            (not self.device or device in self.device)
            and (not self.platform or platform in self.platform)
            and (self.python is None or self.python.matches(python))
        )

    def exception_types(self) -> tuple[type[BaseException], ...]:
        """Import what ``raises`` names. Call it only where the gate applies: other releases may lack the class."""
        return tuple(self._imported(kind) if isinstance(kind, str) else kind for kind in self.raises)

    def _imported(self, name: str) -> type[BaseException]:
        try:
            kind = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise GateError(f"{self.place}: raises: cannot import {name}: {error}") from error
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise GateError(f"{self.place}: raises: {name} is not an exception class")
        return kind


def link_to(issue: str | None) -> str | None:
    if found := GITHUB_ISSUE.fullmatch(issue or ""):
        return f"https://github.com/{found[1]}/issues/{found[2]}"  # GitHub redirects for a pull request
    return issue if issue and issue.startswith(("https://", "http://")) else None
