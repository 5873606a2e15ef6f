"""`inphase.ops.gated_delta_rule` in place of the delta rule inside a transformers model."""

import float64
import pytest
import torch
import transformers
from inphase.ops import gated_delta_rule
from transformers.models.qwen3_5 import modeling_qwen3_5


@pytest.fixture
def model(device):
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=64,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        initializer_range=0.05,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device)
    model.model.layers[0].linear_attn.A_log.data.fill_(-4)
    return model


def test_transformers_trains_and_prefills_through_it(model, device, monkeypatch):
    mixer = model.model.layers[0].linear_attn
    ids = torch.randint(64, (2, 150), device=device)

    def results():
        """The logits, those of a step from the cached state, and a gradient below the rule."""
        output = model(input_ids=ids, labels=ids, use_cache=False)
        (gradient,) = torch.autograd.grad(output.loss, mixer.in_proj_qkv.weight)
        with torch.no_grad():
            cache = model(input_ids=ids[:, :-1], use_cache=True).past_key_values
            step = model(input_ids=ids[:, -1:], past_key_values=cache).logits
        return output.logits, step, gradient

    model.float()
    exact = results()
    model.bfloat16()
    theirs = results()
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", gated_delta_rule)
    for actual, rounded, truth in zip(results(), theirs, exact, strict=True):
        assert not torch.equal(actual, rounded)
        errors = [float64.relative_error(x, truth.double()) for x in (actual, rounded)]
        assert errors[0] <= 1.5 * errors[1]


@torch.no_grad()
def test_left_padding_changes_no_logit(model, device, monkeypatch):
    monkeypatch.delenv("INPHASE_FORBID_FALLBACK", raising=False)  # float32 has no kernel
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", gated_delta_rule)
    ids = torch.randint(64, (1, 100), device=device)
    mask = (torch.arange(100, device=device) >= 70)[None].long()
    padded = model.float()(input_ids=ids, attention_mask=mask).logits[:, 70:]
    assert float64.relative_error(padded, model(input_ids=ids[:, 70:]).logits.double()) < 1e-5
