"""The `Sample` that functions with slime's signatures get."""

from dataclasses import dataclass
from typing import Any

from inphase import sample
from inphase.config.options import EvalOptions, TrainOptions
from inphase.config.rl_options import HookOptions
from inphase.config.schema import options_of
from inphase.rewards.reward import Reward


@dataclass(kw_only=True)
class Sample(sample.Sample):
    """slime's further fields. inphase neither sets nor reads them."""

    session_id: str | None = None
    multimodal_inputs: dict[str, Any] | None = None
    rollout_routed_experts: Any = None
    spec_info: Any = None
    train_metadata: dict[str, Any] | None = None

    def get_reward_value(self, args: Any) -> Any:
        return self.reward_under(args.reward_key)

    def update_from_meta_info(self, args: Any, meta_info: dict[str, Any]) -> None:
        """Takes the status from an answer of `/generate`."""
        statuses = {"stop": "completed", "length": "truncated", "abort": "aborted"}
        self.status = Sample.Status(statuses[meta_info["finish_reason"]["type"]])


def sample_class(options: TrainOptions | EvalOptions, reward: Reward | None) -> type[sample.Sample]:
    hooks = (*options_of(HookOptions), "generate_hook", "dynamic_filter")
    has_hooks = any(getattr(options, name, None) for name in hooks)
    return Sample if has_hooks or (reward and reward.is_slimes) else sample.Sample
