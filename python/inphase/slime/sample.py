"""The `args` and the `Sample` that functions with slime's signatures are given."""

from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, SupportsFloat, SupportsInt

from inphase import sample
from inphase.config.options import EvalOptions, TrainOptions
from inphase.config.rl_options import HookOptions
from inphase.config.schema import options_of
from inphase.hf.source import ModelSource
from inphase.rewards import graders
from inphase.rewards.reward import Reward
from inphase.rollout.episodes.hook_runner import HOST, PORT
from inphase.slime.flags import FLAGS
from inphase.slime.rules import Renamed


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

    def append_response_tokens(
        self,
        args: Any = None,
        *,
        tokens: Iterable[SupportsInt] | None = None,
        log_probs: Iterable[SupportsFloat] | None = None,
        trainable: bool = True,
        meta_info: dict[str, Any] | None = None,
        text: str | None = None,
        update_terminal_info: bool = True,
    ) -> None:
        """Adds sampled tokens, or a tool's, and keeps the mask and log-probabilities in step."""
        ids = [] if tokens is None else list(map(int, tokens))
        scores = [] if log_probs is None else list(map(float, log_probs))
        if len(scores) != (len(ids) if trainable else 0):
            raise ValueError("trainable tokens need one log-probability each, and others take none")
        if ids:
            before = self.response_length
            if trainable and before and self.rollout_log_probs is None:
                raise ValueError("the response's earlier tokens have no rollout_log_probs")
            known = self.rollout_log_probs or [0.0] * before
            self.rollout_log_probs = known + (scores or [0.0] * len(ids))
            self.loss_mask = (self.loss_mask or [1] * before) + [int(trainable)] * len(ids)
            self.tokens = self.tokens + ids
            self.response_length += len(ids)
        self.response += text or ""
        if update_terminal_info and meta_info and "finish_reason" in meta_info:
            self.update_from_meta_info(args, meta_info)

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
    return bool(options.generate_hook or (reward and reward.wants_rendered_prompts))


def hook_arguments(options: TrainOptions | EvalOptions, source: ModelSource) -> SimpleNamespace:
    """Every option under our name and under slime's, and then `--hook-args`."""
    ours = {name: value for name, value in vars(options).items() if not callable(value)}
    if isinstance(options.reward, dict):  # functions given as objects cannot be sent to a worker
        ours["reward"] = list(options.reward)
    values: dict[str, Any] = {"partial_rollout": False, "eval_max_context_len": options.max_length}
    values |= dict.fromkeys(("rm_type", "rm_url", "custom_rm_path", "sglang_speculative_algorithm"))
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
