"""Runs torch's sample inputs for every op and module with and without a checkpoint scope, and compares the bits.

    python -m tests.checkpoint_scope.op_sweep --samples 3 --only "linalg.*"

It compares outputs, recomputed outputs, gradients, changed inputs and buffers, and the random generator. The exit
status is 1 if anything differs, other than for the ops in KNOWN. torch's samples need numpy and expecttest.
"""

import argparse
import contextlib
import copy
import faulthandler
import fnmatch
import itertools
import sys
import warnings
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from checkpoint_scope import gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import CountOps

DTYPES = ["float32", "bfloat16", "float16", "float64", "complex64", "complex32", "int64", "uint8", "bool"]
PASSING = ["same", "same as under any mode", "not comparable", "no samples"]
#: These ops are skipped, because their outputs are uninitialised memory.
UNINITIALISED = ["empty*", "new_empty*", "resize_", "resize_as_"]
#: torch uses other kernels for these ops under any dispatch mode (upstream:mode-chooses-other-kernels; see
#: docs/checkpoint-scope-limits.md). In a scope, they must match their results under a dispatch mode that changes
#: nothing.
KNOWN = ["linalg.svdvals", "linalg.eigvalsh", "linalg.cond", "linalg.norm*", "linalg.matrix_norm", "norm.nuc"]
KNOWN += ["nn.functional.cross_entropy", "nn.CrossEntropyLoss", "nn.LinearCrossEntropyLoss", "matmul", "__rmatmul__"]


class ReadInBackward(torch.autograd.Function):
    """Saves any tensors, even those that need no gradient, and copies them to a list in backward."""

    @staticmethod
    def forward(ctx, anchor, seen, *tensors):
        ctx.seen = seen
        ctx.save_for_backward(*tensors)
        return anchor.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.seen += [bits(tensor) for tensor in ctx.saved_tensors]
        return grad, None, *[None] * len(ctx.saved_tensors)


def bits(value):
    """Return a key for `value`. The keys of two tensors are equal only for the same dtype, shape and bits."""
    if not isinstance(value, torch.Tensor):
        return repr(value) if isinstance(value, (bool, int, float, complex, str)) else type(value).__name__
    dense = value.detach() if value.layout == torch.strided else value.detach().to_dense()
    flat = dense.resolve_conj().resolve_neg().reshape(-1)
    data = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat).view(torch.uint8).numpy().tobytes()
    return value.dtype, value.layout, tuple(value.shape), value.requires_grad, data


