"""Recording torch's symbols, from an index in a folder."""

import zipfile

import pytest

from tests.torch_api_check.wheel_helpers import NEW_ABI, OLD_ABI, compile_library, needs_gcc
from tools.api_symbols import add_symbols
from torch_api_check import CheckError
from torch_api_check._wheel.exports import Exports

pytestmark = needs_gcc


@pytest.fixture
def record(tmp_path, monkeypatch):
    (index := tmp_path / "index").mkdir()
    for name in ("UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    variables = {"UV_DEFAULT_INDEX": index.as_uri(), "UV_FIND_LINKS": index, "UV_NO_CONFIG": 1, "UV_NO_CACHE": 1}
    for name, value in (variables | {"UV_TORCH_BACKEND": "cpu", "UV_OFFLINE": 1}).items():
        monkeypatch.setenv(name, str(value))

    def record(version, symbols, libraries=("libc10.so", "libtorch_cuda.so")):
        with zipfile.ZipFile(index / f"torch-{version}-py3-none-manylinux_2_28_x86_64.whl", "w") as wheel:
            info = f"torch-{version}.dist-info"
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
            wheel.writestr(f"{info}/RECORD", "")
            wheel.writestr("torch/version.py", f"__version__ = '{version}+cu121'\n")
            for name in libraries:
                defines = symbols if name == "libc10.so" else ()
                wheel.write(compile_library(tmp_path / name, links=["libm.so.6"], defines=defines), f"torch/lib/{name}")
        add_symbols(version.rpartition(".")[0], tmp_path / "exports.xz")
        return Exports(tmp_path / "exports.xz")

    return record


def test_a_minor_is_added_in_order_and_a_later_patch_replaces_it(record):
    record("2.10.0", [NEW_ABI, "always", "_ZNSt6localeC1Ev"])
    record("2.4.0", ["always", "dropped"])
    exports = record("2.4.1", [OLD_ABI, "always"])
    assert [(each.version, each.cxx11_abi) for each in exports.builds] == [("2.4.1", False), ("2.10.0", True)]
    assert exports.builds[0].libraries["libc10.so"] == ["libm.so.6"]
    having = {
        symbol: [each.minor for each in exports.builds if exports.exporters(symbol, each) == {"libc10.so"}]
        for symbol in (OLD_ABI, NEW_ABI, "always")
    }
    assert having == {OLD_ABI: ["2.4"], NEW_ABI: ["2.10"], "always": ["2.4", "2.10"]}
    assert not exports.knows("dropped") and not exports.knows("_ZNSt6localeC1Ev")


def test_a_cpu_build_is_refused(record):
    with pytest.raises(CheckError, match="without CUDA"):
        record("2.4.1", [], ["libc10.so"])
