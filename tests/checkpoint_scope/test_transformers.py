"""apply() on real transformers models."""

import copy
import pickle

import pytest
import torch

import checkpoint_scope
from torch_test_utils import assert_same_with_less_memory


@pytest.fixture(params=["llama", "gpt2"])
def model_and_block(request, torch_device):
    transformers = pytest.importorskip("transformers")
    common = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1, "use_cache": False}
    if request.param == "llama":
        sizes = {"hidden_size": 32, "intermediate_size": 88, "num_hidden_layers": 4, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **common))
        block = type(model.model.layers[0])
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=32, n_layer=4, n_head=2, **common))
        block = type(model.transformer.h[0])
    return model.to(torch_device), block


@pytest.mark.parametrize(("keep", "autocast", "fraction"), [(None, False, 0.5), ("expensive", True, 0.85)])
def test_same_step_with_less_memory(model_and_block, torch_device, keep, autocast, fraction):
    (model, block), tokens = model_and_block, torch.randint(32, (4, 64), device=torch_device)

    def step():
        with torch.autocast(torch_device.type, dtype=torch.bfloat16, enabled=autocast):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        return loss.detach()

    def scoped_step():
        with checkpoint_scope.apply(model, block, keep=keep):
            return step()

    assert_same_with_less_memory(step, scoped_step, params=model, fraction=fraction, warmup=0)


def test_generate_and_copies_are_unaffected(model_and_block, torch_device):
    (model, block), prompt = model_and_block, torch.randint(2, 32, (1, 4), device=torch_device)
    want = model.eval().generate(prompt, max_new_tokens=3, use_cache=True)
    keys = list(model.state_dict())
    checkpoint_scope.apply(model, block, keep="expensive")
    for candidate in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert list(candidate.state_dict()) == keys
        assert torch.equal(candidate.generate(prompt, max_new_tokens=3, use_cache=True), want)
