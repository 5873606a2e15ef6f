"""Times the step of examples/grpo.py beside `inphase bench rl`, on the same work."""

import json
import random
import runpy
import statistics
import tempfile
import time
from pathlib import Path

import inphase
import torch
from inphase import cli
from inphase.cli import bench

MODEL, PROMPTS, PROMPT_TOKENS, SHORTEST, LONGEST, STEPS = "qwen3.5-0.8b", 32, 256, 64, 1024, 3


def own_step_seconds() -> float:
    step = runpy.run_path(str(Path(__file__).parents[1] / "examples/grpo.py"))["grpo_step"]
    config = bench.SHAPES[MODEL]
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        trainer = inphase.Trainer(folder, random_weights=True)
    prompts = [random.choices(range(config["vocab_size"]), k=PROMPT_TOKENS) for _ in range(PROMPTS)]
    limits = [round(SHORTEST + n * (LONGEST - SHORTEST) / (PROMPTS - 1)) for n in range(PROMPTS)]
    seconds = []
    for _ in range(bench.WARMUP_STEPS + STEPS):
        started = time.perf_counter()
        step(trainer, prompts, lambda _, reply: reply.tokens[0] % 2, 1e-6, max_new_tokens=limits)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[bench.WARMUP_STEPS :])


def main() -> None:
    cli.main(["bench", "rl", "--model", MODEL, "--steps", str(STEPS)])
    print(json.dumps({"work": "examples/grpo.py", "step_time": round(own_step_seconds(), 3)}))


if __name__ == "__main__":
    main()