def tensors_in(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def fresh(tensor):
    """Return a copy of `tensor` that is an autograd leaf, with the same strides and its own memory."""
    return copy.deepcopy(tensor.detach()).requires_grad_(tensor.requires_grad)


def run(scope, function, arguments, place, autocast):
    """Run one forward and backward pass of `function`, and return everything that can be observed of it.

    `place` is "inside" to call the function in the scope, "on results" to call it there on copies of its arguments
    that the scope made, and "after" to call it on such copies once the scope has closed.
    """
    is_module = isinstance(function, torch.nn.Module)
    function = copy.deepcopy(function) if is_module else function
    originals = tree_map_only(torch.Tensor, fresh, arguments)
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        with scope():
            args, kwargs = originals if place == "inside" else tree_map_only(torch.Tensor, torch.clone, originals)
            outputs = None if place == "after" else function(*args, **kwargs)
        if place == "after":
            outputs = function(*args, **kwargs)
    seen = {"outputs": [bits(output) for output in tree_leaves(outputs)], "recomputed outputs": []}
    seen["inputs"] = [bits(tensor) for tensor in tensors_in((args, kwargs))]
    outputs = tensors_in(outputs)
    losses = [ReadInBackward.apply(torch.ones((), requires_grad=True), seen["recomputed outputs"], *outputs)]
    losses += [weighted_sum(output) for output in outputs if output.requires_grad]
    del args, kwargs, outputs
    torch.autograd.backward(losses)
    leaves = tensors_in(originals) + (list(function.parameters()) if is_module else [])
    seen["gradients"] = [bits(leaf.grad) for leaf in leaves if leaf.is_leaf]
    seen["buffers"] = [bits(buffer) for buffer in function.buffers()] if is_module else []
    seen["generator"] = bits(torch.get_rng_state())
    return seen


def weighted_sum(output):
    dense = output if output.layout == torch.strided else output.to_dense()
    real = (dense.cfloat().abs() if dense.is_complex() else dense).float()
    return (real * torch.linspace(1, 2, real.numel()).view(real.shape)).sum()


def compare(*case, is_known=False, scope=gradient_checkpoint_scope):
    """Run `case` with and without `scope`. Return one of the verdicts in PASSING, or a description of the failure.

    A case is "not comparable" if it raises in plain torch, or if its results vary between plain runs.
    """
    try:
        want = run(contextlib.nullcontext, *case)
    except Exception:
        return "not comparable"
    try:
        got = run(scope, *case)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
    if got == want:
        return "same"
    if is_known and got == run(CountOps, *case):
        return "same as under any mode"
    if any(run(contextlib.nullcontext, *case) != want for _ in range(50)):  # lstsq varies only now and then
        return "not comparable"
    return "different " + ", ".join(key for key in want if want[key] != got[key])


def spread(samples, count):
    """Return at most `count` of `samples`, evenly spaced.

    The first `count` would be a poor choice, because torch lists special cases, such as empty tensors, together.
    """
    samples = list(samples)
    return samples if count is None or len(samples) <= count else samples[:: -(-len(samples) // count)]


def op_cases(info, dtype, count):
    if dtype not in info.supported_dtypes("cpu"):
        return
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    for requires_grad in [False, True] if differentiable and (dtype.is_floating_point or dtype.is_complex) else [False]:
        for sample in spread(info.sample_inputs("cpu", dtype, requires_grad=requires_grad), count):
            arguments = (sample.input, *sample.args), sample.kwargs
            yield info, arguments, "inside"
            if requires_grad:
                yield info, arguments, "after"
            if info.inplace_variant is not None and not sample.broadcasts_input:
                yield info.inplace_variant, arguments, "on results"


def module_cases(info, dtype, count):
    if dtype not in info.dtypes:
        return
    for training in [True, False] if info.train_and_eval_differ else [True]:
        for sample in spread(info.module_inputs_func(info, "cpu", dtype, True, training), count):
            if sample.forward_input is not None:
                module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                arguments = sample.forward_input.args, sample.forward_input.kwargs
                for place in ("on results", "after"):
                    yield module.to(dtype).train(training), arguments, place


def subjects():
    """Yield each op's and module's name, with a function of (dtype, count) that yields its test cases."""
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    for info in op_db:
        name = ".".join(filter(None, [info.name, info.variant_test_name]))
        if not matches(name, UNINITIALISED):
            yield name, lambda *args, info=info: op_cases(info, *args)
    for info in module_db:
        yield info.name, lambda *args, info=info: module_cases(info, *args)


def matches(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def verdicts(name, cases_of, dtypes, count):
    """Yield the verdict and a description for each case. float32 and bfloat16 cases also run under autocast."""
    for dtype in dtypes:
        torch.manual_seed(0)
        try:
            cases = list(cases_of(getattr(torch, dtype), count))
        except Exception:  # torch cannot make these samples on this machine
            yield "no samples", dtype
            continue
        for case, autocast in itertools.product(cases, [False, True] if dtype in ("float32", "bfloat16") else [False]):
            verdict = compare(*case, autocast, is_known=matches(name, KNOWN))
            yield verdict, f"{dtype}{' under autocast' * autocast}, {case[2]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="names of ops or modules")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES, metavar="DTYPE")
    parser.add_argument("--samples", type=int, help="the most samples for each op and dtype (default: all)")
    parser.add_argument("--part", type=int, nargs=2, default=(1, 1), metavar=("I", "N"), help="run part I of N")
    options = parser.parse_args()
    chosen = [subject for subject in subjects() if matches(subject[0], options.only)]
    chosen = chosen[options.part[0] - 1 :: options.part[1]]
    if not chosen:
        parser.error("no op or module matches")
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    counts = Counter()
    for name, cases_of in chosen:
        faults = {}
        for verdict, case in verdicts(name, cases_of, options.dtypes, options.samples):
            if verdict not in PASSING:
                faults.setdefault(verdict, {})[case] = None
            counts[verdict if verdict in PASSING else "FAILED"] += 1
        for verdict, cases in faults.items():
            print(f"{name}: {verdict} ({'; '.join(list(cases)[:4])})", flush=True)
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    print(f"torch {torch.__version__}, {len(chosen)} ops and modules: {summary}")
    return int(counts["FAILED"] > 0 or counts["same"] == 0)


if __name__ == "__main__":
    sys.exit(main())
