import copy
import dataclasses
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.torch_test_utils.memory.helpers import N, tensor
from torch_test_utils import MeasurementError, MemoryCheckError, assert_same_with_less_memory


def blocks(device="cpu"):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(), nn.Linear(64, 8)) for _ in range(6))
    ).to(device)


def train(model, call=lambda block, x: block(x)):
    def step():
        x = torch.randn(128, 8, device=model[0][0].weight.device)
        for block in model:
            x = call(block, x)
        x.sum().backward()
        return {"output": x}

    return step


def checkpointed(**options):
    return lambda block, x: checkpoint(block, x, use_reentrant=False, **options)


def wasteful(step):
    """The same step with a higher peak."""

    def run():
        tensor(100)
        return step()

    return run


def test_checkpointing_is_the_same_with_less_memory(torch_device):
    model = blocks(torch_device)
    a, b = assert_same_with_less_memory(train(model), train(model, checkpointed()), params=model, fraction=0.5)
    assert 0 < b.peak < 0.5 * a.peak


def test_a_recompute_with_other_random_numbers_is_caught_by_gradient_name():
    model = blocks()
    with pytest.raises(MemoryCheckError) as failure:
        assert_same_with_less_memory(train(model), train(model, checkpointed(preserve_rng_state=False)), params=model)
    assert "gradient of params.0.0.weight differs" in str(failure.value)
    assert "RNG state of torch on cpu differs" in str(failure.value)
    assert "output" not in str(failure.value)


def test_the_peak_must_be_strictly_below_the_fraction():
    def a():
        return tensor(4).shape[0] // 4

    def b():
        return tensor(2).shape[0] // 2

    assert_same_with_less_memory(a, b, params=(), fraction=0.501)
    with pytest.raises(MemoryCheckError, match=r"below 50\.0% of a, but needs 50\.0%: 8\.00 KiB.*\n.*\n.*aten::empty"):
        assert_same_with_less_memory(a, b, params=(), fraction=0.5)


@dataclasses.dataclass
class Result:
    value: object


X = torch.tensor([1.0, float("nan")])


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (X, X + 1e-6, "output differs"),
        (X, X.double(), "output differs: .*dtype"),
        (X, X[None], "output differs: .*shape"),
        (X, None, "a gives a tensor of shape"),
        ([X, X], [X], r"output\[1\] comes only from a"),
        ({"k": (Result(1.0),)}, {"k": (Result(2.0),)}, r"output\['k'\]\[0\]\.value differs"),
        ("yes", "no", "a gives 'yes', b gives 'no'"),
    ],
)
def test_outputs_are_compared_exactly(a, b, message):
    x = torch.ones(1)
    assert_same_with_less_memory(wasteful(lambda: a), lambda: (x.neg(), a)[1], params=())
    with pytest.raises(MemoryCheckError, match=message):
        assert_same_with_less_memory(wasteful(lambda: a), lambda: (x.neg(), b)[1], params=())


def test_tolerances():
    assert_same_with_less_memory(wasteful(lambda: X), lambda: X + 1e-6, params=(), atol=1e-5)
    with pytest.raises(MemoryCheckError):
        assert_same_with_less_memory(wasteful(lambda: X), lambda: X + 1e-4, params=(), rtol=1e-5)


def test_outputs_in_a_shared_buffer_are_compared_as_they_were():
    buffer = torch.zeros(1)
    with pytest.raises(MemoryCheckError, match="output differs"):
        assert_same_with_less_memory(wasteful(lambda: buffer.fill_(1)), lambda: buffer.fill_(2), params=())


def test_a_gradient_that_only_one_variant_gives_is_a_difference():
    u, v = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    with pytest.raises(MemoryCheckError, match=r"gradient of params\[1\] differs: .* b gives None"):
        assert_same_with_less_memory(
            wasteful(lambda: (u * v).sum().backward()), lambda: (u * v.detach()).sum().backward(), params=[u, v]
        )


GENERATOR = torch.Generator()


