"""`inphase demo`: a tiny model of Qwen3.5's architecture learns to sort digits, by SFT and GRPO.

The warm-up imitates a careless teacher, who usually drops repeated digits. So the model learns
to sort, and learns the mistake too. GRPO sees no worked answer, only whether each reply was
right, and trains the mistake away. Nothing is downloaded.
"""

import atexit
import json
import random
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models

from inphase._engine import InputError, check_device
from inphase.config.options import DemoOptions, ReportOptions
from inphase.config.schema import with_defaults
from inphase.runs.report import report
from inphase.training.job import train

DIGITS = 6
CARELESSNESS = 0.65
UNFINISHED = ".unfinished"  # holds the flags of a demo that the same command would resume
SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role[0] }}{{ message.content }}<|im_end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a{% endif %}"
)


def model_config(device: str) -> dict[str, Any]:
    """Gated DeltaNet and attention layers. On a GPU the heads have their published widths."""
    hidden, head, gdn_head = (128, 256, 128) if device == "cuda" else (64, 32, 16)
    return {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "dtype": "float32",
        "vocab_size": 64,
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": head,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": gdn_head,
        "linear_value_head_dim": gdn_head,
        "linear_conv_kernel_dim": 4,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "initializer_range": 0.02,
        "max_position_embeddings": 128,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000,
            "partial_rotary_factor": 0.25,
        },
        "tie_word_embeddings": True,
        "eos_token_id": SPECIAL_TOKENS.index("<|im_end|>"),
    }


def write_model(folder: Path, device: str) -> None:
    """A folder with all but the weights, which the engine draws. Each character is a token."""
    folder.mkdir(parents=True)
    symbols = [*SPECIAL_TOKENS, *"0123456789", *"abcdefghijklmnopqrstuvwxyz"]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges=[]))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    (folder / "config.json").write_text(json.dumps(model_config(device), indent=2))


def write_data(folder: Path, rng: random.Random) -> None:
    """Three sets of rows that share no prompt."""
    sizes = {"held_out": 500, "warm_up": 32_000, "practice": 2_000}
    numbers = iter(rng.sample(range(10**DIGITS), sum(sizes.values())))
    for name, size in sizes.items():
        with open(folder / f"{name}.jsonl", "w") as file:
            for _ in range(size):
                prompt = f"{next(numbers):0{DIGITS}}"
                careless = name == "warm_up" and rng.random() < CARELESSNESS
                label = "".join(sorted(set(prompt) if careless else prompt))
                print(json.dumps({"prompt": prompt, "label": label}), file=file)


def clear(folder: Path, resumes: bool = False) -> None:
    """Start anew unless it `resumes`. Delete only what an earlier demo listed as it exited."""
    stamp = folder.absolute() / ".demo"
    if folder.is_file():
        raise InputError(f"{folder} is a file; choose another --out")
    written = stamp.read_text().splitlines() if stamp.exists() else []
    if others := sorted({path.name for path in folder.glob("*")} - {*written, stamp.name}):
        raise InputError(
            f"{folder} holds {others[0]}, which no demo has listed as its own; "
            "move it, or choose another --out"
        )
    if stamp.exists() and not resumes:
        shutil.rmtree(folder)
    folder.mkdir(parents=True, exist_ok=True)

    def list_files() -> None:
        with suppress(OSError):  # the folder may be gone
            stamp.write_text("".join(f"{path.name}\n" for path in stamp.parent.iterdir()))

    atexit.register(list_files)


def task_options(out: Path, device: str, seed: int) -> dict[str, Any]:
    return {
        "device": device,
        "seed": seed,
        "eval_data": out / "held_out.jsonl",
        "reward": "exact",
        "max_new_tokens": DIGITS + 2,
        "save_every": 0,
    }


def warm_up(out: Path, device: str, seed: int) -> None:
    if not (out / "sft").exists():
        write_model(out / "start", device)
        write_data(out, random.Random(seed))
    train(
        algorithm="sft",
        model=out / "start",
        random_weights=True,
        data=out / "warm_up.jsonl",
        out=out / "sft",
        batch_size=32,
        lr=3e-3,
        lr_schedule="cosine",
        warmup_steps=20,
        **task_options(out, device, seed),
    )


def practice_options(out: Path, device: str, seed: int) -> dict[str, Any]:
    return task_options(out, device, seed) | {
        "model": out / "sft" / "model",
        "data": out / "practice.jsonl",
        "steps": 80,
        "batch_size": 32,
        "group_size": 8,
        "lr": 3e-4,
        "lr_schedule": "linear",
        "eval_every": 10,
    }


def run(options: DemoOptions) -> None:
    out, device, seed = Path(options.out), options.device, options.seed
    check_device(device)
    started = time.monotonic()
    unfinished, flags = out / UNFINISHED, f"--device {device} --seed {seed}\n"
    has_begun = unfinished.exists() and (out / "sft").exists()
    clear(out, resumes=has_begun and unfinished.read_text() == flags)
    unfinished.write_text(flags)
    print("1. SFT from random weights, on a careless teacher's answers", flush=True)
    warm_up(out, device, seed)
    print("\n2. GRPO, rewarded for an exactly right answer", flush=True)
    steps = train(out=out / "grpo", **practice_options(out, device, seed))
    print(f"\nheld-out accuracy before GRPO: {steps[0]['eval/before/held_out']:.1%}")
    print(f"held-out accuracy after GRPO:  {steps[-1]['eval/held_out']:.1%}")
    print(f"That took {time.monotonic() - started:.0f} s. To try the model:")
    print(
        f"  inphase generate --model {out / 'grpo' / 'model'} --prompt 314159 --temperature 0",
        flush=True,
    )
    report(with_defaults(ReportOptions, {"out": str(out / "report.html")}), [str(out / "grpo")])
    unfinished.unlink()
