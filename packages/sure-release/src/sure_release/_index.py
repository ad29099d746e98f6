"""A client for a package index such as PyPI. It lists and downloads a project's files, and uploads with twine."""

import argparse
import base64
import configparser
import functools
import hashlib
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import pypi_simple
import requests
from packaging.version import InvalidVersion, Version
from twine import repository as twine_repository
from twine.exceptions import NonInteractive, TwineException
from twine.package import PackageFile
from twine.settings import Settings
from twine.utils import get_config

from ._console import keep_secret, quote_foreign
from ._errors import ReleaseError

_TIMEOUT = 120
_MAX_PAGE_BYTES, _MAX_FILE_BYTES = 128 * 2**20, 8 * 2**30
_CREDENTIALS = "Set TWINE_USERNAME and TWINE_PASSWORD, or use ~/.pypirc or keyring."


class Rejected(ReleaseError):
    """The index refused an upload for a reason that trying again cannot change."""


class AlreadyThere(ReleaseError):
    """The index refused an upload because it has a file of that name, although its pages may not list the file yet."""


@dataclass(frozen=True)
class PublishedFile:
    url: str
    version: Version | None
    sha256: str | None
    """The sha256 that the index lists for the file.

    It is None if the index lists no hash, or only another kind of hash.
    """
    yanked: bool


def simple_url(upload_url: str) -> str:
    """Guess the address that pip would use for an index (its "simple" API), given the index's `upload_url`."""
    if upload_url.startswith(twine_repository.WAREHOUSE):
        return f"{twine_repository.WAREHOUSE_WEB}simple/"
    return upload_url.rstrip("/").removesuffix("/legacy").removesuffix("/simple") + "/simple/"


