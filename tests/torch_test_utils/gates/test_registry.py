"""The registry of upstream issues and the `upstream` marker."""

import pytest

from torch_test_utils._common.gate import GateError
from torch_test_utils._common.registry import load_registry

REGISTRY = """\
format = 1

["a/b#1"]
title = "Crashes in café mode"
torch = "<=2.10"
raises = ["KeyError", "OSError"]
fixed_by = "a/b#11"

["a/b#2"]
title = "Several behaviours"

["a/b#2".cases.old]
torch = "<2.7"

["a/b#2".cases.hangs]
title = "Hangs"
torch = ">=2.7"
action = "skip"

[TRACK-3]
title = "In another tracker"
url = "https://example.org/3"
torch = "*"
device = "cuda"
"""


def test_upstream_takes_everything_from_the_registry(run, pretend, pytester):
    pretend("2.7.1")
    (pytester.path / "upstream-issues.toml").write_text(REGISTRY, encoding="utf-8")
    result = run(
        """
        from pytest import mark
        @mark.upstream("a/b#1")
        def test_fails(): raise OSError
        @mark.upstream("a/b#1")
        def test_fixed(): pass
        @mark.upstream("a/b#2")
        def test_tracked(): assert 0
        @mark.upstream("a/b#2", case="old")
        def test_old(): pass
        @mark.upstream("a/b#2", case="hangs")
        def test_hangs(): assert 0
        @mark.upstream("TRACK-3")
        def test_on_cpu(): pass
        """
    )
    result.assert_outcomes(xfailed=1, failed=2, passed=2, skipped=1)
    result.stdout.fnmatch_lines(
        [
            "To narrow the gate, change its versions at upstream-issues.toml:5 to",
            "upstream-issues.toml:9: a/b#2 is tracked by this test.",
            "a/b#1, torch <=2.10: 1 PASSED UNEXPECTEDLY, 1 failed as expected",
            "a/b#2 (hangs), torch >=2.7: 1 skipped",
        ]
    )


def test_an_unknown_issue_or_case_stops_the_run(run, pytester):
    pytester.makeini("[pytest]\ntorch_registry = meta/known.toml")
    (pytester.mkdir("meta") / "known.toml").write_text(REGISTRY, encoding="utf-8")
    result = run(
        """
        from pytest import mark
        @mark.upstream("a/c#2")
        def test_a(): pass
        @mark.upstream("a/b#2", case="new")
        def test_b(): pass
        """
    )
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(
        [
            "*test_it.py:2: upstream on test_a: unknown issue a/c#2 (did you mean a/b#2?): add it to meta/known.toml",
            "test_it.py:4: *a/b#2 has no case 'new' in meta/known.toml; its cases: old, hangs",
        ]
    )


def test_a_registry_that_is_malformed_or_missing_stops_a_run_that_does_not_use_it(run, pytester):
    result = run("def test_a(): pass", "-o", "torch_registry=gone.toml")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*gone.toml: cannot read the registry*"])
    (pytester.path / "upstream-issues.toml").write_text("oops")
    assert run(None).ret == pytest.ExitCode.USAGE_ERROR


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_the_way_it_was_saved_makes_no_difference(tmp_path, encoding, newline):
    (tmp_path / "plain").write_bytes(REGISTRY.encode())
    (tmp_path / "saved").write_bytes(REGISTRY.replace("\n", newline).encode(encoding))
    assert load_registry(tmp_path / "saved", "r") == load_registry(tmp_path / "plain", "r")


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ('"<=2.10"', "2.10", 5, "not 2.10: as a number, 2.10 would be read as 2.1"),
        ('"<=2.10"', "<=2.10", 5, "Put the versions in straight quotes"),
        ('"<=2.10"', '"2.10"', 5, "bad torch specifier '2.10'"),
        ('torch = "<2.7"', "torch = 2.10", 13, "a/b#2.cases.old: torch: "),
        ('["a/b#1"]', "[a/b#1]", 3, "Put the issue in quotes"),
        ('["a/b#1"]', '["1234"]', 3, "name the entry like"),
        ('["a/b#2"]', '["a/b#1"]', 9, "twice"),
        ("raises", "raise", 6, "unknown key 'raise' (did you mean raises?)"),
        ('"OSError"', '"Crashed"', 6, '"torch_test_utils.Crashed"'),
        ('torch = "<=2.10"', "", 6, "raises has no effect without the affected versions"),
        ('title = "Several behaviours"', "", 9, "title is missing"),
        (".cases.old", ".old", 12, "unknown key 'old'"),
        ('"skip"', '"ignore"', 18, "expected one of xfail, skip"),
        ('"skip"', '"skip"\nmatch = "x"', 19, "match has no effect on a test that is skipped"),
        ("https://example", "javascript:example", 22, "starts with https://"),
        ("format = 1", "format =\N{NO-BREAK SPACE}1", 1, "no-break space"),
        ("format = 1", "format = 2", 1, "newer than 1: upgrade torch-test-utils"),
        ("format = 1", 'format = "1"', 1, "expected the number 1"),
        ("format = 1", 'name = "mine"', 1, "one table for each issue"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, old, new, line, message):
    (tmp_path / "r").write_bytes(REGISTRY.replace(old, new).encode())
    with pytest.raises(GateError, match=f"^issues.toml:{line}: ") as raised:
        load_registry(tmp_path / "r", "issues.toml")
    assert message in str(raised.value)


def test_a_legacy_encoding_is_refused_with_its_line(tmp_path):
    (tmp_path / "r").write_bytes(REGISTRY.encode("cp1252"))
    with pytest.raises(GateError, match="line 4 is not UTF-8"):
        load_registry(tmp_path / "r", "r")
