"""The files and tags that publishing the fixture `repo` must produce."""

from tests.sure_release.repos import FIRST_VERSION

FILES = [f"sample_{n}-{FIRST_VERSION}{end}" for n in ("one", "two") for end in ("-py3-none-any.whl", ".tar.gz")]
TAGS = [f"sample-one-v{FIRST_VERSION}", f"sample-two-v{FIRST_VERSION}"]


def assert_published(repo, index):
    assert index.files == {name: repo.dist[name] for name in FILES}
    assert repo.tags == TAGS
