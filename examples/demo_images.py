"""Teach a tiny vision-language model by GRPO alone to name the colour of a drawn shape.

Each picture shows two shapes, and the prompt asks for the left or the right one. The model starts
from random weights, vision tower included, and is only ever told whether its answer was right. With
the held-out pictures shuffled among the rows, it falls back to chance. Nothing is downloaded.
"""

import argparse
import json
import random
import sys
import time
from pathlib import Path

import inphase
from inphase.cli.demo import CHAT_TEMPLATE, clear, model_config
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models

COLOURS = {"r": "red", "g": "green", "b": "blue", "y": "orange"}
MARKERS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
SYMBOLS = ["<|im_start|>", "<|im_end|>", *MARKERS, *"ua<>", *COLOURS]
SIDE = 32
PROCESSOR = {
    "patch_size": 8,
    "size": {"shortest_edge": SIDE**2, "longest_edge": SIDE**2},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def write_model(folder: Path, device: str) -> None:
    """A folder with all but the weights, which the engine draws. A token covers 16x16 pixels."""
    folder.mkdir()
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(SYMBOLS)}, merges=[]))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(SYMBOLS[:5])
    tokenizer.save(str(folder / "tokenizer.json"))
    text = model_config(device) | {"vocab_size": 16}
    tower = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 64}
    tower |= {"patch_size": PROCESSOR["patch_size"], "num_position_embeddings": 16}
    tower["out_hidden_size"] = text["hidden_size"]
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id")
    config = {"model_type": "qwen3_5", "text_config": text, "vision_config": tower}
    config |= {name: SYMBOLS.index(marker) for name, marker in zip(names, MARKERS, strict=True)}
    (folder / "config.json").write_text(
        json.dumps(config | {"tie_word_embeddings": True}, indent=2)
    )
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR, indent=2))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def draw_row(path: Path, rng: random.Random) -> dict[str, object]:
    """The question is "<" or ">": the colour of the shape on the left, or on the right."""
    image = Image.new("RGB", (SIDE, SIDE), "gray")
    colours = rng.choices(list(COLOURS), k=2)
    for half, colour in enumerate(colours):
        size = rng.randint(9, 14)
        x, y = half * SIDE // 2 + rng.randrange(SIDE // 2 - size), rng.randrange(SIDE - size)
        shape = rng.choice([ImageDraw.Draw(image).rectangle, ImageDraw.Draw(image).ellipse])
        shape((x, y, x + size, y + size), fill=COLOURS[colour])
    image.save(path)
    side = rng.randrange(2)
    return {
        "prompt": "<image>" + "<>"[side],
        "images": [f"pictures/{path.name}"],
        "label": colours[side],
    }


def write_data(folder: Path, rng: random.Random) -> None:
    (folder / "pictures").mkdir()
    rows = [draw_row(folder / f"pictures/{number}.png", rng) for number in range(4400)]
    held_out = rows[:400]
    others = rng.sample(held_out, len(held_out))
    shuffled = [row | {"images": x["images"]} for row, x in zip(held_out, others, strict=True)]
    for name, own in {"practice": rows[400:], "held_out": held_out, "shuffled": shuffled}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))


def run(out: Path, device: str, seed: int) -> None:
    started = time.monotonic()
    clear(out)
    write_model(out / "start", device)
    write_data(out, random.Random(seed))
    steps = inphase.train(
        model=out / "start",
        random_weights=True,
        vision="train",
        data=out / "practice.jsonl",
        eval_sets={name: str(out / f"{name}.jsonl") for name in ("held_out", "shuffled")},
        reward=lambda sample: float(sample.response == sample.label),
        out=out / "grpo",
        device=device,
        seed=seed,
        steps=100,
        batch_size=32,
        group_size=16,
        max_new_tokens=1,
        lr=3e-3,
        lr_schedule="linear",
        eval_every=50,
        save_every=0,
    )
    print(f"\nheld-out accuracy before GRPO: {steps[0]['eval/before/held_out']:.1%}")
    print(f"held-out accuracy after GRPO:  {steps[-1]['eval/held_out']:.1%}")
    print(f"with the pictures shuffled:    {steps[-1]['eval/shuffled']:.1%} (chance is 25%)")
    print(f"That took {time.monotonic() - started:.0f} s. To see the pictures beside the replies:")
    print(f"  inphase report {out / 'grpo'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/demo-images"))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    try:
        run(**vars(parser.parse_args()))
    except inphase.InputError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
