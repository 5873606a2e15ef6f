"""`inphase verify`: trains two steps under a layout and on one device, and compares the runs."""

import itertools
import json
import math
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from inphase import _engine
from inphase._engine import InputError
from inphase.cli.shrinking import shrink
from inphase.config.options import LayoutOptions, VerifyOptions
from inphase.config.schema import options_of
from inphase.distributed.layouts import Layout
from inphase.distributed.ranks import rank_count
from inphase.files import read_json_object
from inphase.hf.source import ModelSource
from inphase.runtime.messages import count, say, table

_STEPS = 2
_ROWS = 80  # of a microbatch on one rank: more than a chunk of the delta rule
_MISMATCHES_NAMED = 5
# Where two experts or keys score almost alike, a correct layout may choose the other. That is rare,
# and depends on the data; a wrong sum does not.
_DRAWS_WITH_CHOICES = 3
# Without momentum, AdamW's first moment is the step's gradient. With a large epsilon, a gradient
# that is mere rounding noise takes no full step.
_RECIPE = {
    "algorithm": "sft",
    "dtype": "float32",
    "steps": _STEPS,
    "shuffle": False,
    "save_every": 1,
    "microbatch_tokens": _ROWS,
    "lr": 1e-3,
    "adam_beta1": 0,
    "adam_eps": 1e-2,
    "clip_grad": 0,
    "weight_decay": 0,
    "disable_dropout": True,
}


class Mismatch(Exception):
    """The layout does not train as one device does."""


@dataclass(frozen=True)
class Difference:
    step: int
    kind: str
    name: str
    error: float  # relative, by the L2 norm
    ratio: float  # of the norms, the layout's over one device's


def verify(options: VerifyOptions) -> None:
    if rank_count() > 1:
        raise InputError("inphase verify starts the ranks itself; run it without torchrun")
    _engine.check_device(options.device)
    source = ModelSource(options.model, random_weights=options.shrink)
    ranks = options.dp * options.tp * options.cp * options.pp
    if ranks == 1:
        raise InputError("there is nothing to compare one device with; give a layout or --dp")
    layout = Layout.checked(options, ranks, source.folder)
    say(f"comparing one device with {ranks} ranks: DP {layout.dp} with {layout.flags}")
    draws = _DRAWS_WITH_CHOICES if source.info.experts or source.info.has_indexers else 1
    for seed in range(draws):
        differences = _train_and_compare(source, options, layout, seed)
        if seed + 1 == draws or all(each.error <= options.tolerance for each in differences):
            break
        say("the runs differ, as they also do when rounding tips a near tie; trying other data")
    _report(differences, options.tolerance)


def _train_and_compare(
    source: ModelSource, options: VerifyOptions, layout: Layout, seed: int
) -> list[Difference]:
    with tempfile.TemporaryDirectory(prefix="inphase-verify-") as name:
        folder = Path(name)
        recipe = _write_job(folder, source, options, layout, seed)
        alone = _train(recipe, folder / "alone", 1)
        still = _train(recipe | {"lr": 0, "steps": 1}, folder / "still", 1)
        flags = {name: getattr(options, name) for name in options_of(LayoutOptions)}
        spread = _train(recipe | flags, folder / "spread", layout.ranks)
        return list(_compare(spread, alone, still))


def _lengths(options: VerifyOptions, rng: random.Random) -> list[int]:
    """Of one step's sequences. A sequence's last token takes no row."""
    across_all_ranks = [_ROWS * options.cp + 1]
    one_for_each_rank = [_ROWS + 1] * options.cp
    starting_just_before_an_edge = [_ROWS, _ROWS * (options.cp - 1) + 2]
    others = [
        rng.randint(2, rng.choice([20, _ROWS])) for _ in range(3 * options.dp + 2 * options.pp)
    ]
    return across_all_ranks + one_for_each_rank + starting_just_before_an_edge + others


