"""Run every algorithm on the demo's task from three seeds, and plot the held-out accuracy."""

import argparse
from pathlib import Path
from statistics import fmean
from typing import Any

import inphase
import matplotlib.pyplot as plt
from inphase.cli import demo

Steps = list[dict[str, Any]]

SEEDS = (0, 1, 2)
# A second update has probability ratios other than 1, where the clipped losses differ.
SHARED = {"updates_per_step": 2, "lr": 2e-4}
ALGORITHMS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "gspo": {"eps_clip": 0.01},
    "cispo": {"eps_clip": 1.0, "eps_clip_high": 4.0, "loss_mean": "token"},
    "rloo": {},
    "reinforce++": {},
    "reinforce++-baseline": {},
    "ppo": {"critic_lr": 1e-3, "critic_warmup_steps": 3},
    "distill": {},
}


def run_seed(out: Path, device: str, seed: int) -> dict[str, Steps]:
    demo.clear(out)
    demo.warm_up(out, device, seed)
    runs = {}
    for name, own in ALGORITHMS.items():
        options = demo.practice_options(out, device, seed) | SHARED | own
        if name == "distill":
            options["teacher"] = out / "grpo" / "model"
        runs[name] = inphase.train(algorithm=name, out=out / name, **options)
    return runs


def accuracy(steps: Steps) -> dict[int, float]:
    later = {step["step"]: step["eval/held_out"] for step in steps if "eval/held_out" in step}
    return {0: steps[0]["eval/before/held_out"]} | later


def kl_to_teacher(steps: Steps) -> dict[int, float]:
    return {step["step"]: step["train/opd_reverse_kl"] for step in steps}


def plot(seeds: list[dict[str, Steps]], path: Path) -> None:
    figure, grid = plt.subplots(3, 3, figsize=(9, 6.5), sharex=True, layout="constrained")
    *panels, last = grid.flatten()
    for seed, runs in zip(SEEDS, seeds, strict=True):
        for panel, (name, steps) in zip(panels, runs.items(), strict=True):
            panel.plot(*zip(*accuracy(steps).items(), strict=True), label=f"seed {seed}")
            panel.set(title=name, ylim=(0, 1.02))
        last.plot(*zip(*kl_to_teacher(runs["distill"]).items(), strict=True))
    last.set(title="distill: KL to the teacher", ylim=(0, None))
    panels[0].legend()
    figure.supxlabel("step")
    figure.supylabel("held-out accuracy")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/algorithms"))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    seeds = [run_seed(args.out / f"seed-{seed}", args.device, seed) for seed in SEEDS]
    plot(seeds, args.out / "algorithms.png")
    for name in ALGORITHMS:
        curves = [list(accuracy(runs[name]).values()) for runs in seeds]
        print(f"{name:<22}", ", ".join(f"{each[0]:.1%} to {each[-1]:.1%}" for each in curves))
    curves = [list(kl_to_teacher(runs["distill"]).values()) for runs in seeds]
    ends = (f"{fmean(each[:3]):.3f} to {fmean(each[-3:]):.3f}" for each in curves)
    print(f"{'KL to the teacher':<22}", ", ".join(ends))


if __name__ == "__main__":
    main()
