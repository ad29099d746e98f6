"""Uploads, each to its own pypiserver on loopback."""

import base64
import json
import shlex
import subprocess
import sys
import threading
from datetime import datetime, timedelta, timezone

import pytest

from tests.sure_release.repos import CORE, FIRST_DATE, FIRST_VERSION, LOGIN, SECOND_DATE, SECOND_VERSION, environment
from tests.sure_release.servers import PASSWORD, USER

FILES = [f"sample_{n}-{FIRST_VERSION}{end}" for n in ("one", "two") for end in ("-py3-none-any.whl", ".tar.gz")]
TAGS = [f"sample-one-v{FIRST_VERSION}", f"sample-two-v{FIRST_VERSION}"]


def upload(repo, index, *options, check=True, **variables):
    done = repo.release("--upload", "--repository-url", index.url, *options, check=check, **LOGIN | variables)
    for secret in (PASSWORD, base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()):
        assert secret not in done.stdout
    return done


def refusal(repo, index, *options, **variables):
    tags = repo.tags
    done = upload(repo, index, *options, check=False, **variables)
    assert done.returncode == 1
    assert (index.attempts, repo.tags) == ([], tags)
    return done.stdout


def assert_published(repo, index):
    assert index.files == {name: repo.dist[name] for name in FILES}
    assert repo.tags == TAGS


def test_two_releases_in_a_row(repo, index):
    upload(repo, index)
    assert_published(repo, index)
    assert repo.git("tag", "--list", TAGS[0], "--format=%(contents:body)") == "- The first greeting."

    changelog = (repo.path / "CHANGELOG.md").read_text()
    repo.write(
        "CHANGELOG.md", changelog.replace("## ", "## 2024-08-01\n\n### sample-two\n\n- #1 is `$(text)`.\n\n## ", 1)
    )
    repo.write("packages/sample-two/src/sample_two/_core.py", CORE + "# changed\n")
    repo.commit(SECOND_DATE)
    upload(repo, index)
    assert index.attempts == FILES + [name.replace(FIRST_VERSION, SECOND_VERSION) for name in FILES[2:]]
    tag = f"sample-two-v{SECOND_VERSION}"
    assert repo.tags == [*TAGS, tag]
    assert repo.git("tag", "--list", tag, "--format=%(contents:body)") == "- #1 is `$(text)`."


def test_a_killed_release_resumes(repo, index):
    reached, killed = threading.Event(), threading.Event()

    def hold_the_last_file(name, store):
        if name == FILES[3]:
            reached.set()
            killed.wait(120)
            return "503 Service Unavailable"

    index.on_upload = hold_the_last_file
    command = [sys.executable, "-m", "sure_release", "--upload", "--repository-url", index.url]
    with subprocess.Popen(command, cwd=repo.path, env=environment(**LOGIN)) as process:
        try:
            assert reached.wait(300)
        finally:
            process.kill()
    killed.set()
    assert (sorted(index.files), repo.tags) == (FILES[:3], TAGS[:1])

    index.on_upload, index.attempts = lambda *_: None, []
    upload(repo, index)
    assert index.attempts == FILES[3:]
    assert_published(repo, index)


@pytest.mark.parametrize("pages", [{}, {"hash_algo": "md5"}, {"hash_algo": None}, {"json_pages": True}], ids=str)
def test_a_server_error_resumes_however_the_index_lists_its_files(built, start_index, pages):
    index = start_index(**pages)
    index.on_upload = lambda name, store: "500 Broken" if name == FILES[1] else None
    done = upload(built, index, "--prebuilt", check=False)
    assert done.returncode == 1 and "HTTP 500" in done.stdout and "Run the same command again" in done.stdout
    assert (list(index.files), built.tags) == (FILES[:1], [])

    index.on_upload, index.attempts = lambda *_: None, []
    upload(built, index, "--prebuilt")
    upload(built, index, "--prebuilt")
    assert index.attempts == FILES[1:]
    assert_published(built, index)


@pytest.mark.parametrize(
    ("status", "may_pass_later"),
    [("400 Invalid classifier", False), ("413 Too Large", False), ("429 Too Many Requests", True)],
)
def test_only_an_error_that_may_pass_is_answered_with_retry(built, index, status, may_pass_later):
    index.on_upload = lambda name, store: status
    done = upload(built, index, "--prebuilt", check=False)
    assert done.returncode == 1 and status in done.stdout
    assert ("Run the same command again" in done.stdout) == may_pass_later
    assert ("will refuse this upload every time" in done.stdout) != may_pass_later


def test_a_file_that_the_index_has_but_does_not_list_yet_is_waited_for(built, index):
    def list_it_later(name, store):
        threading.Timer(0.5, (index.packages / name).write_bytes, [built.dist[name]]).start()
        return "400 File already exists"

    index.on_upload = lambda name, store: list_it_later(name, store) if name == FILES[1] else None
    upload(built, index, "--prebuilt")
    assert_published(built, index)


