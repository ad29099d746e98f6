"""The comparison of the public API with the last release."""

import zipfile
from pathlib import PurePosixPath

import pytest
from packaging.version import Version

from sure_release._api import announces_breaks, find_breaks
from sure_release._archives import Wheel
from sure_release._settings import Settings
from tests.sure_release.repos import CORE, INIT, SECOND_DATE, pyproject

OLD = {"demo/__init__.py": INIT, "demo/_core.py": CORE}
PLAIN_INIT = "import os\nfrom os import path\nfrom ._core import greet\n"


@pytest.fixture
def breaks(tmp_path):
    def breaks(old, new, accepted=()):
        with zipfile.ZipFile(tmp_path / "demo.whl", "w") as wheel:
            wheel.writestr("demo-1.dist-info/METADATA", "Name: demo\nVersion: 1\n")
            for name, text in (OLD | new).items():
                if text is not None:
                    wheel.writestr(name, text)
        sources = {PurePosixPath(name): text.encode() for name, text in (OLD | old).items()}
        return {f"{each.name}: {each.what}" for each in find_breaks(sources, Wheel(tmp_path / "demo.whl"), accepted)}

    return breaks


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({}, {"demo/_core.py": CORE.replace("name", "who")}, "demo._core.greet: Parameter was removed (name)"),
        ({}, {"demo/_core.py": CORE.replace('="!"', "")}, "demo._core.greet: Parameter is now required (punctuation)"),
        ({}, {"demo/__init__.py": ""}, "demo.greet: Public object was removed"),
        ({"demo/__init__.py": PLAIN_INIT}, {"demo/__init__.py": ""}, "demo.greet: Public object was removed"),
        (
            {"demo/__init__.py": "from ._core import *"},
            {"demo/__init__.py": ""},
            "demo.greet: Public object was removed",
        ),
        (
            {"demo/a.py": "class A(KeyError): ..."},
            {"demo/a.py": "class A(Exception): ..."},
            "demo.a.A: Base class was removed (KeyError)",
        ),
        (
            {
                "demo/a.py": "from z import f",
                "demo/a.pyi": "@overload\ndef f(): ...\ndef g(): ...",
                "z.py": "def f(): ...",
            },
            {"demo/a.py": "", "z.py": "def f(): ..."},
            "demo.a.g: Public object was removed",
        ),
        (
            {"demo/a.py": "class A:\n def f(self): ..."},
            {"demo/a.py": "class A:\n @property\n def f(self): ..."},
            "demo.a.A.f: Public object points to a different kind of object",
        ),
        (
            {"demo/a.py": "class A:\n def __init__(self, x): ..."},
            {"demo/a.py": "class A:\n def __init__(self, y): ..."},
            "demo.a.A.__init__: Parameter was removed (x)",
        ),
        ({"demo/testing.py": ""}, {}, "demo.testing: Public object was removed"),
        ({"demo/sub/a.py": "def f(): ..."}, {"demo/sub/a.py": ""}, "demo.sub.a.f: Public object was removed"),
        ({"single.py": "def f(): ..."}, {"single.py": ""}, "single.f: Public object was removed"),
        ({"acme/x/__init__.py": "A = 1"}, {"acme/x/__init__.py": ""}, "acme.x.A: Public object was removed"),
        ({"other/__init__.py": ""}, {}, "other: The import package is gone"),
    ],
)
def test_a_break_is_found(breaks, old, new, expected):
    assert expected in breaks(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"demo/tests/__init__.py": "", "demo/tests/test_a.py": "def test(): ...", "demo/a_test.py": "A = 1"}, {}),
        ({"tests/__init__.py": "A = 1", "examples/__init__.py": "", "demo/conftest.py": ""}, {}),
        ({"demo/_private.py": "def f(): ...", "_demo.py": "A = 1"}, {}),
        ({"demo/__init__.py": PLAIN_INIT}, {"demo/__init__.py": "from ._core import greet"}),
        ({"demo/a.py": "def greet(name): ..."}, {"demo/a.py": "from ._core import greet"}),
        ({"demo/a.py": "def f() -> int: ..."}, {"demo/a.py": "def f(): ..."}),
        ({"demo/a.py": "log = logging.getLogger()\nT = TypeVar('T')"}, {"demo/a.py": ""}),
        ({"demo/a.py": "A = 1"}, {"demo/a.py": "def __getattr__(name): return {'A': 1}[name]"}),
        ({"demo/a.py": "A = 1"}, {"demo/a.abi3.so": ""}),
        ({"demo/a.py": "def f(*args): ..."}, {"demo/a.py": "def f(*items): ..."}),
        (
            {"demo/a.py": "class A:\n def __eq__(a, b): ..."},
            {"demo/a.py": "class A:\n def __eq__(self, other, /): ..."},
        ),
        ({"demo/a.py": "def old(): ..."}, {"demo/a.py": "def new(): ...\nold = new"}),
        ({"demo/a.py": "from .b import *", "demo/b.py": "from os import sep"}, {"demo/a.py": "", "demo/b.py": ""}),
        ({"demo/a.py": "__version__ = '1'"}, {"demo/a.py": "__version__ = '2'"}),
        ({"demo/a.py": "class A(Exception): ..."}, {"demo/a.py": "class A(KeyError): ..."}),
        ({"demo/a.py": "class A(object): ..."}, {"demo/a.py": "class A: ..."}),
        ({"demo/a.py": "class A(KeyError): ..."}, {"demo/a.py": "class B(KeyError): ...\nclass A(B): ..."}),
    ],
)
def test_what_no_program_notices_is_no_break(breaks, old, new):
    assert breaks(old, new) == set()


