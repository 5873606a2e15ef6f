"""Times causal attention at head width 256 on a GPU: ours, then cuDNN's and PyTorch's flash.

Forward and backward over 4 x 4096 tokens, with 8 query and 2 key heads. Only ours includes RoPE.
"""

import json

import torch
from inphase._engine import testing
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

ROWS, LENGTH, HEADS, KEY_HEADS, WIDTH = 4, 4096, 8, 2, 256
PEERS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def activations(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def time_ours() -> float:
    projected = activations(ROWS * LENGTH, (HEADS + 2 * KEY_HEADS) * WIDTH)
    pull = activations(ROWS * LENGTH, HEADS * WIDTH)
    layer = [], torch.rand(32, device="cuda"), (HEADS, KEY_HEADS, WIDTH), False

    def both() -> None:
        output = testing.attention(projected, *layer, [(LENGTH, -1)] * ROWS)
        torch.autograd.grad(output, projected, pull)

    return do_bench(both, return_mode="median")


def time_peer(backend: SDPBackend) -> float:
    q, k, v, pull = (
        activations(ROWS, LENGTH, heads, WIDTH).transpose(1, 2)
        for heads in (HEADS, KEY_HEADS, KEY_HEADS, HEADS)
    )

    def both() -> None:
        attend = torch.nn.functional.scaled_dot_product_attention
        torch.autograd.grad(attend(q, k, v, is_causal=True, enable_gqa=True), (q, k, v), pull)

    with sdpa_kernel(backend):
        return do_bench(both, return_mode="median")


if __name__ == "__main__":
    times = {"inphase": time_ours()} | {name: time_peer(each) for name, each in PEERS.items()}
    print(json.dumps({f"{name}_ms": round(time, 3) for name, time in times.items()}))
