"""Compares random programs with and without the scope, bit for bit.

    python -m tests.checkpoint_scope.random_programs --count 20000

Each program is run four times, because a scope makes extra checks in its first two runs and later runs need testing
too. A program's shapes, branches and writes can change from run to run. A program that fails is shrunk and printed as a
script, to be run from the repository's root.
"""

import argparse
import contextlib
import re
import sys
from collections import Counter
from dataclasses import dataclass

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import checkpoint_scope
from checkpoint_scope._history import history_of
from tests.checkpoint_scope.program_generator import VARIABLE, Statement, flatten, generate, render, substitute
from tests.checkpoint_scope.program_runtime import FILENAME, no_scope, run

RUNS = 4
UNSEEN_WRITE = re.compile(r"poke\(|\.data\b")
NAMES_THE_SCOPE = re.compile(rf"^RuntimeError: .*{FILENAME}\D{{1,8}}\d+", re.DOTALL)
NEVER_REPLAYED = re.compile(r"aten\.(_foreach_\w+_|resize_|set_|rrelu\w+|\w+_backward)\.|aten\.(sort\.values|mul\.out)")
IN_PLACE_ERROR = re.compile(r"^RuntimeError: .*modified (by an )?inplace", re.DOTALL)


@dataclass(frozen=True)
class Verdict:
    kind: str
    detail: str = ""

    @property
    def failed(self):
        return self.kind not in ("recomputed", "stored", "same error", "refused", "leaked by torch too")


class InputWatcher(TorchDispatchMode):
    """Detects, on plain autograd, whether a tensor that a scope read as input is modified after the scope ends."""

    def __init__(self):
        super().__init__()
        self.depth = self.keeping = 0
        self.made, self.read, self.inputs = set(), set(), set()
        self.changed = False

    @contextlib.contextmanager
    def scope(self, enabled=True, keep=None, **options):
        self.depth += enabled
        self.keeping += keep is not None
        try:
            yield
        finally:
            self.depth -= enabled
            self.keeping -= keep is not None
            if not self.depth:
                self.inputs |= self.read - self.made
                self.made, self.read = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        if given.get("training"):
            written += [given.get("running_mean"), given.get("running_var")]
        self.changed |= bool(self.storages(written) & self.inputs)
        read = self.storages(given)
        result = func(*args, **kwargs)
        if self.depth:
            self.read |= read
            # A tensor that the scope stores instead of recomputing counts as an input of later ops, like a tensor from
            # outside the scope.
            if self.keeping or not torch._C._is_fwd_grad_enabled() or NEVER_REPLAYED.match(str(func)):
                self.made -= self.storages(written)
            else:
                self.made |= self.storages(result) - read
        return result

    @staticmethod
    def storages(values):
        tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
        return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}


def may_be_refused(source, number):
    """Return whether the scope is allowed to raise an error in run `number` of the program `source`.

    It is allowed only after the first two runs, in which the scope makes extra checks. The program must also depend on
    the run number, and either modify an input of a scope or write in a way that torch cannot detect.
    """
    if number < 2 or not re.search(r"\brun\b", source):
        return False
    watcher = InputWatcher()
    run(source, watcher.scope, number, around=lambda: watcher)
    return watcher.changed or bool(UNSEEN_WRITE.search(source))


def error_kind(outcome):
    """Return the line and message of the error in `outcome`, without numbers such as addresses and counters."""
    if outcome.error is None:
        return None
    if IN_PLACE_ERROR.match(outcome.error):
        return outcome.error_line, "in-place error"
    return outcome.error_line, re.sub(r"\d+", "N", outcome.error.splitlines()[0])


def judge(source, scope=None):
    """Run `source` RUNS times. Return the verdict of the first run that fails or is refused, or else of the last."""
    history_of.cache_clear()  # scope histories are keyed by source location, and all programs share one file name
    for number in range(RUNS):
        verdict = judge_run(source, scope or checkpoint_scope.gradient_checkpoint_scope, number)
        if verdict.failed or verdict.kind == "refused":
            return Verdict(verdict.kind, f"run {number}: {verdict.detail}")
    return verdict


