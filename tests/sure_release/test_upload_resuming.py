"""An upload publishes each file once and then tags it, also when it is interrupted and run again."""

import json
import shlex
import subprocess
import sys
import threading

import pytest

from tests.sure_release.repos import CORE, FIRST_VERSION, LOGIN, SECOND_DATE, SECOND_VERSION, environment
from tests.sure_release.uploads import FILES, TAGS, assert_published


def test_two_releases_in_a_row(repo, index):
    repo.upload(index)
    assert_published(repo, index)
    assert repo.git("tag", "--list", TAGS[0], "--format=%(contents:body)") == "- The first greeting."

    changelog = (repo.path / "CHANGELOG.md").read_text()
    repo.write(
        "CHANGELOG.md", changelog.replace("## ", "## 2024-08-01\n\n### sample-two\n\n- #1 is `$(text)`.\n\n## ", 1)
    )
    repo.write("packages/sample-two/src/sample_two/_core.py", CORE + "# changed\n")
    repo.commit(SECOND_DATE)
    repo.upload(index)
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
    repo.upload(index)
    assert index.attempts == FILES[3:]
    assert_published(repo, index)


@pytest.mark.parametrize("pages", [{}, {"hash_algo": "md5"}, {"hash_algo": None}, {"json_pages": True}], ids=str)
def test_a_server_error_resumes_however_the_index_lists_its_files(built, start_index, pages):
    index = start_index(**pages)
    index.on_upload = lambda name, store: "500 Broken" if name == FILES[1] else None
    done = built.upload(index, "--prebuilt", check=False)
    assert done.returncode == 1 and "HTTP 500" in done.stdout and "Run the same command again" in done.stdout
    assert (list(index.files), built.tags) == (FILES[:1], [])

    index.on_upload, index.attempts = lambda *_: None, []
    built.upload(index, "--prebuilt")
    built.upload(index, "--prebuilt")
    assert index.attempts == FILES[1:]
    assert_published(built, index)


@pytest.mark.parametrize(
    ("status", "may_pass_later"),
    [("400 Invalid classifier", False), ("413 Too Large", False), ("429 Too Many Requests", True)],
)
def test_only_an_error_that_may_pass_is_answered_with_retry(built, index, status, may_pass_later):
    index.on_upload = lambda name, store: status
    done = built.upload(index, "--prebuilt", check=False)
    assert done.returncode == 1 and status in done.stdout
    assert ("Run the same command again" in done.stdout) == may_pass_later
    assert ("will refuse this upload every time" in done.stdout) != may_pass_later


def test_a_file_that_the_index_has_but_does_not_list_yet_is_waited_for(built, index):
    def list_it_later(name, store):
        threading.Timer(0.5, (index.packages / name).write_bytes, [built.dist[name]]).start()
        return "400 File already exists"

    index.on_upload = lambda name, store: list_it_later(name, store) if name == FILES[1] else None
    built.upload(index, "--prebuilt")
    assert_published(built, index)


def test_a_file_stored_in_spite_of_an_error_counts(built, index):
    def store_then_fail(name, store):
        store()
        return "502 Bad Gateway"

    index.on_upload = store_then_fail
    built.upload(index, "--prebuilt")
    assert_published(built, index)


def test_an_index_that_serves_other_bytes_gets_no_tag(built, index):
    def corrupt(name, store):
        (index.packages / name).write_bytes(b"truncated")
        return "200 OK"

    index.on_upload = corrupt
    done = built.upload(index, "--prebuilt", check=False)
    assert done.returncode == 1 and f"The index serves {FILES[0]} with sha256" in done.stdout
    assert f"Yank the whole release sample-one {FIRST_VERSION}" in done.stdout
    assert (index.attempts, built.tags) == (FILES[:2], [])


def test_an_index_that_loses_files_gets_no_tag(built, index):
    index.on_upload = lambda name, store: "200 OK"
    done = built.upload(index, "--prebuilt", "--confirm-timeout=0.1", check=False)
    assert done.returncode == 1 and f"does not list {FILES[0]}" in done.stdout
    assert built.tags == []


def test_a_release_to_a_test_index_does_not_block_the_real_one(built, start_index):
    first, second = start_index(), start_index()
    built.upload(first, "--prebuilt")
    built.upload(second)
    assert_published(built, second)


def test_a_fallback_to_another_index_is_not_followed(built, start_index):
    public = start_index()
    private = start_index(disable_fallback=False, fallback_url=f"{public.url}simple/")
    built.upload(private, "--prebuilt")
    assert_published(built, private)
    assert public.requests == []


def test_tags_are_pushed_only_for_what_the_index_serves(built, index, tmp_path):
    origin = built.clone(tmp_path / "origin", "--bare")
    built.git("remote", "add", "origin", origin.path)
    publisher, retry = built.copy(tmp_path / "publisher"), built.copy(tmp_path / "retry")
    push = ["--prebuilt", "--push-tags", "--confirm-timeout=0", "--repository-url", index.url]
    assert built.release(*push, check=False, **LOGIN).returncode == 1
    assert (index.attempts, origin.tags) == ([], [])

    publisher.upload(index, "--prebuilt")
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
    done = built.upload(index, "--prebuilt", "--push-tags", check=False)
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
    built.upload(index, "--push-tags")
    assert (unpushed[0].tags, index.attempts) == (TAGS, [])


def test_a_dry_run_shows_what_a_named_index_lacks(built, index):
    (index.packages / FILES[0]).write_bytes(built.dist[FILES[0]])
    output = built.release("--prebuilt", "--repository-url", index.url, **LOGIN).stdout
    assert f"present {FILES[0]}" in output and f"upload  {FILES[1]}" in output
    assert "warning: Reading" in built.release("--prebuilt", "--repository-url", index.url).stdout
    assert (index.attempts, built.tags) == ([], [])


def test_skipping_a_package_that_this_index_lacks_is_pointed_out(built, index):
    for tag in TAGS:
        built.git("tag", tag)
    (index.packages / FILES[0]).write_bytes(built.dist[FILES[0]])
    built.commit(SECOND_DATE)
    output = built.upload(index).stdout
    assert f"does not have {TAGS[1]}" in output and f"does not have {TAGS[0]}" not in output
    assert index.attempts == []


def test_a_manifest_of_format_1_is_published_and_tagged(built, index):
    keys = ("name", "version", "long_version", "files", "notes")
    packages = [{key: each[key] for key in keys} for each in built.manifest["packages"]]
    built.write("dist/manifest.json", json.dumps({"format_version": 1, "commit": built.head, "packages": packages}))
    built.upload(index, "--prebuilt")
    assert_published(built, index)
