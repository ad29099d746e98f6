import pytest

from tests.tools.repos import FIRST_DATE, Repo
from tests.tools.servers import LoopbackIndex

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
    repo.add_package("sample-one")
    repo.add_package("sample-two")
    repo.write("CHANGELOG.md", CHANGELOG)
    repo.commit(FIRST_DATE)
    return repo


@pytest.fixture(scope="session")
def _built(_committed, tmp_path_factory):
    repo = _committed.copy(tmp_path_factory.mktemp("built") / "repo")
    repo.release()
    return repo


@pytest.fixture
def repo(_committed, tmp_path):
    """One commit with two small packages."""
    return _committed.copy(tmp_path / "repo")


@pytest.fixture
def built(_built, tmp_path):
    """The same, after a release without upload."""
    return _built.copy(tmp_path / "built")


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
