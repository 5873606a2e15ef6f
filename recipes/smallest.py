"""The task of smallest-smollm2.yaml: complete `min(92, 17, 55) =`.

Run as a script, this writes the data. The recipe imports it for the reward.
"""

import argparse
import itertools
import json
import random
import re
from pathlib import Path

from inphase import Sample


def reward(sample: Sample) -> float:
    """1 if the reply starts with the right number."""
    number = re.match(r"\s*(\d+)", sample.response)
    return float(number is not None and number[1] == str(sample.label))


def write_data(folder: Path) -> None:
    """No three numbers appear together twice, in any order, so held-out prompts are new."""
    rng = random.Random(0)
    triples = rng.sample(list(itertools.combinations(range(10, 100), 3)), 2200)
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in {"held_out": triples[:200], "train": triples[200:]}.items():
        with open(folder / f"{name}.jsonl", "w") as file:
            for triple in part:
                a, b, c = rng.sample(triple, 3)
                row = {"prompt": f"min({a}, {b}, {c}) =", "label": min(triple)}
                print(json.dumps(row), file=file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs/smallest-data"))
    write_data(parser.parse_args().folder)
