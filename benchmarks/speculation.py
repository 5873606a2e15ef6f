"""Acceptance and speed-up of speculative decoding, by batch size.

It first trains a small model of Qwen3.5's architecture and its MTP head on the bytes of this
repository's C++ source. The prompts are from files that were held out. On a GPU it then times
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
from inphase._engine import Model, Row, SamplingOptions, Tuning
from inphase.cli.bench import SHAPES

SOURCE = Path(__file__).parents[1] / "src"
ROW_TOKENS, PROMPT_TOKENS, REPLY_TOKENS = 256, 128, 128
BATCHES = (1, 4, 16, 64)


def model_config(device: str) -> dict[str, Any]:
    """On a GPU the heads have the published widths, which are those with kernels."""
    hidden, repeats, head, gdn_head = (1024, 3, 256, 128) if device == "cuda" else (128, 1, 32, 32)
    return {
        "model_type": "qwen3_5_text",
        "vocab_size": 256,
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_hidden_layers": 4 * repeats,
        "full_attention_interval": 4,
        "num_attention_heads": hidden // head,
        "num_key_value_heads": 2,
        "head_dim": head,
        "linear_num_key_heads": hidden // gdn_head,
        "linear_num_value_heads": hidden // gdn_head,
        "linear_key_head_dim": gdn_head,
        "linear_value_head_dim": gdn_head,
        "tie_word_embeddings": True,
    }


def rows_of(files: list[Path], length: int) -> list[list[int]]:
    text = b"".join(file.read_bytes() for file in files)
    return [list(text[start : start + length]) for start in range(0, len(text) - length, length)]


def train(folder: Path, files: list[Path], device: str, steps: int) -> Path:
    (folder / "config.json").write_text(json.dumps(model_config(device)))
    rows = (json.dumps({"input_ids": ids}) for ids in rows_of(files, ROW_TOKENS))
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
        batch_size=8,
        save_every=0,
        lr=1e-3 if device == "cuda" else 4e-3,
        warmup_steps=steps // 20,
        lr_schedule="cosine",
    )
    return folder / "run/model"


def measure(model: Model, prompts: list[Row], **settings: Any) -> tuple[float, float]:
    """The least seconds of several calls, and the share of guesses that were right."""
    options = SamplingOptions(max_new_tokens=REPLY_TOKENS, **settings)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        replies = model.generate(prompts, options)
        seconds.append(time.perf_counter() - start)
    drafted = sum(reply.drafted for reply in replies)
    return min(seconds), sum(reply.accepted for reply in replies) / max(drafted, 1)


def step_milliseconds(model: Model, batch: int, **settings: Any) -> float:
    """The median."""
    times: list[float] = []

    def note_time() -> bool:
        times.append(time.perf_counter())
        return False

    options = SamplingOptions(max_new_tokens=REPLY_TOKENS, temperature=0.001, **settings)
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
    files = sorted(SOURCE.rglob("*.cpp"))
    held_out = files[::10]
    with tempfile.TemporaryDirectory() as scratch:
        learnt = [file for file in files if file not in held_out]
        folder = train(Path(scratch), learnt, args.device, args.steps)
        dtype = "bfloat16" if args.device == "cuda" else "float32"
        model = Model(str(folder), args.device, dtype, tuning=Tuning(has_mtp_head=True))

    print("| Batch | Plain, tokens/s | Method | Accepted | Speed-up, always on | Left to choose |")
    print("|---|---|---|---|---|---|")
    for batch in BATCHES:
        prompts = [Row(ids) for ids in rows_of(held_out, PROMPT_TOKENS)[5::5][:batch]]
        plain, _ = measure(model, prompts, temperature=args.temperature)
        for method in ("mtp", "ngram"):
            settings = {"temperature": args.temperature, "speculate": method}
            always, accepted = measure(model, prompts, draft_batch=batch, **settings)
            chosen, _ = measure(model, prompts, **settings)
            print(
                f"| {batch} | {batch * REPLY_TOKENS / plain:,.0f} | {method} | {accepted:.0%} "
                f"| {plain / always:.2f} | {plain / chosen:.2f} |"
            )
    if args.device == "cuda":
        print("\n| Shape | Batch | Plain step, ms | With 3 guesses from text | From the head |")
        print("|---|---|---|---|---|")
        for shape in ("qwen3.5-0.8b", "qwen3.5-4b"):
            time_steps(shape)


if __name__ == "__main__":
    main()
