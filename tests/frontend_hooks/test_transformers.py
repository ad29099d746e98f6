"""Real models, built from a tiny configuration."""

import copy
import json

import pytest

from frontend_hooks import capture, register_forward_hook
from frontend_hooks import setup_post_hook_on_method as post
from tests.dynamo import require_dynamo
from tests.frontend_hooks.patches import ORDERS
from tests.frontend_hooks.samples import times2

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENS = torch.tensor([[1, 5, 7, 2]])
# Given ready made, since older torch releases cannot trace the code that makes it.
MASK = torch.full((1, 1, 4, 4), -1e9).triu(1)


def llama():
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, use_cache=False
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return model, model.model.layers[0].mlp, model.model.norm


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=32, n_embd=16, n_layer=1, n_head=2, use_cache=False, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    return model, model.transformer.h[0].mlp, model.transformer.ln_f


@pytest.fixture(params=[llama, gpt2])
def models(request):
    """A model with our hooks, and one with torch's own hooks that do the same."""
    torch.manual_seed(0)
    model, mlp, norm = request.param()
    model.eval()
    reference, *others = copy.deepcopy((model, mlp, norm))
    for module in others:
        module.register_forward_hook(lambda module, args, out: out * 2)
    post(mlp, "forward", times2)
    register_forward_hook(norm, times2)
    post(model, "forward", lambda *_: None)
    return model, reference


def test_generate(models):
    model, reference = models
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with capture(model, "lm_head") as record:
        got = model.generate(TOKENS, attention_mask=torch.ones_like(TOKENS), **options)
    expected = reference.generate(TOKENS, attention_mask=torch.ones_like(TOKENS), **options)
    assert torch.equal(torch.stack(got.logits), torch.stack(expected.logits))
    assert len(record["lm_head"]) == 3


def test_save_pretrained(models, tmp_path):
    model, reference = models
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [type(reference).__name__]
    loaded = model.from_pretrained(tmp_path)
    assert type(loaded) is type(reference)
    torch.testing.assert_close(loaded.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_capture_agrees_with_the_hidden_states(models):
    model, reference = models
    with capture(model, "*") as record:
        output = model(TOKENS, output_hidden_states=True)
    torch.testing.assert_close(output.hidden_states, reference(TOKENS, output_hidden_states=True).hidden_states)
    assert record[""] == [output]
    assert record["lm_head"][0] is output.logits


@pytest.mark.torch_skip("<2.5", reason="Dynamo cannot make the output class of transformers, hooks or no hooks")
@pytest.mark.torch_skip("==2.6", reason="Dynamo cannot trace the decorators of transformers 5, hooks or no hooks")
@pytest.mark.parametrize("models", [llama], indirect=True)
def test_compile(models):
    require_dynamo()
    model, reference = models
    torch.compiler.reset()
    with capture(model, "model.layers.0") as record:  # its class overrides __call__
        logits = torch.compile(model, backend="eager", fullgraph=True)(TOKENS, attention_mask=MASK).logits
    assert len(record["model.layers.0"]) == 1
    torch.testing.assert_close(logits, reference(TOKENS, attention_mask=MASK).logits)


@pytest.mark.parametrize("models", [gpt2], indirect=True)
def test_export(models):
    model, reference = models
    program = torch.export.export(model, (TOKENS,), {"attention_mask": MASK}, strict=False)
    logits = program.module()(TOKENS, attention_mask=MASK).logits
    torch.testing.assert_close(logits, reference(TOKENS, attention_mask=MASK).logits)


@pytest.mark.parametrize("order", ORDERS[:4])
def test_checkpoint_scope_in_any_order(order):
    checkpoint_scope = pytest.importorskip("checkpoint_scope")

    def gradients(model):
        model.zero_grad()
        with checkpoint_scope.report() as report:
            loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()
        return [parameter.grad for parameter in model.parameters()], bool(report.scopes)

    model, mlp, _ = llama()
    expected = {False: gradients(model)[0]}
    with mlp.register_forward_hook(lambda module, args, out: out * 4):
        expected[True] = gradients(model)[0]
    active = {}
    for step in order.split():
        if step == "+hook":
            active["hook"] = [post(mlp, "forward", times2), register_forward_hook(mlp, times2)]
        elif step == "+patch":
            active["patch"] = [checkpoint_scope.apply(model, type(mlp))]
        else:
            for handle in active.pop(step[1:]):
                handle.remove()
        got, scoped = gradients(model)
        torch.testing.assert_close(got, expected["hook" in active], rtol=0, atol=0)
        assert scoped == ("patch" in active)
    assert type(mlp) is transformers.models.llama.modeling_llama.LlamaMLP
