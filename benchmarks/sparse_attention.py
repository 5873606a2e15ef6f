"""Times one attention layer of DeepSeek-V3.2 and V4-Flash on a GPU: ours, then transformers'.

Each time is a forward and a backward pass over one sequence in bfloat16, with the projections and
the indexer. transformers runs its fastest implementation that the model supports.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from inphase import _testing as testing
from inphase._engine import Model
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

# Only the attention has its real size.
SMALL_REST = {
    "num_hidden_layers": 1,
    "vocab_size": 256,
    "moe_intermediate_size": 64,
    "n_routed_experts": 16,
    "num_experts_per_tok": 2,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "qk_rope_head_dim": 64,
}
V32 = SMALL_REST | {
    "model_type": "deepseek_v32",
    "hidden_size": 7168,
    "intermediate_size": 64,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "index_topk": 2048,
}
V4 = SMALL_REST | {
    "model_type": "deepseek_v4",
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "index_topk": 512,
}
LAYERS = {"v3.2": V32} | {f"v4-ratio-{n}": V4 | {"compress_ratios": [n]} for n in (4, 128, 0)}
LENGTH_STEP = 1024
LONGEST = 16384


def measure(work: Callable[[], object], repeats: int = 3) -> dict[str, float]:
    def once() -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return time.perf_counter() - started

    once()
    torch.cuda.reset_peak_memory_stats()
    seconds = statistics.median(once() for _ in range(repeats))
    peak = torch.cuda.max_memory_allocated() / 2**30
    return {"ms": round(1000 * seconds, 3), "peak_gib": round(peak, 1)}


def activations(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def time_ours(config: dict[str, Any], length: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        model = Model(folder, "cuda", "bfloat16", random_seed=0)
    x, d_out = activations(2, length, config["hidden_size"])
    return measure(lambda: testing.train_branch(model, 0, x, d_out))


def time_peer(model: transformers.PreTrainedModel, length: int) -> dict[str, float]:
    x, d_out = activations(2, 1, length, model.config.hidden_size)
    positions = torch.arange(length, device="cuda")[None]
    masking = {"config": model.config, "inputs_embeds": x, "position_ids": positions}
    masking |= {"attention_mask": None, "past_key_values": None}
    if model.config.model_type == "deepseek_v4":
        mask = create_sliding_window_causal_mask(**masking)
        turns = {kind: model.rotary_emb(x, positions, kind) for kind in ("main", "compress")}
    else:
        mask = create_causal_mask(**masking, allow_is_causal_skip=False)
        turns = model.rotary_emb(x, positions)

    def train() -> None:
        out, _ = model.layers[0].self_attn(
            hidden_states=x.detach().requires_grad_(),
            position_embeddings=turns,
            position_ids=positions,
            attention_mask=mask,
        )
        out.backward(d_out)

    return measure(train)


def longest_of_peer(config: dict[str, Any]) -> tuple[int, dict[str, float]]:
    with torch.device("cuda"):
        settings = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModel.from_config(settings, dtype=torch.bfloat16).train()
    for length in range(LONGEST, 0, -LENGTH_STEP):
        try:
            return length, time_peer(model, length)
        except torch.OutOfMemoryError:
            continue
    raise RuntimeError("transformers fits no length")


def time_grouped_projection() -> None:
    """V4-Flash's, forward only."""
    x, weights = activations(LONGEST, 8, 4096), activations(8, 1024, 4096)
    ways = {
        "inphase": lambda: testing.project_groups(x, weights).view(LONGEST, -1),
        "einsum and copy": lambda: torch.einsum("tgd,grd->tgr", x, weights).reshape(LONGEST, -1),
    }
    print(json.dumps({name: measure(way, 21)["ms"] for name, way in ways.items()}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=list(LAYERS), help=", ".join(LAYERS))
    parser.add_argument("--alone", type=int, metavar="LENGTH", help="Time only ours.")
    args = parser.parse_args()
    for name in args.layers:
        figures = {"layer": name}
        lengths = {args.alone or LONGEST}
        if not args.alone:
            length, peer = longest_of_peer(LAYERS[name])
            figures[f"transformers at {length}"] = peer
            lengths.add(length)
            torch.cuda.empty_cache()
        figures |= {f"inphase at {n}": time_ours(LAYERS[name], n) for n in sorted(lengths)}
        print(json.dumps(figures), flush=True)
    if not args.alone:
        time_grouped_projection()


if __name__ == "__main__":
    main()
