"""Times a training step and a decode step on a GPU, at published shapes that are cut to fit.

With `peer`, it times transformers' training step too, as training_step.py does.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from inphase import _engine, cli

BYTES_PER_S = 3.01e12
DECODE_BATCH, CONTEXT = 32, 1024
STEP_TOKENS, MICROBATCH_TOKENS = 32_768, 8192
SHAPES: dict[str, dict[str, Any]] = {
    # One period of Qwen3.8-Flash-Next.
    "qwen4": {
        "model_type": "qwen4_exp_text",
        "vocab_size": 248_320,
        "eos_token_id": 248_044,
        "hidden_size": 2560,
        "num_hidden_layers": 4,
        "num_attention_heads": 24,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 0.25,
        "linear_num_value_heads": 48,
        "output_gate_type": "sigmoid",
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
        "ple_layer_ids": [2],
        "ngram_vocab_size_base": 20_000,  # transformers would train it
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_compress_ratio": 4,
        "indexer_budget": 2048,
    },
    # The first six layers of GLM-4.7-Flash.
    "glm4_moe_lite": {
        "model_type": "glm4_moe_lite",
        "vocab_size": 154_880,
        "hidden_size": 2048,
        "intermediate_size": 10_240,
        "num_hidden_layers": 6,
        "num_attention_heads": 20,
        "q_lora_rank": 768,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
    },
    # The first four layers of gpt-oss-20b.
    "gpt_oss": {
        "model_type": "gpt_oss",
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 4,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "max_position_embeddings": 131_072,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
    },
}
# Of a sequence: the bytes of its cache, and those of its state, which is read and written.
SEQUENCE_BYTES = {
    "qwen4": CONTEXT * 2 * 2 * 256 * 2 + 2 * 3 * 48 * 128 * 128 * 4,
    "glm4_moe_lite": CONTEXT * 6 * 576 * 2,
    "gpt_oss": 2 * (CONTEXT + 128) * 2 * 8 * 64 * 2,
}
# With all its experts, the training state of Qwen4's four layers would not fit on a card.
FOR_TRAINING = {"qwen4": {"num_experts": 128}}
ROW_TOKENS = {"qwen4": 2048}  # see `peers.patch_qwen4`


def decode_floor_ms(name: str, folder: str) -> float:
    """A step reads each weight, but for the embedding and the experts that no token takes."""
    config, info = SHAPES[name], _engine.inspect_model(folder, True)
    dense_layers, steps = int(name == "glm4_moe_lite"), 4
    prompts = torch.randint(config["vocab_size"], (DECODE_BATCH, CONTEXT)).tolist()
    replies = _engine.Model(folder, "cuda", "bfloat16", 0).generate(
        [_engine.Row(prompt) for prompt in prompts],
        _engine.SamplingOptions(max_new_tokens=steps, keep_routes=True),
    )
    shape = DECODE_BATCH, -1, config["num_hidden_layers"], config["num_experts_per_tok"]
    routes = torch.tensor([reply.routes for reply in replies]).view(shape)[
        :, -steps:, dense_layers:
    ]
    unused = sum(info.experts - len(taken.unique()) for taken in routes.flatten(1, 2).unbind(1))
    width = config.get("moe_intermediate_size") or config["intermediate_size"]
    unread = (config["vocab_size"] + unused / steps * 3 * width) * config["hidden_size"]
    read_bytes = 2 * (info.parameter_count - unread) + DECODE_BATCH * SEQUENCE_BYTES[name]
    return float(1000 * read_bytes / BYTES_PER_S)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("work", nargs="+", choices=("decode", "train", "peer"))
    args = parser.parse_args()
    name, length = args.model, ROW_TOKENS.get(args.model, 4096)
    trained = SHAPES[name] | FOR_TRAINING.get(name, {})
    with tempfile.TemporaryDirectory() as folder:
        if "decode" in args.work:
            Path(folder, "config.json").write_text(json.dumps(SHAPES[name]))
            sizes = [f"--batch-size={DECODE_BATCH}", f"--length={CONTEXT}"]
            cli.main(["bench", "decode", "--model", folder, *sizes])
            print(json.dumps({"floor_ms": round(decode_floor_ms(name, folder), 3)}))
        if "train" in args.work:
            Path(folder, "config.json").write_text(json.dumps(trained))
            sizes = [f"--batch-size={STEP_TOKENS // length}", f"--length={length}", "--steps=3"]
            sizes.append(f"--microbatch-tokens={MICROBATCH_TOKENS}")
            cli.main(["bench", "train", "--model", folder, *sizes])
    if "peer" in args.work:
        import peers
        from training_step import time_peer

        torch.cuda.empty_cache()
        getattr(peers, f"patch_{name}")()
        figures = time_peer(trained, length, MICROBATCH_TOKENS // length, STEP_TOKENS)
        print(json.dumps({"work": "peer", "model": name, **figures}))


if __name__ == "__main__":
    main()