class Index:
    def __init__(
        self, name: str | None, url: str | None, index_url: str | None, *, may_prompt: bool, new_project: bool
    ) -> None:
        _check_address(url, "--repository-url")
        _check_address(index_url, "--index-url")
        self._settings = _twine_settings(name, url, may_prompt=may_prompt and sys.stdin.isatty())
        self.upload_url = str(self._settings.repository_config["repository"])
        self._new_project = new_project
        self.index_url = index_url.rstrip("/") + "/" if index_url else simple_url(self.upload_url)

    @property
    def is_test_pypi(self) -> bool:
        return self.upload_url.startswith(twine_repository.TEST_WAREHOUSE)

    def log_in(self) -> None:
        """Look up the upload credentials now, so that missing credentials are reported before anything is uploaded."""
        self._uploader  # noqa: B018

    def files(self, project: str) -> dict[str, PublishedFile]:
        """Return the published files of `project`, by file name.

        If the result is empty, the index has no such files.

        An address that seems to be wrong raises `ReleaseError` instead of giving an empty result.
        """
        page = self._page(f"{self.index_url}{project}/")
        if page is None:
            # The project has no page. Either it is new, or the address is wrong. Mistaking a wrong address for a new
            # project would make every check against the index pass, so verify that the index's root page exists.
            if not self._new_project and not self._lists_projects:
                raise ReleaseError(
                    f"{self.index_url} lists no projects. Pass the address that pip uses as --index-url. "
                    f"If this is it, and {project} is new there, pass --new-project."
                )
            return {}
        try:
            listed = _parse_project_page(page, project).packages
        except (ValueError, RecursionError, pypi_simple.UnsupportedRepoVersionError) as error:
            raise ReleaseError(
                f"{page.url} is not a project page ({quote_foreign(str(error))}). Pass --index-url."
            ) from None
        return {
            each.filename: PublishedFile(each.url, _version(each.version), each.digests.get("sha256"), each.is_yanked)
            for each in listed
        }

    def download(self, file: PublishedFile) -> Iterator[bytes]:
        response = self._get(file.url, follow_redirects=True)
        _require_ok(response, f"Downloading {file.url}")
        return _chunks(response, _MAX_FILE_BYTES)

    def served_sha256(self, file: PublishedFile) -> str:
        """Download `file`, and return the sha256 of the bytes received."""
        digest = hashlib.sha256()
        for chunk in self.download(file):
            digest.update(chunk)
        return digest.hexdigest()

    def upload(self, file: Path) -> None:
        try:
            response = self._uploader.upload(PackageFile.from_filename(str(file), comment=None))
        except (OSError, TwineException) as error:
            raise ReleaseError(f"Uploading {file.name} failed: {quote_foreign(str(error))}") from None
        status, said = response.status_code, f"{response.reason} {response.text}".lower()
        kind = ReleaseError
        if status == 409 or (status == 400 and "already exist" in said):
            kind = AlreadyThere
        elif 400 <= status < 500 and status not in (401, 403, 408, 429):
            kind = Rejected
        _require_ok(response, f"Uploading {file.name}", kind)

    @functools.cached_property
    def _lists_projects(self) -> bool:
        """True if the index's root page, its list of projects, exists.

        The body is not read: it can be tens of megabytes.
        """
        page = self._page(self.index_url)
        if page is not None:
            page.close()
        return page is not None

    @functools.cached_property
    def _uploader(self) -> twine_repository.Repository:
        try:
            uploader = self._settings.create_repository()
        except (OSError, TwineException) as error:
            raise ReleaseError(
                f"No credentials for {self.upload_url}: {quote_foreign(str(error))} {_CREDENTIALS}"
            ) from None
        _take_credentials(self._settings.username, self._settings.password)
        # twine sets no timeout, so a stalled server would make a release in CI hang forever.
        uploader.session.post = functools.partial(uploader.session.post, timeout=_TIMEOUT)  # type: ignore[method-assign]
        return uploader

    @functools.cached_property
    def _reader_credentials(self) -> tuple[str, str] | None:
        """The user name and password for reading a private index, or None for PyPI or if there are none.

        They are sent with the first request, because some indexes answer an anonymous request with 404 instead of 401.
        """
        if self._settings.auth.is_pypi():
            return None
        try:
            username, password = self._settings.username, self._settings.password
        except NonInteractive:
            return None
        _take_credentials(username, password)
        return (username or "", password or "") if username or password else None

    def _get(self, url: str, *, follow_redirects: bool) -> requests.Response:
        ours = urlsplit(url)[:2] == urlsplit(self.upload_url)[:2]
        try:
            return requests.get(
                url,
                headers={"Accept": f"{pypi_simple.ACCEPT_JSON_PREFERRED}, */*;q=0.001", "Cache-Control": "no-cache"},
                auth=self._reader_credentials if ours else None,
                verify=self._settings.cacert or True,
                cert=self._settings.client_cert,
                allow_redirects=follow_redirects,
                timeout=_TIMEOUT,
                stream=True,
            )
        except OSError as error:
            raise _unreachable(url, error) from None

    def _page(self, url: str) -> requests.Response | None:
        for _ in range(10):
            response = self._get(url, follow_redirects=False)
            if not response.is_redirect:
                break
            url = urljoin(url, response.headers["location"])
            if urlsplit(url).netloc != urlsplit(response.url).netloc:
                # A redirect to another host means that this index does not have the project. pypiserver and others
                # redirect requests for unknown projects to PyPI.
                return None
        if response.status_code == 404:
            return None
        _require_ok(response, f"Reading {url}")
        return response


def _chunks(response: requests.Response, limit: int) -> Iterator[bytes]:
    size = 0
    try:
        for chunk in response.iter_content(2**16):
            if (size := size + len(chunk)) > limit:
                raise ReleaseError(f"{response.url} is larger than the limit of {limit >> 20} MiB. Check the address.")
            yield chunk
    except OSError as error:
        raise _unreachable(response.url, error) from None


def _body(response: requests.Response) -> bytes:
    return b"".join(_chunks(response, _MAX_PAGE_BYTES))


