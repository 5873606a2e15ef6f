"""The `args` and the `Sample` that functions with slime's signatures are given."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from inphase import sample
from inphase.config.options import EvalOptions, TrainOptions
from inphase.config.rl_options import HookOptions
from inphase.config.schema import options_of
from inphase.hf.source import ModelSource
from inphase.rewards import graders
from inphase.rewards.reward import Reward
from inphase.rollout.episodes.hook_runner import HOST, PORT
from inphase.slime.flags import FLAGS, Renamed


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
    return Sample if has_hooks or (reward and reward.has_slime_signature) else sample.Sample


def renders_prompts(options: TrainOptions | EvalOptions, reward: Reward | None) -> bool:
    """slime's generate hooks and rewards expect a prompt after the chat template."""
    return bool(options.generate_hook or (reward and reward.has_slime_signature))


def hook_arguments(options: TrainOptions | EvalOptions, source: ModelSource) -> SimpleNamespace:
    """Every option under our name and under slime's, and then `--hook-args`."""
    ours = {name: value for name, value in vars(options).items() if not callable(value)}
    values: dict[str, Any] = {"partial_rollout": False, "rm_type": None, "rm_url": None}
    for name, rule in FLAGS.items():
        if isinstance(rule, Renamed) and rule.option in ours:
            values[name.replace("-", "_")] = ours[rule.option]
    values |= ours
    grader = graders.find_grader(options.reward) if isinstance(options.reward, str) else None
    values |= {
        "hf_checkpoint": str(source.folder),
        "reward_key": options.reward_key or (grader.key if grader else None),
        "sglang_router_ip": HOST,
        "sglang_router_port": PORT,
    }
    return SimpleNamespace(**values | (options.hook_args or {}))
