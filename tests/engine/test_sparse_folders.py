"""Experts, DeepSeek's names and quantised weights, as they are published."""

import json

import peft
import pytest
import torch
from engine_models import (
    CONFIGS,
    SPARSE,
    WINDOWED,
    random_sequences,
    random_tensors,
    read_tensors,
    write_folder,
)
from engine_oracle import (
    adapter_gradients,
    assert_all_close,
    assert_same_bits,
    assert_same_logprobs,
    joined,
    load_oracle,
    sequence_logprobs,
)
from engine_runs import Job
from engine_spellings import quantised, with_experts_apart, with_mixtral_names, with_native_v4_names
from inphase import _testing
from inphase._engine import InputError, Model, Row, inspect_model

SEQUENCES = random_sequences([140, 9])
V4 = CONFIGS["deepseek-v4"]


def logprobs(folder, device):
    return joined(Model(str(folder), device, "float32").logprobs(SEQUENCES))


def as_published(name):
    tensors = random_tensors(CONFIGS[name])
    own = {"deepseek-v4": with_native_v4_names, "minimax-m2": with_mixtral_names, "gpt-oss": dict}
    return own.get(name, with_experts_apart)(tensors)


@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.parametrize("apart", [False, True])
def test_experts_load_fused_or_apart_and_export_as_they_came(zoo, device, name, apart, tmp_path):
    tensors = as_published(name) if apart else random_tensors(CONFIGS[name])
    folder = write_folder(tmp_path / "source", CONFIGS[name], tensors, shards=2)
    assert torch.equal(logprobs(folder, device), logprobs(zoo.folder(name), device))
    Model(folder, device, "float32").export(str(tmp_path / "export"))
    assert_same_bits(read_tensors(tmp_path / "export"), tensors)


@pytest.mark.parametrize("name", SPARSE)
def test_what_transformers_saves_loads(zoo, device, name, tmp_path):
    zoo.oracle(name).save_pretrained(tmp_path)
    torch.testing.assert_close(logprobs(tmp_path, device), logprobs(zoo.folder(name), device))


@pytest.mark.parametrize("name", SPARSE | WINDOWED)
@pytest.mark.parametrize("random_weights", [False, True])
def test_transformers_loads_a_trained_export(device, name, random_weights, tmp_path):
    config = CONFIGS[name] | {"initializer_range": 0.2}
    tensors = None if random_weights else as_published(name)
    folder = write_folder(tmp_path / "source", config, tensors)
    rows = [Row(sequence) for sequence in SEQUENCES]
    job = Job(folder, device, rows, tmp_path / "run", steps=1, random_weights=random_weights)
    trained = job.finish().engine.model
    assert_same_logprobs(trained, load_oracle(tmp_path / "run/model"), SEQUENCES)


@pytest.mark.parametrize("name", SPARSE | WINDOWED)
def test_lora_has_peft_s_gradients_and_peft_loads_the_adapter(zoo, device, name, tmp_path):
    rows = [Row(sequence) for sequence in SEQUENCES]
    settings = {"lora_rank": 3, "lora_alpha": 5, "lr": 3e-2, "steps": 2}
    model = Job(zoo.folder(name), device, rows, tmp_path, **settings).finish().engine.model
    oracle = peft.PeftModel.from_pretrained(
        load_oracle(zoo.folder(name)), tmp_path / "adapter", is_trainable=True
    )
    assert_same_logprobs(model, oracle, SEQUENCES)
    assert_same_logprobs(model, load_oracle(tmp_path / "model"), SEQUENCES)

    gradients = adapter_gradients(oracle, -torch.cat(sequence_logprobs(oracle, SEQUENCES)).mean())
    assert any(".experts." in key for key in gradients) == (name in SPARSE)
    ours = {key: x for key, x in _testing.gradients(model, rows).items() if ".indexer." not in key}
    assert_all_close(ours, gradients, 1e-4)


@pytest.mark.parametrize(
    ("suffix", "in_groups"),
    [("wo_a.weight", True), ("linear_o_group_proj", False), ("linear_o_group_proj.weight", True)],
)
def test_the_grouped_projection_loads_in_either_shape(zoo, device, suffix, in_groups, tmp_path):
    tensors = as_published("deepseek-v4")
    for name in [name for name in tensors if name.endswith("wo_a.weight")]:
        weight = tensors.pop(name)
        stored = weight.unflatten(0, (V4["o_groups"], -1)) if in_groups else weight
        tensors[name.replace("wo_a.weight", suffix)] = stored
    folder = write_folder(tmp_path / "source", V4, tensors)
    assert torch.equal(logprobs(folder, device), logprobs(zoo.folder("deepseek-v4"), device))
    Model(folder, device, "float32").export(str(tmp_path / "export"))
    assert_same_bits(read_tensors(tmp_path / "export"), tensors)


