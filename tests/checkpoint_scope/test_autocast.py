"""Autocast and the other settings that an op's result depends on."""

import contextlib
import functools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from checkpoint_scope import gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import (
    check,
    finish,
    leaves,
)
from torch_test_utils import measure_memory


def test_cast_made_by_autocast_after_scope():
    """Under autocast the consumer saves its own low-precision copy of the result; that is dropped too."""

    def program(scope, probe):
        class WatchCasts(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                out = func(*args, **(kwargs or {}))
                if func is torch.ops.aten._to_copy.default and out.shape == (6, 6):
                    probe.watch(out, "cast weight")
                return out

        (w,), (x,) = leaves(1), leaves(1, (2, 6))
        with torch.autocast("cpu", dtype=torch.bfloat16):
            with scope():
                noisy = w + torch.randn_like(w)
            with WatchCasts():
                y = F.linear(x, noisy)
        del noisy
        probe.expect_dropped()
        return finish(y, w, x)

    check(program)


def test_autocast_with_cached_weight():
    """A weight cast is cached and reused across scopes. https://github.com/pytorch/pytorch/issues/141896"""

    def program(scope, probe):
        layer, (a,) = nn.Linear(6, 6), leaves(1)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            with scope():
                h = F.gelu(layer(a))
            h = layer(h)
            with scope():
                h = F.gelu(layer(h))
            y = layer(h)
        return finish(y, a, layer)

    check(program)


def test_backward_under_other_autocast():
    """An fp32 island stays fp32 when backward runs in autocast.

    https://github.com/facebookresearch/fairscale/issues/1199
    """

    def program(scope, probe):
        a, b, c = leaves(3)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            with torch.autocast("cpu", enabled=False), scope():
                x = a @ b
            return finish(x * c, a, b, c)

    check(program)


def held_by_linear(view, *, scope_in_autocast):
    """Bytes held by F.linear under autocast for a view of a noisy weight."""
    (w,), (x,) = leaves(1, (128, 128)), leaves(1, (1, 128))
    with measure_memory() as memory:
        with torch.autocast("cpu", enabled=scope_in_autocast), gradient_checkpoint_scope():
            noisy = w + 1
        with torch.autocast("cpu"):
            y = F.linear(x, view(noisy))
        del noisy
    assert y.requires_grad
    return memory.retained


@pytest.mark.parametrize("scope_in_autocast", [True, False])
@pytest.mark.parametrize(
    "view",
    [lambda t: t, lambda t: t.t(), lambda t: t.T[-100:], lambda t: t.transpose(-1, 0)[1::2], lambda t: t.view(128, -1)],
)
def test_cast_of_a_view_is_dropped(view, scope_in_autocast):
    def program(scope, probe):
        (w,), (x,) = leaves(1, (128, 128)), leaves(1, (2, 128))
        with torch.autocast("cpu", enabled=scope_in_autocast), scope():
            noisy = w + torch.randn_like(w)
        with torch.autocast("cpu"):
            y = F.linear(x, view(noisy))
        del noisy
        return finish(y, w, x)

    check(program)
    assert held_by_linear(view, scope_in_autocast=scope_in_autocast) < 2048


def test_casts_of_several_results_are_dropped():
    a, b = leaves(2, (64, 64))
    with measure_memory() as memory, torch.autocast("cpu"):
        with gradient_checkpoint_scope():
            left, right = a.sin(), b.cos()
        y = (left @ right).sum()
        del left, right
    assert y.requires_grad
    assert memory.retained < 100


@pytest.mark.parametrize("change", [lambda t: t.mul_(2), lambda t: t.detach().mul_(2), lambda t: t.data.mul_(2)])
@pytest.mark.parametrize("of_the_cast", [True, False])
def test_cast_of_a_changed_result_is_stored(change, of_the_cast):
    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = a + 1
        if not of_the_cast:
            change(x)
        cast = x.bfloat16()
        if of_the_cast:
            change(cast)
        y = cast * c
        del x, cast
        return finish(y, a, c)

    check(program)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", [torch.complex32, torch.complex128])
def test_complex_cast_after_the_scope_is_dropped(dtype):
    def program(scope, probe):
        a = torch.randn(6, dtype=torch.complex64, requires_grad=True)
        with scope():
            x = a * 2
        y = probe.watch(x.to(dtype)) * a.to(dtype)
        del x
        probe.expect_dropped()
        return finish(y.cfloat().abs(), a)

    check(program)


def test_swap_tensors_within_a_scope_under_autocast():
    with torch.autocast("cpu"), gradient_checkpoint_scope():
        mask, other = torch.ones(6), torch.zeros(6)
        torch.utils.swap_tensors(mask, other)
    assert (mask.sum(), other.sum()) == (0, 6)


def test_default_dtype_of_the_forward_pass_is_used():
    def program(scope, probe):
        (a,) = leaves(1)
        torch.set_default_dtype(torch.float64)
        try:
            with scope():
                x = probe.watch(torch.arange(6) / 7 + torch.rand(6) + torch.ones(6))
        finally:
            torch.set_default_dtype(torch.float32)
        y = x * a
        del x
        probe.expect_dropped()
        return finish(y, a), torch.get_default_dtype()

    check(program)


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


MKLDNN = (lambda: torch.backends.mkldnn.enabled, functools.partial(setattr, torch.backends.mkldnn, "enabled"))


@pytest.mark.parametrize("in_forward", [True, False])
@pytest.mark.parametrize(
    ("read", "write", "value"),
    [
        (*MKLDNN, False),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
        (torch.get_num_threads, torch.set_num_threads, 3),
        (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal, True),
    ],
)
def test_kernel_settings_of_the_forward_pass_are_used(read, write, value, in_forward):
    def program(scope, probe):
        data, kernel, (c,) = torch.randn(4, 16, 32, 32), torch.randn(16, 16, 3, 3), leaves(1, (3,))
        with setting(read, write, value) if in_forward else contextlib.nullcontext(), scope():
            h = F.conv2d(data, kernel).view(-1, 120)
            x = torch.stack([h.sum(), (h.T @ h)[0, 1], (data * 1e-40).max()])
        y = (x * c).sum()
        del x, h
        with contextlib.nullcontext() if in_forward else setting(read, write, value):
            y.backward()
            return c.grad, read()

    check(program, verify=True)


def test_default_device_of_the_backward_pass_is_ignored():
    def program(scope, probe):
        (a,) = leaves(1)
        with scope():
            x = torch.rand(6) + torch.ones(6)
        y, seed = x * a, torch.ones(6, 6)
        del x
        with torch.device("meta"):
            y.backward(seed)
        return a.grad

    check(program)


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.t()])
@pytest.mark.parametrize("width", [16, 300])
@pytest.mark.parametrize("trained", [True, False], ids=["trained", "frozen"])
@pytest.mark.parametrize("scope_in_autocast", [True, False])
def test_casts_of_all_noisy_weights_are_dropped(scope_in_autocast, trained, width, view):
    held = []

    def program(scope, probe):
        weights = [torch.randn(width, width, requires_grad=trained) for _ in range(3)]
        (x,), noise = leaves(1, (1, width)), torch.randn(width, width)
        with measure_memory() as memory:
            with torch.autocast("cpu", enabled=scope_in_autocast), scope():
                noisy = [(w + noise).div_(width) for w in weights]
            with torch.autocast("cpu"):
                y = functools.reduce(F.linear, map(view, noisy), x)
            del noisy
        held.append(memory.retained)
        return finish(y, x, *weights)

    check(program)
    cast_bytes = 2 * width * width
    assert held[1] < cast_bytes / 2
    assert held[0] >= 3 * cast_bytes


