"""Times the gated delta rule on a GPU, and with --peer, others' in the same run.

16 key and 32 value heads of 128, packed sequences, slow decay, q and k normalised inside.
"""

import argparse
import json

import torch
from inphase.ops import gated_delta_rule
from peers import Rule, fla_rule, flash_qla_rule
from triton.testing import do_bench

KEY_HEADS, VALUE_HEADS, WIDTH = 16, 32, 128
PEERS = {
    "fla": fla_rule,
    "fla-no-recompute": lambda: fla_rule(disable_recompute=True),
    "flash-qla": flash_qla_rule,
}


def measure(rule: Rule, sequences: int, length: int) -> dict[str, float]:
    tokens = sequences * length
    with torch.device("cuda"):
        q, k = torch.randn(2, 1, tokens, KEY_HEADS, WIDTH, dtype=torch.bfloat16)
        v, pull = torch.randn(2, 1, tokens, VALUE_HEADS, WIDTH, dtype=torch.bfloat16)
        g = -0.01 * torch.rand(1, tokens, VALUE_HEADS)
        beta = torch.rand(1, tokens, VALUE_HEADS, dtype=torch.bfloat16)
    inputs = [x.requires_grad_() for x in (q, k, v, g, beta)]
    boundaries = torch.arange(sequences + 1) * length
    packing = {"cu_seqlens": boundaries.cuda(), "cu_seqlens_cpu": boundaries}

    def forward() -> torch.Tensor:
        return rule(*inputs, use_qk_l2norm_in_kernel=True, **packing)[0]

    def both() -> None:
        torch.autograd.grad(forward(), inputs, pull)

    both()
    torch.cuda.reset_peak_memory_stats()
    return {
        "inference_ms": do_bench(torch.no_grad()(forward), return_mode="median"),
        "forward_ms": do_bench(forward, return_mode="median"),
        "forward_backward_ms": do_bench(both, return_mode="median"),
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["8x4096", "1x32768", "32x1024"])
    parser.add_argument(
        "--peer", action="append", default=[], choices=PEERS, help="needs fla-core or flash-qla"
    )
    args = parser.parse_args()
    rules = {"inphase": gated_delta_rule} | {name: PEERS[name]() for name in args.peer}
    for name, rule in rules.items():
        for shape in args.shapes:
            figures = measure(rule, *map(int, shape.split("x")))
            rounded = {key: round(value, 3) for key, value in figures.items()}
            print(json.dumps({"kernel": name, "shape": shape, **rounded}), flush=True)


if __name__ == "__main__":
    main()
