"""The table of torch's wheels is read from the names of the files on an index."""

import pytest

from tools.wheel_table import table_text


def test_each_minor_gets_the_pythons_of_its_last_patch_by_platform():
    names = [
        "2.9.0-cp39-cp39-manylinux_2_28_x86_64",
        "2.9.1-cp310-cp310-manylinux_2_17_aarch64.manylinux2014_aarch64",
        "2.9.1-cp310-none-macosx_11_0_arm64",
        "2.9.1-cp311-cp311-win_amd64",
        "2.9.1-cp314-cp314t-win_amd64",
        "2.10.0-1-cp312-cp312-manylinux_2_28_x86_64",
        "2.11.0rc1-cp312-cp312-win_amd64",
        "1.12.1-cp310-cp310-win_amd64",
    ]
    module = {}
    exec(table_text([*(f"torch-{name}.whl" for name in names), "torch-2.9.1.tar.gz"]), module)
    assert module["WHEELS"] == {
        (2, 9, 1): {"linux-arm64": (10,), "macos-arm64": (10,), "windows-x86_64": (11,)},
        (2, 10, 0): {"linux-x86_64": (12,)},
    }


def test_an_empty_page_is_refused():
    with pytest.raises(ValueError, match="no wheel of torch"):
        table_text([])
