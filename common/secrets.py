"""Keeps the passwords and tokens in web addresses out of everything that is printed or saved."""

from __future__ import annotations

import re

HIDDEN = "****"
# A password is sometimes typed with a slash in it. Digits between a colon and a slash are a port instead.
_USER = re.compile(r"(?<=://)(?:[^\s/@:'\"]*:(?![0-9]+/)[^\s@]{1,512}@)?(?:[^\s/'\"]*@)?")
_QUERY_VALUE = re.compile(
    r"([?&][\w.-]{0,30}(?:token|key|secret|passw|pwd|sig|auth|credential|jwt)[\w.-]{0,30}=)(?!\$\{)[^\s&#'\"`]+",
    re.IGNORECASE,
)
# SSH's usual user, and references to environment variables, which installers expand in requirements files.
_HARMLESS_USER = re.compile(r"|git@|([^:@]*:)?\$\{\w+\}@")


def without_secrets(text: str) -> str:
    """Replace the user part of each address, and the values of query keys such as ``token``.

    >>> without_secrets("a @ git+https://me:p@ss@host/a.git@v1 https://host:8080/b.whl?token=abc&page=2")
    'a @ git+https://****@host/a.git@v1 https://host:8080/b.whl?token=****&page=2'
    """
    if "://" not in text:
        return text
    text = _USER.sub(lambda found: found[0] if _HARMLESS_USER.fullmatch(found[0]) else f"{HIDDEN}@", text)
    return _QUERY_VALUE.sub(rf"\1{HIDDEN}", text)


def excerpt(value: object, limit: int = 80) -> str:
    """Quote the start of a value for a message.

    Passwords are hidden before the text is cut, since half an address would not be recognised.

    >>> print(excerpt("https://me:a-very-long-password@host/a.txt", 24))
    'https://****@host/a.txt
    """
    return without_secrets(repr(value))[:limit]


def holds_secret(address: str) -> bool:
    """Tell whether an address has a password or a token. The user name of an SSH address is neither."""
    address = re.sub(r"ssh://[\w.-]+@", "ssh://", address)
    return without_secrets(address) != address