def judge_run(source, scope, number):
    """Run `source` with and without `scope`, and return a `Verdict` on how the two runs compare."""
    want, got = run(source, no_scope, number), run(source, scope, number)
    if any(a != b for a, b in zip(want.shown, got.shown, strict=False)):
        return Verdict("different value", "a value given to show() differs")
    if error_kind(got) != error_kind(want):
        detail = f"line {want.error_line} without the scope: {want.error}\nline {got.error_line} with it: {got.error}"
        if not (got.error and got.in_backward and NAMES_THE_SCOPE.match(got.error)):
            return Verdict("different error" if got.error else "missing error", detail)
        if want.error and got.error_line == want.error_line:
            return Verdict("same error")
        return Verdict("refused") if may_be_refused(source, number) else Verdict("needless refusal", detail)
    if want.in_backward:
        # Backward raised in both runs. Nothing else can be compared: the gradients are incomplete, and the autograd
        # engine keeps the rest of the failed pass in its queue. Another pass empties that queue, so that its tensors do
        # not count against the next run.
        torch.ones(1, requires_grad=True).sin().backward()
        return Verdict("same error")
    if different := [name for name in want.state if want.state[name] != got.state[name]]:
        return Verdict("different value", f"{', '.join(different)}: value or gradient differs")
    # Plain torch sometimes leaks a graph, as after `view.addmm_(a, view)`. With a scope, that graph also keeps the
    # inputs for recomputation alive and the hooks on, which is not the scope's fault.
    if want.leaked and (got.leaked > want.leaked or got.hooks_left):
        return Verdict("leaked by torch too")
    if got.leaked > want.leaked:
        return Verdict("leak", f"{got.leaked - want.leaked} more storages outlive the program")
    if got.hooks_left:
        return Verdict("hooks left", "saved-tensor hooks are still on after the program")
    if want.error:
        return Verdict("same error")
    dropped = any(a < b for a, b in zip(got.alive_at_backward, want.alive_at_backward, strict=True))
    return Verdict("recomputed" if dropped else "stored")


def simplifications(statement):
    yield []
    if statement.text.startswith(("with ", "if ")):
        yield list(statement.body)
    if statement.text.startswith("with scope(") and statement.text != "with scope():":
        yield [Statement("with scope():", statement.body)]
    name, _, expression = statement.text.partition(" = watch(")
    if expression and expression != "p1 + 1)":
        yield [Statement(f"{name} = watch(p1 + 1)")]
    if not statement.body:
        for name in list(VARIABLE.finditer(statement.text))[bool(expression) :]:
            if not statement.text.startswith("del "):
                yield [Statement(f"{statement.text[: name.start()]}p1{statement.text[name.end() :]}")]


def shrink(statements, kind, scope=None):
    """Simplify `statements` one at a time, for as long as the program still gets a verdict of `kind`."""
    while True:
        before = statements
        for position in reversed(range(len(list(flatten(statements))))):
            lines = list(flatten(statements))
            if position >= len(lines):
                continue
            statement = lines[position][1]
            for simpler in simplifications(statement):
                candidate = substitute(statements, statement, simpler)
                if candidate != statements and judge(render(candidate), scope).kind == kind:
                    statements = candidate
                    break
        if statements == before:
            return statements


def reproducer(seed, statements, verdict, scope=None):
    """Shrink the failing program `statements`, and return a script that reproduces the failure."""
    source = render(shrink(statements, verdict.kind, scope))
    detail = "".join(f"# {line}\n" for line in judge(source, scope).detail.splitlines())
    return (
        f"# Seed {seed} on torch {torch.__version__}: {verdict.kind}\n{detail}"
        f"from tests.checkpoint_scope.random_programs import check\n\ncheck('''\\\n{source}''')\n"
    )


def check(source, scope=None):
    verdict = judge(source, scope)
    assert not verdict.failed, f"{verdict.kind}: {verdict.detail}"
    return verdict


def survey(seeds, counts, max_reports=1):
    """Count the verdicts for `seeds` in `counts`. Yield a reproducer for the first `max_reports` failures of a kind."""
    for seed in seeds:
        statements = generate(seed)
        verdict = judge(render(statements))
        counts[verdict.kind] += 1
        if verdict.failed and counts[verdict.kind] <= max_reports:
            yield reproducer(seed, statements, verdict)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=1000, help="how many programs to run")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first program")
    parser.add_argument("--reports", type=int, default=3, help="how many failures of each kind to shrink and print")
    options = parser.parse_args()
    if options.count < 1 or options.reports < 1:
        parser.error("--count and --reports must be at least 1")
    torch.set_num_threads(1)
    counts, seeds = Counter(), range(options.seed, options.seed + options.count)
    for start in range(0, len(seeds), 500):
        for report in survey(seeds[start : start + 500], counts, options.reports):
            print(report, flush=True)
        summary = ", ".join(f"{count} {kind}" for kind, count in counts.most_common())
        print(f"# torch {torch.__version__}, {counts.total()} programs: {summary}", flush=True)
    return any(Verdict(kind).failed for kind in counts)


if __name__ == "__main__":
    sys.exit(main())
