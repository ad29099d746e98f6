"""`torch-api wheel`: on which releases a file loads, and what its requirement should be."""

import json
import subprocess
import sys

import pytest

from common.releases import MINORS
from common.versions import dotted
from tests.torch_api_check.wheel_helpers import (
    ALL,
    ALWAYS,
    IN_LIBTORCH_PYTHON,
    NEVER,
    NEW_ABI,
    OLD_ABI,
    STABLE,
    between,
    compile_library,
    needs_gcc,
    write_wheel,
)
from torch_api_check._wheel.exports import SHIPPED, Exports

pytestmark = needs_gcc

OLD, NEW = between("1.13", "2.6"), between("2.7")
NEXT = f"2.{max(MINORS)[1] + 1}"


@pytest.fixture(scope="module")
def exports():
    return Exports()


@pytest.fixture(autouse=True)
def _database_is_read_once(exports, monkeypatch):
    monkeypatch.setattr("torch_api_check._wheel.command.Exports", lambda: exports)


@pytest.fixture
def result(cli):
    def result(*arguments):
        run = cli("wheel", "--format", "json", *arguments)
        document = json.loads(run.out)
        assert document["format"] == 1
        (wheel,) = document["wheels"]
        return wheel | {"status": run.status}

    return result


@pytest.fixture
def library(tmp_path):
    return lambda *uses, name="_C.so", **options: compile_library(tmp_path / name, uses, **options)


def test_the_database_has_the_last_patch_of_each_minor_and_is_small(exports):
    assert [each.version for each in exports.builds] == [dotted((*m, row.last_patch)) for m, row in MINORS.items()]
    assert [each.minor for each in exports.builds if each.cxx11_abi] == NEW
    assert SHIPPED.stat().st_size < 4 * 2**20


@pytest.mark.parametrize(
    ("uses", "options", "expected"),
    [
        ([ALWAYS], {}, ALL),
        ([OLD_ABI], {}, OLD),
        ([NEW_ABI], {}, NEW),
        ([OLD_ABI, NEW_ABI], {}, []),
        ([NEVER], {}, []),
        (["_ZTVN3c106NoSuchE"], {"links": ["libc10.so", "libother.so"]}, []),
        (["torch_no_such_shim"], {}, []),
        ([ALWAYS], {"weak": [NEVER, NEW_ABI]}, ALL),
        (["PyLong_FromLong", "malloc", "_Znwm", "_ZNSt6localeC1Ev", "__cxa_throw", "_ZTIi"], {}, ALL),
        (["ncclAllReduce", "cufftCreate"], {"links": ["libtorch_cuda.so"]}, ALL),  # 1.13 exports these itself
        (["_Z9forgottenv"], {}, []),
        (["_Z9elsewherev"], {"links": ["libc10.so", "libother.so"]}, ALL),
        ([NEW_ABI], {"links": ["libtorch.so"]}, NEW),
        ([IN_LIBTORCH_PYTHON], {}, []),
        ([IN_LIBTORCH_PYTHON], {"links": ["libtorch_python.so"]}, ALL),
        ([], {"links": ["libtorch_cuda_cu.so"]}, ["1.13"]),
        ([], {"links": ["libc10_hip.so"]}, []),
        ([], {"links": ["libcudart.so.12"]}, between("2.1", "2.10")),
        ([], {"links": ["libtorchaudio.so", "libcuda.so.1", "libgomp.so.1", "libgfortran.so.5"]}, ALL),
        ([NEW_ABI], {"flags": ["-s", "-Wl,--hash-style=sysv"]}, NEW),
    ],
)
def test_a_bare_library_loads_where_its_symbols_and_libraries_are(result, library, uses, options, expected):
    found = result(library(*uses, **options))
    assert (found["loads_on"], found["status"]) == (expected, 0 if expected else 1)
    assert list(found["fails_on"]) == [minor for minor in ALL if minor not in expected]


def test_a_symbol_with_another_librarys_version_is_not_torchs(result, library, tmp_path):
    (tmp_path / "versions").write_text("V1 { global: *; };")
    flags = [f"-Wl,--version-script={tmp_path / 'versions'}"]
    for name, expected in [("libother.so.1", ALL), ("libc10.so", NEW)]:
        versioned = library(name=name, defines=[NEW_ABI], links=(), flags=flags)
        assert result(library(NEW_ABI, links=[versioned]))["loads_on"] == expected


