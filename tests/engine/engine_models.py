"""Small models of every family, as Hugging Face folders that both sides read."""

import json
import re

import torch
import transformers
from inphase._engine import Row, SamplingOptions
from safetensors.torch import load_file, save_file

VOCABULARY = 96
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
INDEX = "model.safetensors.index.json"
STEERING = ("tid2eid", "e_score_correction_bias")
NGRAM_TABLE = "ngram_embedding.weight"
LONG_PREFIX = "model.language_model."


def without(fields, *keys):
    return {key: value for key, value in fields.items() if key not in keys}


def with_prefix(tensors, prefix):
    return {re.sub(r"^model\.", prefix, name): value for name, value in tensors.items()}


LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,  # large enough that ignoring it shows
    "rope_theta": 500.0,
    "tie_word_embeddings": True,
    "torch_dtype": "float32",
}
QWEN2 = LLAMA | {"model_type": "qwen2", "sliding_window": 16, "use_sliding_window": False}
QWEN3 = LLAMA | {"model_type": "qwen3", "head_dim": 16}
QWEN3_5 = without(LLAMA, "rope_theta", "torch_dtype") | {
    "model_type": "qwen3_5_text",
    "dtype": "float32",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
MULTIMODAL = {"model_type": "qwen3_5", "text_config": QWEN3_5, "tie_word_embeddings": True}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

GEMMA3 = QWEN3 | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "sliding_window": 70,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 24,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
WINDOWED = {"mistral": LLAMA | {"model_type": "mistral", "sliding_window": 12}, "gemma3": GEMMA3}

NARROW = {
    "llama": LLAMA,
    "llama-biases": LLAMA | {"attention_bias": True, "mlp_bias": True},
    "llama-untied": LLAMA | {"tie_word_embeddings": False, "num_key_value_heads": 4},
    "llama-llama3-rope": LLAMA | {"head_dim": 32, "rope_scaling": LLAMA3_ROPE},
    "llama-linear-rope": LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama-yarn-rope": LLAMA | {"head_dim": 32, "rope_scaling": YARN_ROPE},
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3.5": QWEN3_5,
    "qwen3.5-equal-heads": QWEN3_5 | {"linear_num_value_heads": 2, "tie_word_embeddings": False},
    **WINDOWED,
}

# The head widths of the published models, which are the ones that have kernels.
WIDTHS = {"hidden_size": 64, "intermediate_size": 136, "vocab_size": 264}
WIDE_QWEN3_5 = (QWEN3_5 | WIDTHS) | {
    "head_dim": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": QWEN3_5["rope_parameters"] | {"mrope_section": [11, 11, 10]},
}
WIDE = {
    "wide-qwen3.5": WIDE_QWEN3_5,
    "wide-qwen3.5-equal-heads": WIDE_QWEN3_5 | {"linear_num_key_heads": 2},
    "wide-qwen3": QWEN3 | WIDTHS | {"head_dim": 128, "tie_word_embeddings": False},
    "wide-llama": LLAMA | WIDTHS | {"head_dim": 64, "rope_scaling": YARN_ROPE},
    "wide-qwen2-12-to-1": (QWEN2 | WIDTHS)
    | {"head_dim": 64, "num_attention_heads": 12, "num_key_value_heads": 1},
}
WIDE_WINDOWED = {
    "wide-mistral": WINDOWED["mistral"] | WIDTHS | {"head_dim": 128},
    "wide-gemma3": GEMMA3 | WIDTHS | {"head_dim": 256, "query_pre_attn_scalar": 168},
}

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 24}
QWEN3_5_MOE = without(QWEN3_5, "intermediate_size") | SHARED_EXPERT
QWEN3_5_MOE["model_type"] = "qwen3_5_moe_text"
DEEPSEEK = without(LLAMA, "intermediate_size", "num_key_value_heads") | {
    "tie_word_embeddings": False,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "index_n_heads": 24,  # with few, scores tie at zero
    "index_head_dim": 16,
    "index_topk": 10,
    "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128},
}
DEEPSEEK_V32 = DEEPSEEK | {
    "model_type": "deepseek_v32",
    "num_key_value_heads": 4,
    "intermediate_size": 48,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 8,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "rope_scaling": DEEPSEEK["rope_scaling"] | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
DEEPSEEK_V4 = DEEPSEEK | {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128, 0],
    "compress_rope_theta": 2000,
    "num_hash_layers": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "sliding_window": 12,
    "o_groups": 2,
    "o_lora_rank": 8,
    "hc_sinkhorn_iters": 5,
    "swiglu_limit": 1.5,  # low enough to cut
}
INDEXER_KEYS = ("index_n_heads", "index_head_dim", "index_topk")
DEEPSEEK_V3 = without(DEEPSEEK_V32, *INDEXER_KEYS) | {"model_type": "deepseek_v3"}
DEEPSEEK_V3["num_experts_per_tok"] = 2
GLM4_MOE = without(QWEN3, "rms_norm_eps") | {
    "model_type": "glm4_moe",
    "attention_bias": True,
    "use_qk_norm": True,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
}
# These leave the routing to their family's defaults.
GLM_MLA = without(DEEPSEEK_V32, "n_group", "topk_group", "routed_scaling_factor", "rope_scaling")
GLM4_MOE_LITE = without(GLM_MLA, *INDEXER_KEYS, "first_k_dense_replace") | {
    "model_type": "glm4_moe_lite",
    "q_lora_rank": None,
    "v_head_dim": 24,
}
GLM_MOE_DSA = GLM_MLA | {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 4,
    "index_topk_freq": 2,
    "index_skip_topk_offset": 1,
}
QWEN4 = QWEN3_5_MOE | {
    "model_type": "qwen4_exp_text",
    "output_gate_type": "sigmoid",
    "hc_count": 3,
    "hc_lowrank": 12,
    "indexer_n_heads": 24,  # with few, scores tie at zero, and transformers breaks ties anyhow
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_compress_ratio": 4,
    "indexer_budget": 64,  # so that short batches are dense
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 24,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 4,
    "eos_token_id": 7,
    "tie_word_embeddings": False,
}
LOCAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 24}
GPT_OSS = (QWEN3 | LOCAL_EXPERTS) | {
    "model_type": "gpt_oss",
    "sliding_window": 20,
    "rope_scaling": YARN_ROPE | {"truncate": False},
    "tie_word_embeddings": False,
}
MINIMAX_M2 = QWEN3 | LOCAL_EXPERTS | {"model_type": "minimax_m2", "partial_rotary_factor": 0.5}
MINIMAX_M2 |= {"bos_token_id": None, "eos_token_id": None}
SPARSE = {
    "qwen3-moe": QWEN3 | EXPERTS | {"model_type": "qwen3_moe", "mlp_only_layers": [0]},
    "qwen3-next": without(QWEN3_5, "layer_types", "rope_parameters")
    | SHARED_EXPERT
    | {"model_type": "qwen3_next", "full_attention_interval": 2, "partial_rotary_factor": 0.25},
    "qwen3.5-moe": QWEN3_5_MOE,
    "deepseek-v3.2": DEEPSEEK_V32,
    "deepseek-v4": DEEPSEEK_V4,
    "deepseek-v3": DEEPSEEK_V3,
    "glm4-moe": GLM4_MOE,
    "glm4-moe-lite": GLM4_MOE_LITE,
    "glm-moe-dsa": GLM_MOE_DSA,
    "qwen4": QWEN4,
    "gpt-oss": GPT_OSS,
    "minimax-m2": MINIMAX_M2,
}
# Less those whose caches are of another family's kind.
SPARSE_CACHES = without(SPARSE, "glm4-moe", "glm4-moe-lite", "glm-moe-dsa", "minimax-m2")
WIDE_INDEXER = {"index_n_heads": 64, "index_head_dim": 128, "qk_rope_head_dim": 64}
WIDE_MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "vocab_size": 264}
WIDE_GLM = WIDE_MLA | {"qk_nope_head_dim": 192, "v_head_dim": 256}
# Every token takes every expert, since one choice that rounding tips outweighs all other error.
WITHOUT_TIES = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 8}
WIDE_SPARSE = {
    "wide-qwen3.5-moe": without(WIDE["wide-qwen3.5-equal-heads"], "intermediate_size")
    | SHARED_EXPERT
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 32},
    "wide-deepseek-v3.2": DEEPSEEK_V32 | WIDE_INDEXER | {"kv_lora_rank": 512, "vocab_size": 264},
    "wide-deepseek-v4": DEEPSEEK_V4 | WIDE_INDEXER | {"head_dim": 512, "vocab_size": 264},
    "wide-deepseek-v3": DEEPSEEK_V3
    | WIDE_MLA
    | {"qk_nope_head_dim": 128, "v_head_dim": 128}
    | WITHOUT_TIES,
    "wide-glm4-moe": GLM4_MOE | WIDTHS | {"head_dim": 128, "intermediate_size": 144},
    "wide-glm4-moe-lite": GLM4_MOE_LITE | WIDE_GLM | {"q_lora_rank": 24} | WITHOUT_TIES,
    "wide-glm-moe-dsa": GLM_MOE_DSA | WIDE_GLM | {"index_n_heads": 32, "index_head_dim": 128},
    "wide-qwen4": (QWEN4 | without(WIDE["wide-qwen3.5-equal-heads"], "intermediate_size"))
    | {"model_type": "qwen4_exp_text", "num_attention_heads": 12, "num_key_value_heads": 2}
    | {"hc_count": 4, "hc_lowrank": 16, "indexer_head_dim": 128, "ple_embed_dim": 32}
    | {"shared_expert_intermediate_size": 32, "num_experts_per_tok": 8},
    "wide-gpt-oss": GPT_OSS
    | WIDTHS
    | {"head_dim": 64, "sliding_window": 128, "num_experts_per_tok": 8},
    "wide-minimax-m2": MINIMAX_M2 | WIDTHS | {"head_dim": 128},
}
CONFIGS = NARROW | WIDE | WIDE_WINDOWED | SPARSE | WIDE_SPARSE


