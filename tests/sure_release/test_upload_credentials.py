"""Where an upload's credentials come from, and that wrong ones are explained without being printed."""

import pytest

from tests.sure_release.servers import PASSWORD, USER
from tests.sure_release.uploads import assert_published


def test_a_named_repository_comes_from_pypirc_and_beats_the_environment(built, start_index, tmp_path):
    index, other = start_index(), start_index()
    section = f"[ours]\nrepository = {index.url}\nusername = {USER}\npassword = {PASSWORD}\n"
    (tmp_path / ".pypirc").write_text(f"[distutils]\nindex-servers = ours\n{section}")
    home = {"HOME": str(tmp_path), "USERPROFILE": str(tmp_path)}
    done = built.release("--prebuilt", "--upload", "--repository", "ours", TWINE_REPOSITORY_URL=other.url, **home)
    assert_published(built, index)
    assert other.requests == [] and PASSWORD not in done.stdout


@pytest.mark.parametrize("protected", [["update"], ["update", "download", "list"]])
def test_a_wrong_password(built, start_index, protected):
    index = start_index(authenticate=protected)
    done = built.upload(index, "--prebuilt", check=False, TWINE_PASSWORD="wrong-horse-8")
    assert done.returncode == 1 and "The index refused the credentials" in done.stdout
    assert "wrong-horse-8" not in done.stdout
    assert (index.files, built.tags) == ({}, [])


def test_no_credentials_is_an_error_not_a_prompt(built, index):
    done = built.release("--prebuilt", "--upload", "--repository-url", index.url, check=False)
    assert done.returncode == 1 and "Set TWINE_USERNAME and TWINE_PASSWORD" in done.stdout


def test_a_password_that_was_not_percent_encoded_is_not_printed(built, index):
    index.url = f"{index.url}{PASSWORD}@127.0.0.1/"
    assert "Percent-encode" in built.refusal(index, "--prebuilt")
    assert index.requests == []


@pytest.mark.parametrize(
    ("pypirc", "arguments", "message"),
    [
        ("[ours]\nrepository = {url}\n  password={password}\n", [], "Remove the indent"),
        ("[ours]\nrepository = {url}\n{password}\n", [], "~/.pypirc cannot be read"),
        ("[ours]\nrepository = {url}\nusername = a\npassword = “{password}”\n", [], "outside Latin-1"),
        ("[ours]\nrepository = {url}\n", [f"--index-url=http://a:{PASSWORD} 2@127.0.0.1:1/"], "--index-url has"),
        ("[ours]\nrepository = {url}\n", [f"--index-url=http://a:{PASSWORD}[@127.0.0.1:1/"], "--index-url has"),
        ("[ours]\nrepository = {url}\n", [f"-p{PASSWORD}"], "unknown option -p."),
    ],
)
def test_mistyped_credentials_are_explained_and_not_printed(built, index, tmp_path, pypirc, arguments, message):
    text = "[distutils]\nindex-servers = ours\n" + pypirc.format(url=index.url, password=PASSWORD)
    (tmp_path / ".pypirc").write_text(text, encoding="utf-8")
    home = {"HOME": str(tmp_path), "USERPROFILE": str(tmp_path)}
    output = built.error("--prebuilt", "--upload", "--repository", "ours", *arguments, **home)
    assert message in output and PASSWORD not in output and index.attempts == []
