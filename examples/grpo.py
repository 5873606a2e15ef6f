"""GRPO from scratch on `inphase.Trainer`, rewarded for replies that equal their row's label.

After `make demo`:  python examples/grpo.py runs/demo/sft/model runs/demo/practice.jsonl runs/own
"""

import argparse
import json
import random
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import inphase

Reward = Callable[[int, inphase.Reply], float]  # from a prompt's index and a reply to it


def grpo_step(
    trainer: inphase.Trainer, prompts: list[list[int]], reward: Reward, lr: float, **sampling: Any
) -> float:
    """Samples 8 replies to each prompt, takes one update, and returns the mean reward."""
    groups = trainer.sample(prompts, n=8, **sampling)
    rows, rewards = [], []
    for index, (prompt, replies) in enumerate(zip(prompts, groups, strict=True)):
        scores = [reward(index, reply) for reply in replies]
        rewards += scores
        for reply, score in zip(replies, scores, strict=True):
            advantage = (score - fmean(scores)) / (stdev(scores) + 1e-6)
            ids, skipped, length = prompt + reply.tokens, [0.0] * len(prompt), len(reply.tokens)
            # Losses are sums, so these weights give a mean over the replies of each one's mean.
            weights = skipped + [1 / (length * 8 * len(prompts))] * length
            row = {"input_ids": ids, "weights": weights, "advantages": [advantage] * len(ids)}
            rows.append(row | {"logprobs": skipped + reply.logprobs})
    trainer.forward_backward(rows, loss="ppo")
    trainer.optim_step(lr)
    return fmean(rewards)


def main(model: Path, data: Path, out: Path, steps: int = 80) -> None:
    trainer, draw = inphase.Trainer(model), random.Random(0)
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    for step in range(steps):
        batch = draw.sample(rows, 32)

        def is_right(index: int, reply: inphase.Reply, batch: Any = batch) -> float:
            return float(trainer.tokenizer.reply_text(reply) == batch[index]["label"])

        prompts = [trainer.tokenizer.encode_prompt(row) for row in batch]
        reward = grpo_step(trainer, prompts, is_right, 3e-4 * (1 - step / steps), max_new_tokens=8)
        print(f"step {step + 1}: reward {reward:.3f}")
    trainer.export(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "out"):
        parser.add_argument(name, type=Path)
    main(**vars(parser.parse_args()))
