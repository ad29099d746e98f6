from pathlib import Path

import pytest

RELEASES = sorted(registry.parent for registry in Path(__file__).parent.glob("*/upstream-issues.toml"))
assert RELEASES, "with no stored files, these tests would all be skipped"


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request):
    """The folder of files that one release wrote."""
    return request.param
