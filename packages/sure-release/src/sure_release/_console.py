"""Printing messages with credentials hidden, and progress lines during long steps."""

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
    """Replace the `user:password` part of each URL in `text` with `***`."""
    return _USERINFO.sub("***@", text)


def quote_foreign(text: str) -> str:
    """Make `text` from a server or library safe to print: hide any password in it, and cut it to one short line."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return " ".join(redact(text).split())[:400]


def say(text: str) -> None:
    print(redact(text), flush=True)


def warn(text: str) -> None:
    print(f"warning: {redact(text)}", file=sys.stderr, flush=True)


@contextmanager
def progress(step: str, *, announce: bool = True) -> Iterator[None]:
    """Print `step`, and then print the elapsed time at intervals until the `with` block ends.

    Each update is a new line instead of a spinner, so that the output also suits a CI log.
    """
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
