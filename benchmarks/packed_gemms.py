"""Times decode GEMMs on weights that stay quantised, at the widths of Qwen3.5-35B-A3B and 4B.

python benchmarks/packed_gemms.py

It needs a checkout's `inphase._testing`. An expert's time includes sorting and summing the copies.
The two largest numbers of rows lie on either side of a change of kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from inphase import _testing  # type: ignore[attr-defined]

EXPERTS, PER_TOKEN, RANK = 256, 8, 16
BLOCKS = {"fp8": (128, 128), "int4": (1, 128), "fp4": (1, 32)}
CACHE_BYTES = 200e6  # a round reads more than the L2 cache holds


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def packed(encoding: str, rows: int, columns: int) -> tuple[Any, int]:
    width, block = columns if encoding == "fp8" else columns // 2, BLOCKS[encoding]
    codes = torch.randint(120, (rows, width), device="cuda", dtype=torch.uint8)
    scales = normal(rows // block[0], columns // block[1]).abs() + 0.01
    scales = scales.float() if encoding == "fp8" else scales
    matrix = _testing.PackedMatrix(encoding, codes, scales, block, normal(0, columns))
    return matrix, codes.nbytes + scales.nbytes


def microseconds(calls: list[Callable[[], object]]) -> float:
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / len(calls)


def show(what: str, time: float, size: float) -> None:
    print(f"{what:48} {time:8.1f} us {size / time / 1e6:5.2f} TB/s")


for encoding in BLOCKS:
    for outputs, inputs, most in ((1024, 2048, 1024), (2048, 512, 1536)):
        matrix, size = packed(encoding, EXPERTS * outputs, inputs)
        name = f"{encoding} experts {outputs}x{inputs}"
        show(
            f"{name}, unpacked",
            microseconds([matrix.unpack]),
            size + 2 * EXPERTS * outputs * inputs,
        )
        adapter = normal(EXPERTS * RANK, inputs), normal(EXPERTS * outputs, RANK)
        for rows, factors in [*((n, None) for n in (4, 64, 256, most, most + 32)), (256, adapter)]:
            routes = [
                torch.rand(rows, EXPERTS, device="cuda").topk(PER_TOKEN).indices for _ in range(4)
            ]
            share = sum(len(each.unique()) for each in routes) / len(routes) / EXPERTS
            x = normal(rows, inputs)
            time = microseconds(
                [partial(matrix.project_by_expert, x, each, EXPERTS, factors) for each in routes]
            )
            show(f"{name}, {rows} rows{', LoRA' if factors else ''}", time, size * share)
    for outputs, inputs in ((18432, 2560), (2560, 9216)):
        matrices = [
            packed(encoding, outputs, inputs)
            for _ in range(int(2 * CACHE_BYTES / outputs / inputs))
        ]
        for rows in (1, 16, 64, 128, 512, 513):
            x = normal(rows, inputs)
            time = microseconds([partial(each.project, x) for each, _ in matrices])
            show(f"{encoding} dense {outputs}x{inputs}, {rows} rows", time, matrices[0][1])
