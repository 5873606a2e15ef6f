"""Options for learning from sampled replies."""

# ruff: noqa: RUF009  (`option` makes a dataclass field, not a shared default)

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from inphase import _engine, libraries
from inphase.config.schema import Derived, option

Function: TypeAlias = str | Callable[..., object] | None
Functions: TypeAlias = Function | dict[str, dict[str, Any]]

ALGORITHMS = {algorithm.name: algorithm for algorithm in _engine.algorithms()}
_WHITENING = [name for name, algorithm in ALGORITHMS.items() if algorithm.whitens]
_LEVELS = ("token", "sequence", "geometric")
_HOOK: dict[str, Any] = {"kind": "function", "metavar": "FILE.py:FUNCTION"}


def is_url(choice: object) -> bool:
    return isinstance(choice, str) and choice.lower().startswith(("http://", "https://"))


def reward_choices(reward: Functions) -> list[Any]:
    """What each of the rewards that `--reward` gives is."""
    return [x.get("reward") for x in reward.values()] if isinstance(reward, dict) else [reward]


def _are_urls(options: Mapping[str, Any]) -> list[bool]:
    return [*map(is_url, reward_choices(options.get("reward")))]


def _default_correction(options: Mapping[str, Any]) -> str:
    sources = ("sample_ahead", "partial_rollout", "engines", "engine_urls")
    is_off_policy = any(map(options.get, sources))
    return "clip" if is_off_policy and not options.get("use_rollout_logprobs") else "none"


@dataclass(frozen=True)
class PolicyOptions:
    """Policy loss."""

    group_size: int = option("Replies to each prompt.", 8, at_least=1)
    updates_per_step: int = option(
        "Optimizer updates that a step's replies are split into.", 1, at_least=1
    )
    score_centering: bool = option(
        "Subtract from each token's score its mean under the weights that sampled.", False
    )
    score_centering_top_k: int = option(
        "Sum that mean over so many of the likeliest tokens.", 128, at_least=1
    )
    pg_loss_type: str = option(
        "`reinforce` is the advantage times the log-probability, with no ratio to clip. "
        "`ppo` is the algorithm's own loss.",
        Derived(
            "reinforce with --score-centering, else ppo",
            lambda o: "reinforce" if o["score_centering"] else "ppo",
        ),
        choices=("ppo", "reinforce"),
    )
    eps_clip: float = option("Clip the probability ratio at 1 - X.", 0.2, at_least=0)
    eps_clip_high: float = option(
        "Clip the probability ratio at 1 + X.",
        Derived("as --eps-clip", lambda o: o["eps_clip"]),
        at_least=0,
    )
    eps_clip_c: float | None = option(
        "Dual clipping: with a negative advantage, the ratio counts as X at most.", None, above=1
    )
    kl_loss_coef: float = option(
        "Weight of the KL to the starting model. Above 0 and without LoRA, a frozen copy is kept.",
        0.0,
        at_least=0,
    )
    kl_loss_type: str = option(
        "The KL estimator. `low_var_kl` is `k3` clamped to 10. "
        "As a loss, `k1` has no expected gradient without `--unbiased-kl`.",
        Derived(
            "low_var_kl with --kl-loss-coef, else k1",
            lambda o: "low_var_kl" if o["kl_loss_coef"] else "k1",
        ),
        choices=("k1", "k2", "k3", "low_var_kl"),
    )
    reference: str | None = option(
        "The reference of the KL, DPO or KTO in place of the starting model: "
        "other weights of the same shape.",
        None,
        kind="path",
        metavar="DIR|HUB_ID",
    )
    ref_update_every: int = option(
        "Give the KL's reference the policy's weights after every N steps; 0 is never.",
        0,
        at_least=0,
    )
    unbiased_kl: bool = option("Weigh the KL loss by the probability ratio.", False)
    entropy_coef: float = option("Weight of the entropy bonus.", 0.0, at_least=0)


