from pathlib import Path

import pytest

RELEASES = sorted(registry.parent for registry in Path(__file__).parent.glob("*/upstream-issues.toml"))
assert RELEASES, "with no stored files, these tests would all be skipped"


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request):
    """The folder of files that one release wrote."""
    return request.param


def pytest_generate_tests(metafunc):
    """`stored_with_plans` is the folder of each release that had plans and torch-api, which is all but the first."""
    if "stored_with_plans" in metafunc.fixturenames:
        folders = [folder for folder in RELEASES if folder.name != "81a428b"]
        metafunc.parametrize("stored_with_plans", folders, ids=lambda folder: folder.name)
