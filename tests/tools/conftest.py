import pytest

from tests.tools.repos import Repo


@pytest.fixture(scope="session")
def _committed(tmp_path_factory):
    repo = Repo.with_tools(tmp_path_factory.mktemp("committed"))
    repo.add_package("sample-one")
    repo.commit(files={"CHANGELOG.md": "## 2024-07-15\n\n### sample-one\n\n- The first greeting.\n"})
    return repo


@pytest.fixture
def repo(_committed, tmp_path):
    """A git repository with one commit, which holds our tools/, our settings and one small package."""
    return _committed.copy(tmp_path / "repo")
