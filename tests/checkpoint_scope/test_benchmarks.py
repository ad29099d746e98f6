"""The demo runs, and the benchmark's verdicts follow its measurements."""

import pytest

from benchmarks import demo, pages
from benchmarks.scope import targets
from benchmarks.scope.measure import Comparison, Result
from benchmarks.scope.worker import Trainer
from benchmarks.scope.workloads import NOISY_WEIGHT_BYTES, Case


def test_demo_finds_equal_gradients(monkeypatch, capsys):
    monkeypatch.setenv("KINETO_LOG_LEVEL", "6")
    monkeypatch.setattr(demo, "WIDTH", 16)
    monkeypatch.setattr(demo, "STEPS", 1)
    assert demo.main() == 0
    assert capsys.readouterr().out.count("  equal\n") == 4


def test_footprint_counts_what_forward_holds():
    plain, scoped = (Trainer(Case("weight-noise"), method).footprint() for method in ("none", "scope-cheap"))
    assert NOISY_WEIGHT_BYTES <= plain.held < 1.01 * NOISY_WEIGHT_BYTES < plain.peak
    assert scoped.held < 0.02 * NOISY_WEIGHT_BYTES
    assert scoped.digests == plain.digests


@pytest.mark.parametrize(
    ("ours", "memory_time_and_exactness"),
    [
        (Result(707, 909, [], [1.0, 2.1, 9.0]), [True, True, True]),
        (Result(708, 900, [], [1.0, 2.0, 1.0]), [False, True, True]),
        (Result(700, 910, [], [1.0, 2.0, 1.0]), [False, True, True]),
        (Result(700, 900, [], [1.0, 2.2, 1.1]), [True, False, True]),
        (Result(700, 900, ["buffers"], [1.0, 2.0, 1.0]), [True, True, False]),
    ],
)
def test_targets_are_set_by_the_best_exact_peer(ours, memory_time_and_exactness):
    seconds = [1.0, 2.0, 1.0]
    results = {
        "none": Result(2000, 2000, [], seconds),
        "scope-expensive": ours,
        "torch-selective": Result(700, 900, [], seconds),
        "remat": Result(600, 800, ["gradients"], seconds),
        "returnn": Result(1000, 1000, [], seconds),
    }
    verdicts = list(targets.verdicts([Comparison(Case("gpt2"), results)], None))
    assert [verdict.met for verdict in verdicts] == memory_time_and_exactness
    assert pages.target_table(verdicts).count("missed") == memory_time_and_exactness.count(False)


def test_rewriting_the_page_keeps_its_prose(tmp_path):
    page, start, end = tmp_path / "page.md", "<!-- scope results: start -->", "<!-- scope results: end -->"
    page.write_text(f"before\n{start}\nold\n{end}\nafter\n")
    pages.rewrite(page, "scope", "new")
    assert page.read_text() == f"before\n{start}\nnew\n{end}\nafter\n"
    page.write_text("no markers")
    with pytest.raises(SystemExit, match="no place for the results"):
        pages.rewrite(page, "scope", "new")
    assert page.read_text() == "no markers"
