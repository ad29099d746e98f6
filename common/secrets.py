"""Hides the passwords and tokens in URLs, so that they are never printed or saved."""

from __future__ import annotations

import re

HIDDEN = "****"
# Matches the `user:password@` of a URL. The password may contain an unescaped slash. However, `host:8080/` is a port,
# so digits between a colon and a slash do not start a password.
_USER = re.compile(r"(?<=://)(?:[^\s/@:'\"]*:(?![0-9]+/)[^\s@]{1,512}@)?(?:[^\s/'\"]*@)?")
_QUERY_VALUE = re.compile(
    r"([?&][\w.-]{0,30}(?:token|key|secret|passw|pwd|sig|auth|credential|jwt)[\w.-]{0,30}=)(?!\$\{)[^\s&#'\"`]+",
    re.IGNORECASE,
)
# These user parts are not secret: none at all, SSH's usual `git@`, and a `${VARIABLE}` reference, which pip and uv
# expand in requirements files.
_HARMLESS_USER = re.compile(r"|git@|([^:@]*:)?\$\{\w+\}@")


def without_secrets(text: str) -> str:
    """Replace the ``user:password`` of each URL in ``text``, and the values of query parameters such as ``token``.

    >>> without_secrets("a @ git+https://me:p@ss@host/a.git@v1 https://host:8080/b.whl?token=abc&page=2")
    'a @ git+https://****@host/a.git@v1 https://host:8080/b.whl?token=****&page=2'
    """
    if "://" not in text:
        return text
    text = _USER.sub(lambda found: found[0] if _HARMLESS_USER.fullmatch(found[0]) else f"{HIDDEN}@", text)
    return _QUERY_VALUE.sub(rf"\1{HIDDEN}", text)


def excerpt(value: object, limit: int = 80) -> str:
    """Return the first ``limit`` characters of ``repr(value)``, for use in a message.

    Passwords are hidden first. If the text were cut first, a URL could lose its ``@``, and its password would no longer
    be recognised.

    >>> print(excerpt("https://me:a-very-long-password@host/a.txt", 24))
    'https://****@host/a.txt
    """
    return without_secrets(repr(value))[:limit]


def holds_secret(address: str) -> bool:
    """Tell whether the URL ``address`` contains a password or a token. The user name in an SSH URL does not count."""
    address = re.sub(r"ssh://[\w.-]+@", "ssh://", address)
    return without_secrets(address) != address
