"""Plot a GRPO run's training and held-out reward from its metrics.jsonl. Needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def plot(run: Path, image: Path, title: str) -> None:
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(
        [entry["step"] for entry in steps],
        [entry["rollout/raw_reward"] for entry in steps],
        color="0.65",
        linewidth=1,
        label="training batch, sampled",
    )
    # Of a held-out set's metrics, its reward is the one without a suffix.
    if before := min((n for n in steps[0] if n.startswith("eval/before/")), key=len, default=""):
        name = before.replace("/before/", "/", 1)
        points = {0: steps[0][before]} | {e["step"]: e[name] for e in steps if name in e}
        axes.plot(list(points), list(points.values()), "o-", label="held out")
    axes.set(xlabel="step", ylabel="mean reward", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(image, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("image", type=Path, help="the PNG or SVG file to write")
    parser.add_argument("--title", default="")
    args = parser.parse_args()
    plot(args.run, args.image, args.title)
