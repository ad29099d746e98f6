"""Which changes to a project count as a change of the source that a run tested."""

import pytest

from torch_test_utils._core.sources import snapshot, stamps

PYPROJECT = b"[project]\nname = 'a'\n"


@pytest.mark.parametrize(
    ("name", "content", "counts"),
    [
        ("a/model.py", b"x = 2\n", True),
        ("a/new.py", b"", True),
        ("tests/expected/summary.out", b"other", True),
        ("pyproject.toml", PYPROJECT + b"dependencies = ['numpy']", True),
        ("a/model.py", b"x = 1\r\n", False),
        ("pyproject.toml", PYPROJECT + b"[tool.torch-compat]\ntorch = '2.4'", False),
        ("upstream-issues.toml", b"format = 1", False),
        ("README.md", b"", True),
        ("nohup.out", b"", False),
        ("other/torch-2.4-py3.11.log", b"", False),
        ("run.json", b'{\n "kind": "torch-test-utils results"', False),
        ("env/pyvenv.cfg", b"", False),
    ],
)
def test_what_counts(tmp_path, name, content, counts):
    def after_writing(files):
        for path, data in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_bytes(data)
        return snapshot(tmp_path, stamps(tmp_path), stamps(tmp_path), tmp_path / "upstream-issues.toml")

    before = after_writing({"a/model.py": b"x = 1\n", "tests/expected/summary.out": b"", "pyproject.toml": PYPROJECT})
    assert (after_writing({name: content}) != before) == counts
