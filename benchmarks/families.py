"""Times a training step and a decode step on a GPU, at published shapes that are cut to fit.

With `peer`, it times transformers' training step instead, as training_step.py does. Qwen4's indexer
is a Python loop over the tokens there, so give that a short `--length` and few `--rows`.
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
SHAPES: dict[str, dict[str, Any]] = {
    # One period of Qwen3.8-Flash-Next, with a quarter of its experts.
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
        "num_experts": 128,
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
}
# Of a sequence: the bytes of its cache, and those of its state, which is read and written.
SEQUENCE_BYTES = {
    "qwen4": CONTEXT * 2 * 2 * 256 * 2 + 2 * 3 * 48 * 128 * 128 * 4,
    "glm4_moe_lite": CONTEXT * 6 * 576 * 2,
}


def decode_floor_ms(name: str, folder: str) -> float:
    """A step reads each weight but the embedding, and the experts that even routing would hit."""
    config, info = SHAPES[name], _engine.inspect_model(folder, True)
    layers = config["num_hidden_layers"] - (name == "glm4_moe_lite")
    experts = layers * info.experts * 3 * config["moe_intermediate_size"] * config["hidden_size"]
    missed = (1 - config["num_experts_per_tok"] / info.experts) ** DECODE_BATCH
    read = info.parameter_count - config["vocab_size"] * config["hidden_size"] - missed * experts
    return float(1000 * (2 * read + DECODE_BATCH * SEQUENCE_BYTES[name]) / BYTES_PER_S)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("work", nargs="+", choices=("train", "decode", "peer"))
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--rows", type=int, default=8)
    args = parser.parse_args()
    config, microbatch_rows = SHAPES[args.model], min(max(8192 // args.length, 1), args.rows)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        if "train" in args.work:
            sizes = [f"--batch-size={args.rows}", f"--length={args.length}", "--steps=2"]
            sizes.append(f"--microbatch-tokens={microbatch_rows * args.length}")
            cli.main(["bench", "train", "--model", folder, *sizes])
        if "decode" in args.work:
            sizes = [f"--batch-size={DECODE_BATCH}", f"--length={CONTEXT}"]
            cli.main(["bench", "decode", "--model", folder, *sizes])
            print(json.dumps({"floor_ms": round(decode_floor_ms(args.model, folder), 3)}))
    if "peer" in args.work:
        from training_step import time_peer

        torch.cuda.empty_cache()
        figures = time_peer(config, args.length, microbatch_rows, args.rows * args.length)
        print(json.dumps({"work": "peer", "model": args.model, **figures}))


if __name__ == "__main__":
    main()
