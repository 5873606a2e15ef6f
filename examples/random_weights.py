"""Runs GRPO with a KL term on random weights, to see what a shape costs before fetching it.

Random weights solve nothing and never stop. So each prompt gets a set reply length, and the reward
is the share of odd token ids, which varies within a group.
"""

import argparse
import itertools
import json
import random
import tempfile
from pathlib import Path

import inphase

SHOWN = (
    "train/grad_norm",
    "train/train_rollout_logprob_abs_diff",
    "perf/peak_memory_gib",
    "perf/step_time",
)


def odd_share(sample: inphase.Sample) -> float:
    return sum(token % 2 for token in sample.tokens) / len(sample.tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or hub id; only its config and tokenizer are read")
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--longest", type=int, default=1024, help="tokens in a reply")
    args = parser.parse_args()
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder, open(args.data) as source:
        with open(f"{folder}/rows.jsonl", "w") as rows:
            for line in itertools.islice(source, 200):
                length = rng.randint(max(args.longest // 16, 1), args.longest)
                row = {"prompt": json.loads(line)["question"], "max_new_tokens": length}
                print(json.dumps(row), file=rows)
        steps = inphase.train(
            model=args.model,
            random_weights=True,
            data=f"{folder}/rows.jsonl",
            out=f"{folder}/run",
            reward=odd_share,
            steps=2,
            kl_loss_coef=0.01,
        )
    for step in steps:
        print(json.dumps({name: step.get(name) for name in SHOWN}))


if __name__ == "__main__":
    main()