@dataclass(frozen=True)
class AdvantageOptions:
    """Advantages."""

    reward_normalization: bool = option("Take each reward less the mean of its group.", True)
    std_normalization: bool = option("Also divide by the group's deviation.", True)
    whiten_advantages: bool = option(
        "Give the advantages of a step's tokens a mean of 0 and a deviation of 1.",
        Derived(f"on for {', '.join(_WHITENING)}", lambda o: o.get("algorithm") in _WHITENING),
    )
    kl_coef: float = option(
        "rloo, reinforce++ and ppo: weight of the KL as a part of the reward.", 0.0, at_least=0
    )
    gamma: float = option("reinforce++ and ppo: the discount.", 1.0, at_least=0, at_most=1)
    gae_lambda: float = option("ppo: GAE's decay.", 1.0, at_least=0, at_most=1)
    value_clip: float = option("ppo: how far a step may gain by moving a value.", 0.2, at_least=0)
    critic_lr: float | None = option(
        "ppo: the critic's peak learning rate.", None, at_least=0, shown_default="as --lr"
    )
    critic_warmup_steps: int = option("ppo: steps in which only the critic learns.", 0, at_least=0)
    teacher: str | None = option(
        "A model with the same tokenizer, or its `/generate` URL, to distil from.",
        None,
        kind="path",
        metavar="DIR|HUB_ID|URL",
    )
    distill_coef: float = option(
        "Weight of the reverse KL to the teacher in each advantage.", 1.0, at_least=0
    )
    distill_top_k: int = option(
        "Take that KL over the policy's N likeliest tokens only; 0 is off.", 0, at_least=0
    )
    teacher_urls: dict[str, Any] | None = option(
        "More teachers' URLs by name. A row that names none of them goes to `--teacher`.", None
    )
    teacher_key: str = option(
        "The entry of a row's `metadata` that names its teacher.", "opd_teacher", metavar="KEY"
    )


@dataclass(frozen=True)
class CorrectionOptions:
    """Off-policy corrections."""

    use_rollout_logprobs: bool = option(
        "Take the probability ratio to the sampler's log-probabilities.", False
    )
    correction: str = option(
        "Weigh tokens by the trainer's probability over the sampler's. "
        "Outside the bounds, a weight is clipped (TIS) or becomes 0.",
        Derived(
            "clip with --sample-ahead, --partial-rollout or engines, else none", _default_correction
        ),
        choices=("none", "clip", "mask"),
    )
    correction_level: str = option(
        "A token's own ratio, or its sequence's product or geometric mean.",
        "token",
        choices=_LEVELS,
    )
    correction_low: float = option("The lower bound.", 0.0, at_least=0)
    correction_high: float = option("The upper bound.", 2.0, above=0)
    correction_normalize: bool = option("Divide the weights by their mean.", False)
    reject: str = option(
        "Leave out tokens whose ratio at this level is out of bounds.",
        "none",
        choices=("none", *_LEVELS),
    )
    reject_low: float = option("The lower bound for that.", 0.5, at_least=0)
    reject_high: float = option("The upper bound for that.", 2.0, above=0)
    veto_below: float = option(
        "Leave out a sequence in which any token's ratio is below X.", 0.0, at_least=0
    )
    opsm_delta: float | None = option(
        "OPSM: leave out negative advantages where a sequence's mean log-probability "
        "has fallen by more than X.",
        None,
        at_least=0,
    )


@dataclass(frozen=True)
class RolloutOptions:
    """Rollouts."""

    over_sampling: int = option(
        "Start so many groups at once, and train on the first to end; 0 is off.", 0, at_least=0
    )
    dynamic_filter: Function = option(
        "Drop groups and sample others. `nonzero-std` drops those whose rewards are all equal.",
        None,
        kind="function",
        metavar="nonzero-std|FILE.py:FUNCTION",
    )
    partial_rollout: bool = option(
        "Carry on in later steps with the groups that a step did not need.", False
    )
    mask_older_tokens: bool = option(
        "Of such a group, train only the tokens that the newest weights sampled.", False
    )
    sample_ahead: int = option(
        "Sample N steps ahead, so that rewards are computed while the model trains.",
        0,
        at_least=0,
        at_most=64,
    )
    max_staleness: int | None = option(
        "Sample a group anew once its oldest token is more than N steps old.", None, at_least=0
    )