def draw(name, shape, config, generator):
    """Values under which every tensor matters, and which bfloat16 holds exactly."""
    noise = torch.randn(shape, generator=generator)
    if name.endswith("A_log"):
        values = noise / 2 - 4  # a memory of about a hundred tokens, so that leaks show
    elif name.endswith("tid2eid"):
        order = torch.rand(shape[0], config["n_routed_experts"], generator=generator).argsort()
        return order[:, : shape[1]].contiguous()
    elif name.endswith("norm.weight"):
        families = ("qwen3_5", "qwen3_next", "qwen4", "gemma3")
        adds_one = config["model_type"].startswith(families) and "linear_attn" not in name
        values = noise / 4 + (0 if adds_one else 1)
    elif len(shape) == 1:
        values = noise / 4
    elif name.endswith("gate_up_proj_bias"):
        values = 3 * noise  # so that the limit cuts
    else:
        values = noise * shape[-1] ** -0.5
    return values.bfloat16().float()


def keep_gate_from_zero(tensors, layer, width):
    """Qwen4's n-gram gate takes the root of a dot product, whose slope is infinite at zero. There
    transformers' own float32 gradients are 1e-4 off. So one term of each product is made large,
    with signs that alternate from stream to stream.
    """
    tensors[EMBEDDING][:, 0] = 8
    tensors[f"{layer}ple_embedding.{NGRAM_TABLE}"][:, 0] = 2
    for stream, key_weights in enumerate(tensors[f"{layer}key_proj.weight"][::width]):
        key_weights.fill_((-1) ** stream / 2)
    for norm in ("norm_key", "norm_query"):
        tensors[f"{layer}{norm}.weight"][::width] = 1