@pytest.mark.parametrize(
    ("draw", "name"),
    [
        (lambda: torch.rand(1), "torch on cpu"),
        (random.random, "Python's random"),
        (lambda: torch.rand(1, generator=GENERATOR), r"generators\[0\]"),
    ],
)
def test_each_generator_is_reset_and_compared(draw, name):
    options = {"params": (), "generators": [GENERATOR]}
    assert_same_with_less_memory(wasteful(draw), lambda: (tensor(), draw())[1], **options)
    with pytest.raises(MemoryCheckError, match=f"^the RNG state of {name} differs"):
        assert_same_with_less_memory(wasteful(draw), lambda: (tensor(), draw(), draw())[1], **options)


def test_all_state_is_reset_for_each_run_and_put_back_after():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model.register_buffer("calls", torch.zeros(()))
    gradient = model[0].weight.grad = torch.ones(4, 4)
    before, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def step():
        model.calls = model.calls + 1
        output = model(torch.randn(8, 4)) * model.calls
        output.exp().sum().backward()
        model[0].weight.data -= model[0].weight.grad
        return output

    assert_same_with_less_memory(wasteful(step), step, params=model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].weight.grad is gradient
    assert gradient.eq(1).all()
    assert model[0].bias.grad is None
    assert torch.equal(torch.get_rng_state(), rng)


def test_statistics_that_a_recompute_updates_twice_are_a_difference():
    norm, x = nn.BatchNorm1d(4), torch.randn(8, 4)
    with pytest.raises(MemoryCheckError, match=r"value of params\.running_mean differs"):
        assert_same_with_less_memory(
            wasteful(lambda: norm(x).sum().backward()), lambda: checkpointed()(norm, x).sum().backward(), params=norm
        )


def test_each_variant_may_have_its_own_model():
    model = blocks()
    twin = copy.deepcopy(model)
    assert_same_with_less_memory(train(model), train(twin, checkpointed()), params=model, params_b=twin)
    with pytest.raises(MemoryCheckError, match="b gives None"):
        assert_same_with_less_memory(train(model), train(twin, checkpointed()), params=model)
    with pytest.raises(ValueError, match="params_b holds 4"):
        assert_same_with_less_memory(train(model), train(twin), params=model, params_b=twin[0])


def test_a_cache_filled_by_the_first_run_is_not_a_saving():
    cache = []

    def step():
        if not cache:
            cache.append(tensor(100))
        return torch.ones(N)

    with pytest.raises(MemoryCheckError, match=r"needs 100\.0%"):
        assert_same_with_less_memory(step, step, params=())


@pytest.mark.parametrize(
    ("a", "b", "params", "message"),
    [
        (tensor, tensor, nn.Linear(1, 1), "left no gradient"),
        (wasteful(lambda: None), tensor, (), "nothing to compare"),
        (lambda: X.view(-1), tensor, (), "allocated nothing"),
        (wasteful(lambda: 1), lambda: 1, (), "saw no torch op"),
    ],
)
def test_a_comparison_of_nothing_never_passes(a, b, params, message):
    with pytest.raises(MeasurementError, match=message):
        assert_same_with_less_memory(a, b, params=params)


def test_parameters_from_an_exhausted_iterator_are_refused():
    parameters = nn.Linear(1, 1).parameters()
    list(parameters)
    with pytest.raises(ValueError, match="params is an empty iterator"):
        assert_same_with_less_memory(tensor, tensor, params=parameters)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fraction": 0}, ValueError, "fraction=0"),
        ({"fraction": "70%"}, ValueError, "such as 0.7"),
        ({"fraction": 70}, ValueError, "such as 0.7"),
        ({"warmup": -1}, ValueError, "warmup"),
        ({"params": ["weight"]}, TypeError, "holds a str"),
        ({"params": torch.ones(1, requires_grad=True) * 2}, ValueError, "not a leaf"),
        ({}, TypeError, "output has type object, which cannot be compared"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        assert_same_with_less_memory(wasteful(object), wasteful(object), **{"params": ()} | options)


def test_a_buffer_registered_by_a_run_does_not_push_a_gradient_out_of_the_comparison():
    module, x = nn.Linear(1, 1), torch.ones(1, requires_grad=True)

    def step(factor, count):
        module.register_buffer("cache", torch.ones(1))
        tensor(count)
        (module.weight + factor * x).sum().backward()

    with pytest.raises(MemoryCheckError, match=r"gradient of params\[1\] differs"):
        assert_same_with_less_memory(lambda: step(1, 2), lambda: step(2, 1), params=[module, x])
