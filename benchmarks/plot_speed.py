"""Draws docs/speed.png from the first table of docs/performance.md. Needs matplotlib."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| ([^|]+) \| ([^|]+) \|.* ([\d.]+)x \|$", re.MULTILINE)


def main() -> None:
    gpu_part = (DOCS / "performance.md").read_text().split("\n### ")[0]
    rows = ROW.findall(gpu_part)
    figure = Figure(figsize=(9, 8.5), layout="constrained")
    axes = figure.subplots()
    for peer in dict.fromkeys(peer for _, peer, _ in rows):
        ratios = {place: float(row[2]) for place, row in enumerate(rows) if row[1] == peer}
        bars = axes.barh(list(ratios), list(ratios.values()), label=f"over {peer}")
        axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.set_yticks(range(len(rows)), [work for work, _, _ in rows])
    axes.invert_yaxis()
    axes.axvline(1, color="0.3", linewidth=1)
    axes.set(xlabel="speed-up on one H100", xscale="log", xlim=(0.8, 64))
    ticks = [1, 2, 4, 8, 16]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
