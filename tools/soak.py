"""Kills, signals and corrupts small runs at random, and checks that none of that changes a result.

    python tools/soak.py --faults 1000 --seed 0

Each run is started again and again until it has met its faults, and must then end with the weights
and metrics of an unbroken run, bit for bit, and with the files that its user added. The seed fixes
the runs and their faults; where exactly a signal lands also depends on the scheduler.
"""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import inphase
import tensorboardX  # noqa: F401  (imported once here, and not by every run)
import torch
from inphase import _engine
from inphase.training.hooks import Hooks

STEPS = 12
SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGQUIT", "SIGXCPU")
HARMS = ("flip", "zero", "cut", "remove")
CONFIG = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "eos_token_id": 0,
}


def reward(sample: inphase.Sample) -> int:
    return sum(sample.tokens) % 3


RL = {"reward": reward, "group_size": 2, "max_new_tokens": 6}
JOBS: dict[str, dict[str, Any]] = {
    "sft": {"algorithm": "sft", "lr_schedule": "cosine"},
    "sft-bfloat16": {"algorithm": "sft", "dtype": "bfloat16"},
    "sft-lora": {"algorithm": "sft", "lora_rank": 2},
    "grpo": RL | {"kl_loss_coef": 0.1, "updates_per_step": 2},
    "grpo-partial": RL | {"over_sampling": 4, "partial_rollout": True},
    "ppo-ahead": RL | {"algorithm": "ppo", "sample_ahead": 1},
}


@dataclass(frozen=True)
class Blow:
    """A signal that is sent some time after a step has ended."""

    name: str
    after_step: int
    seconds: float


def launch(options: dict[str, Any], blow: Blow | None = None) -> int:
    """Trains in a forked process, and returns its status."""
    reached, tell = os.pipe()
    if (child := os.fork()) == 0:
        os._exit(_train(options, blow, tell))
    os.close(tell)
    if os.read(reached, 1) and blow:
        time.sleep(blow.seconds)
        os.kill(child, getattr(signal, blow.name))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.close(reached)
    return status


def _train(options: dict[str, Any], blow: Blow | None, tell: int) -> int:
    with open(options["out"].with_suffix(".log"), "a") as log:
        os.dup2(log.fileno(), 2)
    before_run, after_step = Hooks.before_run, Hooks.after_step

    def note(step: int) -> None:
        if blow and step >= blow.after_step:
            os.write(tell, b"!")

    Hooks.before_run = lambda hooks, step: (before_run(hooks, step), note(step))
    Hooks.after_step = lambda hooks, step, values: (after_step(hooks, step, values), note(step))
    try:
        inphase.train(**options)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except SystemExit as ending:
        return int(ending.code or 0)
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def corrupt(folder: Path, harm: str, rng: random.Random) -> None:
    path = rng.choice(sorted(folder.iterdir()))
    data = bytearray(path.read_bytes())
    place = rng.choice([index for index, byte in enumerate(data) if byte not in b" \n\0"])
    if harm == "remove":
        path.unlink()
        return
    if harm == "flip":
        data[place] ^= 1 << rng.randrange(8)
    else:
        data[place:] = bytes(len(data) - place) if harm == "zero" else b""
    path.write_bytes(data)


def outcome(out: Path) -> tuple[object, object]:
    steps = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    metrics = [{k: x for k, x in step.items() if not k.startswith("perf/")} for step in steps]
    files = [*out.glob("model/*.safetensors"), *out.glob("adapter/*.safetensors")]
    return metrics, {file.name: file.read_bytes() for file in files}


def torment(options: dict[str, Any], faults: int, rng: random.Random) -> Counter[str]:
    """Brings one run to its end, and returns the faults that struck it."""
    out: Path = options["out"]
    struck: Counter[str] = Counter()
    note = out / "model/notes/mine.txt"
    has_note = is_damaged = False
    while struck.total() < faults:
        folders = [Path(folder) for folder in _engine.checkpoint_folders(str(out))]
        if len(folders) > 1 and not is_damaged and rng.random() < 0.4:
            corrupt(folders[0], harm := rng.choice(HARMS), rng)
            struck[harm] += 1
            is_damaged = True
            continue
        done = int(folders[is_damaged].name.removeprefix("step-")) if folders else 0
        name = "SIGKILL" if rng.random() < 0.55 else rng.choice(SIGNALS)
        blow = Blow(name, min(done + rng.randrange(4), STEPS), rng.expovariate(1 / 0.004))
        aside = len([*out.glob("checkpoints/damaged-*")])
        status, number = launch(options, blow), getattr(signal, name)
        assert status in (0, -number, 128 + number), f"{blow} gave the status {status}"
        assert len([*out.glob("checkpoints/damaged-*")]) == aside + is_damaged, "damage was missed"
        if status == 128 + number and name != "SIGKILL" and (out / "metrics.jsonl").exists():
            saved = _engine.latest_checkpoint(str(out))
            logged = (out / "metrics.jsonl").read_text().count("\n")
            assert (saved.step if saved else 0) == logged, f"{blow} did not save step {logged}"
        is_damaged = False
        struck[name] += status != 0  # otherwise it came too late
        assert not has_note or note.read_text() == "mine"
        if not has_note and (has_note := (out / "model").exists()):
            note.parent.mkdir()
            note.write_text("mine")
    assert launch(options) == 0
    assert not has_note or note.read_text() == "mine"
    return struck


def write_inputs(folder: Path) -> dict[str, Any]:
    (folder / "config.json").write_text(json.dumps(CONFIG))
    _engine.Model(str(folder), "cpu", "float32", 0).export(str(folder / "base"))
    rng = random.Random(0)
    rows = [{"input_ids": rng.choices(range(1, 32), k=rng.randint(3, 9))} for _ in range(7)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    paths = {"model": folder / "base", "data": folder / "rows.jsonl"}
    return paths | {"device": "cpu", "steps": STEPS, "batch_size": 2, "lr": 1e-3}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)  # a forked process lacks the others
    folder = Path(tempfile.mkdtemp(prefix="inphase-soak-"))
    common = write_inputs(folder)
    for name, job in JOBS.items():
        assert launch(common | job | {"out": folder / name}) == 0, f"see {folder / name}.log"

    struck: Counter[str] = Counter()
    runs = 0
    while struck.total() < args.faults:
        rng = random.Random(f"{args.seed}/{runs}")
        name, out = rng.choice([*JOBS]), folder / f"run-{runs}"
        saving = {"save_every": rng.choice([1, 2, 5]), "save_minutes": rng.choice([15, 1e-9])}
        try:
            struck += torment(common | JOBS[name] | saving | {"out": out}, rng.randint(2, 10), rng)
            assert outcome(out) == outcome(folder / name), "its result differs"
        except AssertionError as failure:
            print(f"run {runs} ({name}) failed: {failure}; see {out} and its log", file=sys.stderr)
            return 1
        shutil.rmtree(out)
        runs += 1
    shutil.rmtree(folder)
    print(f"{runs} runs met {struck.total()} faults, and all ended as unbroken ones do")
    print(", ".join(f"{name} {count}" for name, count in struck.most_common()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