def _write_job(
    folder: Path, source: ModelSource, options: VerifyOptions, layout: Layout, seed: int
) -> dict[str, Any]:
    model = source.name
    if options.shrink:
        config = shrink(read_json_object(source.folder / "config.json"), layout)
        (folder / "config.json").write_text(json.dumps(config))
        model = str(folder)
    info = _engine.inspect_model(model, random_weights=True) if options.shrink else source.info

    rng = random.Random(seed)
    steps = [_lengths(options, rng) for _ in range(_STEPS)]
    with open(folder / "rows.jsonl", "w") as file:
        for length in itertools.chain(*steps):
            mask = [int(place >= length // 4) for place in range(length)]
            row = {"input_ids": rng.choices(range(info.vocab_size), k=length), "loss_mask": mask}
            print(json.dumps(row), file=file)
    return _RECIPE | {
        "model": model,
        "data": str(folder / "rows.jsonl"),
        "random_weights": options.shrink,
        "batch_size": len(steps[0]),
        "device": options.device,
        "lora_rank": options.lora_rank,
        "balance_loss_coef": 0.1 if info.experts else 0,
        "indexer_loss_coef": 0.1 if info.has_indexers else 0,
    }


def _train(recipe: dict[str, Any], out: Path, ranks: int) -> Path:
    file = out.with_suffix(".yaml")
    file.write_text(json.dumps(recipe | {"out": str(out)}, ensure_ascii=False), encoding="utf-8")
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // ranks, 1))}
    result = subprocess.run(
        [sys.executable, *(launcher if ranks > 1 else []), "-m", "inphase", "train", str(file)],
        env=threads | dict(os.environ),
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        lines = result.stderr.splitlines()
        errors = [line.partition("inphase: error: ")[2] for line in lines]
        detail = next(filter(None, errors), "\n".join(lines[-30:]))
        raise Mismatch(f"the run on {count(ranks, 'rank')} failed: {detail}")
    return out


def _checkpoint(run: Path, step: int) -> _engine.CheckpointInfo:
    return _engine.read_checkpoint(str(run / "checkpoints" / f"step-{step:06}"))


def _measure(actual: torch.Tensor, expected: torch.Tensor, noise: float = 0) -> tuple[float, float]:
    """The relative error beyond `noise`, and the ratio of the norms."""
    size, actual_size = (float(x.double().norm()) for x in (expected, actual))
    gap = float((actual.double() - expected).norm()) - noise
    if gap <= 0:
        return 0.0, 1.0
    if size == 0 or math.isnan(gap):
        return math.inf, math.inf
    return gap / size, actual_size / size


def _compare(spread: Path, alone: Path, still: Path) -> Iterator[Difference]:
    """`still` is a run that left the starting weights as they were."""
    start = _checkpoint(still, 1).masters()
    logs = [(run / "metrics.jsonl").read_text().splitlines() for run in (spread, alone)]
    for step in range(1, _STEPS + 1):
        for kind, key in {"loss": "train/loss", "gradient norm": "train/grad_norm"}.items():
            values = [json.loads(log[step - 1])[key] for log in logs]
            actual, expected = (
                torch.tensor(math.nan if x is None else x, dtype=torch.float64) for x in values
            )
            yield Difference(step, kind, "", *_measure(actual, expected))

        checkpoints = [_checkpoint(run, step) for run in (spread, alone)]
        moments = [checkpoint.moments() for checkpoint in checkpoints]
        masters = [checkpoint.masters() for checkpoint in checkpoints]
        for key in moments[1].names():
            name = key.removesuffix(".exp_avg")
            if name == key:
                continue
            actual, expected = (each.read(key) for each in moments)
            yield Difference(step, "gradient", name, *_measure(actual, expected))
            before = start.read(name).double()
            actual, expected = (each.read(name) - before for each in masters)
            # A change far smaller than its weight is only stored to the weight's last place.
            rounding = step * torch.finfo(torch.float32).eps * float(before.norm())
            yield Difference(step, "weight change", name, *_measure(actual, expected, rounding))


def _report(differences: list[Difference], tolerance: float) -> None:
    rows = [["worst relative error", *(f"step {step}" for step in range(1, _STEPS + 1))]]
    for kind in dict.fromkeys(each.kind for each in differences):
        worst = (
            max(each.error for each in differences if (each.kind, each.step) == (kind, step))
            for step in range(1, _STEPS + 1)
        )
        rows.append([kind, *(f"{error:.1e}" for error in worst)])
    print(table(rows))

    wrong = [each for each in differences if each.error > tolerance]
    if not wrong:
        tensors = len({each.name for each in differences if each.name})
        print(f"All {count(tensors, 'tensor')} agree within {tolerance:g}.")
        return
    # The first wrong gradients are the cause, and the rest follows from them.
    wrong.sort(key=lambda each: (each.step, each.kind != "gradient", -each.error))
    for each in wrong[:_MISMATCHES_NAMED]:
        what = f"{each.kind} of {each.name}" if each.name else each.kind
        print(f"step {each.step}, {what}: off by {each.error:.1e}, {each.ratio:.4f} times the norm")
    raise Mismatch(f"the layout differs from one device in {count(len(wrong), 'comparison')}")
