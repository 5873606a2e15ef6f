"""Which options of the algorithms go together, and which have no effect."""

from typing import TYPE_CHECKING

from inphase._engine import InputError
from inphase.config.preference_options import PREFERENCE_METHODS, PreferenceOptions
from inphase.config.rl_options import (
    ALGORITHMS,
    AdvantageOptions,
    CorrectionOptions,
    EngineOptions,
    HookOptions,
    PolicyOptions,
    RolloutOptions,
    is_url,
)
from inphase.config.schema import Derived, flag, options_of

if TYPE_CHECKING:
    from inphase.config.options import TrainOptions

_GROUPS = (
    PolicyOptions,
    AdvantageOptions,
    CorrectionOptions,
    RolloutOptions,
    HookOptions,
    EngineOptions,
    PreferenceOptions,
)


def check_combinations(options: "TrainOptions") -> None:
    rules = (
        _offline_rules(options) if options.is_offline else _rules(options) + _loss_rules(options)
    )
    for is_broken, message in rules:
        if is_broken:
            raise InputError(message)


def _offline_rules(o: "TrainOptions") -> list[tuple[object, str]]:
    name, prefers = f"--algorithm {o.algorithm}", o.algorithm in PREFERENCE_METHODS
    is_pair = o.algorithm in ("dpo", "reward-model")
    return [
        (o.routing_replay, "--routing-replay needs an --algorithm that samples, such as grpo"),
        (
            prefers and o.loss_hook,
            f"--loss-hook does not go with {name}; inphase.Trainer takes any loss",
        ),
        (prefers and o.mtp_loss_coef, f"--mtp-loss-coef does not go with {name}"),
        (
            is_pair and o.label_key != "label",
            f'{name} reads "chosen" and "rejected", and takes no --label-key',
        ),
        (
            o.algorithm == "dpo" and o.dpo_loss == "ipo" and o.label_smoothing,
            "--dpo-loss ipo takes no --label-smoothing",
        ),
        (
            o.algorithm == "kto" and o.batch_size == 1,
            "KTO estimates its KL from a step's other rows, so --batch-size must be at least 2",
        ),
        (
            o.algorithm == "reward-model" and (o.reward or o.episode_options),
            f"{name} makes a model that writes no replies, so it takes no --reward or episodes",
        ),
    ]


def _rules(o: "TrainOptions") -> list[tuple[object, str]]:
    name, algorithm = o.algorithm.upper(), ALGORITHMS[o.algorithm]
    compares = algorithm.compares
    compares &= o.reward_normalization or "reward_normalization" not in algorithm.options
    has_other_signal = o.teacher or o.post_process_hook or o.advantage_hook or o.loss_hook
    corrects = o.correction != "none" or o.reject != "none" or o.veto_below
    return [
        (
            o.reward is None and not (o.episode_options or o.data_sets) and algorithm.uses_rewards,
            f"{name} needs --reward: math, exact or FILE.py:FUNCTION "
            "(to imitate the rows instead, pass --algorithm sft)",
        ),
        (not (algorithm.uses_rewards or o.teacher), f"--algorithm {o.algorithm} needs --teacher"),
        (o.teacher_urls and not is_url(o.teacher), "--teacher-urls needs a URL for --teacher too"),
        (
            o.temperature == 0,
            f"{name} needs --temperature above 0, or a group's replies are all alike",
        ),
        (
            compares and o.group_size == 1 and not has_other_signal,
            f"{name} compares the replies to one prompt, so --group-size must be at least 2",
        ),
        (
            o.kl_coef and o.kl_loss_coef,
            "give the KL as a loss (--kl-loss-coef) or as a reward (--kl-coef), not both",
        ),
        (
            o.use_rollout_logprobs and corrects,
            "--use-rollout-logprobs leaves nothing for --correction, --reject or --veto-below",
        ),
        (
            o.loss_hook
            and o.correction != "none"
            and (o.correction_level != "token" or o.correction_normalize),
            "--loss-hook is corrected only token by token, and without --correction-normalize; "
            "if it applies a correction of its own, pass --correction none",
        ),
        (o.reference and o.ref_update_every, "give --reference or --ref-update-every, not both"),
        (o.correction_low > o.correction_high, "--correction-low is above --correction-high"),
        (o.reject_low > o.reject_high, "--reject-low is above --reject-high"),
        (
            0 < o.over_sampling < o.batch_size,
            f"--over-sampling {o.over_sampling} is below --batch-size {o.batch_size}",
        ),
        (
            o.max_staleness is not None and o.max_staleness < o.sample_ahead,
            f"--sample-ahead {o.sample_ahead} needs --max-staleness {o.sample_ahead} or more",
        ),
        (
            (o.episode_options or o.has_engines) and (o.partial_rollout or o.routing_replay),
            f"{flag((*o.episode_options, 'engines')[0])} does not go with --partial-rollout "
            "or --routing-replay",
        ),
        (
            o.has_engines and (o.regex or o.response_format),
            "engines do not go with --regex or --response-format",
        ),
        (
            o.has_engines and o.quantization != "none",
            "engines do not go with --quantization, whose rounding they would lack",
        ),
        (
            o.engine_gpus and len(o.engine_gpus) != o.engines,
            f"--engine-gpus must name one GPU for each of the {o.engines} --engines",
        ),
        (
            o.dynamic_filter == "nonzero-std" and (o.group_size == 1 or not algorithm.uses_rewards),
            "--dynamic-filter nonzero-std needs rewards, and a --group-size of 2 or more",
        ),
    ]


