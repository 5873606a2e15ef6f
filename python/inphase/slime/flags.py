"""The one table of slime's and Miles's flags. Those that are spelt as ours need no entry."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Renamed:
    """It takes a value for one of our options."""

    option: str


@dataclass(frozen=True)
class Sets:
    """A switch that gives one of our options a value."""

    option: str
    value: Any = True


@dataclass(frozen=True)
class Combined:
    """Its meaning depends on other flags, as `translation.py` works out."""

    words: int | None = 1  # None takes all up to the next flag


@dataclass(frozen=True)
class Variable:
    """Weights & Biases reads it from the environment."""

    name: str


@dataclass(frozen=True)
class Describes:
    """It describes the model, and is checked against these entries of config.json."""

    keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class Unneeded:
    """It changes nothing in the result."""


@dataclass(frozen=True)
class Lacking:
    """It would change the result, unless its value is one of the harmless."""

    advice: str = ""
    harmless: tuple[str, ...] = ()


Rule = Renamed | Sets | Combined | Variable | Describes | Unneeded | Lacking
UNNEEDED_PREFIXES = ("sglang-", "router-", "rollout-health-check-", "ci-", "tb-")


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


FLAGS: dict[str, Rule] = {
    # Files
    "hf-checkpoint": Renamed("model"),
    "save": Renamed("out"),
    "save-interval": Renamed("save_every"),
    **_each("ref-load load custom-config-path", Combined()),
    "prompt-data": Renamed("data"),
    "input-key": Renamed("prompt_key"),
    "apply-chat-template-kwargs": Renamed("chat_template_kwargs"),
    "metadata-key": Lacking("name the field `metadata`", ("metadata",)),
    "tool-key": Lacking("name the field `tools`", ("tools",)),
    "multimodal-keys": Lacking("inphase trains on text only"),
    "rollout-shuffle": Sets("shuffle"),
    "rollout-seed": Combined(),
    # Rollouts
    "num-rollout": Renamed("steps"),
    "num-epoch": Renamed("epochs"),
    "rollout-batch-size": Renamed("batch_size"),
    "n-samples-per-prompt": Renamed("group_size"),
    "num-steps-per-rollout": Renamed("updates_per_step"),
    "global-batch-size": Combined(),
    "rollout-max-response-len": Renamed("max_new_tokens"),
    "rollout-max-prompt-len": Renamed("max_prompt_tokens"),
    "rollout-max-context-len": Renamed("max_length"),
    "rollout-temperature": Renamed("temperature"),
    "rollout-top-p": Renamed("top_p"),
    "rollout-top-k": Renamed("top_k"),
    "rollout-stop-token-ids": Renamed("stop_token_ids"),
    "rollout-stop": Lacking("use --rollout-stop-token-ids"),
    "rollout-skip-special-tokens": Lacking("strip them in the reward"),
    "over-sampling-batch-size": Renamed("over_sampling"),
    "mask-offpolicy-in-partial-rollout": Sets("mask_older_tokens"),
    "fully-async": Sets("sample_ahead", 1),
    "max-weight-staleness": Renamed("max_staleness"),
    "update-weights-interval": Lacking("the sampler always has the latest weights", ("1",)),
    "true-on-policy-mode": Sets("exact"),
    # Rewards and hooks
    **_each("rm-type rm-url custom-rm-path custom-reward-post-process-path", Combined()),
    **_each("rollout-function-path loss-type custom-loss-function-path", Combined()),
    "group-rm": Sets("group_reward"),
    "custom-generate-function-path": Renamed("generate_hook"),
    "dynamic-sampling-filter-path": Renamed("dynamic_filter"),
    "buffer-filter-path": Renamed("buffer_hook"),
    "rollout-sample-filter-path": Renamed("sample_hook"),
    "custom-advantage-function-path": Renamed("advantage_hook"),
    "custom-pg-loss-reducer-function-path": Lacking("write the loss as --loss-hook"),
    "eval-function-path": Lacking("use --eval-config"),
    # Evaluation
    "eval-interval": Renamed("eval_every"),
    "n-samples-per-eval-prompt": Renamed("eval_samples"),
    "eval-prompt-data": Combined(None),
    **_each("eval-config eval-max-response-len eval-top-p eval-top-k", Combined()),
    **_each("eval-input-key eval-label-key eval-reward-key", Combined()),
    # Algorithms
    "advantage-estimator": Renamed("algorithm"),
    "lambd": Renamed("gae_lambda"),
    "num-critic-only-steps": Renamed("critic_warmup_steps"),
    "critic-load": Lacking("the critic starts from the policy's folder"),
    "normalize-advantages": Sets("whiten_advantages"),
    "disable-grpo-std-normalization": Sets("std_normalization", False),
    "disable-rewards-normalization": Sets("reward_normalization", False),
    "calculate-per-token-loss": Sets("loss_mean", "token"),
    "use-unbiased-kl": Sets("unbiased_kl"),
    "ref-update-interval": Lacking("the reference stays the starting model"),
    **_each("use-kl-loss use-tis use-opsm use-opd", Combined(0)),
    **_each("tis-clip tis-clip-low custom-tis-function-path opd-type opd-teacher-load", Combined()),
    "opd-kl-coef": Renamed("distill_coef"),
    "use-rollout-routing-replay": Sets("routing_replay"),
    "use-routing-replay": Lacking("use --use-rollout-routing-replay"),
    "moe-aux-loss-coeff": Renamed("balance_loss_coef"),
    "moe-router-bias-update-rate": Renamed("selection_bias_rate"),
    **_each("attention-dropout hidden-dropout", Lacking("there is no dropout", ("0",))),
    "enable-mtp-training": Combined(0),
    "mtp-loss-scaling-factor": Renamed("mtp_loss_coef"),
    # Optimizer and precision
    "lr-decay-style": Renamed("lr_schedule"),
    "lr-warmup-iters": Combined(),
    **_each("lr-warmup-fraction lr-decay-iters", Lacking("use --lr-warmup-iters")),
    "optimizer-cpu-offload": Sets("optimizer_on_host"),
    "bf16": Sets("dtype", "bfloat16"),
    "fp16": Lacking("use --bf16"),
    **_each("fp8-format fp8-recipe", Combined()),
    # Layout
    "tensor-model-parallel-size": Renamed("tp"),
    "pipeline-model-parallel-size": Renamed("pp"),
    "context-parallel-size": Renamed("cp"),
    "expert-model-parallel-size": Renamed("ep"),
    "sequence-parallel": Combined(0),
    "max-tokens-per-gpu": Renamed("microbatch_tokens"),
    # Tracking
    "use-wandb": Combined(0),
    "wandb-key": Variable("WANDB_API_KEY"),
    "wandb-team": Variable("WANDB_ENTITY"),
    "wandb-group": Variable("WANDB_RUN_GROUP"),
    "wandb-mode": Variable("WANDB_MODE"),
    "wandb-host": Variable("WANDB_BASE_URL"),
    "use-tensorboard": Sets("tensorboard"),
    # The model
    "num-layers": Describes(("num_hidden_layers",)),
    "hidden-size": Describes(("hidden_size",)),
    "ffn-hidden-size": Describes(("intermediate_size",)),
    "num-attention-heads": Describes(("num_attention_heads",)),
    "num-query-groups": Describes(("num_key_value_heads",)),
    "kv-channels": Describes(("v_head_dim", "head_dim")),
    "vocab-size": Describes(("vocab_size",)),
    "norm-epsilon": Describes(("rms_norm_eps",)),
    "rotary-base": Describes(("rope_theta",)),
    "rotary-percent": Describes(("partial_rotary_factor",)),
    **_each("rotary-scaling-factor rope-scaling-factor", Describes(("factor",))),
    "use-rope-scaling": Describes(("scaled_rope",)),
    "mscale": Describes(("mscale",)),
    "mscale-all-dim": Describes(("mscale_all_dim",)),
    "untie-embeddings-and-output-weights": Describes(("untied",)),
    "normalization": Describes(("normalization",)),
    "position-embedding-type": Describes(("position_embedding_type",)),
    "add-qkv-bias": Describes(("qkv_bias",)),
    "qk-layernorm": Describes(("qk_norm",)),
    "multi-latent-attention": Describes(("latent_attention",)),
    **_each(
        "use-gated-attention attention-output-gate apply-layernorm-1p", Describes(("gated_delta",))
    ),
    "num-experts": Describes(("num_experts", "n_routed_experts", "num_local_experts")),
    "moe-router-topk": Describes(("num_experts_per_tok",)),
    "moe-ffn-hidden-size": Describes(("moe_intermediate_size",)),
    "moe-shared-expert-intermediate-size": Describes(("shared_expert_intermediate_size",)),
    "moe-router-score-function": Describes(("scoring_func",)),
    "moe-router-num-groups": Describes(("n_group",)),
    "moe-router-group-topk": Describes(("topk_group",)),
    "moe-router-topk-scaling-factor": Describes(("routed_scaling_factor",)),
    "q-lora-rank": Describes(("q_lora_rank",)),
    "kv-lora-rank": Describes(("kv_lora_rank",)),
    "qk-head-dim": Describes(("qk_nope_head_dim",)),
    "qk-pos-emb-head-dim": Describes(("qk_rope_head_dim",)),
    "v-head-dim": Describes(("v_head_dim",)),
    "linear-attention-freq": Describes(("full_attention_interval",)),
    "linear-conv-kernel-dim": Describes(("linear_conv_kernel_dim",)),
    "linear-key-head-dim": Describes(("linear_key_head_dim",)),
    "linear-value-head-dim": Describes(("linear_value_head_dim",)),
    "linear-num-key-heads": Describes(("linear_num_key_heads",)),
    "linear-num-value-heads": Describes(("linear_num_value_heads",)),
    # What follows from the model's type and tensors
    **_each(
        """spec swiglu group-query-attention use-rotary-position-embeddings disable-bias-linear
        max-position-embeddings moe-layer-freq moe-shared-expert-gate
        moe-router-pre-softmax moe-router-enable-expert-bias mtp-num-layers model-name
        loss-mask-type""",
        Unneeded(),
    ),
    # Ray, the engines and their memory
    **_each(
        """actor-num-nodes actor-num-gpus-per-node critic-num-nodes critic-num-gpus-per-node
        num-gpus-per-node colocate rollout-num-gpus rollout-num-gpus-per-engine offload
        offload-train offload-rollout use-slime-router use-miles-router use-fault-tolerance
        update-weight-buffer-size train-env-vars train-memory-margin-bytes train-backend
        distributed-timeout-minutes megatron-to-hf-mode save-hf critic-save async-save
        no-save-optim ckpt-format check-weight-update-equal""",
        Unneeded(),
    ),
    # How Megatron computes the same result
    **_each(
        """expert-tensor-parallel-size recompute-granularity recompute-method recompute-num-layers
        recompute-loss-function gradient-checkpointing use-dynamic-batch-size micro-batch-size
        log-probs-max-tokens-per-gpu log-probs-chunk-size balance-data seq-length
        overlap-cpu-optimizer-d2h-h2d use-precision-aware-optimizer use-distributed-optimizer
        overlap-param-gather accumulate-allreduce-grads-in-fp32 attention-softmax-in-fp32
        attention-backend attn-implementation transformer-impl qkv-format no-rope-fusion
        no-masked-softmax-fusion no-gradient-accumulation-fusion make-vocab-size-divisible-by
        decoder-first-pipeline-num-layers decoder-last-pipeline-num-layers fp8-param-gather
        moe-grouped-gemm moe-token-dispatcher-type moe-token-drop-policy moe-router-dtype
        moe-permute-fusion moe-enable-deepep moe-router-load-balancing-type log-passrate
        disable-compute-advantages-and-returns debug-train-only disable-wandb-random-suffix""",
        Unneeded(),
    ),
}
