"""Dynamic filters, which drop a group once it has its rewards."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import stdev
from typing import Any

from inphase._engine import InputError
from inphase.rewards.user_code import Hook
from inphase.runtime.messages import brief
from inphase.sample import Sample

NONZERO_STD = "nonzero-std"


@dataclass
class DynamicFilterOutput:
    keep: bool
    reason: str | None = None


def check_reward_nonzero_std(args: Any, samples: list[Sample], **_: Any) -> DynamicFilterOutput:
    rewards = [float(sample.reward_under(args.reward_key)) for sample in samples]
    if len(rewards) > 1 and stdev(rewards) > 1e-6:
        return DynamicFilterOutput(keep=True)
    return DynamicFilterOutput(keep=False, reason=f"zero_std_{rewards[0]:.1f}")


class Filter:
    def __init__(self, choice: str | Callable[..., object], args: object) -> None:
        function = check_reward_nonzero_std if choice == NONZERO_STD else choice
        self._hook = Hook(function, "--dynamic-filter", "samples", args)

    def drop_reason(self, samples: list[Sample]) -> str:
        """Nothing, for a group that is kept. `samples` are those that have a reward."""
        if not samples:
            return "reward_failed"
        rewards = [repr(sample.reward) for sample in samples]
        answer = self._hook(samples)
        if rewards != [repr(sample.reward) for sample in samples]:
            raise InputError(f"{self._hook.title} changed a reward; do that in --sample-hook")
        fields = answer if isinstance(answer, dict) else getattr(answer, "__dict__", {})
        keep = fields.get("keep", getattr(answer, "keep", answer))
        keep = keep.tolist() if hasattr(keep, "tolist") else keep
        if not isinstance(keep, bool):
            raise InputError(
                f"{self._hook.title} must return True, False or an object with `keep`, "
                f"but returned {brief(answer)}"
            )
        reason = fields.get("reason", getattr(answer, "reason", None)) or "filtered"
        return "" if keep else str(reason).encode(errors="replace").decode()
