"""Runs a small program from one seed, without and with the scope, and compares the runs bit for bit.

The cycle collector is off meanwhile: memory that comes back only at some later collection has not been saved.
A URL in a test names the report that suggested it; most are about other checkpointing tools.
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
    """A result differs from the oracle and nothing was raised."""


class NotFreed(AssertionError):
    """A tensor made in the scope was still stored after forward."""


class Leaked(AssertionError):
    """Memory that plain PyTorch gives back was kept."""


class Probe:
    """Watches storages. Verdicts are deferred so that wrong values are reported first."""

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
        """The saving that the scope promises; nullcontext does not achieve it."""
        self.not_freed += self._survivors()

    def expect_stored(self):
        """The opposite of the saving, for what the scope is told to keep."""
        count = len(self.refs)
        assert len(self._survivors()) == count

    def expect_released(self):
        """Something that nullcontext achieves as well."""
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
    """A context in which scopes apply what they have learned so far, and act as if their careful runs were over."""
    return mock.patch.object(History, "begin_careful_op", lambda *args: False)


def check(program, careful_runs=1, **options):
    """Compare with the oracle, in a scope's first runs and in a later one. `options` are those of the scope."""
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
    """The program is exact if a scope's first runs show what it does. If only a later run does, that run raises."""
    with pytest.raises(RecomputeError, match=message):
        check(program, careful_runs=0)
    check(program, careful_runs=2)


def hooks_are_on():
    """Asks torch itself, which lets a saved tensor have only one pair of hooks."""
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
    """Backpropagate; return the output with the gradients and buffers of tensors and modules."""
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
    """Squares its input and shows the unpacked tensor to a callback during backward."""

    @staticmethod
    def forward(ctx, x, on_unpack):
        ctx.on_unpack = on_unpack
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        ctx.on_unpack(ctx.saved_tensors[0])
        return 2 * grad * ctx.saved_tensors[0], None
