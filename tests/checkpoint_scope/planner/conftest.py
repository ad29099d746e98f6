import pytest


@pytest.fixture(autouse=True, scope="module")
def _few_objects_to_search(few_objects):
    """Each call of `fit` looks through all objects of the process, which is quick if most of them are hidden."""