@pytest.mark.parametrize(("name", "passes"), [("demo.greet", True), ("demo._core", True), ("demo._core.gre", False)])
def test_a_break_is_accepted_by_its_public_name_or_its_module(breaks, name, passes):
    assert (breaks({}, {"demo/_core.py": CORE.replace("name", "who")}, [name]) == set()) == passes


def test_a_module_that_cannot_be_parsed_is_pointed_out(breaks, capsys):
    assert breaks({"demo/a.py": "def ("}, {"demo/a.py": "def (("}) == set()
    assert "passed over demo/a.py" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "scheme", "announces"),
    [
        ("1.4", "2.0rc1", "project", True),
        ("1.4", "1.5", "project", False),
        ("0.4.2", "0.5", "project", True),
        ("0.4.2", "0.4.3", "project", False),
        ("0.0.4", "0.0.5", "project", True),
        ("2.0rc1", "2.0", "project", True),
        ("0.20240715.1", "0.20240716.1", "commit-time", False),
        ("1.20240715.1", "2.20240716.1", "commit-time", True),
    ],
)
def test_which_version_steps_announce_a_break(old, new, scheme, announces):
    assert announces_breaks(Version(old), Version(new), Settings(version=scheme)) == announces


def test_a_break_stops_the_release_until_it_is_accepted_or_announced(demo, index):
    demo.git("tag", "v1.0")
    demo.git("mv", "src/demo", "demo")  # a change of layout hides nothing
    demo.commit(SECOND_DATE, {"demo/_core.py": CORE.replace('"!"', "chr(33)")})
    # Until the version is raised, nobody knows whether it will announce the break.
    assert "warning: HEAD breaks the public API of v1.0" in demo.release().stdout

    demo.commit(SECOND_DATE, {"pyproject.toml": pyproject(version="1.1")})
    (line,) = [line for line in demo.refusal(index).splitlines() if "default was changed" in line]
    demo.release("--accept-api-change", line.split(":")[0].strip())
    demo.commit(SECOND_DATE, {"pyproject.toml": pyproject(version="2.0")})
    assert "announces that it breaks the API of v1.0" in demo.release().stdout


def test_a_renamed_import_package_is_a_break(demo):
    demo.git("mv", "src/demo", "old_name")
    demo.commit()
    demo.git("tag", "v1.0")
    demo.git("mv", "old_name", "demo")
    demo.commit(SECOND_DATE, {"pyproject.toml": pyproject(version="1.1")})
    assert "old_name: The import package is gone" in demo.error()


@pytest.mark.parametrize(
    ("old", "now", "message"),
    [
        ({"src/demo.py": CORE + "def gone(): ..."}, {}, "demo.gone: Public object was removed"),
        ({"src/demo/__init__.py": "", "src/helper.py": ""}, {}, "helper: The import package is gone"),
        ({"src/demo/__init__.py": "def gone(): ..."}, {"folder": "python"}, "demo.gone: Public object was removed"),
    ],
    ids=["a module became a package", "a top-level module is gone", "the project has moved"],
)
def test_a_break_is_found_across_a_change_of_layout(empty, old, now, message):
    empty.commit(files=old)
    empty.git("tag", "v0.9.0")
    empty.git("rm", "-r", "--quiet", "src")
    empty.add_package(version="0.9.1", **now)
    empty.commit(SECOND_DATE)
    assert message in empty.error(cwd=now.get("folder", "."))


def test_a_pre_release_may_drop_only_what_the_last_final_release_lacked(demo):
    demo.git("tag", "v1.0")
    demo.commit(files={"src/demo/trial.py": ""})
    demo.git("tag", "v1.1rc1")
    demo.commit(SECOND_DATE, {"src/demo/trial.py": None, "pyproject.toml": pyproject(version="1.1rc2")})
    demo.release()
    demo.commit(SECOND_DATE, {"src/demo/__init__.py": ""})
    assert "demo.greet: Public object was removed" in demo.error()
