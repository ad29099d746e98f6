"""Defines `Gate`, a rule that skips a test or expects it to fail on certain torch releases.

A gate is written either as a pytest marker or as an entry in the registry, the TOML file of known upstream bugs.
"""

from __future__ import annotations

import pkgutil
import re
from dataclasses import dataclass, replace

from .selector import Selector
from .versions import Ranges, Release

GPUS = ("cuda", "mps", "xpu")
DEVICES = ("cpu", *GPUS)
PLATFORMS = {"linux": "linux", "macos": "macos", "darwin": "macos", "windows": "windows", "win32": "windows"}
"""Maps each spelling of a platform that users may write to the canonical name that we store and compare."""
GITHUB_ISSUE = re.compile(r"([\w.-]+/[\w.-]+)#([0-9]+)", re.ASCII)


class GateError(ValueError):
    """A version marker or the registry file is malformed.

    ``key`` names the invalid setting, if there is a single one.
    """

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class Gate:
    place: str
    """The ``file:line`` of the marker or registry entry, so that messages can tell the user what to edit."""
    action: str
    """What to do with the test: ``xfail`` or ``skip``.

    A registry entry that lists no torch versions has ``track``, which affects no test.
    """
    issue: str | None = None
    url: str | None = None
    reason: str = ""
    case: str | None = None
    registered: bool = False
    torch: Ranges | None = None
    # By default, expect a wrong result (AssertionError) or an error from torch (RuntimeError). A typo in the test
    # raises something else, such as NameError, and so is not mistaken for the known bug.
    raises: tuple[type[BaseException] | str, ...] = (AssertionError, RuntimeError)
    match: re.Pattern[str] | None = None
    device: tuple[str, ...] = ()
    platform: tuple[str, ...] = ()
    python: Ranges | None = None
    strict: bool = True
    """If true, a test that is expected to fail but passes is reported as a failure."""
    selector: Selector | None = None
    """The patterns of test ids to which this gate applies, even though those tests have no marker."""
    untested: Ranges | None = None
    """Releases next to the range in ``torch`` on which the tests were never run, so the bug may affect them too.

    This is only a note for the reader, and does not affect any test.
    """

    @property
    def name(self) -> str:
        return f"{self.issue} ({self.case})" if self.case else self.issue or "no issue"

    @property
    def scope(self) -> str:
        """The versions, devices and platforms to which the gate applies, as text such as "torch <2.5 on cuda"."""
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
        """Return a copy in which ``raises`` holds class names instead of classes.

        The copy can be sent to another process that cannot import those exception classes.
        """
        return replace(self, raises=self.raised_names)

    def fits(self, python: Release, platform: str, device: str) -> bool:
        """Tell whether the gate applies to this Python version, platform and device.

        The torch version is not checked.
        """
        return (
            (not self.device or device in self.device)
            and (not self.platform or platform in self.platform)
            and (self.python is None or self.python.matches(python))
        )

    def exception_types(self) -> tuple[type[BaseException], ...]:
        """Return the exception classes in ``raises``, importing those that are given by name.

        Call this only if the gate applies to the installed torch, because other releases may not have the class.
        """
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
        # If the number belongs to a pull request, GitHub redirects this URL to it.
        return f"https://github.com/{found[1]}/issues/{found[2]}"
    return issue if issue and issue.startswith(("https://", "http://")) else None