def _unreachable(url: str, error: OSError) -> ReleaseError:
    return ReleaseError(
        f"Cannot reach {url}: {quote_foreign(str(error))}\nCheck the address and that the server is up."
    )


def _parse_project_page(response: requests.Response, project: str) -> pypi_simple.ProjectPage:
    kind = response.headers.get("content-type", "text/html")
    if "json" in kind:
        return pypi_simple.ProjectPage.from_json_data(json.loads(_body(response)), response.url)
    if "html" in kind:
        return pypi_simple.ProjectPage.from_html(project, _body(response), response.url)
    raise ValueError(f"its type is {kind}")


def _check_address(address: str | None, source: str) -> None:
    """Raise `ReleaseError` if `address` is a malformed URL. `source` says where the user set it.

    The message does not quote the address, because `redact` could fail to find a password in a malformed URL.
    """
    if address is None:
        return
    if "\n" in address.strip():
        raise ReleaseError(f"{source} runs over several lines. Remove the indent of the lines below it.")
    try:
        parts = urlsplit(address)
    except ValueError:
        parts = None
    if parts is None or len(address.split()) > 1 or "@" in "".join(parts[2:]):
        raise ReleaseError(
            f"{source} has a space, a stray bracket, or an @ after its host. Percent-encode any password in it, "
            "and start it with http:// or https://."
        )


def _twine_settings(name: str | None, url: str | None, *, may_prompt: bool) -> Settings:
    parser = argparse.ArgumentParser()
    Settings.register_argparse_arguments(parser)
    options = parser.parse_args([] if sys.stdout.isatty() else ["--disable-progress-bar"])
    if name or url:
        # Set both options, because twine would otherwise prefer TWINE_REPOSITORY_URL to a --repository on the command
        # line.
        options.repository, options.repository_url = name or options.repository, url
    options.non_interactive = options.non_interactive or not may_prompt
    try:
        if options.repository_url:
            _check_address(options.repository_url, "TWINE_REPOSITORY_URL")
        else:
            section = get_config(options.config_file).get(options.repository, {})
            _check_address(section.get("repository"), f"`repository` under [{options.repository}] in ~/.pypirc")
        settings = Settings.from_argparse(options)
        settings.check_repository_url()
    except configparser.Error:
        # Do not pass on configparser's message. It quotes the faulty line, which may hold a password.
        raise ReleaseError(
            "~/.pypirc cannot be read. Each line must be `[section]` or `key = value`, and none may repeat."
        ) from None
    except KeyError:
        raise ReleaseError(
            f"The section {options.repository!r} of ~/.pypirc has no `repository` address. Add it."
        ) from None
    except (TwineException, ValueError) as error:
        raise ReleaseError(quote_foreign(str(error))) from None
    return settings


def _take_credentials(username: str | None, password: str | None) -> None:
    """Check that the credentials can be encoded for HTTP basic auth, and register them to be hidden in messages."""
    try:
        sent = f"{username}:{password}".encode("latin-1")
    except UnicodeEncodeError:
        raise ReleaseError(
            "The user name or password has a character outside Latin-1, which cannot be sent. "
            "Check it for typographic quotes or invisible characters."
        ) from None
    keep_secret(password)
    keep_secret(base64.b64encode(sent).decode())


def _version(text: str | None) -> Version | None:
    try:
        return Version(text or "")
    except InvalidVersion:
        return None


def _require_ok(response: requests.Response, action: str, kind: type[ReleaseError] = ReleaseError) -> None:
    if 200 <= response.status_code < 300:
        return
    if response.status_code in (401, 403):
        remedy = f"The index refused the credentials. {_CREDENTIALS}"
    elif response.is_redirect:
        remedy = f"It points to {quote_foreign(response.headers['location'])}. If that is right, use that address."
    else:
        remedy = f"The index said: {quote_foreign(response.text)}"
    raise kind(f"{action} failed with HTTP {response.status_code} {quote_foreign(response.reason or '')}. {remedy}")
