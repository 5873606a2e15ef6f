"""Times a training step of 65,536 tokens on a GPU: ours, then the peer's.

The peer is transformers with the kernels that `peers` gives it, Liger's plain
cross-entropy, cuDNN attention, and fused AdamW on bfloat16 weights without float32 masters.
Experts run on its grouped GEMM. It needs the package liger-kernel, and for Qwen3.5 fla-core.
"""

import argparse
import json
import statistics
import time
from typing import Any

import torch
import transformers
from inphase import cli
from inphase.cli.bench import SHAPES
from peers import cudnn_attention, patch_qwen3, patch_qwen3_5

STEP_TOKENS = 65_536
WARMUP_STEPS, STEPS = 1, 3
# Both sides take the same microbatches.
MICROBATCH_TOKENS = {
    "qwen3.5-0.8b": 16_384,
    "qwen3.5-4b": 4096,
    "qwen3.5-35b-4-layers": 16_384,
    "qwen3-1.7b": 16_384,
}


def time_peer(
    config: dict[str, Any], length: int, microbatch_rows: int, step_tokens: int = STEP_TOKENS
) -> dict[str, float]:
    from liger_kernel.transformers import LigerCrossEntropyLoss

    kernels = {"experts_implementation": "grouped_mm"} if "num_experts_per_tok" in config else {}
    if config["model_type"] == "gpt_oss":  # PyTorch's other fused attention has no sinks
        kernels["attn_implementation"] = "flex_attention"
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16, **kernels
        ).train()
        tokens = torch.randint(config["vocab_size"], (step_tokens // length, length + 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    cross_entropy = LigerCrossEntropyLoss()

    def accumulate(rows: torch.Tensor) -> None:
        logits = model(input_ids=rows[:, :-1], use_cache=False).logits
        loss = cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
        (loss * len(rows) / len(tokens)).backward()

    def step() -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        for rows in tokens.split(microbatch_rows):
            accumulate(rows)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - started

    with cudnn_attention():
        for _ in range(WARMUP_STEPS):
            step()
        torch.cuda.reset_peak_memory_stats()
        seconds = statistics.median(step() for _ in range(STEPS))
    return {
        "tokens_per_s": round(step_tokens / seconds),
        "peak_memory_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MICROBATCH_TOKENS)
    parser.add_argument("--length", type=int, choices=(4096, 16_384), default=4096)
    args = parser.parse_args()
    model, length = args.model, args.length
    microbatch_rows = max(MICROBATCH_TOKENS[model] // length, 1)
    sizes = [f"--batch-size={STEP_TOKENS // length}", f"--length={length}", f"--steps={STEPS}"]
    sizes.append(f"--microbatch-tokens={microbatch_rows * length}")
    cli.main(["bench", "train", "--model", model, *sizes])
    torch.cuda.empty_cache()
    (patch_qwen3 if SHAPES[model]["model_type"] == "qwen3" else patch_qwen3_5)()
    figures = time_peer(SHAPES[model], length, microbatch_rows)
    print(json.dumps({"work": "peer", "model": model, **figures}))


if __name__ == "__main__":
    main()