def _loss_rules(o: "TrainOptions") -> list[tuple[object, str]]:
    reinforces, centers = o.pg_loss_type == "reinforce", o.score_centering
    name = "--score-centering" if centers else "--pg-loss-type reinforce"
    by_sequence = o.correction_level != "token" or o.correction_normalize or o.veto_below
    return [
        (centers and not reinforces, f"{name} needs --pg-loss-type reinforce"),
        (
            reinforces and o.algorithm in ("gspo", "cispo"),
            f"{name} would replace the loss of --algorithm {o.algorithm}; use grpo",
        ),
        (reinforces and o.loss_hook, f"give {name} or --loss-hook, not both"),
        (
            reinforces and o.use_rollout_logprobs,
            f"{name} has no ratio for --use-rollout-logprobs; use --correction clip",
        ),
        (
            reinforces and (by_sequence or o.reject not in ("none", "token")),
            f"{name} is corrected only token by token, "
            "and without --correction-normalize or --veto-below",
        ),
        (
            centers and (o.reject != "none" or o.opsm_delta is not None or o.teacher),
            f"{name} does not go with --reject, --opsm-delta or --teacher",
        ),
        (
            centers and (o.top_p < 1 or o.top_k),
            f"{name} does not go with --top-p or --top-k",
        ),
        (
            centers and (o.sample_ahead or o.partial_rollout or o.has_engines),
            f"{name} needs the weights that sampled, "
            "so it does not go with --sample-ahead, --partial-rollout or engines",
        ),
        (
            centers and o.correction == "none" and not o.exact,
            f"{name} does not see the sampler's rounding; add --correction clip, or --exact",
        ),
    ]


def unused_options(options: "TrainOptions") -> list[str]:
    """The options that were changed, though this run never reads them."""
    defaults = {
        name: _default_of(each.default, options)
        for group in _GROUPS
        for name, each in options_of(group).items()
    }
    idle = [name for name in defaults if name != "loss_hook"]
    if options.is_offline:
        idle = [name for name in idle if name not in PREFERENCE_METHODS.get(options.algorithm, ())]
        idle = [name for name in idle if name != "reference" or not options.has_reference]
        idle += ["simpo_gamma"] if options.dpo_loss != "simpo" else []
    else:
        idle = [name for names, is_read in _readers(options) if not is_read for name in names]
        idle += options_of(PreferenceOptions)
    others = ["muon_momentum", "muon_scale"] if options.optimizer != "muon" else []
    if options.algorithm in PREFERENCE_METHODS:
        others += ["loss_mean", *([] if options.reward else ["max_prompt_tokens"])]
    declared = options_of(type(options))
    defaults |= {name: _default_of(declared[name].default, options) for name in others}
    idle += others
    return [name for name in dict.fromkeys(idle) if getattr(options, name) != defaults[name]]


def _default_of(default: object, options: "TrainOptions") -> object:
    return default.compute(vars(options)) if isinstance(default, Derived) else default


def _readers(o: "TrainOptions") -> list[tuple[list[str], object]]:
    of_loss = ["eps_clip", "eps_clip_c", "entropy_coef", "reject", "veto_below"]
    of_some = [name for algorithm in ALGORITHMS.values() for name in algorithm.options]
    return [
        *(([name], name in ALGORITHMS[o.algorithm].options) for name in of_some),
        (["eps_clip", "eps_clip_high", "eps_clip_c"], o.pg_loss_type == "ppo"),
        (["score_centering"], o.updates_per_step > 1),
        (["score_centering_top_k"], o.score_centering),
        (["unbiased_kl"], o.kl_loss_coef),
        (["reference", "ref_update_every"], o.kl_loss_coef or o.kl_coef),
        (["distill_coef", "distill_top_k"], o.teacher),
        (["teacher_key"], o.teacher_urls),
        (["correction_low", "correction_high", "correction_normalize"], o.correction != "none"),
        (["reject_low", "reject_high"], o.reject != "none"),
        (["partial_rollout"], o.over_sampling or o.dynamic_filter),
        (["mask_older_tokens", "buffer_hook"], o.partial_rollout),
        (["weight_push", "engine_probe_timeout", "engine_timeout"], o.has_engines),
        ([*of_loss, "opsm_delta"], not o.loss_hook),
    ]
