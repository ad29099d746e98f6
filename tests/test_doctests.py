"""The examples in docstrings give the output that they show."""

import doctest
import importlib

import pytest

from tools.workspace import ROOT, find_packages

SOURCES = [package.source for package in find_packages()] + [ROOT / "common", ROOT / "tools"]
MODULES = [
    ".".join(file.relative_to(source.parent).with_suffix("").parts).removesuffix(".__init__")
    for source in SOURCES
    for file in sorted(source.rglob("*.py"))
    if b">>> " in file.read_bytes() and file.parent.name != "_common"
]
assert MODULES


@pytest.mark.parametrize("name", MODULES)
def test_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(name), verbose=False)
    assert attempted > 0 and failed == 0
