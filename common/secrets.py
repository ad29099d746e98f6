"""Hides the passwords and tokens in URLs, so that they are never printed or saved."""

from __future__ import annotations

import itertools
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
_WEB_PATH = re.compile(r"""(https?://[^\s/'"`]*)(/[^\s?#'"`()<>,;:]*)""")
# Indexes such as Cloudsmith and Gemfury put the token in the URL's path. Nothing marks it there, so we have to
# recognise random text, which switches often between digits, lower case and upper case. This pattern finds those
# switches, except from upper to lower case, since every capitalised word has that one.
_SWITCH = re.compile(r"[0-9](?=[A-Za-z])|[a-z](?=[A-Z0-9])|[A-Z](?=[0-9])")
_BEFORE_TOKEN = {"t", "auth", "priv", "token"}
# After one of these path segments, random text is a commit or a file's hash. PyPI's files are below /ab/cd/HASH/.
_BEFORE_HASH = re.compile(r"archive|blob|commits?|raw|resolve|tarball|tree|zipball|[0-9a-f]{2}")


def without_secrets(text: str) -> str:
    """Hide the ``user:password``, tokens in the path, and query values such as ``token`` in each URL in ``text``.

    >>> without_secrets("a @ git+https://me:p@ss@host/a.git@v1 https://host:8080/b.whl?token=abc&page=2")
    'a @ git+https://****@host/a.git@v1 https://host:8080/b.whl?token=****&page=2'
    >>> without_secrets("https://dl.example.com/x7Kp2mQv9RtZ4bWn/team/python/simple/")
    'https://dl.example.com/****/team/python/simple/'
    """
    if "://" not in text:
        return text
    text = _USER.sub(lambda found: found[0] if _HARMLESS_USER.fullmatch(found[0]) else f"{HIDDEN}@", text)
    text = _WEB_PATH.sub(lambda found: found[1] + _without_tokens(found[2]), text)
    return _QUERY_VALUE.sub(rf"\1{HIDDEN}", text)


def _without_tokens(path: str) -> str:
    """Hide each segment of a URL's ``path`` that looks like a token."""
    segments = path.split("/")
    simple = segments.index("simple") if "simple" in segments else 0
    for index, (previous, segment) in enumerate(itertools.pairwise(path.split("/")), start=1):
        if not re.fullmatch(r"[\w=-]{16,}", segment) or _BEFORE_HASH.fullmatch(previous):
            continue
        is_random = len(_SWITCH.findall(segment)) >= max(4, len(segment) / 5)
        # Ask for less where a token is likely: in an index's URL before /simple, or after a segment such as /auth/.
        is_likely = (index < simple or previous in _BEFORE_TOKEN) and re.search(r"[A-Za-z0-9]{12}", segment)
        if is_random or (is_likely and re.search(r"[A-Z0-9]", segment[1:])):
            segments[index] = HIDDEN
    return "/".join(segments)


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