@pytest.mark.parametrize("trained", [True, False], ids=["trained", "frozen"])
def test_cast_of_a_reordered_result_is_stored(trained):
    def program(scope, probe):
        w, (x,) = torch.randn(512, 512, requires_grad=trained), leaves(1, (1, 512))
        with scope():
            noisy, other = w + 1, w + 2
        with torch.no_grad():
            noisy[0, [2, 4]] = noisy[0, [4, 2]]
        with torch.autocast("cpu"):
            y = F.linear(x, noisy)
        del noisy, other
        return finish(y, w, x)

    check(program)


def test_frozen_weight_is_not_mistaken_for_one_that_differs_in_one_element():
    def program(scope, probe):
        w, (x,) = torch.randn(300, 300), leaves(1, (1, 300))
        with scope():
            noisy = w + 1
        other = w + 1
        other[-1, -1] = 100
        with torch.autocast("cpu"):
            y = F.linear(x, other)
        del noisy, other
        return finish(y, x)

    check(program)


def test_kept_cast_of_an_earlier_value_is_stored():
    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = a + 1
            cast = x.bfloat16()
            with torch.no_grad():
                x.mul_(2)
        y = cast * c
        del x, cast
        return finish(y, a, c)

    check(program, keep=torch.ops.aten._to_copy)


@pytest.mark.parametrize("within", [True, False])
def test_cast_of_a_result_whose_data_was_replaced_is_stored(within):
    def program(scope, probe):
        a, c = leaves(2, (64, 64))
        signs = a.detach().sign()
        with scope():
            x = a + 1
            original = x.data
            if within:
                x.data = signs
        x.data = signs
        with torch.autocast("cpu"):
            y = F.linear(c, x)
        del x, original
        return finish(y, a, c)

    check(program)


def test_second_derivative_under_autocast_is_exact_without_its_cache():
    """With the cache it is not, under any saved-tensor hooks. The limits page gives this remedy."""

    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            loss = F.linear(a, a).sum()
            with torch.autocast("cpu", cache_enabled=False):
                (slope,) = torch.autograd.grad(loss, a, create_graph=True)
                loss = loss + slope.tanh().sum() + F.linear(a, c).sum()
        return finish(loss, a, c)

    check(program)
