"""Output that never shows a credential."""

import re
import sys

_USERINFO = re.compile(r"(?<=://)\S*@")
_secrets: set[str] = set()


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
