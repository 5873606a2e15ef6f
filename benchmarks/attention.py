"""Times causal attention on a GPU: ours, then cuDNN's and PyTorch's flash.

Forward and backward over 16,384 tokens, with the heads of a model for each width. Only ours
includes RoPE.
"""

import json

import torch
from inphase import _testing as testing
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

TOKENS = 16_384
# Query heads, key heads and width.
Heads = tuple[int, int, int]
HEADS = {"qwen3.5-0.8b": (8, 2, 256), "qwen3-1.7b": (16, 8, 128), "llama-3.2-1b": (32, 8, 64)}
PEERS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def activations(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def time_ours(heads: Heads, length: int) -> float:
    query_heads, key_heads, width = heads
    projected = activations(TOKENS, (query_heads + 2 * key_heads) * width)
    pull = activations(TOKENS, query_heads * width)
    layer = [], torch.rand(32, device="cuda"), heads, False

    def both() -> None:
        output = testing.attention(projected, *layer, [(length, -1)] * (TOKENS // length))
        torch.autograd.grad(output, projected, pull)

    return do_bench(both, return_mode="median")


def time_peer(backend: SDPBackend, heads: Heads, length: int) -> float:
    query_heads, key_heads, width = heads
    q, k, v, pull = (
        activations(TOKENS // length, length, count, width).transpose(1, 2)
        for count in (query_heads, key_heads, key_heads, query_heads)
    )

    def both() -> None:
        attend = torch.nn.functional.scaled_dot_product_attention
        torch.autograd.grad(attend(q, k, v, is_causal=True, enable_gqa=True), (q, k, v), pull)

    with sdpa_kernel(backend):
        return do_bench(both, return_mode="median")


if __name__ == "__main__":
    for model, heads in HEADS.items():
        for length in (4096, TOKENS):
            times = {"inphase": time_ours(heads, length)}
            times |= {name: time_peer(each, heads, length) for name, each in PEERS.items()}
            figures = {f"{name}_ms": round(time, 3) for name, time in times.items()}
            print(json.dumps({"heads": model, "length": length, **figures}))
