"""Trains under a layout and on one device, and compares the runs."""

import itertools
import json
import math
import random
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from inphase import _engine
from inphase.cli.verification.subject import BFLOAT16_FACTOR, Finding, Subject
from inphase.distributed.layouts import Layout
from inphase.distributed.ranks import alone, from_first_rank
from inphase.runtime.messages import count, table
from inphase.training.job import train

_STEPS = 2
_ROWS = 80  # of a microbatch on one rank: more than a chunk of the delta rule
_MISMATCHES_NAMED = 5
# Without momentum, AdamW's first moment is the step's gradient. With a large epsilon, a gradient
# that is mere rounding noise takes no full step.
_RECIPE = {
    "algorithm": "sft",
    "moment_dtype": "float32",
    "steps": _STEPS,
    "shuffle": False,
    "save_every": 1,
    "microbatch_tokens": _ROWS,
    "lr": 1e-3,
    "adam_beta1": 0,
    "adam_eps": 1e-2,
    "clip_grad": 0,
    "weight_decay": 0,
}


@dataclass(frozen=True)
class Difference:
    step: int
    kind: str
    name: str
    error: float  # relative, by the L2 norm
    ratio: float  # of the norms, the layout's over one device's


def check_float32(subject: Subject, seed: int) -> Finding:
    """Compares every tensor, for two steps."""
    recipe, runs = _write_job(subject, "float32", seed), subject.folder / "runs"
    _train(recipe | subject.flags, runs / "spread")

    def judge() -> Finding:
        with alone():
            _train(recipe, runs / "alone")
            _train(recipe | {"lr": 0, "steps": 1}, runs / "still")
        differences = list(_compare(runs / "spread", runs / "alone", runs / "still"))
        return _report(differences, subject.options.tolerance)

    return from_first_rank(subject.mesh, judge)


def check_bfloat16(subject: Subject, seed: int) -> Finding:
    """Compares the first gradient's distance from float32's with that of one device's."""
    recipe, runs = _write_job(subject, "bfloat16", seed) | {"steps": 1}, subject.folder / "runs"
    _train(recipe | subject.flags, runs / "spread")

    def judge() -> Finding:
        with alone():
            _train(recipe, runs / "alone")
            _train(recipe | {"dtype": "float32"}, runs / "exact")
        spread, one = (_squared_errors(runs / name, runs / "exact") for name in ("spread", "alone"))
        factor = math.sqrt(sum(spread.values()) / sum(one.values()))
        text = f"In bfloat16, the gradient has {factor:.2f} times one device's error."
        if factor <= BFLOAT16_FACTOR:
            return Finding(text)
        worst = sorted(spread, key=lambda name: one[name] - spread[name])[:_MISMATCHES_NAMED]
        fault = "the layout differs from one device in bfloat16 training"
        return Finding(f"{text} Most of it is in {', '.join(worst)}.", fault)

    return from_first_rank(subject.mesh, judge)


def _train(recipe: dict[str, Any], out: Path) -> None:
    train(**recipe, out=out)


def _lengths(layout: Layout, rng: random.Random) -> list[int]:
    """Of one step's sequences. A sequence's last token takes no row."""
    across_all_ranks = [_ROWS * layout.cp + 1]
    one_for_each_rank = [_ROWS + 1] * layout.cp
    starting_just_before_an_edge = [_ROWS, _ROWS * (layout.cp - 1) + 2]
    others = [rng.randint(2, rng.choice([20, _ROWS])) for _ in range(3 * layout.dp + 2 * layout.pp)]
    return across_all_ranks + one_for_each_rank + starting_just_before_an_edge + others


