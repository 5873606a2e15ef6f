"""The ways in which published checkpoints store what transformers' modules hold."""

import re

import torch
from engine_models import CONFIGS, random_tensors

# From transformers' names to DeepSeek-V4's own, in order.
NATIVE_V4 = [
    (r"^model\.", ""),
    (r"^embed_tokens", "embed"),
    (r"^lm_head", "head"),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"(attn|ffn)_hc\.", r"hc_\1_"),
    (r"input_layernorm", "attn_norm"),
    (r"post_attention_layernorm", "ffn_norm"),
    (r"compressor\.indexer\.(scorer\.)?(q_b_proj|weights_proj)", r"indexer.\2"),
    (r"compressor\.indexer", "indexer.compressor"),
    (r"compressor\.kv_norm", "compressor.norm"),
    (r"compressor\.gate_proj", "compressor.wgate"),
    (r"position_bias", "ape"),
    (r"sinks", "attn_sink"),
    (r"q_a_norm", "q_norm"),
    (r"\.(q_a|q_b|kv|o_a|o_b)_proj", r".w\1"),
    (r"e_score_correction_bias", "bias"),
    (r"gate_proj", "w1"),
    (r"down_proj", "w2"),
    (r"up_proj", "w3"),
    (r"self_attn", "attn"),
    (r"\.mlp\.", ".ffn."),
]
MIXTRAL = [("gate", "w1"), ("down", "w2"), ("up", "w3")]
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def with_mixtral_names(tensors):
    """As MiniMax-M2 is published."""
    named = with_experts_apart(tensors)
    for ours, theirs in [("mlp", "block_sparse_moe"), *((f"{x}_proj", w) for x, w in MIXTRAL)]:
        named = {name.replace(f".{ours}.", f".{theirs}."): x for name, x in named.items()}
    return named


def with_experts_apart(tensors):
    apart = {}
    for name, tensor in tensors.items():
        prefix, _, kind = name.rpartition(".")
        if not prefix.endswith(".experts"):
            apart[name] = tensor
            continue
        kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, matrix in enumerate(tensor):
            for part, rows in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                apart[f"{prefix}.{expert}.{part}.weight"] = rows.clone()
    return apart


def with_native_v4_names(tensors):
    native = {}
    for name, tensor in with_experts_apart(tensors).items():
        for pattern, replacement in NATIVE_V4:
            name = re.sub(pattern, replacement, name)
        native[name] = tensor
    return native


def random_fp8(shape, block, generator):
    """Codes, scales that are powers of two, and the values that they mean."""
    codes = (torch.randn(shape, generator=generator) * 64).to(torch.float8_e4m3fn)
    blocks = [-(-size // edge) for size, edge in zip(shape, block, strict=True)]
    scales = 2.0 ** torch.randint(-10, -7, blocks, generator=generator)
    spread = torch.kron(scales, torch.ones(block))[: shape[0], : shape[1]]
    return codes, scales, codes.float() * spread


def random_fp4(shape, generator):
    codes = torch.randint(16, shape, generator=generator)
    scales = 2.0 ** torch.randint(-5, -2, (shape[0], shape[1] // 32), generator=generator)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
    return packed, scales, FP4_VALUES[codes] * scales.repeat_interleave(32, 1)


def random_int4(shape, group, generator):
    """compressed-tensors' parts of a weight, and the values that they mean."""
    levels = torch.randint(-8, 8, shape, generator=generator, dtype=torch.int8)
    scales = ((1 + torch.rand(shape[0], shape[1] // group, generator=generator)) / 64).bfloat16()
    codes = (levels + 8).to(torch.uint8)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).view(torch.int32)
    parts = {"packed": packed, "scale": scales, "shape": torch.tensor(shape)}
    return parts, levels * scales.repeat_interleave(group, 1)


def stored_in(scheme, config, block=(16, 32)):
    """The config's additions, the tensors in "fp8" or "int4", and the same as plain values.

    As in published models, Gated DeltaNet's gates are left as they are.
    """
    generator = torch.Generator().manual_seed(1)
    plain = with_experts_apart(random_tensors(config))
    stored = dict(plain)
    for key in [key for key in plain if re.search(r"(_proj|_qkvz?|_z)\.weight$", key)]:
        shape = stored.pop(key).shape
        if scheme == "fp8":
            codes, scales, plain[key] = random_fp8(shape, block, generator)
            stored |= {key: codes, f"{key}_scale_inv": scales * 1.1}
            plain[key] = (
                codes.float() * scales.mul(1.1).kron(torch.ones(block))[: shape[0], : shape[1]]
            )
        else:
            parts, plain[key] = random_int4(shape, block[1], generator)
            stored |= {f"{key}_{part}": x for part, x in parts.items()}
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "group_size": block[1]}
    settings = {
        "fp8": {"quant_method": "fp8", "weight_block_size": list(block)},
        "int4": {"quant_method": "compressed-tensors", "format": "pack-quantized"}
        | {"config_groups": {"group_0": {"weights": weights}}},
    }
    return {"quantization_config": settings[scheme]}, stored, plain


def quantised(name, block):
    """A config, its tensors as published, and the same as plain values."""
    config = CONFIGS[name] | {"moe_intermediate_size": 32}
    generator = torch.Generator().manual_seed(1)
    is_v4 = name == "deepseek-v4"
    plain = (with_native_v4_names if is_v4 else with_experts_apart)(random_tensors(config))
    if name == "deepseek-v3.2":
        config["num_nextn_predict_layers"] = 1
        plain["model.layers.2.self_attn.o_proj.weight"] = torch.ones(32, 32)
    stored = dict(plain)
    for key, tensor in list(plain.items()):
        if tensor.dim() != 2 or not key.endswith(
            ("_proj.weight", "1.weight", "2.weight", "_b.weight")
        ):
            continue
        if is_v4 and ".experts." in key:
            stored[key], scales, plain[key] = random_fp4(tensor.shape, generator)
        else:
            stored[key], scales, plain[key] = random_fp8(tensor.shape, block, generator)
        if is_v4:
            stored[key.removesuffix("weight") + "scale"] = scales.to(torch.float8_e8m0fnu)
        else:
            stored[key + "_scale_inv"] = scales
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(block)}
    return config, {"quantization_config": settings}, stored, plain