def test_libraries_supply_each_other_and_the_weakest_decides(result, library, tmp_path):
    core = library(NEW_ABI, name="libcore-0123abcd.so.1", defines=[NEVER, "_Z4corev"])
    module = library(NEVER, "_Z4corev", ALWAYS, links=[core])
    files = {"demo/_C.so": module.read_bytes(), f"demo.libs/{core.name}": core.read_bytes()}
    found = result(write_wheel(tmp_path, files))
    assert found["loads_on"] == NEW
    assert found["fails_on"]["2.4"]["symbols"] == [
        {"name": "c10::Device::str[abi:cxx11]() const", "mangled": NEW_ABI, "needed_by": f"demo.libs/{core.name}"}
    ]
    assert result(write_wheel(tmp_path, files), "--exclude", "demo/*", "--exclude", "*.libs/*")["loads_on"] == ALL


def test_a_copy_of_torchs_symbol_counts_only_in_a_library_that_is_linked(result, library, tmp_path):
    copy = library(name="libcopy.so", defines=[NEW_ABI, "_Z6globalv"])
    assert result(write_wheel(tmp_path, [library(NEW_ABI, "_Z6globalv"), copy]))["loads_on"] == NEW
    assert result(write_wheel(tmp_path, [library(NEW_ABI, links=[copy]), copy]))["loads_on"] == ALL


def test_torchs_library_hides_a_vendored_one_of_the_same_name(result, library, tmp_path):
    for name, expected in [("libc10.so", NEW), ("libc10-0123abcd.so", ALL)]:
        copy = library(name=name, defines=[NEW_ABI], links=())
        assert result(write_wheel(tmp_path, [library(NEW_ABI, links=[copy]), copy]))["loads_on"] == expected


def test_a_wheel_that_brings_cuda_does_not_need_torchs(result, library, tmp_path):
    cudart = library(name="libcudart.so.12", links=())
    module = library(links=[cudart])
    assert result(write_wheel(tmp_path, [module, cudart]))["loads_on"] == ALL
    assert result(write_wheel(tmp_path, [module], ["nvidia-cuda-runtime-cu12"]))["loads_on"] == ALL
    assert "2.16" not in result(write_wheel(tmp_path, [module], ["nvidia-ml-py"]))["loads_on"]


def test_what_cannot_be_checked_is_named(result, library):
    assert "libavcodec.so.61" in result(library(ALWAYS, links=["libc10.so", "libavcodec.so.61"]))["notes"][0]
    assert "from_nowhere" in result(library(ALWAYS, "from_nowhere"))["notes"][0]
    unlinked = result(library(NEW_ABI, links=()))
    assert unlinked["loads_on"] == NEW and "RTLD_GLOBAL" in unlinked["notes"][0]


@pytest.mark.parametrize(
    ("requires", "suggestion"),
    [
        (["torch>=2.4,<2.7"], None),
        (["Torch (==2.4.1+cu121)"], None),
        (["torch<=2.6", "torchvision>=0.9", "numpy>=1.2.*"], None),
        (["torch", "torchvision==0.19.1"], None),
        (["torch==2.4.*; 'a' == extra"], None),
        (["torch>=2.4", "torch<2.7"], None),
        (["torch>=2.4"], "torch>=2.4,<2.7"),
        (["torch>2.4,!=2.5.*"], "torch>=2.4.1,<2.7,!=2.5.*"),
        (["torch~=2.5"], "torch>=2.5,<2.7"),
        (["torch==2.8.0"], "torch>=1.13,<2.7"),
        ([], "torch>=1.13,<2.7"),
        (["torch==2.4.*; sys_platform == 'linux'", "torch>=2.8; sys_platform == 'darwin'"], None),
        (["torch==2.4.*; python_version < '3.12'", "torch>=2.8; python_version >= '3.12'"], None),
        (["torch==2.4.*; platform_machine == 'aarch64'"], "torch>=1.13,<2.7"),
        (["torch==2.4.*; extra == 'torch'"], None),
        (["torch>=2.6", "torch==2.6.0; extra == 'test'"], "torch>=2.6,<2.7"),
    ],
)
def test_a_requirement_that_allows_too_much_gets_one_that_passes(result, library, tmp_path, requires, suggestion):
    files = [library(OLD_ABI)]
    found = result(write_wheel(tmp_path, files, requires))
    assert (found["status"], found["suggested_requirement"]) == (1 if suggestion else 0, suggestion)
    if suggestion:
        assert result(write_wheel(tmp_path, files, [suggestion]))["status"] == 0


