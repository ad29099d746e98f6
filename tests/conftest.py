import pytest


@pytest.fixture(autouse=True)
def _same_plugins_in_nested_runs(request, monkeypatch):
    """The plugins that pyproject.toml switches off stay off in a pytest that a test starts."""
    if "pytester" in request.fixturenames:
        request.getfixturevalue("pytester")  # first, as it clears the variable
    switched_off = [option for option in request.config.getini("addopts") if option.startswith("-pno:")]
    monkeypatch.setenv("PYTEST_ADDOPTS", " ".join(switched_off))
