import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _few_objects_to_search():
    """Each call of `fit` looks through all objects of the process. Freezing those of the imports makes that quick."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