def test_a_release_without_a_build_for_the_wheels_python_is_not_allowed(result, library, tmp_path):
    files = [library(NEW_ABI)]
    assert result(write_wheel(tmp_path, files, tag="cp313-cp313-linux_x86_64"))["wrongly_allowed"] == ["2.5", "2.6"]
    assert result(write_wheel(tmp_path, files, tag="cp314-cp314-linux_x86_64"))["status"] == 0
    assert result(write_wheel(tmp_path, files, tag="cp39-abi3-linux_x86_64"))["wrongly_allowed"] == OLD


def test_a_range_on_the_command_line_replaces_the_requirement(result, library, cli):
    assert result(library(NEW_ABI), "--torch", ">=2.6")["wrongly_allowed"] == ["2.6"]
    assert result(library(NEW_ABI), "--torch", "2.8")["status"] == 0
    for bad in ("newest", "<1"):
        run = cli("wheel", library(), "--torch", bad)
        assert (run.status, run.out, run.err.count("\n")) == (2, "", 1)


def test_a_wheel_for_unknown_releases_does_not_pass(cli, library, tmp_path):
    run = cli("wheel", write_wheel(tmp_path, [library(ALWAYS)], ["torch>=9"]))
    assert run.status == 2 and "allows no known release" in run.err


def test_only_the_stable_abi_gets_a_requirement_without_an_upper_bound(result, library, tmp_path):
    stable = result(write_wheel(tmp_path, [library(STABLE, "PyLong_FromLong")]))
    assert (stable["stable_abi"], stable["suggested_requirement"]) == (True, "torch>=2.7")
    assert "stable ABI" in stable["notes"][0]
    mixed = result(write_wheel(tmp_path, [library(STABLE, ALWAYS)]))
    assert (mixed["stable_abi"], mixed["suggested_requirement"], mixed["notes"]) == (False, f"torch>=2.7,<{NEXT}", [])


def test_a_pure_wheel_passes(result, tmp_path):
    found = result(write_wheel(tmp_path, {"demo/__init__.py": b""}, tag="py3-none-any"))
    assert (found["status"], found["loads_on"], found["stable_abi"]) == (0, ALL, False)
    assert found["notes"] == ["It has no compiled code."]


def test_the_text_names_the_symbols_the_libraries_and_the_remedy(cli, library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wheel = write_wheel(tmp_path, [library(NEW_ABI, links=["libc10.so", "libcudart.so.12"])], ["torch>=2.6"])
    run = cli("wheel", wheel.name)
    lines = run.out.splitlines()
    assert (run.status, run.err, lines[0]) == (1, "", f"{wheel.name}: loads on torch 2.7 to 2.10")
    assert lines[lines.index("  fails on 2.1 to 2.6:") + 1 : -3] == [
        "    no symbol c10::Device::str[abi:cxx11]() const",
        "    torch has the old C++ ABI here (_GLIBCXX_USE_CXX11_ABI=0), unlike this file",
        f"  fails on 2.11 to {ALL[-1]}:",
        "    no library libcudart.so.12 (torch brings libcudart.so.13)",
        f"  error: `torch>=2.6` allows torch 2.6, 2.11 to {ALL[-1]}, which cannot load it.",
        "  Require this instead: torch>=2.7,<2.11",
    ]
    assert "PyPI's builds" in lines[-2] and "necessary, not sufficient" in lines[-1]


def test_other_commands_do_not_import_the_elf_reader(library, tmp_path):
    (tmp_path / "a.py").write_text("import torch\n")
    code = "import sys; from torch_api_check._cli import main; main(sys.argv[1:]); print('elftools' in sys.modules)"
    for arguments, expected in [(["check", "--torch", "2.4", "a.py"], "False"), (["wheel", library()], "True")]:
        output = subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=tmp_path, text=True)
        assert output.split()[-1] == expected
