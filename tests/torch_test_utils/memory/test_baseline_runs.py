"""What a whole pytest run does with the baselines file: reading, saving, borrowing from other minors, and pruning."""

import json
import os

import psutil  # noqa: F401  pytester would unload it after an isolated run, and it is needed again at exit
import pytest

from tests.torch_test_utils.memory.helpers import MINOR, UPDATE, document, figures
from torch_test_utils._common import files
from torch_test_utils.memory._baseline_file import MAX_BYTES

PRUNE = "--torch-memory-prune"
FALLBACK = ("-o", "torch_memory_fallback=true")
SOURCE = """
import pytest, torch

@pytest.mark.torch_memory(baseline=True)
@pytest.mark.parametrize("n", [1, 2])
def test_sizes(n): torch.empty(n)

class TestParts:
    def test_blocks(self, torch_memory_baseline):
        with torch_memory_baseline("forward"): torch.empty(3)
"""
PEAKS = {"test_sizes[1]": 4, "test_sizes[2]": 8, "TestParts::test_blocks::forward": 12}


def entries(minor=MINOR, peaks=PEAKS):
    return {f"test_it.py::{name}": {minor: {"cpu": figures(peak)}} for name, peak in peaks.items()}


@pytest.fixture
def file(pytester):
    pytester.makepyfile(test_it=SOURCE)
    return pytester.path / "torch-memory-baselines.json"


def save(file, baselines):
    file.write_text(json.dumps(document(baselines)))


def stored(file):
    return json.loads(file.read_text())["baselines"]


def test_the_file_is_read_once_a_run(pytester, file, monkeypatch):
    save(file, entries())
    read, reads = files.read_bytes, []
    monkeypatch.setattr(files, "read_bytes", lambda path, *limit: reads.append(path) or read(path, *limit))
    pytester.runpytest().assert_outcomes(passed=3)
    assert reads.count(file) == 1


@pytest.mark.parametrize("kind", ["deep", "large"])
def test_a_file_past_the_limits_gets_one_line(pytester, file, kind):
    file.write_text("[" * 100_000)
    if kind == "large":
        os.truncate(file, MAX_BYTES + 1)
    result = pytester.runpytest("-k", "sizes")
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines([f"*{file.name}*{'64 levels deep' if kind == 'deep' else 'larger than 64 MiB'}*"])
    result.stdout.no_fnmatch_line("*RecursionError*")


@pytest.mark.parametrize("obstacle", ["read-only folder", "file as folder"])
def test_an_update_that_could_not_be_saved_is_refused_before_the_tests_run(pytester, file, obstacle):
    folder = pytester.path / "data"
    if obstacle == "file as folder":
        folder.touch()
    else:
        folder.mkdir(mode=0o555)
        if os.access(folder, os.W_OK):
            pytest.skip("this user may write to any folder")
    result = pytester.runpytest(UPDATE, "-o", "torch_memory_baselines=data/memory.json")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["ERROR: cannot write the memory baselines at *memory.json: *Check the permissions*"])


def test_a_save_that_fails_at_the_end_fails_the_run_and_keeps_the_file(pytester, file, monkeypatch):
    def full_disk(path, content):
        raise OSError(28, "No space left on device")

    save(file, entries("1.0"))
    monkeypatch.setattr(files, "write_atomically", full_disk)
    result = pytester.runpytest(UPDATE)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["ERROR: cannot write the memory baselines*No space left*"])
    assert stored(file) == entries("1.0")


def test_an_isolated_test_s_figures_reach_the_file(pytester, file):
    pytester.makepyfile(test_it=SOURCE.replace("class Test", "@pytest.mark.isolated\nclass Test"))
    result = pytester.runpytest(UPDATE)
    result.stdout.fnmatch_lines([f"recorded 3 baselines for torch {MINOR} in {file.name}"])
    assert stored(file) == entries()


def test_another_minor_s_baseline_is_used_only_on_request_and_is_named(pytester, file):
    save(file, entries("1.13"))
    result = pytester.runpytest()
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines(["*To use the baseline of torch 1.13 instead, set torch_memory_fallback = true*"])
    result = pytester.runpytest(*FALLBACK)
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines([f"3 checks on torch {MINOR} used the baseline of torch 1.13"])
    assert stored(file) == entries("1.13")


def test_the_nearest_earlier_minor_is_borrowed_unless_the_installed_one_has_figures(pytester, file):
    baselines = entries()
    for by_minor in baselines.values():
        by_minor.update({"1.9": {"cpu": figures(99)}, "1.10": {"cpu": figures(1)}, "9.0": {"cpu": figures(99)}})
    del baselines["test_it.py::test_sizes[2]"][MINOR]
    save(file, baselines)
    result = pytester.runpytest(*FALLBACK)
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines([f"*above its baseline for torch 1.10 (there is none for torch {MINOR})*"])


STALE = ["test_gone", "test_sizes[3]", "TestGone::test_it", "TestParts::test_gone", "TestParts::test_blocks::backward"]


@pytest.mark.parametrize("options", [[], ["-n1"]], ids=["plain", "xdist"])
def test_pruning_removes_gone_files_tests_parameters_and_blocks(pytester, file, options):
    save(file, entries(peaks=PEAKS | dict.fromkeys(STALE, 1)) | {"test_gone.py::test_it": {"1.0": {}}})
    result = pytester.runpytest(PRUNE, *options)
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(["removed 6 stale baselines from *", "  test_gone.py::test_it"])
    assert stored(file) == entries()


@pytest.mark.parametrize(
    ("source", "options"),
    [
        pytest.param(SOURCE, ["-k", "sizes and 1"], id="deselected"),
        pytest.param(SOURCE, ["test_it.py::test_sizes[1]"], id="chosen by id"),
        pytest.param(SOURCE, ["--ignore=test_it.py"], id="not collected"),
        pytest.param(SOURCE + "pytestmark = pytest.mark.skip", [], id="skipped"),
        pytest.param(SOURCE + "pytest.importorskip('absent')", [], id="file skipped"),
        pytest.param(SOURCE + "import absent", [], id="file broken"),
        pytest.param(SOURCE + "torch = None", [], id="failed"),
    ],
)
def test_pruning_keeps_the_entries_of_tests_that_did_not_run_to_their_end(pytester, file, source, options):
    pytester.makepyfile(test_it=source)
    save(file, entries())
    pytester.runpytest(PRUNE, *options).stdout.fnmatch_lines(["removed 0 stale baselines*"])
    assert stored(file) == entries()


def test_pruning_keeps_a_parameter_that_may_exist_on_another_minor_or_device(pytester, file):
    kept = {"test_it.py::test_sizes[3]": {"1.13": {"cpu": figures(1)}, MINOR: {"cuda": figures(1)}}}
    save(file, entries() | kept)
    pytester.runpytest(PRUNE, *FALLBACK).assert_outcomes(passed=3)
    assert stored(file) == entries() | kept


@pytest.mark.parametrize(
    ("options", "message"),
    [([PRUNE, "--lf"], "cannot be used with --last-failed"), (["-o", "torch_memory_fallback=2.4"], "true or false")],
)
def test_unusable_options(pytester, file, options, message):
    result = pytester.runpytest(*options)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()
