"""Platform wheels, built here and elsewhere."""

import shutil
import sys
import zipfile

import pytest

from sure_release import read_manifest
from sure_release._refusals import by_pypi, is_pypi
from tests.sure_release.repos import CORE, INIT, Repo, pyproject

SETUP = 'from setuptools import Extension, setup\nsetup(ext_modules=[Extension("demo._fast", ["src/demo/_fast.c"])])\n'
SOURCE = """\
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_fast"};
PyMODINIT_FUNC PyInit__fast(void) { return PyModule_Create(&module); }
"""
MANYLINUX = "demo-1.0-cp312-cp312-manylinux_2_28_aarch64.whl"


def write_wheel(path, version="1.0", modules=(("__init__", INIT), ("_core", CORE))):
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("demo-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: demo\nVersion: {version}\n")
        wheel.writestr("demo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
        wheel.writestr("demo-1.0.dist-info/RECORD", "")
        for name, text in modules:
            wheel.writestr(f"demo/{name}.py", text)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux")
def test_a_platform_wheel_and_added_ones_are_published_but_pypi_would_refuse_the_plain_one(tmp_path, index):
    repo = Repo.create(tmp_path / "repo")
    repo.add_package(backend="setuptools", more="[tool.sure-release]\nbuild-isolation = false")
    init = f"import demo._fast\n{INIT}"
    repo.commit(files={"setup.py": SETUP, "src/demo/_fast.c": SOURCE, "src/demo/__init__.py": init})
    write_wheel(repo.path / "wheelhouse" / MANYLINUX, modules=[("__init__", init), ("_core", CORE)])
    output = repo.release("--wheels", "wheelhouse").stdout
    assert "its build may not repeat" in output and "dirty" not in output
    assert "warning: PyPI does not take demo-1.0-cp3" in output

    (release,) = read_manifest(repo.path / "dist", repo.head).packages
    (refusal,) = by_pypi(release, repo.path / "dist")
    assert "-linux_" in refusal and "--wheels FOLDER --no-local-wheel" in refusal
    shutil.rmtree(repo.path / "wheelhouse")
    repo.upload(index, "--prebuilt")
    assert sorted(index.files) == sorted(release.files) and len(release.files) == 3 and MANYLINUX in release.files


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://upload.pypi.org/legacy/", True),
        ("https://test.pypi.org/legacy", True),
        ("https://pypi.org.example.invalid/", False),
        ("https://mypypi.org/", False),
    ],
)
def test_which_addresses_are_pypi(url, expected):
    assert is_pypi(url) == expected


def test_what_pypi_would_reject_is_refused_before_the_index_is_asked(demo, index, monkeypatch):
    """The loopback index plays PyPI."""
    monkeypatch.setattr("sure_release._refusals.is_pypi", lambda url: url == index.url)
    write_wheel(demo.path.parent / "wheels" / "demo-1.0-cp312-cp312-linux_x86_64.whl")
    demo.commit(files={"pyproject.toml": pyproject(more='classifiers = ["Private :: Do Not Upload", "Topic :: Tpyo"]')})
    demo.release("--wheels", "../wheels")
    output = demo.refusal(index, "--prebuilt")
    assert "linux_x86_64.whl, since a plain Linux wheel" in output and "`Private ::` classifier" in output
    assert "does not know the classifier 'Topic :: Tpyo'" in output
    assert index.requests == []


def test_the_local_wheel_can_be_left_out(demo, tmp_path):
    from_windows = [("__init__", f"# start delvewheel patch\n{INIT}"), ("_core", CORE.replace("\n", "\r\n"))]
    write_wheel(tmp_path / "wheels" / MANYLINUX, modules=from_windows)
    assert "warning" not in demo.release("--wheels", tmp_path / "wheels", "--no-local-wheel").stdout
    assert sorted(demo.dist) == [MANYLINUX, "demo-1.0.tar.gz", "manifest.json"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (MANYLINUX.replace("1.0", "0.9"), {}, "says demo 0.9, but the release is demo 1.0"),
        (MANYLINUX, {"version": "0.9"}, f"The metadata of {MANYLINUX} says demo 0.9"),
        (MANYLINUX.replace("demo", "other"), {}, "is a wheel of other, which is not in this release"),
        (MANYLINUX, {"modules": [("__init__", INIT)]}, "lacks these committed files:\n  src/demo/_core.py"),
        (MANYLINUX, {"modules": [("__init__", INIT), ("_core", "old = 1")]}, "differ from HEAD's:\n  demo/_core.py\n"),
        (MANYLINUX, None, "is damaged"),
    ],
)
def test_an_added_wheel_must_belong_to_the_release(demo, tmp_path, name, options, message):
    write_wheel(tmp_path / "wheels" / name, **options or {})
    if options is None:
        (tmp_path / "wheels" / name).write_bytes(b"cut short")
    assert message in demo.error("--wheels", tmp_path / "wheels")
    assert demo.dist == {}


RECORD_CHECK = """\
import importlib.util, os, sys
log, label, *wheel = sys.argv[1:]
installed = "added" if importlib.util.find_spec("demo.added") else "local"
print(label, *map(os.path.basename, wheel), installed, file=open(log, "a"))
sys.exit(any("win_amd64" in each for each in wheel))
"""


def test_extra_checks_run_for_each_wheel_that_is_published(demo, tmp_path):
    log, wheels, native = tmp_path / "log", tmp_path / "wheels", "demo-1.0-1-py3-none-any.whl"
    record = f"python record.py {log.as_posix()}"
    settings = f"""\
[tool.sure-release]
extra-checks = [
    "{record} installed",
    "{record} file {{wheel}}",
    {{ run = "{record} linux {{wheel}}", wheels = "*linux*" }},
    {{ run = "{record} macos {{wheel}}", wheels = "*macos*" }},
]
"""
    demo.commit(files={"pyproject.toml": pyproject(more=settings), "record.py": RECORD_CHECK})

    def checked():
        log.write_text("")
        assert "did not run: no wheel of demo" in demo.release("--wheels", wheels, "--no-local-wheel").stdout
        return log.read_text().splitlines()

    write_wheel(wheels / MANYLINUX)
    foreign = [f"file {MANYLINUX} local", f"linux {MANYLINUX} local"]
    assert checked() == [*foreign, "installed local"]
    write_wheel(wheels / native, modules=[("__init__", INIT), ("_core", CORE), ("added", "")])
    assert checked() == ["installed added", f"file {native} added", *foreign]

    (wheels / native).rename(wheels / (bad := "demo-1.0-cp39-cp39-win_amd64.whl"))
    assert f"An extra check of demo failed for {bad}" in demo.error("--wheels", wheels)
    assert bad not in demo.dist


def test_wheels_that_the_user_put_into_dist_are_not_taken_over(demo):
    write_wheel(demo.path / "dist" / MANYLINUX)
    assert "a folder of their own" in demo.error("--wheels", "dist")
    assert list(demo.dist) == [MANYLINUX]
