"""Faults in the repository, the built files or the index that stop an upload before it sends or tags anything."""

import json
from datetime import datetime, timedelta, timezone

import pytest

from tests.sure_release.repos import CORE, FIRST_DATE, FIRST_VERSION, SECOND_DATE, SECOND_VERSION
from tests.sure_release.uploads import FILES, TAGS


def test_a_yanked_release_is_neither_outranking_nor_resumed(built, start_index):
    index = start_index(json_pages=True)
    newer = "sample_two-1.20990101.0.tar.gz"
    (index.packages / newer).write_bytes(b"dated in the future by mistake")
    (index.packages / FILES[0]).write_bytes(built.dist[FILES[0]])
    index.yanked = {newer, FILES[0]}
    output = built.refusal(index, "--prebuilt")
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
    built.upload(index, "--prebuilt")
    assert 0 < sum(sent) < 50 * 2**20


def test_a_huge_or_deep_project_page_gets_one_line(built, index):
    index.pages["/simple/sample-one/"] = endless_page([])
    assert "larger than the limit of 128 MiB" in built.refusal(index, "--prebuilt")

    def deep(environ, start_response):
        start_response("200 OK", [("Content-Type", "application/vnd.pypi.simple.v1+json")])
        return [b"[" * 100_000]

    index.pages["/simple/sample-one/"] = deep
    assert "is not a project page" in built.refusal(index, "--prebuilt")


def test_tags_that_could_not_be_pushed_stop_the_upload(built, index, tmp_path):
    assert "--push-tags cannot read origin" in built.refusal(index, "--prebuilt", "--push-tags")
    origin = built.clone(tmp_path / "origin")
    origin.commit(FIRST_DATE)
    origin.git("tag", "--annotate", "--message=Theirs", TAGS[1])
    built.git("remote", "add", "origin", origin.path)
    assert f"origin has {TAGS[1]} on another commit" in built.refusal(index, "--prebuilt", "--push-tags")


def test_a_server_that_is_down(built, index):
    index.close()
    assert "Check the address and that the server is up" in built.refusal(index, "--prebuilt")


def test_an_index_address_that_lists_nothing_is_not_taken_for_a_new_project(built, index):
    index.url += "elsewhere/entirely/"
    assert "--index-url" in built.refusal(index, "--prebuilt")


def test_a_mistyped_index_url_is_not_taken_for_a_new_project_unless_told(built, index):
    mistyped = ["--prebuilt", "--index-url", f"{index.url}simpel/x", "--confirm-timeout=0"]
    assert "pass --new-project" in built.refusal(index, *mistyped)
    assert "Is that the right --index-url?" in built.upload(index, *mistyped, "--new-project", check=False).stdout


def test_a_clone_without_tags_compares_its_api_with_the_published_wheel(built, index, tmp_path):
    built.upload(index, "--prebuilt")
    built.write("packages/sample-one/src/sample_one/_core.py", CORE.replace("name", "who"))
    built.commit(SECOND_DATE)
    output = built.clone(tmp_path / "shallow", "--depth=1").refusal(index, "sample-one")
    assert f"breaks the public API of {FILES[0]}" in output and "git fetch --tags" in output


def test_a_dirty_tree_is_refused(repo, index):
    repo.write("CHANGELOG.md", "edited")
    repo.write("staged.txt", "")
    repo.git("add", "staged.txt")
    repo.write("new/untracked é.txt", "")
    output = repo.refusal(index)
    assert all(
        text in output for text in ("CHANGELOG.md", "staged.txt", "new/untracked é.txt", "Commit, stash or remove")
    )


def test_a_commit_from_the_future_is_refused(repo, index):
    repo.commit((datetime.now(timezone.utc) + timedelta(hours=1)).isoformat(timespec="seconds"))
    assert "dated in the future" in repo.refusal(index, "sample-one")


def test_a_version_below_the_newest_published_is_refused_for_any_package(built, index):
    (index.packages / "sample_one-1.20240715.90000.tar.gz").write_bytes(b"older, though later as text")
    (index.packages / "sample_two-1.20240716.0.tar.gz").write_bytes(b"newer")
    output = built.refusal(index, "--prebuilt")
    assert f"sample-two {FIRST_VERSION} is below the newest published, 1.20240716.0. Make a new commit" in output
    assert output.count("below the newest") == 1


def test_a_version_below_the_newest_tag_is_refused(built, index):
    built.git("tag", f"sample-two-v{SECOND_VERSION}")
    assert f"below the newest published, sample-two-v{SECOND_VERSION}" in built.refusal(index, "--prebuilt")


def test_a_published_major_version_needs_a_higher_leading_number_and_a_pre_release_does_not(built, index):
    (index.packages / "sample_one-2.0.tar.gz").write_bytes(b"from before the move to this scheme")
    (index.packages / "sample_two-2.1b1.tar.gz").write_bytes(b"installers pass over it")
    output = built.refusal(index, "--prebuilt")
    assert "2.0. No commit made now can pass it. Set leading-number = 3" in output
    assert "Make a new commit" not in output and "2.1b1" not in output


@pytest.mark.parametrize("name", [FILES[3], f"sample_two-{FIRST_VERSION}-py2-none-any.whl"])
@pytest.mark.parametrize("hash_algo", ["sha256", None])
def test_a_file_published_with_other_contents_is_refused(built, start_index, name, hash_algo):
    index = start_index(hash_algo=hash_algo)
    (index.packages / name).write_bytes(b"other")
    assert f"{name} is already published with other contents" in built.refusal(index, "--prebuilt")


def test_a_version_taken_by_a_commit_of_the_same_second_is_refused(repo, index):
    repo.git("tag", TAGS[0])
    repo.commit(FIRST_DATE)
    assert "made in the same second as HEAD" in repo.refusal(index, "sample-one")


def test_a_fault_in_the_last_package_keeps_the_first_from_being_uploaded(repo, index):
    repo.write("packages/sample-two/src/sample_two/_core.py", "import no_such_module")
    repo.commit(SECOND_DATE)
    assert "sample-two does not import from a clean install" in repo.refusal(index)


def test_prebuilt_files_must_be_untouched_and_of_this_commit(built, index):
    manifest = json.loads(built.dist["manifest.json"])
    (built.path / "dist" / FILES[3]).write_bytes(b"other")
    assert f"{FILES[3]} is missing or has changed" in built.refusal(index, "--prebuilt")
    built.commit(SECOND_DATE)
    assert f"was built from commit {manifest['commit']}" in built.refusal(index, "--prebuilt")
    built.write("dist/manifest.json", json.dumps(manifest | {"format_version": 3}))
    assert "has format 3" in built.refusal(index, "--prebuilt")
    built.write("dist/manifest.json", "[")
    assert "cannot be read" in built.refusal(index, "--prebuilt")
    built.write("dist/manifest.json", "[" * 100_000)
    assert "levels deep" in built.refusal(index, "--prebuilt")
    built.write("dist/manifest.json", " " * 5 * 2**20)
    assert "larger than 4 MiB, which is the limit" in built.refusal(index, "--prebuilt")