@dataclass(frozen=True)
class RewardOptions:
    """Rewards."""

    group_reward: bool = option("The function takes a group's samples, and returns a list.", False)
    reward_key: str | None = option("The entry to take from a reward that is an object.", None)
    reward_workers: int | None = option(
        "Processes that run the reward; 0 runs it in the training process.",
        None,
        at_least=0,
        at_most=256,
        shown_default="4 for a plain function under --sample-ahead, else 0",
    )
    reward_timeout: float = option(
        "Seconds that one call of the reward may take.",
        Derived("120 for a URL, else 600", lambda o: 120.0 if all(_are_urls(o)) else 600.0),
        above=0,
        at_most=10**6,
    )
    reward_retries: int = option(
        "Further tries after a failure. Then the sample is left out.",
        Derived("9 for a URL, else 1", lambda o: 9 if any(_are_urls(o)) else 1),
        at_least=0,
    )
    max_reward_failures: float = option(
        "Stop once more than this share of a step's worth of samples has been left out.",
        0.1,
        at_least=0,
        below=1,
    )
    hook_args: dict[str, Any] | None = option("Further attributes of the hooks' `args`.", None)


@dataclass(frozen=True)
class EpisodeOptions:
    """Episodes."""

    environment: Function = option(
        "Answers the model's messages and tool calls, turn by turn.",
        None,
        kind="function",
        metavar="FILE.py:CLASS",
    )
    agent: Function = option(
        "Plays each episode against an OpenAI-style URL.",
        Derived("that of a library's task", lambda o: libraries.agent_of(o["data"])),
        **_HOOK,
    )
    generate_hook: Function = option("Makes each sample, as in slime.", None, **_HOOK)
    max_turns: int = option("Most replies to an environment or an agent.", 32, at_least=1)
    episode_timeout: float = option(
        "Seconds after which their episode is cut off.", 3600.0, above=0, at_most=10**6
    )

    @property
    def episode_options(self) -> list[str]:
        """Those of these options that are given, and take the place of one plain reply."""
        return [name for name in ("environment", "agent", "generate_hook") if getattr(self, name)]


@dataclass(frozen=True)
class EngineOptions:
    """Separate engines."""

    engines: int = option("Start so many servers, and sample there.", 0, at_least=0, at_most=256)
    engine_gpus: tuple[int, ...] = option(
        "The GPU of each, among those that the trainer sees.",
        Derived("the ones after the trainer's", lambda _: ()),
        at_least=0,
    )
    engine_urls: tuple[str, ...] = option(
        "Sample on these running servers, ours or SGLang's.", (), metavar="URL,URL"
    )
    weight_push: str = option(
        "How engines get new weights. `auto` takes c10d for ours, and the disk for others.",
        "auto",
        choices=("auto", "disk"),
    )
    engine_probe_timeout: float = option(
        "Seconds after which an engine that does not answer counts as dead.", 30.0, above=0
    )
    engine_timeout: float = option(
        "Seconds that an engine has to start or to take weights, and that a run waits for one.",
        900.0,
        above=0,
    )

    @property
    def has_engines(self) -> bool:
        return bool(self.engines or self.engine_urls)


@dataclass(frozen=True)
class HookOptions:
    """Hooks."""

    buffer_hook: Function = option("Chooses the unfinished groups to carry on.", None, **_HOOK)
    sample_hook: Function = option("Marks a step's samples for removal.", None, **_HOOK)
    post_process_hook: Function = option(
        "Replaces the comparison of rewards within groups.", None, **_HOOK
    )
    advantage_hook: Function = option("Replaces the advantages.", None, **_HOOK)
    loss_hook: Function = option("Replaces the loss, in SFT too.", None, **_HOOK)


@dataclass(frozen=True)
class TrackingOptions:
    """Tracking."""

    save_groups: int = option(
        "Save so many of each step's groups as text. With 0, no prompt or reply is saved, "
        "not even a held-out one.",
        8,
        at_least=0,
    )
    tensorboard: bool = option("Write the metrics for TensorBoard too.", True)
    wandb_project: str | None = option("Send them to this project of Weights & Biases.", None)
    wandb_name: str | None = option(
        "The run's name there.", None, shown_default="`WANDB_NAME`, or the name of `--out`"
    )
