"""Every way that published folders spell the same model loads as that model."""

import json

import pytest
import torch
from engine_models import (
    CONFIGS,
    EMBEDDING,
    HEAD,
    LLAMA,
    LLAMA3_ROPE,
    LONG_PREFIX,
    MULTIMODAL,
    QWEN3_5,
    YARN_ROPE,
    random_sequences,
    random_tensors,
    read_tensors,
    with_prefix,
    without,
    write_folder,
)
from engine_oracle import assert_same_bits, assert_same_logprobs, load_oracle
from inphase._engine import Model, inspect_model

SEQUENCES = random_sequences([40, 9])
FLAT_ROPE = {"rope_theta": 500.0, "partial_rotary_factor": 0.25}


def unchanged(tensors):
    return tensors


def long_prefix(tensors):
    return with_prefix(tensors, LONG_PREFIX)


def converted(dtype):
    return lambda tensors: {name: value.to(dtype) for name, value in tensors.items()}


# For each: the model that it equals, its config, how its tensors differ, and its shards.
LAYOUTS = {
    "nested text_config": ("qwen3.5", MULTIMODAL, long_prefix, 0),
    "tied only at the top": (
        "qwen3.5",
        MULTIMODAL | {"text_config": without(QWEN3_5, "tie_word_embeddings")},
        long_prefix,
        0,
    ),
    "untied under the long prefix": (
        "qwen3.5-equal-heads",
        {"model_type": "qwen3_5", "text_config": CONFIGS["qwen3.5-equal-heads"]},
        long_prefix,
        2,
    ),
    "flat config with the long prefix": ("qwen3.5", QWEN3_5, long_prefix, 0),
    "only full_attention_interval": (
        "qwen3.5",
        without(QWEN3_5, "layer_types") | {"full_attention_interval": 2},
        unchanged,
        0,
    ),
    "layer_types over the interval": (
        "qwen3.5",
        QWEN3_5 | {"full_attention_interval": 3},
        unchanged,
        0,
    ),
    "flat RoPE keys": ("qwen3.5", without(QWEN3_5, "rope_parameters") | FLAT_ROPE, unchanged, 0),
    "rope_parameters": (
        "llama-llama3-rope",
        without(LLAMA, "rope_theta")
        | {"head_dim": 32, "rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}},
        unchanged,
        0,
    ),
    "null for defaults": ("llama", LLAMA | {"rope_scaling": None, "head_dim": None}, unchanged, 0),
    "tied head stored too": ("llama", LLAMA, lambda t: t | {HEAD: t[EMBEDDING].clone()}, 0),
    "tied table stored only as the head": (
        "llama",
        LLAMA,
        lambda t: without(t, EMBEDDING) | {HEAD: t[EMBEDDING]},
        0,
    ),
    "old RoPE buffers": (
        "llama",
        LLAMA,
        lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)},
        0,
    ),
    "one indexed shard": ("qwen3.5", QWEN3_5, unchanged, 1),
    "three shards": ("qwen3.5", QWEN3_5, unchanged, 3),
    "stored as bfloat16": ("qwen2", CONFIGS["qwen2"], converted(torch.bfloat16), 0),
    "stored as float16": ("qwen2", CONFIGS["qwen2"], converted(torch.float16), 0),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_loads_and_is_exported_as_it_came(zoo, device, tmp_path, layout):
    name, config, rearrange, shards = LAYOUTS[layout]
    tensors = rearrange(random_tensors(CONFIGS[name]))
    folder = write_folder(tmp_path / "model", config, tensors, shards)
    assert inspect_model(folder).parameter_count == zoo.oracle(name).num_parameters()
    model = Model(folder, device, "float32")
    assert_same_logprobs(model, zoo.oracle(name), SEQUENCES)
    model.export(str(tmp_path / "export"))
    assert_same_bits(read_tensors(tmp_path / "export"), tensors)


@pytest.mark.parametrize(
    "rope",
    [
        YARN_ROPE | {"attention_factor": 1.3},
        YARN_ROPE | {"beta_fast": 8, "beta_slow": 2, "truncate": False},
        YARN_ROPE | {"mscale": 2.0, "mscale_all_dim": 0.5},
        without(YARN_ROPE, "original_max_position_embeddings"),
        without(YARN_ROPE, "rope_type") | {"type": "yarn", "factor": 2.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_yarn_settings_mean_what_they_do_in_transformers(device, tmp_path, name, rope):
    config = CONFIGS[name]
    if "rope_parameters" in config:
        plain = without(config["rope_parameters"], "rope_type")
        config = config | {"rope_parameters": plain | rope}
    else:
        config = config | {"rope_scaling": rope}
    folder = write_folder(tmp_path / "model", config, random_tensors(config))
    assert_same_logprobs(Model(folder, device, "float32"), load_oracle(folder), SEQUENCES)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "qwen3.5"])
def test_absent_keys_take_the_defaults_of_transformers(device, tmp_path, name):
    optional = ["rms_norm_eps", "rope_theta", "rope_parameters", "tie_word_embeddings", "head_dim"]
    config = without(CONFIGS[name], *optional, "linear_conv_kernel_dim", "linear_key_head_dim")
    folder = write_folder(tmp_path / "model", config, random_tensors(config))
    assert_same_logprobs(Model(folder, device, "float32"), load_oracle(folder), SEQUENCES)


@pytest.mark.parametrize("name", ["llama-biases", "qwen2", "qwen3", "qwen3.5"])
def test_what_transformers_saves_loads(zoo, device, tmp_path, name):
    zoo.oracle(name).save_pretrained(tmp_path, max_shard_size="30KB")
    assert_same_logprobs(Model(str(tmp_path), device, "float32"), zoo.oracle(name), SEQUENCES)


def test_stop_ids_are_the_union_of_every_config(tmp_path):
    config = MULTIMODAL | {"eos_token_id": [7, 8], "text_config": QWEN3_5 | {"eos_token_id": 5}}
    folder = write_folder(tmp_path / "model", config)
    assert sorted(inspect_model(folder, random_weights=True).eos_ids) == [5, 7, 8]
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"eos_token_id": [0, 8]}))
    info = inspect_model(folder, random_weights=True)
    assert sorted(info.eos_ids) == [0, 5, 7, 8]
    assert (info.model_type, info.vocab_size, info.max_positions) == ("qwen3_5", 96, 512)
