"""--fix, --diff and --unsafe-fixes. Each test compares whole files, so an unwanted edit fails it too."""

import json
import subprocess
from pathlib import Path

import pytest

from torch_api_check import check

NEW, OLD = 'torch.__version__ >= "2.0"', 'torch.__version__ < "2.0"'
HEAD = "import unittest, pytest, torch\ntorch.ones, pytest.mark, unittest.main\n"


def spelled(text):
    return HEAD + text.replace("NEW", NEW).replace("OLD", OLD) + "\n"


@pytest.fixture
def fixed(project, cli):
    def fixed(files, *options):
        project(files)
        assert cli("check", "--fix", *options).err == ""
        assert cli("check", "--diff", *options)[:2] == (0, "")
        return {name: Path(name).read_text() for name in files}

    return fixed


SAFE = {
    "if NEW:  # why\n    # how\n    a()\nelse:\n    # old\n    b()": "# why\n# how\na()",
    "if OLD:\n    a()\nelif b:\n    c()": "if b:\n    c()",
    "if a:\n    b()\nelif NEW:\n    c()\nelse:\n    d()": "if a:\n    b()\nelse:\n    c()",
    "def f():\n    if OLD:\n        a()\n    assert NEW": "def f():\n    pass",
    "def f():\n    if NEW:\n        return 1\n    return torch.gone()": "def f():\n    return 1",
    "if NEW:\n    a('''x\n    y''')": "a('''x\n    y''')",
    "if (NEW and a) or b:\n    c()": "if a or b:\n    c()",
    "x = a if OLD else b": "x = b",
    "x = a and NEW": "x = a and True",
    "@pytest.mark.skipif(OLD, reason='r')\n@unittest.skipUnless(NEW, 'r')\ndef test(): ...": "def test(): ...",
    "p = pytest.param(1, marks=pytest.mark.skipif(OLD, reason='r'))": "p = pytest.param(1)",
    "needs = pytest.mark.skipif(OLD, reason='r')": "needs = pytest.mark.skipif(False, reason='r')",
    "with torch.cuda.amp.autocast(on): ...": (
        'with torch.amp.autocast("cuda", enabled=on, dtype=torch.float16, cache_enabled=True): ...'
    ),
    "from torch.cuda.amp import GradScaler\ns = GradScaler(8)": 's = torch.amp.GradScaler("cuda", 8)',
    "from torch._six import inf\nx = inf": "x = torch.inf",
    "from a import B\nT = list['B']\nif OLD:\n    B()": "from a import B\nT = list['B']",
    "from xml.etree import ElementTree\nx = 1 if NEW else ElementTree": "x = 1",
    "from xml.etree import ElementTree\nimport xml\nx = xml.etree.ElementTree if NEW else ElementTree": (
        "from xml.etree import ElementTree\nimport xml\nx = xml.etree.ElementTree"
    ),
}
UNSAFE = {
    "if a() and OLD:\n    b()\nc()": "c()",
    "M = ['2.0']\ndef f():\n    M[0] = '9'\nif torch.__version__ < M[0]:\n    b()": (
        "M = ['2.0']\ndef f():\n    M[0] = '9'"
    ),
    "torch.ger(a, b)\npatch('torch.ger')": "torch.outer(a, b)\npatch('torch.ger')",
    'x = str(torch.__version__) >= "2.5"': 'x = torch.__version__ >= "2.5"',
    'x = torch.__version__.startswith("2.1")': "x = False",
}
LEFT = [
    "def f():\n    if OLD:\n        yield",
    "def f():\n    if OLD:\n        global x\n    x = 1",
    "def f():\n    if NEW:\n        'no docstring'",
    "if NEW:  # torch-api: ignore[dead-check]\n    a()",
    "@pytest.mark.skipif(NEW, reason='r')\ndef test(): ...",
    "x = (torch.gone  # torch-api: ignore[missing-name]\n     if NEW else 1)",
    "x = hasattr(torch.utils, 'tensorboard'), hasattr(torch.distributed.distributed_c10d, 'ProcessGroupNCCL')",
    "class Mine(torch.cuda.amp.GradScaler): ...",
    "torch.cuda.amp.autocast(**settings)",
]


@pytest.mark.parametrize("before", SAFE)
def test_a_safe_fix(fixed, before):
    assert fixed({"a.py": spelled(before)}) == {"a.py": spelled(SAFE[before])}


@pytest.mark.parametrize("before", UNSAFE)
def test_an_unsafe_fix_must_be_asked_for(fixed, before):
    assert fixed({"a.py": spelled(before)}) == {"a.py": spelled(before)}
    assert "unsafe" in [finding.fix for finding in check().findings]
    assert fixed({"a.py": spelled(before)}, "--unsafe-fixes") == {"a.py": spelled(UNSAFE[before])}


@pytest.mark.parametrize("source", LEFT)
def test_what_is_left_for_a_person(fixed, source):
    assert fixed({"a.py": spelled(source)}, "--unsafe-fixes") == {"a.py": spelled(source)}
    assert not any(finding.fix for finding in check().findings)


def test_a_flag_that_is_set_again_is_no_dead_check(expect):
    expect("""
        new = torch.__version__ >= "2.0"  # dead-check
        once = torch.__version__ >= "2.0"  # dead-check
        class Switch:
            def off(self):
                global new
                new = False
        if new: ...
        [once for once in (0, 1) if once]
        def loop(items):
            first = torch.__version__ >= "2.0"  # dead-check
            for item in items:
                if first: ...
                first = False
    """)