def _write_job(subject: Subject, dtype: str, seed: int) -> dict[str, Any]:
    """Also removes the runs of the job before."""
    model, rng, data = subject.model(dtype), random.Random(seed), subject.folder / "rows.jsonl"
    steps = [_lengths(subject.layout, rng) for _ in range(_STEPS)]

    def write() -> None:
        shutil.rmtree(subject.folder / "runs", ignore_errors=True)
        with open(data, "w") as file:
            for length in itertools.chain(*steps):
                ids = rng.choices(range(model.info.vocab_size), k=length)
                mask = [int(place >= length // 4) for place in range(length)]
                print(json.dumps({"input_ids": ids, "loss_mask": mask}), file=file)

    from_first_rank(subject.mesh, write)
    return {
        **_RECIPE,
        **subject.model_options(model, dtype),
        "data": data,
        "batch_size": len(steps[0]),
        "balance_loss_coef": 0.1 if model.info.experts else 0,
        "indexer_loss_coef": 0.1 if model.info.has_indexers else 0,
    }


def _checkpoint(run: Path, step: int) -> _engine.CheckpointInfo:
    return _engine.read_checkpoint(str(run / "checkpoints" / f"step-{step:06}"))


def _squared_errors(run: Path, exact: Path) -> dict[str, float]:
    """Of each tensor's first gradient."""
    actual, expected = (_checkpoint(each, 1).moments() for each in (run, exact))
    return {
        name: float((actual.read(key).double() - expected.read(key)).square().sum())
        for key in expected.names()
        if (name := key.removesuffix(".exp_avg")) != key
    }


def _measure(actual: torch.Tensor, expected: torch.Tensor, noise: float = 0) -> tuple[float, float]:
    """The relative error beyond `noise`, and the ratio of the norms."""
    size, actual_size = (float(x.double().norm()) for x in (expected, actual))
    gap = float((actual.double() - expected).norm()) - noise
    if gap <= 0:
        return 0.0, 1.0
    if size == 0 or math.isnan(gap):
        return math.inf, math.inf
    return gap / size, actual_size / size


def _compare(spread: Path, one: Path, still: Path) -> Iterator[Difference]:
    """`still` is a run that left the starting weights as they were."""
    start = _checkpoint(still, 1).masters()
    logs = [(run / "metrics.jsonl").read_text().splitlines() for run in (spread, one)]
    for step in range(1, _STEPS + 1):
        for kind, key in {"loss": "train/loss", "gradient norm": "train/grad_norm"}.items():
            values = [json.loads(log[step - 1])[key] for log in logs]
            actual, expected = (
                torch.tensor(math.nan if x is None else x, dtype=torch.float64) for x in values
            )
            yield Difference(step, kind, "", *_measure(actual, expected))

        checkpoints = [_checkpoint(run, step) for run in (spread, one)]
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


def _report(differences: list[Difference], tolerance: float) -> Finding:
    rows = [["worst relative error", *(f"step {step}" for step in range(1, _STEPS + 1))]]
    for kind in dict.fromkeys(each.kind for each in differences):
        worst = (
            max(each.error for each in differences if (each.kind, each.step) == (kind, step))
            for step in range(1, _STEPS + 1)
        )
        rows.append([kind, *(f"{error:.1e}" for error in worst)])
    lines = [table(rows)]

    wrong = [each for each in differences if each.error > tolerance]
    if not wrong:
        tensors = len({each.name for each in differences if each.name})
        lines.append(f"In float32, all {count(tensors, 'tensor')} agree within {tolerance:g}.")
        return Finding("\n".join(lines))
    # The first wrong gradients are the cause, and the rest follows from them.
    wrong.sort(key=lambda each: (each.step, each.kind != "gradient", -each.error))
    for each in wrong[:_MISMATCHES_NAMED]:
        what = f"{each.kind} of {each.name}" if each.name else each.kind
        how = f"off by {each.error:.1e}, {each.ratio:.4f} times the norm"
        lines.append(f"step {each.step}, {what}: {how}")
    fault = f"the layout differs from one device in {count(len(wrong), 'comparison')}"
    return Finding("\n".join(lines), fault)