def test_a_yanked_release_is_neither_outranking_nor_resumed(built, start_index):
    index = start_index(json_pages=True)
    newer = "sample_two-1.20990101.0.tar.gz"
    (index.packages / newer).write_bytes(b"dated in the future by mistake")
    (index.packages / FILES[0]).write_bytes(built.dist[FILES[0]])
    index.yanked = {newer, FILES[0]}
    output = refusal(built, index, "--prebuilt")
    assert f"sample-one {FIRST_VERSION} was yanked" in output and "below the newest" not in output


def endless_page(sent):
    def page(environ, start_response):
        start_response("200 OK", [("Content-Type", "text/html")])
        for _ in range(200):
            sent.append(2**20)
            yield b" " * 2**20

    return page


def test_the_list_of_projects_is_not_downloaded(built, index):
    sent = []
    index.pages["/simple/"] = endless_page(sent)
    upload(built, index, "--prebuilt")
    assert 0 < sum(sent) < 50 * 2**20


def test_a_huge_or_deep_project_page_gets_one_line(built, index):
    index.pages["/simple/sample-one/"] = endless_page([])
    assert "larger than the limit of 128 MiB" in refusal(built, index, "--prebuilt")

    def deep(environ, start_response):
        start_response("200 OK", [("Content-Type", "application/vnd.pypi.simple.v1+json")])
        return [b"[" * 100_000]

    index.pages["/simple/sample-one/"] = deep
    assert "is not a project page" in refusal(built, index, "--prebuilt")


def test_a_file_stored_in_spite_of_an_error_counts(built, index):
    def store_then_fail(name, store):
        store()
        return "502 Bad Gateway"

    index.on_upload = store_then_fail
    upload(built, index, "--prebuilt")
    assert_published(built, index)


def test_an_index_that_serves_other_bytes_gets_no_tag(built, index):
    def corrupt(name, store):
        (index.packages / name).write_bytes(b"truncated")
        return "200 OK"

    index.on_upload = corrupt
    done = upload(built, index, "--prebuilt", check=False)
    assert done.returncode == 1 and f"The index serves {FILES[0]} with sha256" in done.stdout
    assert f"Yank the whole release sample-one {FIRST_VERSION}" in done.stdout
    assert (index.attempts, built.tags) == (FILES[:2], [])


def test_an_index_that_loses_files_gets_no_tag(built, index):
    index.on_upload = lambda name, store: "200 OK"
    done = upload(built, index, "--prebuilt", "--confirm-timeout=0.1", check=False)
    assert done.returncode == 1 and f"does not list {FILES[0]}" in done.stdout
    assert built.tags == []


def test_a_release_to_a_test_index_does_not_block_the_real_one(built, start_index):
    first, second = start_index(), start_index()
    upload(built, first, "--prebuilt")
    upload(built, second)
    assert_published(built, second)


def test_a_fallback_to_another_index_is_not_followed(built, start_index):
    public = start_index()
    private = start_index(disable_fallback=False, fallback_url=f"{public.url}simple/")
    upload(built, private, "--prebuilt")
    assert_published(built, private)
    assert public.requests == []


def test_a_named_repository_comes_from_pypirc_and_beats_the_environment(built, start_index, tmp_path):
    index, other = start_index(), start_index()
    section = f"[ours]\nrepository = {index.url}\nusername = {USER}\npassword = {PASSWORD}\n"
    (tmp_path / ".pypirc").write_text(f"[distutils]\nindex-servers = ours\n{section}")
    home = {"HOME": str(tmp_path), "USERPROFILE": str(tmp_path)}
    done = built.release("--prebuilt", "--upload", "--repository", "ours", TWINE_REPOSITORY_URL=other.url, **home)
    assert_published(built, index)
    assert other.requests == [] and PASSWORD not in done.stdout


def test_tags_are_pushed_only_for_what_the_index_serves(built, index, tmp_path):
    origin = built.clone(tmp_path / "origin", "--bare")
    built.git("remote", "add", "origin", origin.path)
    publisher, retry = built.copy(tmp_path / "publisher"), built.copy(tmp_path / "retry")
    push = ["--prebuilt", "--push-tags", "--confirm-timeout=0", "--repository-url", index.url]
    assert built.release(*push, check=False, **LOGIN).returncode == 1
    assert (index.attempts, origin.tags) == ([], [])

    upload(publisher, index, "--prebuilt")
    built.release(*push, **LOGIN)
    retry.release(*push, **LOGIN, GIT_COMMITTER_DATE=SECOND_DATE)
    assert origin.tags == TAGS


