import codecs
import json
import subprocess
import sys

import pytest

from tests.torch_test_utils.memory.helpers import MINOR, UPDATE, document, figures
from torch_test_utils import _torch_compat as compat
from torch_test_utils.memory._events import MemoryEvent

NAME = "test_it.py::test_step"
SOURCE = """
import os, pytest, torch

def step():
    torch.empty(int(os.environ.get("STEP_BYTES", 1000)), dtype=torch.uint8)

@pytest.mark.torch_memory(baseline=True, {options})
def test_step():
    step()
"""


STORED = json.dumps(document({NAME: {MINOR: {"cpu": figures(1000)}}}), indent=2)


@pytest.fixture
def file(pytester):
    pytester.makepyfile(test_it=SOURCE.format(options=""))
    return pytester.path / "torch-memory-baselines.json"


def test_a_missing_baseline_fails_until_it_is_recorded(pytester, file):
    result = pytester.runpytest()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"*no baseline for {NAME} on torch {MINOR} and cpu*{UPDATE}*"])
    assert not file.exists()
    pytester.runpytest(UPDATE).assert_outcomes(passed=1)
    assert json.loads(file.read_text()) == json.loads(STORED)
    pytester.runpytest().assert_outcomes(passed=1)
    assert [path.name for path in pytester.path.glob("*baselines*")] == [file.name]


@pytest.mark.parametrize(
    ("options", "arguments", "highest"),
    [("", [], 1020), ("", ["-o", "torch_memory_tolerance=0"], 1000), ("tolerance='1KiB'", [], 2024)],
)
def test_the_tolerance_holds_to_the_byte(pytester, file, monkeypatch, options, arguments, highest):
    pytester.makepyfile(test_it=SOURCE.format(options=options))
    file.write_text(STORED)
    monkeypatch.setenv("STEP_BYTES", str(highest))
    pytester.runpytest(*arguments).assert_outcomes(passed=1)
    monkeypatch.setenv("STEP_BYTES", str(highest + 1))
    result = pytester.runpytest(*arguments)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["*peak on cpu is above *baseline 1000 B*", "*aten::empty at test_it.py:4", "*--torch*"]
    )
    assert file.read_text() == STORED


def test_a_saving_passes_with_a_warning(pytester, file, monkeypatch):
    file.write_text(STORED)
    monkeypatch.setenv("STEP_BYTES", "979")
    result = pytester.runpytest("-Walways")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*peak on cpu is below *actual 979 B*"])


def test_an_update_leaves_other_tests_minors_and_devices_alone(pytester, file):
    others = {"1.9": {"cpu": figures(1)}, "1.10": {"cpu": figures(2)}}
    baselines = {NAME: {MINOR: {"cuda": figures(3)}, **others}, "other": others}
    file.write_text(json.dumps(document(baselines)))
    pytester.runpytest().assert_outcomes(failed=1)
    pytester.runpytest(UPDATE).assert_outcomes(passed=1)
    baselines[NAME][MINOR]["cpu"] = figures(1000)
    assert json.loads(file.read_text()) == document(baselines)
    assert list(json.loads(file.read_text())["baselines"][NAME]) == ["1.9", "1.10", MINOR]


def test_runs_of_one_test_on_the_cpu_and_on_a_gpu_keep_their_own_figures(pytester, file, monkeypatch):
    pytester.runpytest(UPDATE).assert_outcomes(passed=1)
    read_events = compat.read_events
    with monkeypatch.context() as patch:
        on_gpu = MemoryEvent(0, None, "cuda:1", pointer=1, size=512, id=1)
        patch.setattr(compat, "read_events", lambda trace: [*read_events(trace), on_gpu])
        patch.setenv("STEP_BYTES", "8")
        pytester.runpytest(UPDATE).assert_outcomes(passed=1)
        pytester.runpytest().assert_outcomes(passed=1, warnings=0)
    stored = {"cpu": figures(1000), "cpu with cuda": figures(8), "cuda": figures(512, 512)}
    assert json.loads(file.read_text()) == document({NAME: {MINOR: stored}})


