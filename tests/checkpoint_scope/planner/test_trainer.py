"""`fit_trainer`: a whole run of transformers' Trainer stays within the budget, and gives the same weights."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.fit.measure import peak_of
from checkpoint_scope import BudgetError, fit_trainer
from tests.checkpoint_scope.planner import jobs

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")


def padded(rows):
    batch = {key: nn.utils.rnn.pad_sequence([row[key] for row in rows], batch_first=True) for key in rows[0]}
    labels = batch.get("labels", batch["input_ids"])
    return batch | {"attention_mask": batch["input_ids"] != 0, "labels": labels.masked_fill(labels == 0, -100)}


def tokens(length):
    return torch.randint(1, 128, (length,))


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, attention_dropout=0.1, **sizes))
    return model, [{"input_ids": tokens(length)} for length in (9, 64, 64, 64, 64, 64, 64, 20, 64)]


def lora():
    peft, (model, rows) = pytest.importorskip("peft"), llama()
    return peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", lora_dropout=0.1)), rows


def t5():
    """Its longest input and its longest labels are in different rows."""
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_heads": 2, "num_layers": 3}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=128, decoder_start_token_id=0, **sizes)
    )
    lengths = [(64, 4), (40, 30), (40, 30), (40, 30), (3, 60), (5, 5)]
    return model, [{"input_ids": tokens(source), "labels": tokens(target)} for source, target in lengths]


@pytest.fixture
def new_trainer(tmp_path):
    def new_trainer(build=llama, kind=transformers.Trainer, device="cpu", **options):
        torch.manual_seed(0)
        model, rows = build()
        options = {"per_device_train_batch_size": 3, "num_train_epochs": 2, "learning_rate": 0.01} | options
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=device == "cpu", **quiet, **options)
        return kind(model, arguments, train_dataset=rows, eval_dataset=rows, data_collator=padded)

    return new_trainer


def refusal(trainer, **options):
    with pytest.raises(BudgetError) as caught:
        fit_trainer(trainer, peak=0, **options)
    return caught.value


SETUPS = {
    "plain": {},
    "accumulating": {"gradient_accumulation_steps": 2, "label_smoothing_factor": 0.1, "optim": "adamw_torch"},
    "lora": {"build": lora, "gradient_accumulation_steps": 2},
    "mixed precision": {"bf16": True},
    "two lengths": {"build": t5, "per_device_train_batch_size": 4, "optim": "adafactor"},
    "evaluating": {"eval_strategy": "epoch", "per_device_eval_batch_size": 9, "per_device_train_batch_size": 2},
}


def check_run(new_trainer, device, **options):
    plain = new_trainer(device=device, **options)
    plain_peak = peak_of(plain.train, device)
    planned = new_trainer(device=device, **options)
    plan = fit_trainer(planned, peak=refusal(planned).floor)
    assert planned.optimizer is None and "forward" not in vars(planned.model) and not planned.model.config.use_cache
    assert 0.85 * plan.budget <= peak_of(planned.train, device) <= plan.budget < 0.9 * plain_peak
    assert jobs.same(planned.model.parameters(), plain.model.parameters())


@pytest.mark.parametrize("setup", SETUPS)
def test_a_run_at_the_floor(new_trainer, setup):
    check_run(new_trainer, "cpu", **SETUPS[setup])


@pytest.mark.requires_cuda
@pytest.mark.parametrize("options", [{"bf16": True}, {"fp16": True, "gradient_accumulation_steps": 2}], ids=str)
def test_a_run_on_a_gpu(new_trainer, options):
    new_trainer(device="cuda", max_steps=1, **options).train()  # cuBLAS allocates its workspaces once
    check_run(new_trainer, "cuda", **options)


def test_what_a_subclass_counts_is_put_back(new_trainer):
    class Counting(transformers.Trainer):
        tokens = 0

        def compute_loss(self, model, inputs, *args, **kwargs):
            self.tokens += inputs["input_ids"].numel()
            return super().compute_loss(model, inputs, *args, **kwargs)

    trainer = new_trainer(kind=Counting)
    trainer.model.config.use_cache = True
    before = jobs.snapshot(trainer.model.eval())
    refusal(trainer)
    assert (trainer.tokens, trainer.model.training, trainer.model.config.use_cache) == (0, False, True)
    assert jobs.snapshot(trainer.model) == before


def test_a_stream_needs_rows(new_trainer):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            pytest.fail("planning took rows from the stream")

    trainer = new_trainer(max_steps=2)
    rows, floor, trainer.train_dataset = trainer.train_dataset, refusal(trainer).floor, Stream()
    with pytest.raises(ValueError, match="training set is a stream.*Pass rows="):
        fit_trainer(trainer, peak="1GiB")
    assert refusal(trainer, rows=rows[:2]).floor == pytest.approx(floor, rel=0.001)


def test_settings_that_would_undo_the_plan_are_refused(new_trainer):
    with pytest.raises(ValueError, match="with gradient checkpointing. Switch it off"):
        fit_trainer(new_trainer(gradient_checkpointing=True), peak="1GiB")
    with pytest.raises(TypeError, match="takes a transformers.Trainer"):
        fit_trainer(nn.Linear(2, 2), peak="1GiB")


class Augmented(torch.utils.data.Dataset):
    """Wide images, tall ones and a small one, with noise from a generator of its own."""

    def __init__(self):
        self.sizes, self.generator = [(24, 32)] * 6 + [(32, 22), (8, 8)], np.random.default_rng(0)

    def __getitem__(self, index):
        return {"pixels": torch.full((4, *self.sizes[index]), self.generator.random())}


class ImageModel(nn.Sequential):
    def forward(self, pixels):
        return {"loss": super().forward(pixels).square().mean()}


def mixed_up(rows):
    """Pads, blends each image with its neighbour, and scales the batch by a random factor."""
    height, width = (max(row["pixels"].shape[at] for row in rows) for at in (1, 2))
    images = [
        F.pad(row["pixels"], (0, width - row["pixels"].shape[2], 0, height - row["pixels"].shape[1])) for row in rows
    ]
    pairs = torch.stack(images).unflatten(0, (-1, 2))
    return {"pixels": F.interpolate((pairs + pairs.flip(1)).flatten(0, 1), scale_factor=random.choice([1, 1.5, 2]))}


def test_data_that_is_random_and_padded_in_two_dimensions(tmp_path):
    weights = []
    for is_planned in (False, True):
        torch.manual_seed(0)
        model = ImageModel(*(nn.Sequential(nn.Conv2d(4, 32, 1), nn.GELU(), nn.Conv2d(32, 4, 1)) for _ in range(3)))
        options = {"per_device_train_batch_size": 4, "max_steps": 8, "save_strategy": "no", "report_to": []}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **options)
        rows = torch.utils.data.Subset(Augmented(), range(8))
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, data_collator=mixed_up)
        budget = fit_trainer(trainer, peak=refusal(trainer).floor).budget if is_planned else 1 << 30
        assert peak_of(trainer.train) <= budget
        weights.append(list(model.parameters()))
    assert jobs.same(*weights)