@pytest.fixture
def unpushed(built, index, tmp_path):
    """Origin, and the output of a release that was published and whose tags origin refused."""
    origin = built.clone(tmp_path / "origin", "--bare")
    built.git("remote", "add", "origin", origin.path)
    origin.write("hooks/pre-receive", "#!/bin/sh\necho lacks the workflows permission; exit 1\n")
    (origin.path / "hooks/pre-receive").chmod(0o755)
    done = upload(built, index, "--prebuilt", "--push-tags", check=False)
    assert done.returncode == 1 and "lacks the workflows permission" in done.stdout
    assert_published(built, index)
    (origin.path / "hooks/pre-receive").unlink()
    index.attempts = []
    return origin, done.stdout


def test_tags_that_origin_refused_can_be_pushed_from_any_clone_as_the_error_says(unpushed, index, tmp_path):
    origin, output = unpushed
    clone = origin.clone(tmp_path / "clone")
    clone.commit(SECOND_DATE)
    switch, release = map(shlex.split, output.splitlines()[-2:])
    clone.git(*switch[1:])
    clone.release(*release[1:], **LOGIN)
    assert (origin.tags, index.attempts) == (TAGS, [])


def test_a_later_release_pushes_those_tags_but_none_from_another_index(unpushed, built, index):
    built.git("tag", "sample-one-v1.20240101.0")
    built.commit(SECOND_DATE)
    upload(built, index, "--push-tags")
    assert (unpushed[0].tags, index.attempts) == (TAGS, [])


def test_tags_that_could_not_be_pushed_stop_the_upload(built, index, tmp_path):
    assert "--push-tags cannot read origin" in refusal(built, index, "--prebuilt", "--push-tags")
    origin = built.clone(tmp_path / "origin")
    origin.commit(FIRST_DATE)
    origin.git("tag", "--annotate", "--message=Theirs", TAGS[1])
    built.git("remote", "add", "origin", origin.path)
    assert f"origin has {TAGS[1]} on another commit" in refusal(built, index, "--prebuilt", "--push-tags")


def test_a_dry_run_shows_what_a_named_index_lacks(built, index):
    (index.packages / FILES[0]).write_bytes(built.dist[FILES[0]])
    output = built.release("--prebuilt", "--repository-url", index.url, **LOGIN).stdout
    assert f"present {FILES[0]}" in output and f"upload  {FILES[1]}" in output
    assert "warning: Reading" in built.release("--prebuilt", "--repository-url", index.url).stdout
    assert (index.attempts, built.tags) == ([], [])


@pytest.mark.parametrize("protected", [["update"], ["update", "download", "list"]])
def test_a_wrong_password(built, start_index, protected):
    index = start_index(authenticate=protected)
    done = upload(built, index, "--prebuilt", check=False, TWINE_PASSWORD="wrong-horse-8")
    assert done.returncode == 1 and "The index refused the credentials" in done.stdout
    assert "wrong-horse-8" not in done.stdout
    assert (index.files, built.tags) == ({}, [])


def test_no_credentials_is_an_error_not_a_prompt(built, index):
    done = built.release("--prebuilt", "--upload", "--repository-url", index.url, check=False)
    assert done.returncode == 1 and "Set TWINE_USERNAME and TWINE_PASSWORD" in done.stdout


def test_a_server_that_is_down(built, index):
    index.close()
    assert "Check the address and that the server is up" in refusal(built, index, "--prebuilt")


def test_an_index_address_that_lists_nothing_is_not_taken_for_a_new_project(built, index):
    index.url += "elsewhere/entirely/"
    assert "--index-url" in refusal(built, index, "--prebuilt")


def test_a_mistyped_index_url_is_not_taken_for_a_new_project_unless_told(built, index):
    mistyped = ["--prebuilt", "--index-url", f"{index.url}simpel/x", "--confirm-timeout=0"]
    assert "pass --new-project" in refusal(built, index, *mistyped)
    assert "Is that the right --index-url?" in upload(built, index, *mistyped, "--new-project", check=False).stdout


def test_a_password_that_was_not_percent_encoded_is_not_printed(built, index):
    index.url = f"{index.url}{PASSWORD}@127.0.0.1/"
    assert "Percent-encode" in refusal(built, index, "--prebuilt")
    assert index.requests == []


def test_a_clone_without_tags_compares_its_api_with_the_published_wheel(built, index, tmp_path):
    upload(built, index, "--prebuilt")
    built.write("packages/sample-one/src/sample_one/_core.py", CORE.replace("name", "who"))
    built.commit(SECOND_DATE)
    index.attempts = []
    output = refusal(built.clone(tmp_path / "shallow", "--depth=1"), index, "sample-one")
    assert f"breaks the public API of {FILES[0]}" in output and "git fetch --tags" in output


