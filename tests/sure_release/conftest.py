import pytest

from tests.sure_release.repos import Repo
from tests.sure_release.servers import LoopbackIndex

SETTINGS = '[tool.sure-release]\npackages = ["packages/*"]\nversion = "commit-time"\n'
CHANGELOG = """\
# Changelog

## 2024-07-15

### sample-one

- The first greeting.

### sample-two

- The second greeting.
"""


@pytest.fixture(scope="session")
def _committed(tmp_path_factory):
    repo = Repo.create(tmp_path_factory.mktemp("committed"))
    for name in ("sample-one", "sample-two"):
        repo.add_package(f"packages/{name}", name, version=None)
    repo.commit(files={"pyproject.toml": SETTINGS, "CHANGELOG.md": CHANGELOG})
    return repo


@pytest.fixture(scope="session")
def _built(_committed, tmp_path_factory):
    repo = _committed.copy(tmp_path_factory.mktemp("built") / "repo")
    repo.release()
    return repo


@pytest.fixture
def repo(_committed, tmp_path):
    """A git repository with one commit and two small packages, which are versioned by commit time."""
    return _committed.copy(tmp_path / "repo")


@pytest.fixture
def built(_built, tmp_path):
    """The same repository as the fixture `repo`, after a release without upload has filled dist/."""
    return _built.copy(tmp_path / "built")


@pytest.fixture
def empty(tmp_path):
    return Repo.create(tmp_path / "project")


@pytest.fixture
def demo(empty):
    """A git repository with one commit, the package demo 1.0, and no sure-release settings."""
    empty.add_package()
    empty.commit()
    return empty


@pytest.fixture
def start_index(tmp_path):
    started = []

    def start(**options):
        started.append(LoopbackIndex(tmp_path / f"index-{len(started)}", **options))
        return started[-1]

    yield start
    for each in started:
        each.close()


@pytest.fixture
def index(start_index):
    return start_index()
