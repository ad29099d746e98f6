"""Reading under limits, and atomic writes."""

import os

import pytest

from torch_test_utils._common.files import MAX_DEPTH, parse_json, parse_toml, read_text, write_atomically

NESTINGS = {
    "json lists": (parse_json, lambda n: "[" * n + "]" * n),
    "json objects": (parse_json, lambda n: '{"a":' * n + "1" + "}" * n),
    "toml lists": (parse_toml, lambda n: "a = " + "[" * (n - 1) + "]" * (n - 1)),
    "toml inline tables": (parse_toml, lambda n: "a = " + "{a = " * (n - 1) + "1" + "}" * (n - 1)),
    "toml dotted key": (parse_toml, lambda n: ".".join(["a"] * n) + " = 1"),
    "toml header": (parse_toml, lambda n: "[" + " . ".join(['"a"'] * (n - 1)) + "]"),
}


@pytest.mark.parametrize(("parse", "nested"), NESTINGS.values(), ids=NESTINGS)
def test_nesting_is_accepted_up_to_the_limit(parse, nested):
    assert parse(nested(MAX_DEPTH))
    for depth in (MAX_DEPTH + 1, 200_000):
        with pytest.raises(ValueError, match="more than 64 levels deep"):
            parse(nested(depth))


def test_size_is_accepted_up_to_the_limit(tmp_path):
    (tmp_path / "f").write_bytes(b"x" * 2**20)
    assert len(read_text(tmp_path / "f", 2**20)) == 2**20
    (tmp_path / "f").write_bytes(b"x" * (2**20 + 1))
    with pytest.raises(ValueError, match="larger than 1 MiB"):
        read_text(tmp_path / "f", 2**20)


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links and POSIX permissions")
def test_an_atomic_write_keeps_a_link_and_the_permissions(tmp_path):
    (tmp_path / "real").touch(mode=0o600)
    (tmp_path / "link").symlink_to("real")
    write_atomically(tmp_path / "link", "café\n")
    assert (tmp_path / "real").read_bytes() == "café\n".encode()
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "real"]


def test_a_failed_write_leaves_no_draft(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(OSError):
        write_atomically(tmp_path / "folder", "text")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]
