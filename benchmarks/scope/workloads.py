"""The models that are measured, each with the submodules that a checkpointing method may wrap."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

Classes = tuple[type[nn.Module], ...]


@dataclass(frozen=True)
class Case:
    model: str
    precision: str = "fp32"
    device: str = "cpu"
    small: bool = False

    def __str__(self) -> str:
        return f"{self.model}{' (small)' if self.small else ''}, {self.precision}, {self.device}"


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    loss: Callable[[], Tensor]
    blocks: Classes
    cheap: Classes
    """The module classes that are cheap to recompute, such as norms, activations and noise."""
    linear: Classes = ()
    steps_per_timing: int = 1


def _language_model(case: Case, model: nn.Module, blocks: Classes, cheap: Classes, linear: Classes) -> Workload:
    tokens = torch.randint(512, (2, 64 if case.small else 256)).to(case.device)
    return Workload(model, lambda: model(input_ids=tokens, labels=tokens).loss, blocks, cheap, linear)


def llama(case: Case) -> Workload:
    module = importlib.import_module("transformers.models.llama.modeling_llama")
    config = module.LlamaConfig(
        num_hidden_layers=6,
        hidden_size=64 if case.small else 512,
        intermediate_size=172 if case.small else 1376,
        num_attention_heads=2 if case.small else 8,
        vocab_size=512,
        use_cache=False,
    )
    model = module.LlamaForCausalLM(config)
    cheap = module.LlamaRMSNorm, type(model.model.layers[0].mlp.act_fn)
    return _language_model(case, model, (module.LlamaDecoderLayer,), cheap, (nn.Linear,))


def gpt2(case: Case) -> Workload:
    module = importlib.import_module("transformers.models.gpt2.modeling_gpt2")
    config = module.GPT2Config(
        n_layer=6,
        n_embd=64 if case.small else 512,
        n_head=2 if case.small else 8,
        vocab_size=512,
        bos_token_id=0,
        eos_token_id=0,
        attn_pdrop=0.0,
        use_cache=False,
    )
    model = module.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # this is the default, but transformers warns unless it is set explicitly
    cheap = nn.LayerNorm, type(model.transformer.h[0].mlp.act)
    return _language_model(case, model, (module.GPT2Block,), cheap, (module.Conv1D,))


def resnet(case: Case) -> Workload:
    module = importlib.import_module("transformers.models.resnet.modeling_resnet")
    width, side = (16, 32) if case.small else (64, 96)
    config = module.ResNetConfig(embedding_size=width, hidden_sizes=[width * 4 * 2**stage for stage in range(4)])
    if case.small:
        config.depths = [2, 2, 2, 2]
    model = module.ResNetForImageClassification(config)
    images, labels = torch.randn(4, 3, side, side).to(case.device), torch.arange(4, device=case.device) % 2
    return Workload(
        model,
        lambda: model(pixel_values=images, labels=labels).loss,
        blocks=(module.ResNetBottleNeckLayer,),
        cheap=(nn.BatchNorm2d, nn.ReLU),
        linear=(nn.Conv2d,),
    )


def narrow_llama(case: Case) -> Workload:
    """Build a Llama whose ops are so small that Python overhead dominates the time, as it does on a GPU."""
    module = importlib.import_module("transformers.models.llama.modeling_llama")
    config = module.LlamaConfig(
        num_hidden_layers=4,
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=512,
        use_cache=False,
    )
    model, tokens = module.LlamaForCausalLM(config), torch.randint(512, (1, 64)).to(case.device)
    return Workload(
        model, lambda: model(input_ids=tokens, labels=tokens).loss, (module.LlamaDecoderLayer,), (), steps_per_timing=5
    )


class Noise(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight + 0.01 * torch.randn_like(weight)


NOISY_LAYERS, NOISY_WIDTH = 2, 1024
NOISY_WEIGHT_BYTES = NOISY_LAYERS * NOISY_WIDTH**2 * 4


def weight_noise(case: Case) -> Workload:
    model = nn.Sequential(*(nn.Linear(NOISY_WIDTH, NOISY_WIDTH) for _ in range(NOISY_LAYERS)))
    for layer in model:
        parametrize.register_parametrization(layer, "weight", Noise(), unsafe=True)
    batch = torch.randn(4, NOISY_WIDTH).to(case.device).requires_grad_()
    return Workload(model, lambda: model(batch).float().square().mean(), (nn.Linear,), (Noise,))


class Chain(nn.Module):
    """A chain of ops on a tensor of four elements, so that nearly all of its time is per-op overhead."""

    def __init__(self, ops: int) -> None:
        super().__init__()
        self.ops = ops
        self.weight = nn.Parameter(1 + torch.rand(4))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        for _ in range(self.ops // 2):
            x = (x * weight).sin()
        return x


def tiny_ops(case: Case) -> Workload:
    model, start = nn.Sequential(Chain(100)), torch.rand(4).to(case.device).requires_grad_()
    return Workload(model, lambda: model(start).sum(), (Chain,), (Chain,), steps_per_timing=20)


WORKLOADS: dict[str, Callable[[Case], Workload]] = {
    "llama": llama,
    "gpt2": gpt2,
    "resnet": resnet,
    "weight-noise": weight_noise,
    "narrow-llama": narrow_llama,
    "tiny-ops": tiny_ops,
}
NETWORKS = ("llama", "gpt2", "resnet")
#: These workloads measure per-op overhead, so they run only in fp32 on the CPU.
SMALL_OPS = ("narrow-llama", "tiny-ops")
