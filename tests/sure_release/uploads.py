"""What the tests of uploads share: the expected files and tags, and an upload that is checked for leaked passwords."""

import base64

from tests.sure_release.repos import FIRST_VERSION, LOGIN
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
