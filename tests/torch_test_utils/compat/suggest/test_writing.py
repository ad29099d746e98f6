"""`suggest --write` changes what it must in the registry, and nothing else."""

from pathlib import Path

import pytest

from torch_test_utils._common.files import parse_toml
from torch_test_utils._core.results import GateRecord, Result

PATH = Path("upstream-issues.toml")
BEFORE = """\
# Our known problems.
format = 1

[zebra]  # first, though not in the alphabet
title = "Too wide"
torch = "*"   # we never checked
tests = [
    "m.py::a",  # slow
    "m.py::b",
]

[fixed]
title = "Gone"
torch = "<2.5"
tests = "m.py::c"

# About the marked one.
["a/b#1"]
title = "Marked"
torch = "<2.5"
notes = "Keep me"

# These tests did not run.
[absent]
title = "Elsewhere"
torch = "<2.5"
tests = "other.py"
"""
AFTER = """\
# Our known problems.
format = 1

[zebra]  # first, though not in the alphabet
title = "Too wide"
torch = "<2.5"   # we never checked
tests = [
    "m.py::a",  # slow
]

# About the marked one.
["a/b#1"]
title = "Marked"
notes = "Keep me"

# These tests did not run.
[absent]
title = "Elsewhere"
torch = "<2.5"
tests = "other.py"

[disk-is-full]
title = "disk is full"
torch = ">=2.5"
raises = "OSError"
match = "disk is full"
tests = "m.py::e"
"""


@pytest.fixture
def runs(save):
    marked = Result("xpassed", gates=[GateRecord("xfail", "a/b#1", None, "torch <2.5", "Marked", "marker")])
    passing = {f"m.py::{name}": "passed" for name in "abcde"}
    save("2.4.1", passing | {"m.py::a": "RuntimeError: x", "m.py::d": marked})
    save("2.5.0", passing | {"m.py::e": "OSError: disk is full"})


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_comments_order_encoding_and_line_ends_stay(runs, suggest, encoding, newline):
    PATH.write_bytes(BEFORE.replace("\n", newline).encode(encoding))
    suggest()
    assert PATH.read_bytes().decode(encoding) == AFTER.replace("\n", newline)
    assert PATH.read_bytes() == AFTER.replace("\n", newline).encode(encoding)


def test_without_write_the_changes_are_only_shown(runs, torch_compat):
    PATH.write_text(BEFORE)
    status, out, _ = torch_compat("suggest", "results")
    assert (status, PATH.read_text()) == (0, BEFORE)
    assert "# Narrow [zebra] at upstream-issues.toml:6: its tests pass on 2.5.0; 1 test under it passed.\n" in out
    assert '#   - torch = "*"\n#   + torch = "<2.5"\n' in out
    assert "# Remove [fixed] at" in out and '# Remove the gate of ["a/b#1"] at' in out
    assert list(parse_toml(out)) == ["disk-is-full"]


@pytest.mark.parametrize(
    "text",
    [
        '[e]\ntitle = "t"\ncases.x = { torch = "*", tests = "m.py::a" }\ncases.y = { torch = "*", tests = "m.py::b" }',
        '[e]\ntitle = "t"\n[e.cases.x]\ntorch = "*"\ntests = "m.py::a"\n[z]\ntitle = "z"\n'
        '[e.cases.y]\ntorch = "*"\ntests = "m.py::b"',
        'e.title = "t"\ne.torch = "*"\ne.tests = "m.py::a"\nf = { title = "t", torch = "*", tests = "m.py::b" }\n',
    ],
    ids=["inline cases", "scattered cases", "dotted keys"],
)
def test_other_ways_to_write_a_table_can_be_edited(runs, suggest, text):
    PATH.write_text(text)
    gates = [(str(gate.torch), *gate.selector.patterns) for gate in suggest()[1] if gate.torch]
    assert gates == [("<2.5", "m.py::a"), (">=2.5", "m.py::e")]


@pytest.mark.parametrize(
    "text", ['"""\n[evil]\ntitle = 1', "'\\ \x7f\x1b\u2028 #", "*?[a]\\*", "é\U0001f600", "a\udcffb"]
)
def test_ids_and_messages_stay_text(save, suggest, text):
    test = f"m.py::f[{text.encode('unicode_escape').decode()}]"  # as pytest escapes an id
    save("2.4.1", {test: f"OSError: a{text}", "m.py::f[x]": "passed", f"m.py::g[{text}]": f"OSError: {text}"})
    save("2.5.0", {test: "passed", "m.py::f[x]": "passed"})
    out, (gate,) = suggest()
    assert gate.selector.selects(test) and not gate.selector.selects("m.py::f[x]")
    assert gate.match.search(f"a{text}")
    assert list(parse_toml(out)) == [gate.issue]


def test_a_malformed_registry_is_left_as_it_is(runs, torch_compat):
    PATH.write_text("[e]\ntitle = 't'\ntorch = 2.10\n")
    status, _, err = torch_compat("suggest", "results", "--write")
    assert (status, PATH.read_text()) == (2, "[e]\ntitle = 't'\ntorch = 2.10\n")
    assert "upstream-issues.toml:3: e: torch:" in err and "2.10 would be read as 2.1" in err


def test_no_registry_is_written_into_a_subfolder(save, torch_compat, monkeypatch):
    save("2.4.1", {"tests/test_a.py::test": Result("failed", message="RuntimeError: no")})
    save("2.5.1", {"tests/test_a.py::test": Result("passed")})
    Path("tests").mkdir()
    Path("tests/test_a.py").touch()
    monkeypatch.chdir("tests")
    status, _, err = torch_compat("suggest", "../results", "--write")
    assert status == 2 and "run suggest there" in err and not PATH.exists()


def test_a_title_leaves_out_the_folders_of_this_machine(save, torch_compat):
    message = "ImportError: cannot import name 'x' from 'torch' (/home/me/env/torch/__init__.py)"
    save("2.4.1", {"test_a.py::test": Result("failed", message=message)})
    save("2.5.1", {"test_a.py::test": Result("passed")})
    torch_compat("suggest", "results", "--write")
    assert "(.../__init__.py)" in PATH.read_text() and "/home" not in PATH.read_text()


def test_the_registry_is_the_one_that_the_runs_used_unless_that_lies_outside_the_project(runs, torch_compat):
    def use(name):
        for path in Path("results").iterdir():
            path.write_text(path.read_text().rpartition("}")[0] + f', "registry": "{name}"}}')

    use("tests/known.toml")
    assert "to tests/known.toml." in torch_compat("suggest", "results", "--write")[1].replace("\\", "/")
    assert Path("tests/known.toml").exists() and not PATH.exists()
    use("../known.toml")
    status, _, err = torch_compat("suggest", "results", "--write")
    assert status == 2 and "outside this folder; name it with --registry" in err
