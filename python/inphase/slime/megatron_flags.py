"""The flags that slime and Miles pass on to Megatron, or to their FSDP backend."""

from inphase.slime.rules import (
    Combined,
    Describes,
    Lacking,
    Renamed,
    Rule,
    Sets,
    Unneeded,
    Unrecorded,
    each,
)

_FLOAT32_SUMS = Lacking("gradients and master weights are float32", ("fp32",))

MEGATRON_FLAGS: dict[str, Rule] = {
    # Optimizer
    "lr-decay-style": Renamed("lr_schedule"),
    "lr-warmup-fraction": Renamed("warmup_fraction"),
    **each("lr-warmup-iters lr-decay-iters", Combined()),
    "lr-warmup-init": Lacking("the warm-up rises from 0", ("0",)),
    **each("start-weight-decay end-weight-decay", Lacking("use --weight-decay")),
    "weight-decay-incr-style": Lacking("the weight decay is constant", ("constant",)),
    "use-checkpoint-lr-scheduler": Lacking("a resumed run follows the flags' schedule"),
    **each("override-lr-scheduler override-opt-param-scheduler", Unneeded()),
    "sgd-momentum": Combined(),
    **each("optimizer-cpu-offload fsdp-cpu-offload", Sets("optimizer_on_host")),
    # Losses
    "moe-aux-loss-coeff": Renamed("balance_loss_coef"),
    "moe-router-load-balancing-type": Combined(),
    "moe-router-bias-update-rate": Renamed("selection_bias_rate"),
    "moe-z-loss-coeff": Lacking("there is no z-loss", ("0",)),
    "moe-expert-capacity-factor": Lacking("experts drop no token"),
    "mtp-loss-scaling-factor": Renamed("mtp_loss_coef"),
    **each("attention-dropout hidden-dropout", Lacking("there is no dropout", ("0",))),
    # Precision
    "bf16": Sets("dtype", "bfloat16"),
    "fp16": Lacking("use --bf16"),
    **each("fp8-format fp8-recipe", Combined()),
    **each("exp-avg-dtype exp-avg-sq-dtype", Renamed("moment_dtype")),
    **each("main-grads-dtype main-params-dtype", _FLOAT32_SUMS),
    "deterministic-mode": Sets("exact"),
    # Layout
    "tensor-model-parallel-size": Renamed("tp"),
    "pipeline-model-parallel-size": Renamed("pp"),
    "context-parallel-size": Renamed("cp"),
    **each("expert-model-parallel-size expert-tensor-parallel-size", Combined()),
    "sequence-parallel": Combined(0),
    # The model
    "num-layers": Describes(("num_hidden_layers",)),
    "hidden-size": Describes(("hidden_size",)),
    "ffn-hidden-size": Describes(("intermediate_size",)),
    "num-attention-heads": Describes(("num_attention_heads",)),
    "num-query-groups": Describes(("num_key_value_heads",)),
    "kv-channels": Describes(("head_dim",)),
    "vocab-size": Describes(("vocab_size",)),
    "norm-epsilon": Describes(("rms_norm_eps",)),
    "rotary-base": Describes(("rope_theta",)),
    "rotary-percent": Describes(("partial_rotary_factor",)),
    **each("rotary-scaling-factor rope-scaling-factor", Describes(("factor",))),
    "use-rope-scaling": Describes(("scaled_rope",)),
    "rope-type": Describes(("rope_type",)),
    "original-max-position-embeddings": Describes(("original_max_position_embeddings",)),
    "beta-fast": Describes(("beta_fast",)),
    "beta-slow": Describes(("beta_slow",)),
    "mscale": Describes(("mscale",)),
    "mscale-all-dim": Describes(("mscale_all_dim",)),
    "untie-embeddings-and-output-weights": Describes(("untied",)),
    "normalization": Describes(("normalization",)),
    "position-embedding-type": Describes(("position_embedding_type",)),
    "add-qkv-bias": Describes(("qkv_bias",)),
    "qk-layernorm": Describes(("qk_norm",)),
    "softmax-type": Describes(("softmax_type",)),
    "multi-latent-attention": Describes(("latent_attention",)),
    **each(
        "use-gated-attention attention-output-gate apply-layernorm-1p", Describes(("gated_delta",))
    ),
    **each("window-size window-attn-skip-freq", Describes()),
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
    **each(
        """spec swiglu group-query-attention use-rotary-position-embeddings disable-bias-linear
        max-position-embeddings moe-layer-freq moe-shared-expert-gate moe-router-pre-softmax
        moe-router-enable-expert-bias mtp-num-layers padded-vocab-size
        make-vocab-size-divisible-by no-position-embedding""",
        Unneeded(),
    ),
    # An update that is not finite is always skipped, as this flag asks.
    "no-check-for-nan-in-loss-and-grad": Unneeded(),
    # Memory
    **each(
        """recompute-granularity recompute-method recompute-num-layers recompute-modules
        recompute-activations gradient-checkpointing micro-batch-size seq-length
        overlap-cpu-optimizer-d2h-h2d optimizer-offload-fraction use-precision-aware-optimizer
        use-distributed-optimizer empty-unused-memory-level manual-gc manual-gc-interval
        fsdp-state-dict-cpu-offload fsdp-cpu-backend""",
        Unneeded(),
    ),
    # Kernels
    **each(
        """accumulate-allreduce-grads-in-fp32 attention-softmax-in-fp32 attention-backend
        attn-implementation use-flash-attn transformer-impl no-rope-fusion no-masked-softmax-fusion
        no-gradient-accumulation-fusion no-bias-swiglu-fusion no-bias-dropout-fusion
        no-persist-layer-norm cross-entropy-loss-fusion cross-entropy-fusion-impl moe-grouped-gemm
        moe-router-dtype moe-router-fusion moe-permute-fusion moe-token-drop-policy
        enable-experimental""",
        Unneeded(),
    ),
    # Communication, and which rank holds what
    **each(
        """distributed-backend distributed-timeout-minutes overlap-param-gather tp-comm-overlap
        cp-comm-type fp8-param-gather decoder-first-pipeline-num-layers
        decoder-last-pipeline-num-layers pipeline-model-parallel-layout
        num-layers-per-virtual-pipeline-stage moe-token-dispatcher-type moe-enable-deepep
        moe-flex-dispatcher-backend moe-deepep-num-sms moe-shared-expert-overlap""",
        Unneeded(),
    ),
    # The form of checkpoints
    **each("async-save async-strategy no-save-optim no-save-rng ckpt-format", Unneeded()),
    **each("finetune no-load-optim no-load-rng", Combined(0)),
    "ckpt-step": Lacking("a run resumes from its last step; `inphase export` an earlier one"),
    **each(
        """record-memory-history memory-snapshot-path use-pytorch-profiler profile
        profile-step-start profile-step-end tensorboard-dir log-interval log-throughput""",
        Unrecorded(),
    ),
}
