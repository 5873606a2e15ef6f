"""Acceptance and speed-up of speculative decoding, by batch size.

It first trains a small model of Qwen3.5's architecture and its MTP head on the bytes of Python's
library. The prompts are from files that were held out. On a GPU it then times
both kinds of step at published shapes, whose large vocabulary makes each guess dearer.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import inphase
from byte_model import model_config, rows_of_text
from inphase._engine import Model, Row, SamplingOptions, Tuning
from inphase.cli.bench import SHAPES

ROW_TOKENS, PROMPT_TOKENS, REPLY_TOKENS = 512, 128, 384
BATCHES = (1, 4, 16, 64)
GROUP_SIZE, CALLS = 4, 3


def train(folder: Path, device: str, steps: int) -> Path:
    config = model_config(device, layers=24 if device == "cuda" else 4)
    (folder / "config.json").write_text(json.dumps(config))
    rows = (json.dumps({"input_ids": ids}) for ids in rows_of_text(ROW_TOKENS))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    inphase.train(
        model=folder,
        random_weights=True,
        data=folder / "rows.jsonl",
        out=folder / "run",
        algorithm="sft",
        mtp_loss_coef=1,
        device=device,
        steps=steps,
        batch_size=16,
        save_every=0,
        lr=6e-4 if device == "cuda" else 4e-3,
        warmup_steps=steps // 20,
        lr_schedule="cosine",
    )
    return folder / "run/model"


def measure(model: Model, batch: int, prompts: list[Row], **settings: Any) -> tuple[float, float]:
    """The seconds for several batches of replies, and the share of guesses that were right."""
    size = min(batch, GROUP_SIZE)
    options = SamplingOptions(max_new_tokens=REPLY_TOKENS, group_size=size, **settings)
    count = batch // size
    warm_up, *calls = (prompts[call * count : (call + 1) * count] for call in range(1 + CALLS))
    model.generate(warm_up, options)
    start = time.perf_counter()
    replies = [reply for call in calls for reply in model.generate(call, options)]
    seconds = time.perf_counter() - start
    drafted = sum(reply.drafted for reply in replies)
    return seconds, sum(reply.accepted for reply in replies) / max(drafted, 1)


def step_milliseconds(model: Model, batch: int, **settings: Any) -> float:
    """The median."""
    times: list[float] = []

    def note_time() -> bool:
        times.append(time.perf_counter())
        return False

    options = SamplingOptions(max_new_tokens=128, temperature=0.001, **settings)
    replies = model.generate([Row([token] * 4) for token in range(batch)], options, note_time)
    if settings and sum(reply.drafted for reply in replies) < batch * len(times):
        print(f"Note: too few steps had guesses with {settings}")
    return 1000 * statistics.median(b - a for a, b in itertools.pairwise(times))


def time_steps(shape: str) -> None:
    # With small random weights and a tied head, a model repeats its input. So there are guesses.
    config = SHAPES[shape] | {"initializer_range": 1e-4}
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        model = Model(folder, "cuda", "bfloat16", 0, tuning=Tuning(has_mtp_head=True))
    for batch in BATCHES:
        plain = step_milliseconds(model, batch)
        text, head = (
            step_milliseconds(model, batch, speculate=method, draft_batch=batch) / plain
            for method in ("ngram", "mtp")
        )
        print(f"| {shape} | {batch} | {plain:.2f} | {text:.2f} | {head:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--temperature", type=float, default=0.7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = train(Path(scratch), args.device, args.steps)
        dtype = "bfloat16" if args.device == "cuda" else "float32"
        model = Model(str(folder), args.device, dtype, tuning=Tuning(has_mtp_head=True))

    print("| Batch | Plain, tokens/s | Method | Accepted | Speed-up, always on | Left to choose |")
    print("|---|---|---|---|---|---|")
    prompts = [Row(ids) for ids in rows_of_text(PROMPT_TOKENS, held_out=True)]
    for batch in BATCHES:
        plain, _ = measure(model, batch, prompts, temperature=args.temperature)
        for method in ("mtp", "ngram"):
            settings = {"temperature": args.temperature, "speculate": method}
            always, accepted = measure(model, batch, prompts, draft_batch=batch, **settings)
            chosen, _ = measure(model, batch, prompts, **settings)
            rate = CALLS * batch * REPLY_TOKENS / plain
            print(
                f"| {batch} | {rate:,.0f} | {method} | {accepted:.0%} "
                f"| {plain / always:.2f} | {plain / chosen:.2f} |"
            )
    if args.device == "cuda":
        print("\n| Shape | Batch | Plain step, ms | With 3 guesses from text | From the head |")
        print("|---|---|---|---|---|")
        for shape in ("qwen3.5-0.8b", "qwen3.5-4b"):
            time_steps(shape)


if __name__ == "__main__":
    main()
