import pytest


@pytest.fixture(autouse=True, scope="module")
def _few_objects_to_search(few_objects):
    """Speed up `fit`, which scans every object that the garbage collector tracks, by freezing the existing objects."""
