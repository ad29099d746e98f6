"""Saved-tensor hooks: their stack, their lifetime and what they turn off."""

import gc

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

from tests.upstream.helpers import lost_references, memory_of


class LeftOnUnpack:
    """A pair of hooks whose unpack hook leaves the pair's context."""

    def __init__(self):
        self.packed = 0
        self.active = True
        self.context = saved_tensors_hooks(self.pack, self.unpack)

    def pack(self, tensor):
        self.packed += 1
        return tensor.detach()

    def unpack(self, tensor):
        if self.active:
            self.active = False
            self.context.__exit__(None, None, None)
        return tensor

    def gradient(self):
        x = torch.full((3,), 2.0, requires_grad=True)
        self.context.__enter__()
        try:
            (x * x).sum().backward()
            (x * x).sum()
        finally:
            self.context.__exit__(None, None, None)
        return x.grad.tolist()


@pytest.mark.isolated
@pytest.mark.upstream("pytorch/pytorch#130734")
def test_leaving_the_hooks_inside_the_unpack_hook_does_not_crash():
    class HugePackHook(bytes):
        """Goes back to the system when it is freed, so that a later use crashes at once and not by chance."""

        def __call__(self, tensor):
            return tensor.detach()

    hooks = LeftOnUnpack()
    hooks.context.pack_hook = HugePackHook(64 * 2**20)
    assert hooks.gradient() == [4, 4, 4]
    gc.collect()  # follows the context's reference to the hook


@pytest.mark.upstream("pytorch/pytorch#130734", case="refcount")
def test_leaving_the_hooks_inside_the_unpack_hook_keeps_their_reference_count():
    hooks = LeftOnUnpack()
    with lost_references(hooks.context.pack_hook, hooks.context.unpack_hook) as lost:
        hooks.gradient()
    assert lost == [0, 0], "references lost"


@pytest.mark.upstream("pytorch/pytorch#130734", case="back-after-backward")
def test_hooks_left_during_backward_are_back_when_it_returns():
    hooks = LeftOnUnpack()
    with lost_references(hooks.context.pack_hook, hooks.context.unpack_hook):
        hooks.gradient()
    assert not hooks.active
    assert hooks.packed == 4  # both factors, before backward and after it


def logging_hooks(log, name):
    def pack(tensor):
        log.append(name)
        return tensor.detach()

    return saved_tensors_hooks(pack, lambda tensor: tensor)


@pytest.mark.upstream("pytorch/pytorch#129867")
def test_an_inner_pair_of_hooks_leaves_the_outer_pair_a_say():
    log = []
    with logging_hooks(log, "outer"), logging_hooks(log, "inner"):
        torch.ones(3, requires_grad=True).sin()
    assert sorted(log) == ["inner", "outer"], "hooks that ran"


@pytest.mark.upstream("pytorch/pytorch#129867", case="innermost-only")
def test_only_the_innermost_pair_runs_and_it_gets_every_tensor():
    log = []
    x = torch.ones(3, requires_grad=True)
    with logging_hooks(log, "outer"):
        with logging_hooks(log, "inner"):
            x * x.clone()
        x.sin()
    assert log == ["inner", "inner", "outer"]


@pytest.mark.upstream("pytorch/pytorch#129867", case="node-creation-hook")
def test_a_hook_can_see_each_new_node_with_its_saved_tensors():
    x = torch.ones(3, requires_grad=True).clone()
    saved = []
    with torch.autograd.graph.node_creation_hook(lambda node: saved.append(node._saved_self)):
        x.sin()
    assert [tensor.data_ptr() for tensor in saved] == [x.data_ptr()]


@pytest.mark.upstream("pytorch/pytorch#129867", case="read-innermost")
def test_the_innermost_pair_can_be_read():
    read = torch._C._autograd._top_saved_tensors_default_hooks
    assert read(False) is None
    inner = logging_hooks([], "inner")
    with logging_hooks([], "outer"), inner:
        assert read(False) == (inner.pack_hook, inner.unpack_hook)


def transform_case(name, case, function, expected):
    return pytest.param(function, expected, id=name, marks=pytest.mark.upstream("pytorch/pytorch#141845", case=case))


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        transform_case("grad", None, lambda x: torch.func.grad(lambda x: x.square().sum())(x), [2, 4]),
        transform_case("vjp", None, lambda x: torch.func.vjp(torch.square, x)[1](torch.ones(2))[0], [2, 4]),
        transform_case("jacrev", None, lambda x: torch.func.jacrev(torch.square)(x), [[2, 0], [0, 4]]),
        transform_case("vmap", "vmap-jvp", lambda x: torch.func.vmap(torch.square)(x), [1, 4]),
        transform_case("jvp", "vmap-jvp", lambda x: torch.func.jvp(torch.square, (x,), (torch.ones(2),))[1], [2, 4]),
    ],
)
def test_function_transforms_run_under_hooks(transform, expected):
    with logging_hooks([], "any"):
        result = transform(torch.tensor([1.0, 2.0]))
    assert result.tolist() == expected


@pytest.mark.parametrize(
    "pack",
    [
        pytest.param(lambda tensor: tensor, id="itself", marks=pytest.mark.upstream("pytorch/pytorch#115255")),
        pytest.param(
            torch.Tensor.detach, id="detached", marks=pytest.mark.upstream("pytorch/pytorch#115255", case="detached")
        ),
    ],
)
def test_a_packed_output_is_freed_without_backward(pack):
    with saved_tensors_hooks(pack, lambda tensor: tensor):
        output = torch.ones(3, requires_grad=True).exp()  # saves its own output
    memory = memory_of(output)
    del output
    gc.collect()
    assert memory() is None, "still alive"


@pytest.mark.upstream("pytorch/pytorch#128611")
def test_writing_to_an_unpacked_clone_leaves_the_version_of_the_original():
    x = torch.ones(3, requires_grad=True)
    with saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        y = x.sin()
    with torch.no_grad():
        y.grad_fn._saved_self.add_(1)
    assert x.tolist() == [1, 1, 1]
    assert x._version == 0, "version of the original"


@pytest.mark.isolated
@pytest.mark.upstream("pytorch/pytorch#189160")
def test_reading_a_saved_tensor_whose_pack_hook_raised_does_not_crash():
    def refuse(tensor):
        raise ValueError("refused")

    y = torch.ones(3, requires_grad=True).sin()
    saved = y.grad_fn._raw_saved_self
    with pytest.raises(ValueError, match="refused"):
        saved.register_hooks(refuse, lambda tensor: tensor)
    # The attribute is younger than register_hooks, and cannot crash where it is missing.
    with pytest.raises(RuntimeError if hasattr(type(saved), "data") else AttributeError):
        saved.data


def test_hooks_switch_off_the_check_for_writes_in_place():
    def gradient_after_a_write():
        x = torch.ones(3, requires_grad=True)
        factor = torch.full((3,), 2.0)
        y = x * factor
        factor.add_(1)
        y.sum().backward()
        return x.grad.tolist()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient_after_a_write()
    with logging_hooks([], "any"):
        assert gradient_after_a_write() == [3, 3, 3]  # silently wrong
