"""Check the measurements against the performance targets. A target is skipped if its methods were not run."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.pages import MIB, Verdict
from benchmarks.scope.measure import Comparison, Result
from benchmarks.scope.methods import BASELINE, METHODS
from benchmarks.scope.probes import SIZE, Probes
from benchmarks.scope.workloads import NOISY_WEIGHT_BYTES

# The methods to compare with keep="expensive". They too avoid recomputing matmuls, and need no extra user code to give
# exact gradients.
SELECTIVE_PEERS = ("torch-selective", "remat", "returnn")


def _memory(case: str, target: str, ours: Result, peer: Result, peer_name: str, slack: float) -> Verdict:
    measured = (
        f"{ours.held / MIB:.2f} / {ours.peak / MIB:.2f} MiB against {peer.held / MIB:.2f} / {peer.peak / MIB:.2f}"
        f" ({METHODS[peer_name].label})"
    )
    return Verdict(case, target, measured, ours.held <= slack * peer.held and ours.peak <= slack * peer.peak)


def _ratio(case: str, target: str, ours: Result, other: Result, limit: float) -> Verdict:
    ratio = ours.time_over(other)
    return Verdict(case, target, f"{ratio:.3f} times", ratio <= limit)


def _transformer(model: str, results: dict[str, Result]) -> Iterator[Verdict]:
    if ours := results.get("scope-expensive"):
        case = f'{model}, `keep="expensive"`'
        if exact := [name for name in SELECTIVE_PEERS if name in results and not results[name].differs]:
            best = min(exact, key=lambda name: results[name].held)
            yield _memory(case, "Held and peak within 1% of the best exact peer", ours, results[best], best, 1.01)
        yield _ratio(case, "Time at most 1.05 of no checkpointing", ours, results[BASELINE], 1.05)
    if (ours := results.get("scope-block")) and (peer := results.get("torch-block")):
        case = f"{model}, scope per block"
        yield _memory(case, "Held and peak at most torch checkpoint's", ours, peer, "torch-block", 1)
    yield from _whole_blocks(model, results)


def _whole_blocks(model: str, results: dict[str, Result]) -> Iterator[Verdict]:
    if (ours := results.get("scope-block")) and (peer := results.get("torch-block")):
        yield _ratio(f"{model}, scope per block", "Time at most torch checkpoint's", ours, peer, 1)


def _weight_noise(results: dict[str, Result]) -> Iterator[Verdict]:
    if ours := results.get("scope-cheap"):
        share = ours.held / NOISY_WEIGHT_BYTES
        measured = f"{share:.2%}"
        if peer := results.get("returnn"):
            measured += f"; RETURNN {peer.held / NOISY_WEIGHT_BYTES:.2%}"
        measured += f"; no checkpointing {results[BASELINE].held / NOISY_WEIGHT_BYTES:.2%}"
        yield Verdict("Weight noise under autocast", "Under 2% of the weights' bytes held", measured, share < 0.02)


def _bookkeeping(results: dict[str, Result]) -> Iterator[Verdict]:
    if ours := results.get("scope-block"):
        if peer := results.get("returnn"):
            yield _ratio("100 tiny ops", "Time at most a third of RETURNN's", ours, peer, 1 / 3)
        if peer := results.get("torch-block"):
            yield _ratio("100 tiny ops", "Time at most 1.4 of torch checkpoint's", ours, peer, 1.4)
            yield _ratio("100 tiny ops", "Time at most torch checkpoint's", ours, peer, 1)


def _small_ops(results: dict[str, Result]) -> Iterator[Verdict]:
    if (ours := results.get("scope-block")) and (peer := results.get("torch-block")):
        yield _ratio("Narrow Llama", "Time at most 1.25 of torch checkpoint's", ours, peer, 1.25)


def _probes(probes: Probes) -> Iterator[Verdict]:
    yield Verdict(
        "Replay",
        "Each needed op once per backward, and no other",
        f"needed ops ran {', '.join(map(str, probes.needed_replays))} times; the other {probes.needless_replays}",
        set(probes.needed_replays) == {1} and not probes.needless_replays,
    )
    for case, growth, limit in (
        (f"{10 * SIZE:,} ops against {SIZE:,}", probes.growth_with_ops, 12),
        (f"{5 * SIZE:,} scopes against {SIZE // 2:,}", probes.growth_with_scopes, 11),
    ):
        yield Verdict(case, f"At most {limit} times the time", f"{growth:.1f} times", growth <= limit)
    imported = probes.imports_dynamo
    yield Verdict("First use", "Does not import dynamo", "imported" if imported else "not imported", not imported)


def _exactness(comparisons: list[Comparison]) -> Iterator[Verdict]:
    ours = [name for name, method in METHODS.items() if method.distribution == "checkpoint-scope"]
    exact = [not c.results[name].differs for c in comparisons for name in ours if name in c.results]
    exact += [False for c in comparisons for name in ours if name in c.errors]
    if exact:
        target = "Gradients, buffers and RNG state bit-identical"
        yield Verdict("Every row of the scope", target, f"{sum(exact)} of {len(exact)}", all(exact))


def verdicts(comparisons: list[Comparison], probes: Probes | None) -> Iterator[Verdict]:
    for comparison in comparisons:
        case, results = comparison.case, comparison.results
        if case.model in ("llama", "gpt2") and case.precision == "fp32":
            yield from _transformer(str(case), results)
        elif (case.model, case.precision) in (("resnet", "fp32"), ("llama", "bf16")):
            yield from _whole_blocks(str(case), results)
        elif (case.model, case.precision, case.device) == ("weight-noise", "bf16", "cpu"):
            yield from _weight_noise(results)
        elif case.model == "narrow-llama":
            yield from _small_ops(results)
        elif case.model == "tiny-ops":
            yield from _bookkeeping(results)
    if probes:
        yield from _probes(probes)
    yield from _exactness(comparisons)
