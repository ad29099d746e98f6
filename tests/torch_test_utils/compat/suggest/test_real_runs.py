"""From real pytest runs to a registry, and back to green runs. A small module stands in for each torch."""

import subprocess
import sys
from pathlib import Path

import pytest

CONFTEST = """
    def pytest_generate_tests(metafunc):
        if "dtype" in metafunc.fixturenames:
            metafunc.parametrize("dtype", ["float32", "float16"])
    """
OPS = '''
    import pytest, torch
    OLD = torch.__version__ < "2.5"

    class Private(Exception): pass

    @pytest.mark.parametrize("size", [1, 22, "*"])
    class TestPool:
        def test_a(self, dtype, size, tmp_path):
            if OLD and dtype == "float16":
                raise RuntimeError(f'"pool" not implemented for \\'Half\\' [{size != 1:d}, 3] {object()} {tmp_path}')
        test_b = test_a

    def test_fine(dtype): pass
    def test_value(): assert [OLD, "x"] == [False, "x"]
    def test_raises():
        with pytest.raises(KeyError):
            if not OLD: raise KeyError
    def test_text():
        if OLD: raise Private("\\x1b[1m \\"\\"\\" \\'\\'\\' \\\\ (café\\n[evil]\\ntitle = 1")
    def test_broken(): raise ValueError("always")
    def doubled():
        """
        >>> OLD
        False
        """
    '''


def run_pytest(version, *arguments, source=""):
    folder = Path("..", version)
    folder.mkdir(exist_ok=True)
    (folder / "torch.py").write_text(f"__version__ = '{version}'\n{source}")
    command = [sys.executable, "-m", "pytest", "tests", f"-opythonpath={folder}", "--continue-on-collection-errors"]
    command += [f"--torch-results=results/{version}.json", "--doctest-modules", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")


@pytest.mark.parametrize("xdist", [(), ("-p", "xdist.plugin", "-n", "1")], ids=["plain", "xdist"])
def test_failures_become_gates_and_the_gates_go_once_they_are_fixed(project, suggest, torch_compat, xdist):
    project("conftest.py", CONFTEST)
    project("tests/test_ops.py", OPS)
    project("tests/test_new.py", "import torch\nif torch.__version__ < '2.5': import torch.new\ndef test_it(): pass")
    assert [run_pytest(version, *xdist).returncode for version in ("2.4.1", "2.8.0")] == [1, 1]

    out, gates = suggest()

    assert {(*gate.raised_names, str(gate.selector.parameters), *gate.selector.patterns) for gate in gates} == {
        ("RuntimeError", "dtype=float16", "tests/test_ops.py::TestPool"),
        ("ModuleNotFoundError", "", "tests/test_new.py"),
        ("AssertionError", "", "tests/test_ops.py::test_value"),
        ("AssertionError", "", "tests/test_ops.py::test_raises"),
        ("Exception", "", "tests/test_ops.py::test_text"),
        ("doctest.DocTestFailure", "", "tests/test_ops.py::test_ops.doubled"),
    }
    assert {(str(gate.torch), str(gate.untested)) for gate in gates} == {("<=2.4", ">=2.5,<=2.7")}
    assert "#   ValueError: always\n#     tests/test_ops.py::test_broken\n" in out
    for version in ("2.4.1", "2.8.0"):
        done = run_pytest(version, "-knot broken", *xdist)
        assert done.returncode == 0, done.stdout
    assert "Nothing to change" in suggest()[0]

    project("tests/test_ops.py", OPS.replace('dtype == "float16"', 'dtype == "float16" and size == 22'))
    project("tests/test_new.py", "def test_it(): pass")
    assert "Change `parameters` or `tests` at upstream-issues.toml:" in run_pytest("2.4.1", *xdist).stdout
    status, _, err = torch_compat("suggest", "results")
    assert (
        status == 2
        and "differs in tests/test_new.py, tests/test_ops.py\n    pytest --torch-results=results/2.8.0" in err
    )
    run_pytest("2.8.0", *xdist)
    out, gates = suggest()
    assert "# Remove [no-module-named-torch-new]" in out
    assert "Edit by hand" not in out
    assert len(gates) == 5
    assert run_pytest("2.4.1", "-knot broken", *xdist).returncode == 0


AWKWARD = r"""
    import os, random, sys, unittest, warnings, pytest, torch
    OLD = torch.__version__ < "2.5"

    def throw(error): raise error
    def noted():
        error = ValueError()
        error.__notes__ = ["only a note"]
        raise error
    def imported(): from torch import flex
    def compared(): assert {"a": random.random(), "b": "x" * 300} == {"a": object()}
    def explained(): assert not OLD, [random.random(), "<b>"]
    def unwarned():
        with pytest.warns(UserWarning): pass
    def unmatched():
        with pytest.raises(KeyError, match="a(b)"): raise KeyError("c")

    CASES = {
        "note": noted, "import": imported, "compare": compared, "explain": explained,
        "no warning": unwarned, "other message": unmatched,
        "blank line": lambda: throw(RuntimeError("\n\n  Unknown type name 'x':\n  File here")),
        "long": lambda: throw(RuntimeError("word. " * 200 + str(random.random()))),
        "regex": lambda: throw(TypeError("f() takes [a|b]* or ^$ {c} \\d+?")),
        "file": lambda: open(os.path.abspath(f"{random.random()} x/y.pt")),
        "syntax": lambda: compile("def (", "<x>", "exec"),
        "hint": lambda: torch.__versoin__,
        "exit": lambda: sys.exit(3),
        "warning": lambda: warnings.warn("goes in 2.5", FutureWarning),
        "fail": lambda: pytest.fail("by hand", pytrace=False),
        "unicode": lambda: b"\xff".decode(),
        "colon": lambda: throw(RuntimeError("ValueError: nested")),
    }

    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize("name", CASES)
    def test_case(name):
        if OLD: CASES[name]()

    @pytest.fixture(scope="module")
    def model(): assert not OLD, "in a fixture"
    def test_setup(model): pass

    class Case(unittest.TestCase):
        def test_equal(self): self.assertEqual([OLD, random.random() * OLD], [False, 0])
    """


def test_each_kind_of_error_is_expected_by_its_gate_in_the_next_run(project, suggest):
    project("tests/test_it.py", AWKWARD)
    assert [run_pytest(version).returncode for version in ("2.4.1", "2.5.0")] == [1, 0]
    out, gates = suggest()
    assert len(gates) == 19
    assert "project" not in "".join(gate.match.pattern for gate in gates if gate.match)  # the folder's name
    done = run_pytest("2.4.1")
    assert "= 19 xfailed in" in done.stdout, out + done.stdout
