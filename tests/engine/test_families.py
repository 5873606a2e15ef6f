"""What only some families have: n-gram tables, shared picks, windows, MXFP4, other names."""

import json
import math

import inphase
import pytest
import torch
from edge_support import write_rows
from engine_models import (
    CONFIGS,
    LONG_PREFIX,
    NGRAM_TABLE,
    page_bytes,
    random_sequences,
    random_tensors,
    read_tensors,
    with_prefix,
    without,
    write_folder,
)
from engine_oracle import (
    assert_same_bits,
    assert_same_logprobs,
    joined,
    load_oracle,
    relative_error,
)
from engine_runs import Job
from inphase._engine import InputError, Model, Row, SamplingOptions, Tuning
from inphase.cli import main
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

QWEN4 = CONFIGS["qwen4"]
SEQUENCES = random_sequences([90, 9])
PLE = "model.layers.0.ple.ple_embedding."
TABLE = PLE + NGRAM_TABLE


def in_shards(tensors):
    """More than ten, so that their numbers and their names sort differently."""
    shards = enumerate(tensors[TABLE].tensor_split(12))
    named = {f"{PLE}ngram_embedding.shard_{n}.weight": rows.clone() for n, rows in shards}
    return without(tensors, TABLE) | named


def as_qwen4_is_published(tensors):
    others = {"model.visual.pos_embed.weight": torch.ones(3, 2), "mtp.fc.weight": torch.ones(2, 2)}
    return with_prefix(in_shards(tensors), LONG_PREFIX) | others


def with_a_vision_tower(tensors):
    named = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    return named | {"vision_tower.patch_embed.proj.weight": torch.ones(3, 2)}


