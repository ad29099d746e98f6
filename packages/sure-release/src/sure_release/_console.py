"""Output that never shows a credential, and signs of life during long steps."""

import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_USERINFO = re.compile(r"(?<=://)\S*@")
_secrets: set[str] = set()
_FIRST_REPORT, _LONGEST_SILENCE = 5, 30


def keep_secret(secret: str | None) -> None:
    if secret:
        _secrets.add(secret)


def redact(text: str) -> str:
    """Hide the credentials of any URL."""
    return _USERINFO.sub("***@", text)


def quote_foreign(text: str) -> str:
    """Shorten what a server or library said, and hide any password that it repeats."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return " ".join(redact(text).split())[:400]


def say(text: str) -> None:
    print(redact(text), flush=True)


def warn(text: str) -> None:
    print(f"warning: {redact(text)}", file=sys.stderr, flush=True)


@contextmanager
def progress(step: str, *, announce: bool = True) -> Iterator[None]:
    """Announce a step, and keep reporting it while it lasts. Whole lines are printed, which suits a CI log too."""
    started, done = time.monotonic(), threading.Event()

    def report() -> None:
        pause = _FIRST_REPORT
        while not done.wait(pause):
            say(f"  {step}: {time.monotonic() - started:.0f} s so far")
            pause = min(2 * pause, _LONGEST_SILENCE)

    if announce:
        say(step)
    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()
