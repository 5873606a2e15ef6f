"""Trains the Qwen3.5-4B shape in bfloat16 and in FP8 on a GPU: the step's time, and a loss curve.

The curve is from random weights, on text in which each token has one of four fixed successors.
"""

import json
import random
import tempfile
from pathlib import Path

import torch
from inphase import _engine, cli
from inphase.cli.bench import SHAPES, Hooks
from inphase.config.options import TrainOptions
from inphase.config.schema import with_defaults
from inphase.training.loop import run_steps

MODEL = "qwen3.5-4b"
STEPS, ROWS, LENGTH = 60, 4, 1024
TOKENS, SUCCESSORS = 512, 4


def make_rows() -> list[_engine.Row]:
    rng = random.Random(0)
    successors = [rng.sample(range(TOKENS), SUCCESSORS) for _ in range(TOKENS)]
    rows = []
    for _ in range(STEPS * ROWS):
        tokens = [rng.randrange(TOKENS)]
        while len(tokens) <= LENGTH:
            tokens.append(rng.choice(successors[tokens[-1]]))
        rows.append(_engine.Row(tokens))
    return rows


def loss_curve(folder: str, quantization: str) -> list[float]:
    values = {"model": folder, "data": "", "out": "", "algorithm": "sft", "random_weights": True}
    values |= {"batch_size": ROWS, "lr": 1e-4, "warmup_steps": 10, "quantization": quantization}
    options = with_defaults(TrainOptions, values)
    hooks = Hooks(make_rows())
    run = _engine.Run(folder, "", options, _engine.SamplingOptions(), STEPS, STEPS * ROWS, "")
    run_steps(run, hooks)
    return [round(step["train/loss"], 3) for step in hooks.steps]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(SHAPES[MODEL]))
        for quantization in ("none", "fp8"):
            flags = ["--microbatch-tokens=4096", "--steps=2", f"--quantization={quantization}"]
            cli.main(["bench", "train", "--model", MODEL, *flags])
            torch.cuda.empty_cache()
            curve = loss_curve(folder, quantization)
            print(json.dumps({"quantization": quantization, "loss": curve}), flush=True)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
