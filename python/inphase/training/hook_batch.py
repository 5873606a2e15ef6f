"""A step's values for each target, as slime's hooks take and give them."""

from typing import Any

import torch

from inphase import _engine
from inphase._engine import InputError

PerTarget = dict[str, torch.Tensor]


class HookBatch:
    """The engine has a value for each target, and slime one for each token of each reply."""

    def __init__(self, samples: list[_engine.Sample]) -> None:
        self._samples = samples
        self._masks = [on_cpu(sample.loss_mask, torch.int32) for sample in samples]
        self._lengths = [len(mask) for mask in self._masks]
        self.is_target = torch.cat(self._masks).bool()

    def for_hook(self, rewards: list[float], known: PerTarget) -> dict[str, Any]:
        tokens = [on_cpu(each.prompt + each.reply.tokens, torch.int64) for each in self._samples]
        return {
            "tokens": tokens,
            "unconcat_tokens": tokens,
            "total_lengths": [len(each) for each in tokens],
            "response_lengths": self._lengths,
            "loss_masks": self._masks,
            "rewards": rewards,
            "raw_reward": [sample.grade.reward for sample in self._samples],
            **{name: self._by_reply(values) for name, values in known.items()},
        }

    def _by_reply(self, values: torch.Tensor) -> list[torch.Tensor]:
        spread = values.new_zeros(len(self.is_target)).masked_scatter(self.is_target, values)
        return list(torch.split(spread, self._lengths))

    def at_targets(self, per_reply: Any) -> torch.Tensor:
        parts = [on_cpu(part, torch.float64).detach() for part in per_reply]
        if [part.shape for part in parts] != [(length,) for length in self._lengths]:
            raise InputError("it must give one tensor for each sample, as long as its response")
        return torch.cat(parts)[self.is_target]


def on_cpu(values: Any, dtype: torch.dtype) -> torch.Tensor:
    """A file that loads a reward model may have changed torch's default device and dtype."""
    return torch.as_tensor(values, dtype=dtype, device="cpu")
