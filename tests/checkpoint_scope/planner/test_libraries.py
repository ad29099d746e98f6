"""`fit` on transformers' models, also with LoRA."""

import pytest
import torch

from benchmarks.fit import transformers_models
from benchmarks.fit.measure import Workload, peak_of
from tests.checkpoint_scope.planner import jobs

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def _short_sequences(monkeypatch):
    monkeypatch.setattr(transformers_models, "TOKENS", 64)
    monkeypatch.setattr(transformers_models, "PIXELS", 32)


@pytest.mark.parametrize("model_type", ["llama", "bloom", "bart", "swin", "mixtral"])
def test_the_floor_is_as_low_as_transformers_own_checkpointing(model_type):
    workload = transformers_models.build(model_type)
    floor = jobs.check_budgets(workload, (0.1,))
    workload.use_checkpointing()
    assert floor <= 1.03 * workload.run()[0]


def test_experts_stay_exact_when_a_batch_reaches_other_experts():
    workload = transformers_models.build("mixtral")
    one_token = torch.full((1, 2), 7)
    other = Workload(workload.model, lambda: workload.model(one_token, labels=one_token).loss)
    (_, gradients), (_, other_gradients) = jobs.plain_run(workload), jobs.plain_run(other)
    for planned, run, expected in ((workload, other, other_gradients), (other, workload, gradients)):
        with jobs.at_floor(planned):
            assert jobs.same(run.run()[1], expected)


@pytest.mark.parametrize("model_type", ["llama", "bart"])
def test_the_ops_that_only_a_padded_batch_runs_are_recomputed_too(model_type):
    model, tokens = transformers_models.build(model_type).model, torch.randint(2, 500, (4, 64))
    mask = torch.ones_like(tokens)
    workload = Workload(model, lambda: model(input_ids=tokens, attention_mask=mask, labels=tokens).loss)
    mask[1:, 50:] = 0
    (_, gradients), padded_floor = jobs.plain_run(workload), workload.floor()
    mask.fill_(1)
    with jobs.at_floor(workload):
        mask[1:, 50:] = 0
        peak, planned_gradients = workload.run()
    assert peak <= 1.1 * padded_floor and jobs.same(planned_gradients, gradients)


def test_a_model_that_drops_layers_at_random_is_planned_with_all_of_them():
    workload = transformers_models.build("opt", layerdrop=0.6)
    decoder = workload.model.model.decoder
    with jobs.at_floor(workload) as plan:
        assert decoder.layerdrop == 0.6
        decoder.layerdrop = 0.0
        workload.step()
        assert peak_of(workload.step) <= plan.budget


def test_lora():
    peft = pytest.importorskip("peft")
    workload = transformers_models.build("llama")
    config = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False)
    jobs.check_budgets(Workload(peft.get_peft_model(workload.model, config).train(), workload.loss), floor_below=0.4)
