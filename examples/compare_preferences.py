"""Train the demo's careless habit away by each method for preferences, and plot how it goes.

Each pair sets the sorted digits above the careless answer, which drops repeated ones. The reward
model learns from the same pairs, and then rewards GRPO. The last panel sets Muon beside AdamW.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import inphase
import matplotlib.pyplot as plt
from inphase.cli import demo

Steps = list[dict[str, Any]]

METHODS: dict[str, dict[str, Any]] = {
    "dpo": {"algorithm": "dpo", "beta": 1.0},
    "dpo with an SFT term": {"algorithm": "dpo", "beta": 1.0, "sft_loss_coef": 1.0},
    "ipo": {"algorithm": "dpo", "dpo_loss": "ipo", "beta": 1.0},
    "simpo": {"algorithm": "dpo", "dpo_loss": "simpo"},
    "kto": {"algorithm": "kto", "beta": 1.0},
}


def write_pairs(out: Path, name: str) -> Path:
    path = out / f"{name}_pairs.jsonl"
    with open(out / f"{name}.jsonl") as rows, open(path, "w") as pairs:
        for row in map(json.loads, rows):
            careless = "".join(sorted(set(row["prompt"])))
            if careless != row["label"]:
                pair = {"prompt": row["prompt"], "chosen": row["label"], "rejected": careless}
                print(json.dumps(pair), file=pairs)
    return path


def curve(steps: Steps, name: str = "held_out") -> dict[int, float]:
    later = {step["step"]: step[f"eval/{name}"] for step in steps if f"eval/{name}" in step}
    return {0: steps[0][f"eval/before/{name}"]} | later


def learn_preferences(out: Path, device: str, seed: int) -> dict[str, dict[int, float]]:
    practice = demo.practice_options(out, device, seed) | {"lr": 1e-4}
    on_pairs = practice | {"data": write_pairs(out, "practice")}
    curves = {
        name: curve(inphase.train(out=out / f"method-{index}", **on_pairs | own))
        for index, (name, own) in enumerate(METHODS.items())
    }
    scoring = {"algorithm": "reward-model", "reward": None, "lr": 1e-3}
    scoring["eval_data"] = write_pairs(out, "held_out")
    steps = inphase.train(out=out / "reward-model", **on_pairs | scoring)
    curves["reward model: pairs in order"] = curve(steps, "held_out_pairs-rewards_accuracies")
    rewarded = {"reward": str(out / "reward-model" / "model"), "eval_data": None}
    rewarded["eval_sets"] = {"held_out": {"data": str(out / "held_out.jsonl"), "reward": "exact"}}
    steps = inphase.train(out=out / "grpo", **practice | rewarded)
    return curves | {"grpo on that reward model": curve(steps)}


def imitate(out: Path, device: str, seed: int, optimizer: str) -> dict[int, float]:
    """The held-out loss of SFT from random weights, on right answers."""
    options = {"model": out / "start", "random_weights": True, "data": out / "practice.jsonl"}
    options |= {"eval_data": out / "held_out.jsonl", "eval_every": 10, "device": device}
    options |= {"algorithm": "sft", "seed": seed, "steps": 80, "lr": 3e-3, "optimizer": optimizer}
    return curve(inphase.train(out=out / optimizer, **options), "held_out-loss")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/preferences"))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    job = args.out, args.device, args.seed
    demo.clear(args.out)
    demo.warm_up(*job)
    accuracies = learn_preferences(*job)
    losses = {optimizer: imitate(*job, optimizer) for optimizer in ("adamw", "muon")}

    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    titles = "held-out accuracy", "held-out loss of SFT"
    for panel, title, curves in zip(panels, titles, (accuracies, losses), strict=True):
        for name, points in curves.items():
            panel.plot(list(points), list(points.values()), label=name)
            print(f"{name:<30}{points[0]:.3f} to {points[max(points)]:.3f}")
        panel.set(title=title, xlabel="step", ylim=(0, None))
        panel.legend(fontsize="small")
    figure.savefig(args.out / "preferences.png", dpi=90)


if __name__ == "__main__":
    main()