def random_tensors(config, seed=0):
    with torch.device("meta"):
        fields = json.loads(json.dumps(config))  # transformers edits what it is given
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**fields)
        )
    generator = torch.Generator().manual_seed(seed)
    steering = [(name, x) for name, x in model.named_buffers() if name.endswith(STEERING)]
    tensors = {
        name: draw(name, tensor.shape, config, generator)
        for name, tensor in [*model.named_parameters(), *steering]
    }
    for name, module in model.named_modules():
        if name.endswith(".ple_embedding"):
            made = type(module)(model.config, config["ple_embed_dim"], 0, module.ple_layer_index)
            tensors |= dict(made.named_buffers(name))
            keep_gate_from_zero(tensors, name.removesuffix("ple_embedding"), config["hidden_size"])
    return tensors


def write_folder(folder, config, tensors=None, shards=0):
    """With `shards`, the tensors are dealt out over that many files, under an index."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    if tensors is None:
        return str(folder)
    names = [f"model.safetensors-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    files = names or ["model.safetensors"]
    places = {name: files[n % len(files)] for n, name in enumerate(tensors)}
    for file in files:
        held = {name: tensors[name] for name in tensors if places[name] == file}
        save_file(held, folder / file, metadata={"format": "pt"})
    if shards:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return str(folder)


def read_tensors(folder):
    tensors = {}
    for file in sorted(folder.glob("*.safetensors")):
        held = load_file(file)
        assert not held.keys() & tensors.keys(), "a tensor is stored twice"
        tensors |= held
    return tensors


def random_sequences(lengths, seed=0, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocabulary, (n,), generator=generator).tolist() for n in lengths]


def page_bytes(model):
    """The cache that 64 more tokens take, apart from the slot, whose size depends on the device."""
    sizes = []
    for length in (1, 65):
        model.generate([Row([1] * length)], SamplingOptions(max_new_tokens=1))
        sizes.append(model.sampler_stats()["cache_bytes"])
    return sizes[1] - sizes[0]