def test_a_unittest_case_that_failed_or_skipped_records_nothing(pytester, file):
    pytester.makepyfile(
        test_it="""
        import pytest, torch, unittest

        @pytest.mark.torch_memory(baseline=True)
        class TestIt(unittest.TestCase):
            def test_fails(self): self.fail(torch.empty(1).shape)
            def test_skips(self): self.skipTest(str(torch.empty(1).shape))
            def test_passes(self): torch.empty(1)
        """
    )
    pytester.runpytest(UPDATE).assert_outcomes(passed=1, failed=1, skipped=1)
    assert list(json.loads(file.read_text())["baselines"]) == ["test_it.py::TestIt::test_passes"]


def test_the_fixture_measures_named_blocks_and_a_failed_block_records_nothing(pytester):
    pytester.makeini("[pytest]\ntorch_memory_baselines = data/memory.json")
    pytester.makepyfile(
        test_it="""
        import pytest, torch

        def test_step(torch_memory_baseline):
            with torch_memory_baseline("forward") as m:
                kept = torch.empty(1)
            assert m.retained == 4
            with pytest.raises(ValueError, match="measured twice"), torch_memory_baseline("forward"):
                pass
            with pytest.raises(KeyError), torch_memory_baseline("backward"):
                torch.empty(1)
                raise KeyError
        """
    )
    pytester.runpytest(UPDATE).assert_outcomes(passed=1)
    stored = json.loads((pytester.path / "data" / "memory.json").read_text())
    assert stored == document({f"{NAME}::forward": {MINOR: {"cpu": figures(4, 4)}}})


@pytest.mark.parametrize(
    "data", [codecs.BOM_UTF8 + STORED.replace("\n", "\r\n").encode(), STORED.encode("utf-16")], ids=["bom", "utf-16"]
)
def test_a_file_saved_on_windows_is_read(pytester, file, data):
    file.write_bytes(data)
    pytester.runpytest().assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2}', "has format 2*Upgrade"),
        ('{"name": "some other file"}', 'must hold "format": 1'),
        (f"<<<<<<< HEAD\n{STORED}", "line 1*merge conflict"),
        (STORED.replace("1000", '"1kB"'), "whole bytes"),
        (STORED.replace("retained", "peak"), "'peak' appears twice"),
        (STORED.replace(MINOR, "2.x"), "not a torch minor"),
    ],
    ids=["newer", "foreign", "conflict", "size", "duplicate", "minor"],
)
def test_an_unusable_file_is_explained_and_never_overwritten(pytester, file, text, message):
    file.write_text(text)
    result = pytester.runpytest(UPDATE, "--tb=line")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"*{file.name}*{message}*"])
    assert file.read_text() == text


def test_a_bad_tolerance_setting_is_a_usage_error(pytester):
    result = pytester.runpytest("-o", "torch_memory_tolerance=0.02")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*torch_memory_tolerance*such as '2%'*"])


def test_xdist_workers_record_under_the_plain_test_ids(pytester, file):
    pytester.makepyfile(
        test_it="""
        import pytest, torch

        @pytest.mark.torch_memory(baseline=True)
        @pytest.mark.parametrize("n", [pytest.param(n, marks=pytest.mark.xdist_group(str(n))) for n in range(1, 21)])
        def test_step(n):
            torch.empty(n)
        """
    )
    pytester.runpytest("-n2", "--dist=loadgroup", UPDATE).assert_outcomes(passed=20)
    expected = {f"{NAME}[{n}]": {MINOR: {"cpu": figures(4 * n)}} for n in range(1, 21)}
    assert json.loads(file.read_text()) == document(expected)


def test_processes_that_write_at_once_lose_nothing(tmp_path):
    script = """
import pathlib, sys
from torch_test_utils.memory._baseline_file import BaselineFile, store
print(flush=True)
sys.stdin.read()
for index in range(40):
    with BaselineFile(pathlib.Path(sys.argv[1])).editing() as baselines:
        store(baselines, str(index), sys.argv[2], {"cpu": {"peak": index, "retained": 0}})
"""
    path, minors = tmp_path / "baselines.json", ["2.3", "2.4", "2.5"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", script, path, minor], **pipes) for minor in minors]
    for writer in writers:
        writer.stdout.readline()
        writer.stdout.close()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    expected = {str(index): {minor: {"cpu": figures(index)} for minor in minors} for index in range(40)}
    assert json.loads(path.read_text()) == document(expected)