def test_skipping_a_package_that_this_index_lacks_is_pointed_out(built, index):
    for tag in TAGS:
        built.git("tag", tag)
    (index.packages / FILES[0]).write_bytes(built.dist[FILES[0]])
    built.commit(SECOND_DATE)
    output = upload(built, index).stdout
    assert f"does not have {TAGS[1]}" in output and f"does not have {TAGS[0]}" not in output
    assert index.attempts == []


def test_a_dirty_tree_is_refused(repo, index):
    repo.write("CHANGELOG.md", "edited")
    repo.write("staged.txt", "")
    repo.git("add", "staged.txt")
    repo.write("new/untracked é.txt", "")
    output = refusal(repo, index)
    assert all(
        text in output for text in ("CHANGELOG.md", "staged.txt", "new/untracked é.txt", "Commit, stash or remove")
    )


def test_a_commit_from_the_future_is_refused(repo, index):
    repo.commit((datetime.now(timezone.utc) + timedelta(hours=1)).isoformat(timespec="seconds"))
    assert "dated in the future" in refusal(repo, index, "sample-one")


def test_a_version_below_the_newest_published_is_refused_for_any_package(built, index):
    (index.packages / "sample_one-1.20240715.90000.tar.gz").write_bytes(b"older, though later as text")
    (index.packages / "sample_two-1.20240716.0.tar.gz").write_bytes(b"newer")
    output = refusal(built, index, "--prebuilt")
    assert f"sample-two {FIRST_VERSION} is below the newest published, 1.20240716.0. Make a new commit" in output
    assert output.count("below the newest") == 1


def test_a_version_below_the_newest_tag_is_refused(built, index):
    built.git("tag", f"sample-two-v{SECOND_VERSION}")
    assert f"below the newest published, sample-two-v{SECOND_VERSION}" in refusal(built, index, "--prebuilt")


def test_a_published_major_version_needs_a_higher_leading_number_and_a_pre_release_does_not(built, index):
    (index.packages / "sample_one-2.0.tar.gz").write_bytes(b"from before the move to this scheme")
    (index.packages / "sample_two-2.1b1.tar.gz").write_bytes(b"installers pass over it")
    output = refusal(built, index, "--prebuilt")
    assert "2.0. No commit made now can pass it. Set leading-number = 3" in output
    assert "Make a new commit" not in output and "2.1b1" not in output


@pytest.mark.parametrize("name", [FILES[3], f"sample_two-{FIRST_VERSION}-py2-none-any.whl"])
@pytest.mark.parametrize("hash_algo", ["sha256", None])
def test_a_file_published_with_other_contents_is_refused(built, start_index, name, hash_algo):
    index = start_index(hash_algo=hash_algo)
    (index.packages / name).write_bytes(b"other")
    assert f"{name} is already published with other contents" in refusal(built, index, "--prebuilt")


def test_a_version_taken_by_a_commit_of_the_same_second_is_refused(repo, index):
    repo.git("tag", TAGS[0])
    repo.commit(FIRST_DATE)
    assert "made in the same second as HEAD" in refusal(repo, index, "sample-one")


def test_a_fault_in_the_last_package_keeps_the_first_from_being_uploaded(repo, index):
    repo.write("packages/sample-two/src/sample_two/_core.py", "import no_such_module")
    repo.commit(SECOND_DATE)
    assert "sample-two does not import from a clean install" in refusal(repo, index)


def test_prebuilt_files_must_be_untouched_and_of_this_commit(built, index):
    manifest = json.loads(built.dist["manifest.json"])
    (built.path / "dist" / FILES[3]).write_bytes(b"other")
    assert f"{FILES[3]} is missing or has changed" in refusal(built, index, "--prebuilt")
    built.commit(SECOND_DATE)
    assert f"was built from commit {manifest['commit']}" in refusal(built, index, "--prebuilt")
    built.write("dist/manifest.json", json.dumps(manifest | {"format_version": 3}))
    assert "has format 3" in refusal(built, index, "--prebuilt")
    built.write("dist/manifest.json", "[")
    assert "cannot be read" in refusal(built, index, "--prebuilt")
    built.write("dist/manifest.json", "[" * 100_000)
    assert "levels deep" in refusal(built, index, "--prebuilt")
    built.write("dist/manifest.json", " " * 5 * 2**20)
    assert "larger than 4 MiB, which is the limit" in refusal(built, index, "--prebuilt")


def test_a_manifest_of_format_1_is_published_and_tagged(built, index):
    keys = ("name", "version", "long_version", "files", "notes")
    packages = [{key: each[key] for key in keys} for each in built.manifest["packages"]]
    built.write("dist/manifest.json", json.dumps({"format_version": 1, "commit": built.head, "packages": packages}))
    upload(built, index, "--prebuilt")
    assert_published(built, index)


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