KIMI_K2 = CONFIGS["deepseek-v3"] | {"model_type": "kimi_k2"}
DSA = without(CONFIGS["glm-moe-dsa"], "index_topk_freq")
# Published configs of Gemma 3 leave out whatever has its default.
GEMMA3 = without(CONFIGS["gemma3"], "tie_word_embeddings")
GEMMA3_RESAVED = without(GEMMA3, "sliding_window_pattern", "rope_theta", "rope_local_base_freq")
GEMMA3_RESAVED |= {
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_scaling": None,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
MINIMAX_M2 = without(CONFIGS["minimax-m2"], "partial_rotary_factor") | {"rotary_dim": 8}
SPELLINGS = {
    "gemma3": (
        "gemma3",
        {"model_type": "gemma3", "text_config": GEMMA3, "vision_config": {"patch_size": 14}},
        with_a_vision_tower,
    ),
    "a RoPE for each kind of layer": ("gemma3", GEMMA3_RESAVED, dict),
    "rotary_dim": ("minimax-m2", MINIMAX_M2, dict),
    "mistral": ("mistral", CONFIGS["mistral"], dict),
    "qwen4": ("qwen4", {"model_type": "qwen4_exp", "text_config": QWEN4}, as_qwen4_is_published),
    "kimi-k2": ("deepseek-v3", KIMI_K2, dict),
    "kimi-k2.5": (
        "deepseek-v3",
        {"model_type": "kimi_k25", "text_config": KIMI_K2},
        with_a_vision_tower,
    ),
    "a pattern of indexers": ("glm-moe-dsa", DSA | {"index_topk_pattern": "FSFS"}, dict),
    "a list of indexers": ("glm-moe-dsa", DSA | {"indexer_types": ["full", "shared"] * 2}, dict),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_another_spelling_loads_and_exports_as_it_came(zoo, device, spelling, tmp_path):
    name, config, rearrange = SPELLINGS[spelling]
    tensors = rearrange(random_tensors(CONFIGS[name]))
    model = Model(write_folder(tmp_path / "source", config, tensors, shards=3), device, "float32")
    assert model.logprobs(SEQUENCES) == zoo.load(name).logprobs(SEQUENCES)
    model.export(str(tmp_path / "export"))
    assert_same_bits(read_tensors(tmp_path / "export"), tensors)


def test_ngrams_restart_after_the_end_token(zoo):
    end = QWEN4["eos_token_id"]
    sequences = [[end, 3, end, end, 4, 5, end, 6, 8, 9, 2], [1, end, 2]]
    assert_same_logprobs(zoo.load("qwen4"), zoo.oracle("qwen4"), sequences)


def test_a_hash_comes_from_the_files_or_else_from_the_config(zoo, device, tmp_path):
    tensors = random_tensors(QWEN4)
    bare = {name: x for name, x in tensors.items() if x.is_floating_point()}
    derived = Model(write_folder(tmp_path / "bare", QWEN4, bare), device, "float32")
    assert derived.logprobs(SEQUENCES) == zoo.load("qwen4").logprobs(SEQUENCES)

    tensors[PLE + "layer_multipliers"] = torch.tensor([3, 5, 7])
    folder = write_folder(tmp_path / "other", QWEN4, tensors)
    assert_same_logprobs(Model(folder, device, "float32"), load_oracle(folder), SEQUENCES)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda t: without(t, TABLE), "lacks the tensor .*ngram_embedding.weight or its shards"),
        (lambda t: without(in_shards(t), f"{PLE}ngram_embedding.shard_5.weight"), "rows of"),
        (lambda t: t | {TABLE: t[TABLE][:, :4].contiguous()}, "calls for rows of 6"),
        (lambda t: t | {TABLE: t[TABLE].to(torch.float8_e4m3fn)}, "use the model's BF16 release"),
        (lambda t: t | {PLE + "ngram_heads_offsets": torch.full([4], 800)}, "outside its table"),
        (lambda t: t | {PLE + "ngram_heads_vocab_sizes": torch.full([4], 0)}, "outside its table"),
        (lambda t: t | {PLE + "layer_multipliers": torch.full([3], 2**62)}, "overflow"),
        (lambda t: t | {PLE + "layer_multipliers": torch.ones(3)}, "3 numbers in I64"),
    ],
)
def test_a_damaged_table_is_refused(device, damage, cause, tmp_path):
    folder = write_folder(tmp_path / "model", QWEN4, damage(random_tensors(QWEN4)))
    with pytest.raises(InputError, match=cause):
        Model(folder, device, "float32")


def test_a_table_of_the_published_size_takes_no_memory_and_is_in_no_checkpoint(device, tmp_path):
    config = without(QWEN4, "ngram_vocab_size_base") | {"ple_embed_dim": 2560}  # 200 GB
    model = Model(write_folder(tmp_path / "large", config), device, "float32", 0)
    assert max(model.logprobs(SEQUENCES)[0]) < 0

    folder = write_folder(tmp_path / "small", QWEN4, random_tensors(QWEN4))
    job = Job(folder, device, list(map(Row, SEQUENCES)), tmp_path / "run", steps=1).finish()
    assert not [name for name in job.saved() if "ple_embedding" in name]


def test_an_indexer_with_ties_picks_the_same_blocks_in_training_and_in_sampling(device, tmp_path):
    """With one head, half of all scores are zero."""
    config = QWEN4 | {"indexer_n_heads": 1, "output_gate_type": None}
    model = Model(write_folder(tmp_path / "m", config, random_tensors(config)), device, "float32")
    (reply,) = model.generate([Row(SEQUENCES[0][:60])], SamplingOptions(max_new_tokens=70))
    scored = model.logprobs([*random_sequences([200]), SEQUENCES[0][:60] + reply.tokens])[1]
    assert relative_error(joined([reply.logprobs]), joined([scored[-70:]])) < 1e-5


