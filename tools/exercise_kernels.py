"""Runs every CUDA kernel on its own, forward and backward, for `make sanitize` to watch.

No cuBLAS product runs here: racecheck crashes on those if they are filtered out, and otherwise
reports races inside them. It is slow, so the longest sequence just wraps every ring of buffers.
"""

import itertools
import os
import sys
from collections.abc import Callable
from functools import partial

os.environ["INPHASE_FORBID_FALLBACK"] = "1"

import torch
from inphase import _testing as testing

# Each segment's length and parent.
TREE = [(1, -1), (63, -1), (64, -1), (65, -1), (270, -1), (3, 2), (2, 2)]
ROWS = sum(length for length, _ in TREE)
PREFILLED, DECODED = 60, 6


def floats(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda")


def activations(*shape: int) -> torch.Tensor:
    return floats(*shape).bfloat16().requires_grad_()


def on_hopper() -> bool:
    forced_off = "INPHASE_PORTABLE_KERNELS" in os.environ
    return torch.cuda.get_device_capability()[0] == 9 and not forced_off


def go_back(result: torch.Tensor) -> None:
    result.backward(torch.randn_like(result))


def run_mixer(mixer: Callable[..., torch.Tensor], columns: int) -> None:
    length = PREFILLED + DECODED
    for exact in (False, True):
        go_back(mixer(activations(ROWS, columns), TREE, exact=exact))
        mixer(activations(length, columns).detach(), [], exact=exact, prefilled=PREFILLED)
    mixer(activations(length + 10, columns).detach(), [], prefilled=PREFILLED, draft_width=4)


def delta_net() -> None:
    heads, conv_columns = 2, 4 * 128
    weights = [floats(conv_columns, 1, 4), floats(heads) - 4, floats(heads), floats(128)]
    columns = conv_columns + heads * 128 + 64
    run_mixer(lambda x, tree, **how: testing.delta_net(x, weights, 1, tree, **how), columns)
    # With this many segments, a block of the scan takes a whole head.
    many = [(270, -1), *[(1, -1)] * 40]
    go_back(testing.delta_net(activations(310, columns), weights, 1, many))


def attention(width: int) -> None:
    layer = [floats(width), floats(width)], floats(32).abs(), (2, 1, width), True
    run_mixer(lambda x, tree, **how: testing.attention(x, *layer, tree, **how), 6 * width)


def row_wise() -> None:
    for rows, width in itertools.product((1, 65), (40, 2560)):
        go_back(testing.rms_norm(activations(rows, width), floats(width), 1e-6, 1)[0])
        go_back(testing.swiglu(activations(rows, 2 * width)))
    testing.project(floats(2, 96).bfloat16(), floats(136, 96).bfloat16(), None, False)
    for dtype in (torch.float32, torch.bfloat16):
        testing.adamw(floats(4099), [floats(4099)], torch.bfloat16, dtype, 1e-3, 0.1)


def logits() -> None:
    values, pulls = (20 * floats(3, 20_008)).bfloat16(), floats(3)
    targets = torch.tensor([0, 77, 20_007], dtype=torch.int32, device="cuda")
    for distribution in [(1.0, 1.0, 0), (0.8, 0.9, 50)]:
        testing.sample_tokens(values, pulls.sigmoid(), *distribution)
        for d_entropy in (None, pulls):
            testing.score_tokens(values, targets, pulls, d_entropy, *distribution)


def fused_gemms() -> None:
    """On other cards the first is a cuBLAS product, and the others are not there."""
    if not on_hopper():
        return
    x, weight = floats(130, 328).bfloat16(), floats(520, 328).bfloat16()
    testing.score_gemm(x, weight, torch.arange(130, dtype=torch.int32, device="cuda"), 1.0)
    gate_up, _ = testing.swiglu_gemm(x, weight[:512], True)
    testing.swiglu_backward_gemm(x, weight[:328, :256], gate_up)


def skinny_gemms() -> None:
    """The narrow weight is split over a cluster, and the wide one wraps the ring."""
    if not on_hopper():
        return
    for rows, outputs in itertools.product((3, 40), (48, 9008)):
        x, weight = floats(rows, 1096).bfloat16(), floats(outputs, 1096).bfloat16()
        testing.skinny_gemm(x, weight, swiglu=True, adapter=(x[:, :24], weight[:, :24]))
        testing.skinny_gemm(x, weight, floats(rows, outputs).bfloat16(), fp8=True)
        testing.project(x, weight, None, True)
        testing.skinny_gemm(x, weight, next=(floats(outputs), floats(48, outputs).bfloat16()))
    x, gate_up, down = (floats(*size).bfloat16() for size in ((3, 72), (5 * 80, 72), (5 * 72, 40)))
    routes = testing.route_top_k(floats(3, 5), 2, True, 1.0, None)
    testing.skinny_experts(x, *routes, gate_up, down, 5, x, x, x, (floats(72), gate_up[:80]))


def packed_gemms() -> None:
    """The rows take each of the kernels that read codes."""

    def packed(encoding: str, outputs: int, inputs: int) -> testing.PackedMatrix:
        width = inputs if encoding == "fp8" else inputs // 2
        codes = torch.randint(120, (outputs, width), device="cuda", dtype=torch.uint8)
        scales = floats(outputs, inputs // 64).abs().bfloat16()
        scales = scales.float() if encoding == "fp8" else scales
        return testing.PackedMatrix(encoding, codes, scales, (1, 64), floats(0, inputs).bfloat16())

    for encoding, rows in itertools.product(("fp8", "int4"), (3, 40, 70, 200)):
        residual = floats(rows, 200).bfloat16()
        packed(encoding, 200, 1152).project(floats(rows, 1152).bfloat16(), residual)
    if on_hopper():
        routes = testing.route_top_k(floats(3, 5), 2, True, 1.0, None)
        weights = packed("fp8", 5 * 256, 128), packed("fp8", 5 * 128, 128)
        testing.skinny_experts(floats(3, 128).bfloat16(), *routes, *weights, 5, fp8=True)


def experts() -> None:
    x, weight, d_sums = (
        floats(*shape).bfloat16() for shape in ((90, 328), (3 * 264, 328), (90, 264))
    )
    testing.expert_gemms(x, torch.randint(4, (90, 6), device="cuda"), 3, weight, d_sums)
    go_back(testing.scaled_swiglu(activations(5, 80), floats(5), 1.0))
    go_back(testing.sinkhorn(floats(70, 4, 4).requires_grad_(), 20, 1e-6))


def sparse_attention() -> None:
    picks = torch.randint(-1, 50, (3, 270), device="cuda")
    tables = activations(20, 320), activations(30, 320)
    q, sinks = activations(3, 72, 320), floats(72)
    go_back(testing.sparse_attention(q, *tables, picks, sinks, 256, 0.1)[0])
    rows = torch.arange(150, dtype=torch.int32, device="cuda")
    index = activations(6, 64, 128), floats(6, 64), activations(150, 128)
    testing.top_k_keys(*index, rows, [0] * 5 + [140], [1, 9, 130, 139, 140, 10], 8)


PARTS = {"delta-net": delta_net, "row-wise": row_wise, "logits": logits, "experts": experts} | {
    f"attention-{width}": partial(attention, width) for width in (64, 128, 256)
}
PARTS |= {"sparse-attention": sparse_attention, "fused-gemms": fused_gemms}
PARTS |= {"skinny-gemms": skinny_gemms, "packed-gemms": packed_gemms}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
        torch.cuda.synchronize()
        print(f"ran {name}", flush=True)