def test_a_flag_stays_and_its_imports_go(fixed):
    compat = (
        "import os\nimport torch\nfrom packaging import version\n\nNEW = version.parse(torch.__version__).major > 1\n"
    )
    files = {"p/__init__.py": "", "p/compat.py": compat, "p/a.py": "from .compat import NEW\n\nif NEW:\n    a()\n"}
    assert fixed(files, "p/compat.py") == files
    assert fixed(files) == {"p/__init__.py": "", "p/compat.py": "import os\n\nNEW = True\n", "p/a.py": "a()\n"}


def test_an_import_that_another_file_takes_stays(fixed):
    files = {"a.py": f"import torch\nassert {NEW}\n", "b.py": "from a import torch\n"}
    assert fixed(files) == files | {"a.py": "import torch\n"}


def test_a_check_that_is_false_without_torch_is_unsafe(fixed):
    flag = f"try:\n    import torch\n    HAS = {NEW}\nexcept ImportError:\n    HAS = False\n"
    files = {"a.py": f"{flag}if HAS:\n    a()\n"}
    assert fixed(files) == files


def test_encoding_line_ends_and_permissions_stay_and_the_patch_applies(project, cli):
    before = f"# coding: latin-1\r\nimport torch\r\nif 'é' and {NEW}:\r\n\ttorch.ones('é')".encode("latin-1")
    after = before.replace(f" and {NEW}".encode(), b"")
    project({"a.py": before})
    Path("a.py").chmod(0o750)
    patch = subprocess.run(["torch-api", "check", "--diff"], capture_output=True)
    assert (patch.returncode, Path("a.py").read_bytes()) == (1, before)
    assert cli("check", "--fix").out.endswith("Fixed 1 finding in 1 file.\n")
    assert (Path("a.py").read_bytes(), Path("a.py").stat().st_mode & 0o777) == (after, 0o750)
    subprocess.run(["git", "apply", "--reverse", "--whitespace=nowarn"], input=patch.stdout, check=True)
    assert Path("a.py").read_bytes() == before


def test_a_notebook_changes_only_in_its_fixed_lines(fixed):
    def notebook(*lines):
        sources = [["%matplotlib inline\n", "import torch"], list(lines), f"%time x = {NEW}"]
        return {"n.ipynb": json.dumps({"cells": [{"cell_type": "code", "source": s} for s in sources]}, indent=1)}

    assert fixed(notebook(f"if {NEW}:\n", "    a('é')\n", "else:\n", "    b()")) == notebook("a('é')")


def test_findings_say_whether_they_can_be_fixed(project, cli):
    project({"a.py": spelled("assert NEW\nif a() and OLD: b()\nassert OLD")})
    assert [each["fix"] for each in json.loads(cli("check", "--format=json").out)["findings"]] == [
        "safe",
        "unsafe",
        None,
    ]
    assert "fix: with --fix --unsafe-fixes, because `a()` would no longer be evaluated\n" in cli("check").out
    assert cli("check", "--unsafe-fixes").status == cli("check", "--diff", "--format=json").status == 2


def test_a_check_stays_if_the_checker_needs_it_as_a_guard(fixed):
    files = {
        "a.py": spelled("class A:\n    new = NEW\n    def f(self):\n        return 1 if self.new else torch.gone(1)")
    }
    assert fixed(files) == files


def test_a_flag_that_is_an_attribute_or_is_patched_is_unsafe(fixed):
    attribute = (
        "class A:\n    def __init__(self):\n        self.fresh = NEW\n    def f(self):\n        if self.fresh: a()"
    )
    files = {"a.py": spelled(attribute), "b.py": spelled("FLAG = NEW\nif FLAG: a()"), "c.py": "import b\nb.FLAG = 0\n"}
    assert fixed(files) == files


def test_a_dead_branch_stays_if_it_is_all_that_guards_some_old_code(fixed, cli):
    old = "import torch\ndef _helper():\n    torch._six\n"
    files = {
        "demo/__init__.py": spelled("if OLD:\n    from . import old"),
        "demo/old.py": "from torch._six import string_classes\n",
        "demo/new.py": f"{old}if {OLD}:\n    _helper()\n",
    }
    assert fixed(files) == files
    assert cli("check").status == 0


def test_a_check_says_which_flags_cannot_be_fixed_yet(project):
    project({"a.py": spelled("HERE = NEW\nALONE = NEW\nassert not HERE\nELSEWHERE = NEW"), "b.py": "ELSEWHERE"})
    assert [finding.fix for finding in check(["a.py"]).findings] == [None, "safe", None, None]


def test_a_flag_on_a_class_is_a_dead_check_unless_a_subclass_sets_it(expect):
    expect("""
        class Base:
            new = torch.__version__ >= "2.0"  # dead-check
            varies = torch.__version__ >= "2.0"  # dead-check
            def run(self):
                if self.new: ...  # dead-check
                if self.varies: ...
        class Child(Base):
            varies = False
    """)


def test_a_parser_of_versions_that_builds_a_list_is_safe(fixed):
    parser = (
        "def digits(text):\n    assert 'parrots' not in text\n    parts = [int(part) for part in text.split('.')]\n"
        "    parts = parts[:2]\n    parts.extend([0])\n    return tuple(parts)\n"
    )
    check = "x = 1 if digits(torch.__version__) >= digits('2.0') else 2"
    assert fixed({"a.py": spelled(parser + check)}) == {"a.py": spelled(f"{parser}x = 1")}
