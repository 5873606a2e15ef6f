"""The one table of slime's and Miles's flags."""

from inphase.slime.megatron_flags import MEGATRON_FLAGS
from inphase.slime.rules import (
    Combined,
    Lacking,
    Renamed,
    Rule,
    Sets,
    Unneeded,
    Unrecorded,
    Variable,
    each,
)

# These are spelt as ours, and mean the same.
SHARED_OPTIONS = frozenset(
    """seed optimizer lr min_lr weight_decay clip_grad adam_beta1 adam_beta2 adam_eps eps_clip
    eps_clip_high eps_clip_c kl_coef kl_loss_coef kl_loss_type entropy_coef gamma value_clip
    critic_lr opsm_delta partial_rollout use_rollout_logprobs label_key reward_key
    apply_chat_template eval_temperature lora_rank lora_alpha wandb_project save_hf
    overlap_grad_reduce metadata_key tool_key pg_loss_type
    score_centering_top_k""".split()  # noqa: SIM905
)

_OWN_LOOP = Lacking("write a loop of your own with inphase.Trainer")

FLAGS: dict[str, Rule] = {
    # Files
    "hf-checkpoint": Renamed("model"),
    "save": Renamed("out"),
    "save-interval": Renamed("save_every"),
    **each("ref-load load custom-config-path", Combined()),
    **each(
        "ref-ckpt-step opd-teacher-ckpt-step",
        Lacking("convert that step to a Hugging Face folder, and name the folder"),
    ),
    "start-rollout-id": Lacking("a run starts at 0, or resumes from its checkpoint", ("0",)),
    # Rows
    "prompt-data": Renamed("data"),
    "input-key": Renamed("prompt_key"),
    "apply-chat-template-kwargs": Renamed("chat_template_kwargs"),
    "chat-template-path": Renamed("chat_template"),
    "multimodal-keys": Combined(),
    "rollout-shuffle": Sets("shuffle"),
    "rollout-seed": Combined(),
    "data-source-path": Combined(),
    "disable-rollout-global-dataset": Lacking("prompts come from --prompt-data"),
    # Rollouts
    "num-rollout": Renamed("steps"),
    "num-epoch": Renamed("epochs"),
    "rollout-batch-size": Renamed("batch_size"),
    "n-samples-per-prompt": Renamed("group_size"),
    "num-steps-per-rollout": Renamed("updates_per_step"),
    "global-batch-size": Combined(),
    "use-dynamic-global-batch-size": Combined(0),
    "max-tokens-per-gpu": Renamed("microbatch_tokens"),
    "rollout-max-response-len": Renamed("max_new_tokens"),
    "rollout-max-prompt-len": Renamed("max_prompt_tokens"),
    "rollout-max-context-len": Renamed("max_length"),
    "sglang-context-length": Combined(),
    "rollout-temperature": Renamed("temperature"),
    "rollout-top-p": Renamed("top_p"),
    "rollout-top-k": Renamed("top_k"),
    "rollout-stop-token-ids": Renamed("stop_token_ids"),
    **each("rollout-stop rollout-external-engine-addrs", Combined(None)),
    "rollout-skip-special-tokens": Lacking("strip them in the reward"),
    "sglang-json-model-override-args": Lacking("change the model's config.json"),
    "over-sampling-batch-size": Renamed("over_sampling"),
    "mask-offpolicy-in-partial-rollout": Sets("mask_older_tokens"),
    "buffer-sort-by-staleness": Lacking("sort the buffer in --buffer-filter-path"),
    "fully-async": Sets("sample_ahead", 1),
    "max-weight-staleness": Renamed("max_staleness"),
    **each(
        "update-weights-interval flush-cache-interval",
        Lacking("the sampler always has the latest weights", ("1",)),
    ),
    "keep-old-actor": Lacking("use --use-rollout-logprobs"),
    "true-on-policy-mode": Sets("exact"),
    # Rewards and hooks
    **each("rm-type rm-url custom-rm-path custom-reward-post-process-path", Combined()),
    **each("rollout-function-path loss-type custom-loss-function-path", Combined()),
    "group-rm": Sets("group_reward"),
    "custom-generate-function-path": Renamed("generate_hook"),
    "dynamic-sampling-filter-path": Renamed("dynamic_filter"),
    "filter-zero-reward-samples": Lacking("see --dynamic-sampling-filter-path"),
    "buffer-filter-path": Renamed("buffer_hook"),
    "rollout-sample-filter-path": Renamed("sample_hook"),
    "custom-advantage-function-path": Renamed("advantage_hook"),
    "custom-pg-loss-reducer-function-path": Lacking("write the loss as --loss-hook"),
    "rollout-sample-hook-path": Lacking("call it in --custom-generate-function-path"),
    "rollout-all-samples-process-path": Lacking("a dynamic filter sees every group"),
    "rollout-data-postprocess-path": Lacking("use --custom-advantage-function-path"),
    "use-rollout-entropy": Lacking("a loss hook gets the entropy"),
    **each(
        """custom-convert-samples-to-train-data-path custom-model-provider-path
        custom-megatron-init-path custom-megatron-before-log-prob-hook-path
        custom-megatron-before-train-step-hook-path rollout-buffer-url""",
        _OWN_LOOP,
    ),
    **each("use-session-server miles-router-middleware-paths", Lacking("use --agent")),
    # Evaluation
    "eval-interval": Renamed("eval_every"),
    "n-samples-per-eval-prompt": Renamed("eval_samples"),
    "eval-prompt-data": Combined(None),
    **each("eval-config eval-max-response-len eval-top-p eval-top-k", Combined()),
    **each("eval-input-key eval-label-key eval-reward-key eval-tool-key", Combined()),
    **each("eval-max-prompt-len eval-max-context-len eval-function-path", Combined()),
    "eval-min-new-tokens": Lacking("a reply may end at any token", ("0",)),
    # Algorithms
    "advantage-estimator": Renamed("algorithm"),
    "use-score-centering": Sets("score_centering"),
    "lambd": Renamed("gae_lambda"),
    "num-critic-only-steps": Renamed("critic_warmup_steps"),
    "critic-load": Combined(),
    "critic-lr-warmup-iters": Lacking("the critic follows the policy's schedule", ("0",)),
    "megatron-config-path": Lacking("give its settings as flags, and the critic's --critic-lr"),
    "normalize-advantages": Sets("whiten_advantages"),
    "disable-grpo-std-normalization": Sets("std_normalization", False),
    "disable-rewards-normalization": Sets("reward_normalization", False),
    "calculate-per-token-loss": Sets("loss_mean", "token"),
    "use-unbiased-kl": Sets("unbiased_kl"),
    "ref-update-interval": Renamed("ref_update_every"),
    **each("use-kl-loss use-opsm enable-mtp-training use-routing-replay", Combined(0)),
    "use-rollout-routing-replay": Sets("routing_replay"),
    "freeze-indexer": Sets("indexer_loss_coef", 0),
    **each("only-train-params-name-list freeze-params-name-list", Combined(None)),
    **each("reset-optimizer-states use-stateless-adam", Lacking("AdamW keeps its moments")),
    # Corrections
    **each("use-tis use-rs tis-batch-normalize", Combined(0)),
    **each(
        """tis-clip tis-clip-low custom-tis-function-path tis-mode tis-level tis-lower-bound
        tis-upper-bound rs-level rs-lower-bound rs-upper-bound rs-veto-threshold""",
        Combined(),
    ),
    # Distillation
    "use-opd": Combined(0),
    **each("opd-type opd-teacher-load opd-top-k-strategy opd-reward-weight-mode", Combined()),
    "opd-kl-coef": Renamed("distill_coef"),
    "opd-log-prob-top-k": Renamed("distill_top_k"),
    "opd-teacher-urls": Combined(None),
    "opd-teacher-key": Renamed("teacher_key"),
    # LoRA
    **each("target-modules exclude-modules", Combined()),
    "lora-adapter-path": Renamed("adapter"),
    "experts-shared-outer-loras": Lacking("each expert has both factors to itself"),
    "lora-dropout": Lacking("there is no dropout", ("0",)),
    "lora-type": Lacking("each projection has an adapter of its own", ("canonical_lora",)),
    # GPUs and precision
    **each("actor-num-nodes actor-num-gpus-per-node train-backend train-env-vars", Combined()),
    **each(
        """megatron-deepgemm-forward-layers megatron-deepgemm-forward-modules
        megatron-deepgemm-moe-forward-layers megatron-deepgemm-moe-forward-modules""",
        Lacking("use --fp8-format e4m3 --fp8-recipe blockwise"),
    ),
    **each("post-self-attn-layernorm post-mlp-layernorm", Lacking("no family has those norms")),
    # Debugging
    **each(
        """debug-rollout-only load-debug-rollout-data load-debug-rollout-data-subsample
        load-forge-rollout-data debug-skip-weight-update debug-disable-optimizer""",
        Lacking("every step samples and trains; see `inphase eval` and `inphase bench`"),
    ),
    # Tracking
    "use-wandb": Combined(0),
    "wandb-key": Variable("WANDB_API_KEY"),
    "wandb-team": Variable("WANDB_ENTITY"),
    "wandb-group": Variable("WANDB_RUN_GROUP"),
    "wandb-run-name": Variable("WANDB_NAME"),
    "wandb-mode": Variable("WANDB_MODE"),
    "wandb-host": Variable("WANDB_BASE_URL"),
    "use-tensorboard": Sets("tensorboard"),
    **each(
        """save-debug-rollout-data save-debug-train-data dump-details memory-recorder
        memory-snapshot-dir memory-snapshot-num-steps profile-target env-report log-multi-turn
        log-reward-category log-correct-samples custom-rollout-log-function-path
        custom-eval-rollout-log-function-path use-mlflow use-prometheus wandb-dir wandb-run-id
        wandb-always-use-train-step""",
        Unrecorded(),
    ),
    # Always logged, or of no concern to a run that names itself
    **each(
        "log-passrate log-sft-entropy get-mismatch-metrics disable-wandb-random-suffix", Unneeded()
    ),
    # Ray, the engines and their memory
    **each(
        """critic-num-nodes critic-num-gpus-per-node num-gpus-per-node colocate rollout-num-gpus
        rollout-num-gpus-per-engine offload offload-train no-offload-train offload-rollout
        no-offload-rollout offload-rollout-level release-train train-memory-margin-bytes
        low-memory-resume disable-weights-backuper use-slime-router use-miles-router
        use-fault-tolerance rollout-external prefill-num-servers pin-rollout-manager-to-head
        pause-generation-mode recompute-logprobs-via-prefill http-proxy use-distributed-post
        rollout-session-id rollout-cleanup-timeout rollout-data-transport rollout-data-dir
        rollout-io-concurrency routing-replay-prefetch-microbatches rollout-num-gpus-per-node""",
        Unneeded(),
    ),
    # How weights reach the engines
    **each(
        """megatron-to-hf-mode model-name check-weight-update-equal lora-sync-from-tensor
        custom-update-weight-post-write-path force-fp8-ue8m0-scale extra-high-precision-layers-hf
        extra-high-precision-layers-megatron""",
        Unneeded(),
    ),
    # How a batch is packed and computed
    **each(
        """use-dynamic-batch-size log-probs-max-tokens-per-gpu log-probs-chunk-size balance-data
        balance-by-flops data-pad-size-multiplier qkv-format allgather-cp qwen-gdn-backend
        recompute-loss-function disable-rollout-trim-samples loss-mask-type critic-save
        disable-compute-advantages-and-returns debug-train-only skip-eval-before-train""",
        Unneeded(),
    ),
    # Settings of what is refused above, which do nothing by themselves
    **each(
        """session-server-ip session-server-port tito-model
        tito-allowed-append-roles fetch-trajectory-retry-times min-batch-collection-ratio
        rollout-task-type lr-wsd-decay-iters lr-wsd-decay-style""",
        Unneeded(),
    ),
    **MEGATRON_FLAGS,
}

_BY_PREFIX = {
    **each(
        """sglang- router- miles-router- rollout-health-check- rollout-queue- rollout-storage-
        update-weight- p2p-transfer- ci- tb-""",
        Unneeded(),
    ),
    **each("mlflow- prometheus- dumper-", Unrecorded()),
}


def rule_of(name: str) -> Rule | None:
    by_prefix = (rule for prefix, rule in _BY_PREFIX.items() if name.startswith(prefix))
    return FLAGS.get(name) or next(by_prefix, None)
