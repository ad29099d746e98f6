"""Small models of transformers' architectures, built from their default configurations."""

from __future__ import annotations

import functools
import importlib
import inspect
from typing import Any

import torch

from benchmarks.fit.measure import Workload

BATCH, TOKENS, PIXELS, VOCABULARY, WIDTH, LAYERS, HEADS = 4, 128, 64, 512, 64, 4, 4

#: For each category of model: the suffix of its `AutoModelFor...` class, and the model types to benchmark.
KINDS = {
    "causal": ("CausalLM", "llama gpt2 bloom opt gpt_neox gptj falcon phi gemma2 qwen3 olmo2 starcoder2 mpt"),
    "masked": ("MaskedLM", "bert roberta distilbert electra deberta-v2 modernbert albert"),
    "encoder-decoder": ("Seq2SeqLM", "t5 bart pegasus"),
    "vision": ("ImageClassification", "vit swin beit convnext resnet dinov2"),
    "experts": ("CausalLM", "mixtral qwen2_moe olmoe granitemoe"),
    "state-space": ("CausalLM", "mamba mamba2 falcon_mamba"),
}

#: Small sizes for the models. Each key lists names that configurations use for a setting, and a model gets the value
#: for whichever of those names its configuration accepts.
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size": WIDTH,
    "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers": LAYERS,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": HEADS,
    "num_key_value_heads num_experts_per_tok": 2,
    "head_dim d_kv": WIDTH // HEADS,
    "intermediate_size d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim": 3 * WIDTH,
    "moe_intermediate_size shared_expert_intermediate_size": WIDTH,
    "num_local_experts num_experts n_routed_experts": 4,
    "max_position_embeddings n_positions max_seq_len": 2 * TOKENS,
    "rotary_dim patch_size": 8,
    "image_size": PIXELS,
    "pad_token_id bos_token_id eos_token_id cls_token_id sep_token_id decoder_start_token_id": 1,
    "use_cache": False,
}
_SPECIAL: dict[str, dict[str, Any]] = {
    "swin": {"patch_size": 2, "embed_dim": 32, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4},
    "convnext": {"patch_size": 2, "hidden_sizes": [16, 32, 64, 128], "depths": [2, 2, 3, 2]},
    "resnet": {"embedding_size": 16, "hidden_sizes": [32, 64, 128, 256], "depths": [2, 2, 2, 2]},
    "mamba": {"state_size": 8},
    "falcon_mamba": {"state_size": 8},
    "mamba2": {"num_heads": 8, "state_size": 8, "n_groups": 1, "chunk_size": 16},
    "t5": {"decoder_start_token_id": 1},
}
#: These models get shorter sequences, because without their CUDA kernels they loop over the tokens in Python.
_SHORT = ("mamba", "falcon_mamba")


def build(model_type: str, auto_class: str | None = None, **changes: Any) -> Workload:
    """Build a small model of this transformers `model_type`, with a batch to train it on.

    `auto_class` is required for a type that is not in `KINDS`. `changes` override values of the model's configuration.
    """
    auto_class = auto_class or next(auto for auto, types in KINDS.values() if model_type in types.split())
    transformers = importlib.import_module("transformers")
    transformers.logging.set_verbosity_error()
    kind = transformers.CONFIG_MAPPING[model_type]
    accepted = inspect.signature(kind.__init__).parameters
    sizes = {name: value for names, value in _SIZES.items() for name in names.split() if name in accepted}
    config = kind(**{**sizes, **_SPECIAL.get(model_type, {}), **changes})
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{auto_class}").from_config(config).train()
    if auto_class == "ImageClassification":
        batch = {"pixel_values": torch.randn(BATCH, 3, PIXELS, PIXELS), "labels": torch.arange(BATCH) % 2}
    else:
        tokens = torch.randint(2, VOCABULARY, (BATCH, TOKENS // 4 if model_type in _SHORT else TOKENS))
        batch = {"input_ids": tokens, "labels": tokens}

    use_checkpointing = functools.partial(model.gradient_checkpointing_enable, {"use_reentrant": False})
    can_checkpoint = model.supports_gradient_checkpointing
    return Workload(model, lambda: model(**batch).loss, use_checkpointing if can_checkpoint else None)
