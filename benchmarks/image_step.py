"""Times an SFT step of Qwen3.5-0.8B's shape, with one 1024x1024 image a row, here or in a peer.

The peer is transformers, set up as in training_step.py, which needs the packages liger-kernel and
fla-core. Both get a new image in every row, decoded and on the host, and compute logits only for
the targets. Each is timed with its vision tower frozen, and then with it trained.
"""

import argparse
import copy
import json
import statistics
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from inphase import _engine
from inphase.cli.bench import SHAPES
from inphase.config.options import TrainOptions
from inphase.config.schema import with_defaults
from inphase.training.loop import run_steps
from peers import cudnn_attention, patch_qwen3_5

TOWER = {"depth": 12, "hidden_size": 768, "num_heads": 12, "intermediate_size": 3072}
CONFIG = {
    "model_type": "qwen3_5",
    "text_config": SHAPES["qwen3.5-0.8b"],
    "vision_config": TOWER | {"out_hidden_size": 1024},
    "tie_word_embeddings": True,
}
START, PAD, END = 248053, 248056, 248054
SIDE, GRID = 1024, 32  # in pixels and in tokens
ROWS, MICROBATCH_ROWS, QUESTION, ANSWER = 24, 12, 62, 256
WARMUP_STEPS, STEPS = 2, 3


def make_ids() -> torch.Tensor:
    image = torch.tensor([START, *[PAD] * GRID**2, END]).expand(ROWS, -1)
    return torch.cat([image, torch.randint(200_000, (ROWS, QUESTION + ANSWER))], 1)


def make_images() -> torch.Tensor:
    return torch.randint(256, (ROWS, SIDE, SIDE, 3), dtype=torch.uint8)


class Clock:
    """Times whole steps, without the drawing of their images."""

    def __init__(self) -> None:
        self._seconds: list[float] = []

    def start(self) -> None:
        torch.cuda.synchronize()
        self._started = time.perf_counter()

    def stop(self) -> None:
        torch.cuda.synchronize()
        self._seconds.append(time.perf_counter() - self._started)

    def rows_per_second(self) -> float:
        return round(ROWS / statistics.median(self._seconds[WARMUP_STEPS:]), 1)


def time_ours(ids: torch.Tensor, vision: str) -> float:
    clock, mask = Clock(), [0] * (ids.shape[1] - ANSWER) + [1] * ANSWER

    def rows(indices: list[int]) -> list[_engine.Row]:
        images = make_images()
        clock.start()
        return [
            _engine.Row(tokens, mask, images=[_engine.Image(pixels, 1, GRID, GRID)])
            for tokens, pixels in zip(ids.tolist(), images, strict=True)
        ]

    hooks = SimpleNamespace(rows=rows, after_step=lambda *_: clock.stop(), should_stop=bool)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        given = {"model": folder, "data": "", "out": "", "algorithm": "sft", "device": "cuda"}
        given |= {"random_weights": True, "vision": vision, "batch_size": ROWS}
        options = with_defaults(
            TrainOptions, given | {"microbatch_tokens": MICROBATCH_ROWS * len(mask)}
        )
        sampling = _engine.SamplingOptions()
        run_steps(_engine.Run(folder, "", options, sampling, WARMUP_STEPS + STEPS, ROWS, ""), hooks)
    return clock.rows_per_second()


def as_patches(images: torch.Tensor) -> torch.Tensor:
    """What the processor would give, but made on the GPU, so that the peer does not wait for it."""
    cells = images.pin_memory().cuda(non_blocking=True).view(-1, GRID, 2, 16, GRID, 2, 16, 3)
    patches = cells.permute(0, 1, 4, 2, 5, 7, 3, 6).reshape(-1, 3, 1, 256)
    return (patches / 127.5 - 1).bfloat16().expand(-1, -1, 2, -1).flatten(1)


def time_peer(ids: torch.Tensor, vision: str) -> float:
    from liger_kernel.transformers import LigerCrossEntropyLoss

    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**copy.deepcopy(CONFIG))
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
        grids = torch.tensor([[1, 2 * GRID, 2 * GRID]] * MICROBATCH_ROWS)
    model.train().model.visual.requires_grad_(vision == "train")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    cross_entropy, clock = LigerCrossEntropyLoss(), Clock()
    for _ in range(WARMUP_STEPS + STEPS):
        images = make_images()
        clock.start()
        for rows, own in zip(
            ids.cuda().split(MICROBATCH_ROWS), images.split(MICROBATCH_ROWS), strict=True
        ):
            inputs = {"input_ids": rows[:, :-1], "mm_token_type_ids": (rows[:, :-1] == PAD).int()}
            inputs |= {"pixel_values": as_patches(own), "image_grid_thw": grids}
            logits = model(**inputs, logits_to_keep=ANSWER, use_cache=False).logits
            loss = cross_entropy(logits.flatten(0, 1), rows[:, -ANSWER:].flatten())
            (loss * len(rows) / ROWS).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.stop()
    return clock.rows_per_second()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=("ours", "peer"))
    side, ids = parser.parse_args().side, make_ids()
    if side == "peer":
        patch_qwen3_5()
    for vision in ("frozen", "train"):
        torch.cuda.reset_peak_memory_stats()
        with cudnn_attention():
            rate = (time_ours if side == "ours" else time_peer)(ids, vision)
        peak = round(torch.cuda.max_memory_allocated() / 2**30, 1)
        figures = {"side": side, "vision": vision, "rows_per_s": rate, "peak_memory_gib": peak}
        print(json.dumps(figures), flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
