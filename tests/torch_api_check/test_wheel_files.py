"""`torch-api wheel` refuses, in one line, a file that is damaged, oversized or for another platform."""

import io
import json
import random
import struct
import zipfile

import pytest

from tests.torch_api_check.wheel_helpers import NEW_ABI, compile_library, needs_gcc, write_wheel
from torch_api_check._wheel.contents import read_contents
from torch_api_check._wheel.elf import UnreadableError, read_library
from torch_api_check._wheel.exports import Exports

pytestmark = needs_gcc


@pytest.fixture(scope="module")
def elf(tmp_path_factory):
    """The bytes of a small library, in which `malloc` has a version."""
    path = tmp_path_factory.mktemp("elf") / "_C.so"
    return compile_library(path, [NEW_ABI, "malloc"], flags=["-lc", "-Wl,-z,noseparate-code,-z,norelro"]).read_bytes()


@pytest.fixture
def refusal(cli, monkeypatch):
    monkeypatch.setattr("torch_api_check._wheel.command.Exports", lambda: Exports(None))

    def refusal(path):
        run = cli("wheel", path)
        assert (run.status, run.out, run.err.count("\n")) == (2, "", 1) and path.name in run.err
        return run.err

    return refusal


def patched(content, offset, replacement):
    return content[:offset] + replacement + content[offset + len(replacement) :]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda elf: b"", "shared library"),
        (lambda elf: b"version https://git-lfs.github.com/spec/v1\n", "shared library"),
        (lambda elf: elf[:30], "damaged"),
        (lambda elf: elf[: len(elf) // 2], "damaged"),
        (lambda elf: elf[:-20], "damaged"),
        (lambda elf: patched(elf, 18, b"\xb7"), "another platform (AArch64"),
        (lambda elf: patched(elf, 7, b"\x09"), "FREEBSD"),
        (lambda elf: patched(elf, 16, b"\x01"), "not a shared library"),
        (lambda elf: b"MZ" + elf, "another platform (Windows)"),
        (lambda elf: b"\xcf\xfa\xed\xfe" + elf, "another platform (macOS)"),
    ],
)
def test_a_bad_library_is_refused_alone_and_in_a_wheel(refusal, elf, tmp_path, change, message):
    (path := tmp_path / "_C.so").write_bytes(change(elf))
    assert message in refusal(path)
    in_wheel = refusal(write_wheel(tmp_path, [path]))
    assert message in in_wheel and "demo/_C.so" in in_wheel


@pytest.mark.parametrize(
    "platform", ["win_amd64", "macosx_11_0_arm64", "manylinux2014_aarch64", "musllinux_1_2_x86_64"]
)
def test_another_platforms_wheel_is_refused_under_any_name(refusal, tmp_path, platform):
    wheel = write_wheel(tmp_path, tag=f"cp311-cp311-{platform}")
    assert platform in refusal(wheel)
    assert platform in refusal(wheel.rename(tmp_path / "renamed.zip"))


def test_a_wheel_that_only_claims_to_be_pure_is_refused(refusal, tmp_path):
    assert "_C.pyd" in refusal(write_wheel(tmp_path, {"demo/_C.pyd": b"MZ"}, tag="py3-none-any"))


def test_a_library_is_found_under_any_name_and_gpu_code_is_passed_over(elf, tmp_path):
    wheel = write_wheel(tmp_path, {"demo/plugin.bin": elf, "demo/kernel.cubin": patched(elf, 18, b"\xbe")})
    assert [each.path for each in read_contents(wheel).libraries] == ["demo/plugin.bin"]


def test_a_damaged_wheel_is_refused(refusal, elf, tmp_path):
    wheel = write_wheel(tmp_path, {"demo/data": random.Random(0).randbytes(20_000), "demo/_C.so": elf})
    whole = wheel.read_bytes()
    for content in (whole[:-30], patched(whole, 15_000, b"flipped")):
        wheel.write_bytes(content)
        assert "damaged" in refusal(wheel)
    zipfile.ZipFile(wheel, "w").close()
    assert "METADATA" in refusal(wheel)
    assert "invalid Requires-Dist" in refusal(write_wheel(tmp_path, requires=["torch >>> 2"]))
    assert "No such file" in refusal(tmp_path / "missing.whl")
    assert "is not a file" in refusal(tmp_path)


def test_an_oversized_file_is_refused_before_it_is_unpacked(refusal, elf, tmp_path):
    wheel = write_wheel(tmp_path, {"demo/_C.so": elf})
    whole = wheel.read_bytes()
    wheel.write_bytes(patched(whole, whole.rindex(b"PK\x01\x02") + 24, struct.pack("<I", 2**30)))
    assert "unpacks to 1,024 MB" in refusal(wheel)
    with wheel.open("wb") as sparse:
        sparse.truncate(16 * 2**30 + 1)
    assert "limit of 16 GB" in refusal(wheel)
    assert "limit of 8 MB" in refusal(write_wheel(tmp_path, requires=["x" * 2**23]))
    with zipfile.ZipFile(write_wheel(tmp_path), "a", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("demo/_C.so", elf)
    assert "deflate" in refusal(wheel)


def test_the_other_files_are_still_checked(cli, elf, tmp_path):
    good, bad = write_wheel(tmp_path, {"demo/_C.so": elf}), tmp_path / "missing.whl"
    run = cli("wheel", "--format", "json", bad, good)
    document = json.loads(run.out)
    assert (run.status, run.err.count("\n")) == (2, 1)
    assert [[each["path"] for each in document[key]] for key in ("wheels", "failures")] == [[str(good)], [str(bad)]]


def test_random_damage_is_read_or_refused_but_never_a_crash(elf, tmp_path):
    assert read_library("_C.so", io.BytesIO(elf)).undefined == {NEW_ABI: None, "malloc": "libc.so.6"}
    generator, path, refused = random.Random(0), tmp_path / "damaged", 0
    for whole in (elf, write_wheel(tmp_path, {"demo/_C.so": elf}).read_bytes()):
        for _ in range(200):
            content = bytearray(whole)
            for offset in generator.sample(range(len(whole)), 4):
                content[offset] = generator.choice([0, 1, 0x7F, 0xFF])
            path.write_bytes(content)
            try:
                read_contents(path)
            except UnreadableError:
                refused += 1
    assert 100 < refused < 400
