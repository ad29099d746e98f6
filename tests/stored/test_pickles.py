"""What a release pickled loads with today's code, and works."""

import asyncio
import copy
import json
import os
import pickle
import pydoc

import pytest
import torch

import checkpoint_scope
import frontend_hooks
import torch_test_utils
from tests.stored import samples


@pytest.fixture(params=["as stored", "saved again"])
def load(stored, request):
    def load(name):
        value = pickle.loads((stored / "pickles" / f"{name}.pickle").read_bytes())
        return value if request.param == "as stored" else pickle.loads(pickle.dumps(value))

    return load


def train(model, forward=None):
    """The output and gradients of one step, and the report on its scopes."""
    torch.manual_seed(1)
    model.zero_grad()
    with checkpoint_scope.report() as report:
        output = (forward or model)(torch.randn(2, 3, 4))
    output.square().sum().backward()
    return [output, *(parameter.grad for parameter in model.parameters())], report


def with_weights_of(model, plain):
    plain.load_state_dict(model.state_dict())
    return plain


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "scopes", "keeps"),
    [
        ("applied", ["0", "1"], False),
        ("applied-expensive", ["block:0", "block:1"], True),
        ("applied-ops", ["0", "1"], True),
        ("applied-predicate", ["0", "1"], True),
    ],
)
def test_an_applied_model_trains_exactly_and_its_handle_removes_the_scopes(load, name, scopes, keeps):
    model, handle = load(name)
    expected, _ = train(with_weights_of(model, samples.network()))
    actual, report = train(model)
    assert_identical(actual, expected)
    assert [scope.name for scope in report.scopes] == scopes and report.dropped > 0
    assert any("keep=" in reason for reason in report.scopes[0].stored) == keeps

    assert handle.names == ("0", "1")
    handle.remove()
    assert train(model)[1].scopes == ()
    assert b"checkpoint_scope" not in pickle.dumps(model)


def test_an_applied_encoder_layer_trains_and_infers_exactly(load):
    layer = load("applied-encoder-layer")
    plain = with_weights_of(layer, samples.encoder_layer())
    actual, report = train(layer)
    assert_identical(actual, train(plain)[0])
    assert report.dropped > 0
    x = torch.randn(2, 3, 4)
    with torch.no_grad():
        assert_identical(layer.eval()(x), plain.eval()(x))


def test_scopes(load):
    enabled, disabled = load("scopes")
    model = samples.network()
    expected, _ = train(model)
    for scope, names in ((enabled, ["stored"]), (disabled, [])):
        actual, report = train(model, scope(model.forward))
        assert_identical(actual, expected)
        assert [each.name for each in report.scopes] == names


def test_report(load):
    report, as_released = load("report")
    today = json.loads(json.dumps(report.as_dict()))
    assert (report.dropped, report.pinned, report.net) == tuple(as_released[k] for k in ("dropped", "pinned", "net"))
    for scope, released in zip(today["scopes"], as_released["scopes"], strict=True):
        assert {key: scope[key] for key in released} == released
    assert report.dropped > 0 and "net saving" in str(report)


def test_a_hooked_object_keeps_its_hooks_in_order_and_its_handles_work(load):
    scaler, handles, spent, infos, real_class = load("hooked-object")
    assert real_class is samples.Scaler
    assert infos == frontend_hooks.list_hooks(scaler)
    assert (scaler.scale(1), copy.deepcopy(scaler).scale(1), samples.Scaler().scale(1)) == (-19, -19, 10)
    with pytest.raises(TypeError):
        scaler(None)
    assert (scaler(1), scaler.calls) == (10, 2)

    spent.remove()
    infos[0].handle.remove()
    assert scaler.scale(1) == 21
    for handle in handles:
        handle.remove()
    assert type(scaler) is samples.Scaler and scaler.scale(1) == 10


def test_hooked_methods_of_other_kinds(load):
    scaler, static, later = load("hooked-methods")
    assert (scaler.scale(1), scaler.scale_static(1), static(1), asyncio.run(later(1))) == (101, 11, 11, 11)
    frontend_hooks.remove_hooks(scaler)
    assert (scaler.scale(1), static(1)) == (100, 10)


def test_hooked_objects_of_other_kinds(load):
    frozen, stack = load("hooked-frozen-and-list")
    assert (frozen, frozen.scale(2), stack, stack.total()) == (samples.Frozen(3), 7, [1, 2], 4)


def test_a_hooked_and_applied_model(load, stored):
    for model in (load("hooked-and-applied"), torch.load(stored / "pickles/hooked-and-applied.pt", weights_only=False)):
        plain = with_weights_of(model, samples.network())
        actual, report = train(model)
        assert_identical(actual, train(plain, lambda x, plain=plain: plain(x) * 2 + 1)[0])
        assert report.dropped > 0


def test_capture(load):
    record = load("capture")
    assert {name: [each.tolist() for each in calls] for name, calls in record.items()} == {"0": [[0, 2]]}
    (inputs,) = record.inputs["0"]
    assert (inputs.args[0].tolist(), inputs.kwargs) == ([-1, 2], {})


def test_measurement(load, tmp_path):
    measurement, usage, allocation = load("measurement")
    assert (measurement.retained, usage.retained, allocation.size) == (4000, 4000, 4000)
    assert 8000 <= measurement.peak == usage.peak == sum(each.size for each in measurement.alive_at_peak)
    assert (allocation.op, allocation.location.function) == ("aten::mul", "utils_objects")
    assert "aten::mul at" in measurement.report()
    measurement.save_timeline(tmp_path / "timeline.svg")
    assert "aten::mul" in (tmp_path / "timeline.svg").read_text(encoding="utf-8")


@pytest.mark.skipif(os.name == "nt", reason="the pickle holds a PosixPath")
def test_memory_baseline(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    minor = ".".join(torch.__version__.split(".")[:2])
    baselines = {"t::test": {minor: {"cpu": {"peak": 4000, "retained": 0}}}}
    (tmp_path / "torch-memory-baselines.json").write_text(json.dumps({"format": 1, "baselines": baselines}))
    with load("memory-baseline")():
        torch.ones(1010)
    with pytest.raises(torch_test_utils.MemoryCheckError, match="tolerance 2%"), load("memory-baseline")():
        torch.ones(1030)


def test_spawn_context(stored):
    context = pickle.loads((stored / "pickles/spawn-context.pickle").read_bytes())
    assert context.waits == torch_test_utils.ShutdownWaits(sigint=1, sigkill=3)
    process = context.Process(target=samples.exit_with_seven_if_prepared)
    process.start()
    process.join()
    assert process.exitcode == 7


def test_public_functions_and_classes(load):
    names = load("public-names")
    assert len(names) > 30 and names == {name: pydoc.locate(name) for name in names}


def test_errors(load):
    errors = load("errors")
    assert len(errors) >= 5
    for name, error in errors.items():
        assert (type(error), str(error)) == (pydoc.locate(name), "the message")
