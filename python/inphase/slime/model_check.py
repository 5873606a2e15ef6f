"""Checks the flags that describe a model against its config.json. They set nothing."""

import math
from pathlib import Path
from typing import Any

from inphase.files import read_json_object
from inphase.slime.flags import FLAGS
from inphase.slime.rules import Describes
from inphase.slime.settings import Settings

_SIGMOID_ROUTERS = ("glm", "kimi", "minimax")
# Megatron's latent attention reads neither: it has widths of its own, and no bias.
_IDLE_WITH_LATENTS = ("kv-channels", "add-qkv-bias")


def check_model_flags(s: Settings, folder: Path) -> None:
    unchecked = []
    facts = _facts(read_json_object(folder / "config.json"))
    for name, words in s.given.items():
        rule = FLAGS.get(name)
        if not isinstance(rule, Describes):
            continue
        if name in _IDLE_WITH_LATENTS and facts["latent_attention"]:
            s.unneeded.append(name)
            continue
        key = next((key for key in rule.keys if facts.get(key) is not None), None)
        if key is None:
            unchecked.append(name)
        elif not _agrees(words[0] if words else True, facts[key]):
            truth = f"has {key} {facts[key]}" if words else "describes a model without that"
            s.refusals.append(
                f"--{' '.join([name, *words])} does not fit the model: "
                f"{folder / 'config.json'} {truth}"
            )
    if names := ", ".join(f"--{name}" for name in unchecked):
        s.remarks.append(
            f"not checked, as config.json has no such entry, and without effect: {names}"
        )


def _facts(config: dict[str, Any]) -> dict[str, Any]:
    """The config's entries on one level, with those that it only implies."""
    text = config | (config.get("text_config") or {})
    text |= text.get("rope_scaling") or text.get("rope_parameters") or {}
    family = text["model_type"]
    heads = text.get("num_attention_heads") or 1
    shared_width = (text.get("n_shared_experts") or 0) * (text.get("moe_intermediate_size") or 0)
    expert_width = text.get("intermediate_size") if text.get("num_local_experts") else 0
    rope_type = text.pop("rope_type", None) or text.get("type") or "default"
    implied = {
        "head_dim": text["hidden_size"] // heads,
        "num_key_value_heads": heads,
        "untied": not text.get("tie_word_embeddings"),
        "normalization": "RMSNorm",
        "position_embedding_type": "rope",
        "qkv_bias": family == "qwen2" or bool(text.get("attention_bias")),
        "qk_norm": text.get("use_qk_norm", family not in ("llama", "qwen2", "gpt_oss")),
        "softmax_type": "learnable" if family == "gpt_oss" else "vanilla",
        "latent_attention": family.startswith("deepseek") or bool(text.get("kv_lora_rank")),
        "gated_delta": family.startswith(("qwen3_5", "qwen3_next")),
        "scaled_rope": (text.get("factor") or 1) != 1,
        "rope_type": "rope" if rope_type == "default" else rope_type,
        **dict.fromkeys(("num_local_experts", "num_experts_per_tok"), 0),
        "moe_intermediate_size": expert_width,
        "shared_expert_intermediate_size": shared_width or None,
    }
    if not family.startswith("deepseek"):
        implied |= dict.fromkeys(("partial_rotary_factor", "factor", "routed_scaling_factor"), 1.0)
        implied["scoring_func"] = "sigmoid" if family.startswith(_SIGMOID_ROUTERS) else "softmax"
    if text.get("rotary_dim"):
        head_dim = text.get("head_dim") or implied["head_dim"]
        implied["partial_rotary_factor"] = text["rotary_dim"] / head_dim
    return implied | {key: value for key, value in text.items() if value is not None}


def _agrees(stated: str | bool, fact: Any) -> bool:
    if isinstance(stated, bool) or isinstance(fact, str):
        return str(stated).lower() == str(fact).lower()
    try:
        return math.isclose(float(stated), fact)
    except (ValueError, TypeError):
        return False