def test_a_reference_with_an_adapter_has_the_n_gram_table_too(zoo, device, tmp_path):
    pair = {"prompt_ids": [1, 2, 3], "chosen_ids": [4, 5], "rejected_ids": [6, 8]}
    options = {"model": zoo.folder("qwen4"), "device": device, "dtype": "float32", "lora_rank": 2}
    options |= {"data": write_rows(tmp_path / "pairs.jsonl", [pair]), "out": tmp_path / "run"}
    (step,) = inphase.train(**options, algorithm="dpo", steps=1, batch_size=1)
    assert step["train/loss"] == pytest.approx(math.log(2))


def test_qwen4_refuses_the_indexer_loss(zoo, device):
    with pytest.raises(InputError, match="--indexer-loss-coef does not go with qwen4_exp"):
        Model(zoo.folder("qwen4"), device, "float32", tuning=Tuning(indexer_loss_coef=1))


def test_a_stage_cannot_begin_at_a_layer_that_reuses_picks(zoo, capsys):
    assert main(["verify", "--model", zoo.folder("glm-moe-dsa"), "--pp=3"]) == 2
    assert "--pp 3 is more than the model's 2 layers with an indexer" in capsys.readouterr().err


def test_a_window_s_cache_is_bounded_by_the_window_and_by_the_sequence(zoo, device, tmp_path):
    def cache_bytes(model, length):
        model.generate([Row([1] * length)], SamplingOptions(max_new_tokens=1, speculate="none"))
        return model.sampler_stats()["cache_bytes"]

    token_bytes = page_bytes(zoo.load("llama")) / 64  # the same shape, without a window
    assert cache_bytes(zoo.load("mistral"), 500) == 128 * token_bytes
    config = CONFIGS["mistral"] | {"sliding_window": 4096}
    model = Model(write_folder(tmp_path / "model", config), device, "float32", 0)
    assert [cache_bytes(model, n) / token_bytes for n in (60, 500)] == [64, 512]


def test_mistral_without_a_window_is_llama(zoo, device, tmp_path):
    config = CONFIGS["mistral"] | {"sliding_window": None}
    folder = write_folder(tmp_path / "model", config, random_tensors(CONFIGS["llama"]))
    assert Model(folder, device, "float32").logprobs(SEQUENCES) == zoo.load("llama").logprobs(
        SEQUENCES
    )
    Model(folder, "cpu", "float32", exact=True)


def in_mxfp4(family="gpt-oss"):
    """gpt-oss as it is published, and what transformers makes of those tensors."""
    config = CONFIGS[family] | {"hidden_size": 64, "intermediate_size": 96}
    stored, generator = random_tensors(config), torch.Generator().manual_seed(0)
    plain = dict(stored)
    for name in [name for name in stored if ".experts." in name and name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        shape = experts, outputs, inputs // 32
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales).cpu()
    return config, stored, plain


MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}


def test_mxfp4_experts_load_and_export_as_bfloat16(device, tmp_path):
    config, stored, plain = in_mxfp4()
    model = Model(write_folder(tmp_path / "source", config | MXFP4, stored, 2), device, "float32")
    export = tmp_path / "export"
    model.export(str(export))
    assert json.loads((export / "config.json").read_text()) == config
    assert_same_bits(read_tensors(export), plain)
    assert_same_logprobs(model, load_oracle(export), SEQUENCES)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda scales: scales[:, :, :1].contiguous(), "blocks of 1x32"),
        (lambda scales: torch.full_like(scales, 255), "NaN or infinity"),
    ],
)
def test_damaged_mxfp4_scales_are_refused(device, damage, cause, tmp_path):
    config, stored, _ = in_mxfp4()
    name = "model.layers.1.mlp.experts.down_proj_scales"
    folder = write_folder(tmp_path / "model", config | MXFP4, stored | {name: damage(stored[name])})
    with pytest.raises(InputError, match=cause):
        Model(folder, device, "float32")


def test_gpt_oss_refuses_int4(zoo, device):
    with pytest.raises(InputError, match="INT4 does not go with gpt_oss"):
        Model(zoo.folder("gpt-oss"), device, "float32", tuning=Tuning(quantization="int4"))
