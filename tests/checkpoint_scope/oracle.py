"""Runs a small program with and without the checkpoint scope, from the same seed, and compares the runs bit for bit.

The run without the scope is called the oracle. The cycle collector is off during both runs, because memory that is
freed only by a later collection does not count as saved.

A URL in a test links to the bug report that suggested the test. Most of those are about other checkpointing tools.
"""

import collections
import contextlib
import functools
import gc
from unittest import mock

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from checkpoint_scope import RecomputeError, gradient_checkpoint_scope
from checkpoint_scope._history import History


class SilentlyWrong(AssertionError):
    """A result differs from that of the run without the scope, and the scope raised no error."""


class NotFreed(AssertionError):
    """A tensor made in the scope was still stored after forward."""


class Leaked(AssertionError):
    """The scope kept memory that plain PyTorch frees."""


class Probe:
    """Tracks whether storages are freed. Failures are raised later, so that wrong values are reported first."""

    def __init__(self):
        self.refs, self.not_freed, self.leaked = [], [], []

    def watch(self, tensor, name="x"):
        self.refs.append((name, StorageWeakRef(tensor.untyped_storage())))
        return tensor

    def _survivors(self):
        refs, self.refs = self.refs, []
        assert refs, "nothing was watched"
        return [name for name, ref in refs if not ref.expired()]

    def expect_dropped(self):
        """Expect the watched tensors to be freed by the scope, although plain autograd would still store them."""
        self.not_freed += self._survivors()

    def expect_stored(self):
        """Assert that all watched tensors are still alive, as when the scope was told to keep them."""
        count = len(self.refs)
        assert len(self._survivors()) == count

    def expect_released(self):
        """Expect the watched tensors to be freed, both with and without the scope."""
        self.leaked += self._survivors()


def _run(program, context):
    probe = Probe()
    torch.manual_seed(7)
    was_on = gc.isenabled()
    gc.disable()
    try:
        result = program(context, probe)
    finally:
        if was_on:
            gc.enable()
    cuda_rng = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
    return {"result": result, "rng": torch.get_rng_state(), "cuda rng": cuda_rng}, probe


def _differences(want, got, path=""):
    if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
        for key in want:
            yield from _differences(want[key], got[key], f"{path}.{key}")
    elif isinstance(want, (list, tuple)) and isinstance(got, (list, tuple)) and len(want) == len(got):
        for i, pair in enumerate(zip(want, got, strict=True)):
            yield from _differences(*pair, f"{path}[{i}]")
    elif isinstance(want, torch.Tensor) and isinstance(got, torch.Tensor):
        if (type(want), want.dtype, want.shape) != (type(got), got.dtype, got.shape):
            yield f"{path}: type, dtype or shape"
        elif not torch.equal(_bits(want), _bits(got)):
            yield f"{path}: off by {(want.detach().double() - got.detach().double()).abs().max().item():.3g}"
    elif type(want) is not type(got) or want != got:
        yield f"{path}: expected {want!r}, got {got!r}"


def _bits(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


def as_in_later_runs():
    """Return a context manager in which scopes skip their careful runs, and use what they have learned so far.

    The careful runs are a scope's first runs, in which it makes extra checks for writes that it cannot record.
    """
    return mock.patch.object(History, "begin_careful_op", lambda *args: False)


def check(program, careful_runs=1, **options):
    """Check that `program` gives the same results with and without a scope that is created with `options`.

    The program runs `careful_runs` times as in a scope's first runs, and then once under `as_in_later_runs`.
    """
    want, oracle = _run(program, lambda **_: contextlib.nullcontext())
    assert not oracle.leaked, "broken case: the oracle leaks"
    scope = functools.partial(gradient_checkpoint_scope, **options)
    for _ in range(careful_runs):
        _compare(want, *_run(program, scope))
    with as_in_later_runs():
        _compare(want, *_run(program, scope))


def _compare(want, got, probe):
    wrong = list(_differences(want, got))
    if wrong:
        raise SilentlyWrong("; ".join(wrong[:4]))
    if probe.leaked:
        raise Leaked(f"{len(probe.leaked)} still alive: {sorted(set(probe.leaked))}")
    if probe.not_freed:
        raise NotFreed(f"{len(probe.not_freed)} still stored: {sorted(set(probe.not_freed))}")


def check_refused_if_new(program, message):
    """Check that `program` raises `message` if its scope skips the careful first runs, and is exact with them."""
    with pytest.raises(RecomputeError, match=message):
        check(program, careful_runs=0)
    check(program, careful_runs=2)


def hooks_are_on():
    """Return whether default saved-tensor hooks are installed. If they are, torch refuses a second pair on a tensor."""
    node = torch.ones(1, requires_grad=True).sin().grad_fn
    try:
        node._raw_saved_self.register_hooks(torch.detach, torch.detach)
    except RuntimeError:
        return True
    return False


def modes_are_on():
    return torch._C._len_torch_dispatch_stack() > 0


class CountOps(TorchDispatchMode):
    """Counts ops by their name without the overload."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def leaves(n, shape=(6, 6)):
    return [torch.randn(shape, requires_grad=True) for _ in range(n)]


def finish(out, *sources):
    """Run backward from `out`. Return `out` with the gradients and buffers of `sources`, tensors or modules."""
    out.float().square().sum().backward()
    state = {"out": out.detach()}
    for i, source in enumerate(sources):
        if isinstance(source, nn.Module):
            state[f"grad{i}"] = {name: p.grad for name, p in source.named_parameters()}
            state[f"buffer{i}"] = dict(source.named_buffers())
        else:
            state[f"grad{i}"] = source.grad
    return state


class Square(torch.autograd.Function):
    """Squares its input. In backward, it passes the saved input to the callback `on_unpack`."""

    @staticmethod
    def forward(ctx, x, on_unpack):
        ctx.on_unpack = on_unpack
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        ctx.on_unpack(ctx.saved_tensors[0])
        return 2 * grad * ctx.saved_tensors[0], None
