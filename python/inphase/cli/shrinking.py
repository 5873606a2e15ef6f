"""Makes a small model of a config, which splits over ranks as the large one does."""

import math
from typing import Any

from inphase.distributed.layouts import Layout

_SMALL_SIZES = {
    "hidden_size": 64,
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "vocab_size": 2000,
}
# Picks and compressed blocks are shorter than the sequences that are checked.
_DEEPSEEK_SIZES = {
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "o_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
    "index_head_dim": 16,
    "index_n_heads": 16,  # no layout splits these, and each has a ReLU that rounding can tip
    "index_topk": 12,
    "compress_rate_hca": 24,
}
_QWEN4_SIZES = {
    "hc_lowrank": 16,
    "indexer_head_dim": 32,
    "indexer_n_heads": 16,
    "indexer_compress_ratio": 4,
    "indexer_budget": 12,
    "ple_embed_dim": 64,
    "ngram_size": 3,
    "heads_per_ngram": 4,
    "ngram_vocab_size_base": 500,
    "eos_token_id": 0,
}
_SIZES_OF_KERNELS = (
    "indexer_head_dim",
    *("head_dim", "linear_key_head_dim", "linear_value_head_dim", "index_head_dim"),
    *("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "index_n_heads"),
)
_LAYERS = 4  # the first four of each published model have every kind of layer
_LEAST_EXPERTS = 16
_WINDOW = 16


def shrink(config: dict[str, Any], layout: Layout, keeps_head_widths: bool) -> dict[str, Any]:
    """The numbers of heads stay as they are. The GPU's kernels need their widths too."""
    nested = isinstance(config.get("text_config"), dict)
    text = dict(config["text_config"] if nested else config)
    widths = {key: text[key] for key in _SIZES_OF_KERNELS if text.get(key)}
    is_gemma = config["model_type"].startswith("gemma3")
    if is_gemma:
        widths.setdefault("head_dim", 256)
    if "head_dim" not in widths:
        widths["head_dim"] = text["hidden_size"] // text["num_attention_heads"]
    layers = min(text["num_hidden_layers"], _LAYERS * math.ceil(layout.pp / _LAYERS))
    text |= _SMALL_SIZES | {"num_hidden_layers": layers, "intermediate_size": 48 * layout.tp}
    # With this deviation a layer's output is as large as its input, so that every weight matters.
    text["initializer_range"] = _SMALL_SIZES["hidden_size"] ** -0.5
    for key in ("layer_types", "mlp_layer_types"):
        if text.get(key):
            text[key] = text[key][:layers]
    if "qk_rope_head_dim" in text or config["model_type"].startswith("deepseek"):
        text |= _DEEPSEEK_SIZES
    if config["model_type"].startswith("qwen4"):
        text |= _QWEN4_SIZES | {"ple_layer_ids": [2] if text.get("ple_layer_ids") else []}
    if config["model_type"] == "glm_moe_dsa":
        # Each stage begins with an indexer, and the last layer reuses another's picks.
        text["num_hidden_layers"] = layers = max(layers, layout.pp + 1)
        text["indexer_types"] = ["full"] * (layers - 1) + ["shared"]
        text |= {"layer_types": None, "mlp_layer_types": None, "first_k_dense_replace": 1}
    if text.get("sliding_window"):
        text["sliding_window"] = _WINDOW
    if is_gemma:
        text |= {"layer_types": None, "sliding_window_pattern": 2}
    if text.get("rotary_dim") and not keeps_head_widths:
        text["rotary_dim"] = text["rotary_dim"] * text["head_dim"] // widths["head_dim"]
    if "moe_intermediate_size" in text or "num_local_experts" in text:
        text |= _small_experts(text, layout)
    if keeps_head_widths:
        text |= widths | {"vocab_size": 8 * layout.tp * (text["vocab_size"] // (8 * layout.tp))}
    return config | {"text_config": text} if nested else text


def _small_experts(text: dict[str, Any], layout: Layout) -> dict[str, int]:
    sizes = {
        "moe_intermediate_size": 8 * layout.tp,
        "shared_expert_intermediate_size": 8 * layout.tp,
    }
    step = math.lcm(layout.tp, layout.ep, text.get("n_group") or 1)
    least = max(_LEAST_EXPERTS, 3 * text["num_experts_per_tok"])
    if (text.get("n_group") or 1) > 1:
        least = max(least, text["n_group"] * text["num_experts_per_tok"])
    for key in {"num_experts", "num_local_experts", "n_routed_experts"} & text.keys():
        sizes[key] = min(text[key], step * math.ceil(least / step))
    return sizes
