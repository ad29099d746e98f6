"""Registry entries that choose their own tests, including modules that do not import."""

import pytest

SOURCE = """
    import enum, pytest
    class Mode(enum.Enum): FAST = 1; SLOW = 2
    class TestA:
        @pytest.mark.parametrize("dtype", ["float16", "bfloat16"], ids=["cpu-float16", "cpu-bfloat16"])
        def test_f(self, dtype): assert False
        def test_f2(self): assert False
    @pytest.mark.parametrize(("op", "mode"), [("*", Mode.FAST), ("+", Mode.SLOW)], ids=["*", "+"])
    def test_g(op, mode): assert False
    """
HALF, BFLOAT = "TestA::test_f[cpu-float16]", "TestA::test_f[cpu-bfloat16]"


@pytest.fixture
def register(pytester, pretend):
    pretend("2.4.1")
    head = '[entry]\ntitle = "Known"\ntorch = "<=2.4"\n'
    return lambda keys: (pytester.path / "upstream-issues.toml").write_text(head + keys)


@pytest.mark.parametrize(
    ("keys", "selected"),
    [
        ('tests = "test_it.py::TestA::test_f"', {HALF, BFLOAT}),
        ('tests = ["./test_it.py::TestA::test_f2", "*::test_g[+]"]', {"TestA::test_f2", "test_g[+]"}),
        (r"tests = 'test_it.py::test_g[\*]'", {"test_g[*]"}),
        ('tests = "test_it.py::test_g[*]"', {"test_g[*]", "test_g[+]"}),
        ('parameters = "float16"', {HALF}),
        ('tests = "test_it.py"\nparameters = { dtype = ["torch.bfloat16", "int8"] }', {BFLOAT}),
        ('parameters = { mode = "SLOW", op = ["+", "*"] }', {"test_g[+]"}),
        ('tests = "test_it"', set()),
    ],
)
def test_an_entry_gates_the_tests_that_it_selects(run, register, results, keys, selected):
    register(keys)
    run(SOURCE, "--torch-results=run.json")
    tests = results()["tests"]
    assert {name.partition("::")[2] for name, test in tests.items() if test["outcome"] == "xfailed"} == selected


@pytest.mark.parametrize(
    ("keys", "source", "outcome"),
    [
        ('raises = "ImportError"\nmatch = "flex"', "import flex", "xfailed"),
        ('raises = "SyntaxError"', "def (", "xfailed"),
        ('action = "skip"', "import os; os._exit(1)", "skipped"),
        ('raises = "ImportError"\nmatch = "flex"', "import typo", "error"),
        ('raises = "ImportError"\npython = "<3"', "import flex", "error"),
    ],
)
def test_a_gated_module_that_does_not_import_lets_the_other_tests_run(
    run, register, pytester, results, keys, source, outcome
):
    register(f'tests = "test_new.py"\n{keys}')
    pytester.makepyfile(test_new=source)
    result = run("def test_it(): pass", "--torch-results=run.json")
    assert results()["tests"]["test_new.py"]["outcome"] == outcome
    assert (result.ret == 0) == results()["clean"] == (outcome != "error")
    assert results()["tests"]["test_it.py::test_it"]["outcome"] == ("not run" if outcome == "error" else "passed")


def test_a_folder_whose_conftest_does_not_import_can_be_gated(run, register, pytester):
    register('tests = "extra"\nraises = "ImportError"')
    pytester.makepyfile(**{"extra/conftest": "import flex", "extra/test_x": "def test_x(): pass"})
    run("def test_it(): pass").assert_outcomes(passed=1, skipped=1)


def test_the_gate_of_a_module_that_imports_again_is_found_stale(run, register):
    register('tests = "test_it.py"\nraises = "ImportError"')
    assert run("import flex").ret == 0
    result = run("def test_it(): pass")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*torch-compat suggest RESULTS --write*"])
    assert run("import flex", "--torch-ignore-gates").ret == pytest.ExitCode.INTERRUPTED


@pytest.mark.parametrize(
    ("content", "limit"),
    [("x = " + "[" * 5000 + "]" * 5000, "64 levels deep"), ("#" * 2**22, "4 MiB")],
    ids=["depth", "size"],
)
def test_a_registry_past_a_limit_gets_one_line(run, register, content, limit):
    register(content)
    result = run("def test_it(): pass")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    (line,) = filter(None, result.stderr.lines)
    assert line.startswith("ERROR: upstream-issues.toml: cannot read the registry: ") and limit in line