@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek-v3.2", "deepseek-v4"])
def test_quantised_weights_load_and_export_as_bfloat16(device, name, tmp_path):
    config, settings, stored, plain = quantised(name, block=(12, 20))  # so edge blocks are partial
    folder = write_folder(tmp_path / "quantised", config | settings, stored, shards=3)
    expected = logprobs(write_folder(tmp_path / "plain", config, plain), device)
    assert torch.equal(logprobs(folder, device), expected)

    export = tmp_path / "export"
    model = Model(folder, device, "float32")
    model.export(str(export))
    assert json.loads((export / "config.json").read_text()) == config
    rounded = {key: x if stored[key] is x else x.bfloat16() for key, x in plain.items()}
    assert_same_bits(read_tensors(export), rounded)
    assert_same_logprobs(model, load_oracle(export), SEQUENCES)


@pytest.mark.parametrize("fault", ["missing", "shape"])
def test_bad_scales_are_refused(fault, tmp_path):
    config, settings, stored, _ = quantised("qwen3-moe", block=(16, 16))
    key = "model.layers.1.mlp.experts.5.down_proj.weight"
    scales = stored.pop(key + "_scale_inv")
    if fault == "shape":
        stored[key + "_scale_inv"] = scales[:1].clone()
    with pytest.raises(InputError, match=rf"{key}.*(come with scales|blocks of 16x16)"):
        inspect_model(write_folder(tmp_path / "model", config | settings, stored))


def test_a_missing_expert_is_named(tmp_path):
    tensors = as_published("qwen3-moe")
    del tensors["model.layers.1.mlp.experts.6.up_proj.weight"]
    with pytest.raises(InputError, match=r"lacks the tensor .*experts\.6\.up_proj"):
        inspect_model(write_folder(tmp_path / "model", CONFIGS["qwen3-moe"], tensors))


def test_a_table_that_names_no_expert_is_refused(device, tmp_path):
    tensors = as_published("deepseek-v4")
    tensors["layers.0.ffn.gate.tid2eid"][5, 1] = 8
    with pytest.raises(InputError, match="tid2eid holds a number that is not one of"):
        Model(write_folder(tmp_path / "model", V4, tensors), device, "float32")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3-moe", "num_experts_per_tok", 9),
        ("qwen3-moe", "mlp_only_layers", "all"),
        *((name, "use_sliding_window", True) for name in SPARSE if "qwen" in name),
        *((name, "attn_output_gate", False) for name in ("qwen3-next", "qwen3.5-moe")),
        ("deepseek-v3.2", "scoring_func", "softmax"),
        ("deepseek-v3.2", "topk_method", "greedy"),
        ("deepseek-v3.2", "moe_layer_freq", 2),
        ("deepseek-v3.2", "n_group", 3),
        ("deepseek-v3.2", "topk_group", 1),
        ("deepseek-v3.2", "q_lora_rank", None),
        ("deepseek-v3.2", "attention_bias", True),
        ("deepseek-v3.2", "index_head_dim", 4),
        ("deepseek-v4", "compress_ratios", [0, 8, 128]),
        ("deepseek-v4", "compress_ratios", [0]),
        ("deepseek-v4", "num_key_value_heads", 2),
        ("deepseek-v4", "o_groups", 3),
        ("deepseek-v4", "qk_rope_head_dim", 18),
        ("deepseek-v4", "n_shared_experts", 2),
        ("deepseek-v4", "router_jitter_noise", 0.1),
        ("deepseek-v4", "hidden_act", "gelu"),
        ("deepseek-v3", "rope_interleave", False),
        ("glm-moe-dsa", "indexer_rope_interleave", False),
        ("glm-moe-dsa", "index_topk_pattern", "FSX"),
        ("qwen4", "output_gate_type", "tanh"),
        ("qwen4", "indexer_compress_ratio", 3),
        ("qwen4", "indexer_kv_heads", 2),
        ("qwen4", "ple_layer_ids", [4]),
        ("qwen4", "ple_embed_dim", 25),
        ("qwen4", "eos_token_id", None),
        ("qwen4", "hc_count", 1),
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma3", "hidden_activation", "gelu"),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "sliding_window", None),
        ("mistral", "sliding_window", 0),
        ("gpt-oss", "swiglu_limit", 5),
        ("minimax-m2", "qk_norm_type", "per_head"),
    ],
    ids=str,
)
def test_an_unsupported_value_is_refused_by_name(name, key, value, tmp_path):
    folder = write_folder(tmp_path / "model", CONFIGS[name] | {key: value})
    with pytest.raises(InputError, match=f"'{key}'"):
        inspect_model(folder, random_weights=True)


def test_a_fresh_grouped_projection_has_the_same_values_in_either_shape(device, tmp_path):
    fresh = Model(write_folder(tmp_path / "config", V4), device, "float32", 7)
    fresh.export(str(tmp_path / "flat"))
    tensors = read_tensors(tmp_path / "flat")
    names = [name for name in tensors if name.endswith("o_a_proj.weight")]
    assert {tensors[name].dim() for name in names} == {2}
    grouped = tensors | {name: tensors[name].unflatten(0, (V4["o_groups"], -1)) for name in names}
    folder = write_folder(tmp_path / "grouped", V4, grouped)

    Model(folder, device, "float32", 7).export(str(tmp_path / "again"))
    again = read_tensors(tmp_path / "again")
    assert all(again[name].flatten().equal(tensors[name].flatten()) for name in names)
    assert torch.equal(logprobs(folder, device), joined(fresh.logprobs(SEQUENCES)))
