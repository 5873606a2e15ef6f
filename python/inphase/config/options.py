"""Every option, declared once: its flag, recipe key, keyword, help and range come from here."""

# ruff: noqa: RUF009  (`option` makes a dataclass field, not a shared default)

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from inphase import _engine, libraries
from inphase._engine import DRAFT_TOKENS, MAX_SEQUENCES, MICROBATCH_TOKENS, InputError
from inphase.config.preference_options import PREFERENCE_METHODS, PreferenceOptions
from inphase.config.rl_options import (
    ALGORITHMS,
    AdvantageOptions,
    CorrectionOptions,
    EngineOptions,
    EpisodeOptions,
    Functions,
    HookOptions,
    PolicyOptions,
    RewardOptions,
    RolloutOptions,
    TrackingOptions,
)
from inphase.config.rl_rules import check_combinations
from inphase.config.schema import Derived, option, option_of
from inphase.config.text_options import TextOptions
from inphase.config.tuning_options import QuantizationOptions, SparsityOptions
from inphase.runtime.messages import brief

HOST_PARTS = "reference", "optimizer", "gradients"
DTYPES = ("float32", "bfloat16")
_REWARD_HELP = (
    "A grader such as `math`, a Python function, a reward model, or a URL. Or several by name, "
    'such as `{"right": "math", "short": {"reward": "grade.py:short", "weight": 0.1}}`.'
)
_REWARD: dict[str, Any] = {"kind": "functions", "metavar": "NAME|FILE.py:FUNCTION|DIR|URL|JSON"}
_USUAL_REWARD = Derived("that of a library's task", lambda o: libraries.reward_of(o["data"]))
_FILE: dict[str, Any] = {"kind": "path", "metavar": "FILE"}
_DIR: dict[str, Any] = {"kind": "path", "metavar": "DIR"}


def _best_device() -> str:
    try:
        _engine.check_device("cuda")
    except InputError:
        return "cpu"
    return "cuda"


def _needs_replicas(layout: Mapping[str, Any]) -> bool:
    is_for_replicas = layout["fsdp"] or layout["overlap_grad_reduce"]
    return bool(layout["cp"] == 1 and (is_for_replicas or layout["tp"] * layout["pp"] == 1))


def _is_sft(options: Mapping[str, Any]) -> bool:
    """A Trainer has no algorithm, and takes SFT's defaults."""
    return bool(options.get("algorithm", "sft") == "sft")


def _by_algorithm(others: object, sft: object) -> Derived:
    return Derived(f"{sft} for sft, else {others}", lambda o: sft if _is_sft(o) else others)


@dataclass(frozen=True)
class ModelOptions:
    """Model."""

    model: str = option("A Hugging Face folder or hub id.", kind="path", metavar="DIR|HUB_ID")
    adapter: str | None = option(
        "A LoRA adapter's folder, as peft saves it, to apply or to train on.", None, **_DIR
    )
    device: str = option(
        "Where to compute.",
        Derived("cuda if usable, else cpu", lambda _: _best_device()),
        choices=("cpu", "cuda"),
    )
    dtype: str = option(
        "Precision of weights and activations. Master weights and gradients keep float32's.",
        Derived(
            "bfloat16 on cuda, float32 on cpu",
            lambda o: "bfloat16" if o["device"] == "cuda" else "float32",
        ),
        choices=DTYPES,
    )
    widen_weights: bool = option(
        "Hold frozen weights in `--dtype`, even if they are quantised. The values are the same.",
        False,
    )
    exact: bool = option(
        "Make the sampler's and the trainer's log-probabilities agree bit for bit.", False
    )
    random_weights: bool = option(
        "Draw the weights from the seed, so that the folder needs only `config.json`.", False
    )
    seed: int = option(
        "Seeds data order, sampling and random weights.", 0, at_least=0, at_most=2**53 - 1
    )
    microbatch_tokens: int | None = option(
        "Tokens packed into one forward pass. Lower it to use less memory.",
        None,
        shown_default=f"{MICROBATCH_TOKENS}, or for training on a GPU the fastest that fits",
        at_least=1,
    )

    @property
    def pass_tokens(self) -> int:
        return self.microbatch_tokens or MICROBATCH_TOKENS


@dataclass(frozen=True)
class DecodingOptions:
    """Decoding."""

    max_sequences: int = option("Most replies decoded at once.", MAX_SEQUENCES, at_least=1)
    cache_gib: float = option(
        "Memory for the sampler's caches; 0 takes what is needed, up to most of what is free.",
        0.0,
        at_least=0,
        at_most=2**20,
    )
    cuda_graphs: bool = option("Decode under CUDA graphs on a GPU.", True)
    speculate: str = option(
        "Guess tokens ahead, from the prompt and its replies or with the model's MTP head. "
        "The replies stay the same. auto is ngram on a GPU, where nothing excludes it.",
        "auto",
        choices=("auto", "none", "ngram", "mtp"),
    )
    draft_tokens: int = option("How many to guess at once.", DRAFT_TOKENS, at_least=1, at_most=16)
    draft_batch: int = option(
        "Guess in batches of up to N sequences; 0 times both ways, and takes the faster.",
        0,
        at_least=0,
    )


@dataclass(frozen=True)
class SamplingOptions(DecodingOptions):
    """Sampling."""

    max_new_tokens: int = option("Most tokens in a reply.", 1024, at_least=1)
    temperature: float = option("Divides the logits; 0 is greedy.", 1.0, at_least=0)
    top_p: float = option(
        "Sample from the likeliest tokens that hold this much probability.", 1.0, above=0, at_most=1
    )
    top_k: int = option("Sample from this many of the likeliest tokens; 0 is off.", 0, at_least=0)
    stop_token_ids: tuple[int, ...] = option(
        "Tokens that end a reply, besides the model's end-of-sequence tokens.", (), at_least=0
    )
    stop: tuple[str, ...] = option(
        'Text that ends a reply and stays in it, or a list such as `["</a>", "\\n\\n"]`.',
        (),
        kind="texts",
    )
    response_format: dict[str, Any] | None = option(
        'Allow only replies of JSON, as OpenAI\'s field does: `{"type": "json_object"}`, or '
        '`{"type": "json_schema", "json_schema": {"schema": ...}}`.',
        None,
    )
    regex: str | None = option("Allow only replies that match this regular expression.", None)


@dataclass(frozen=True)
class LoraOptions:
    """LoRA."""

    lora_rank: int = option(
        "Train a new adapter of this rank, and freeze the model; 0 is off.",
        0,
        at_least=0,
        at_most=4096,
    )
    lora_alpha: float | None = option(
        "The adapter is scaled by this over the rank.",
        Derived("as --lora-rank", lambda o: float(o["lora_rank"]) or None),
        above=0,
    )
    lora_targets: tuple[str, ...] = option(
        "The layers to adapt, such as `q_proj,experts`, `layers.3.mlp.up_proj` or "
        "`all-linear,lm_head`.",
        Derived("all-linear: all but the head and routers", lambda _: ()),
        metavar="NAME,NAME",
    )
    lora_experts: bool = option("Let those targets reach routed experts.", True)


@dataclass(frozen=True)
class OptimizerOptions:
    """Optimizer."""

    optimizer: str = option(
        "`muon` updates the hidden matrices, and leaves the rest to AdamW. `sgd` has no momentum.",
        "adamw",
        choices=("adamw", "muon", "sgd"),
    )
    lr: float = option(
        "The peak learning rate.",
        Derived(
            "1e-05 for sft and reward-model, else 1e-06",
            lambda o: 1e-5 if _is_sft(o) or o["algorithm"] == "reward-model" else 1e-6,
        ),
        at_least=0,
    )
    lr_schedule: str = option(
        "How the rate falls after the warm-up.",
        "constant",
        choices=("constant", "linear", "cosine"),
    )
    min_lr: float = option("Where a falling schedule ends.", 0.0, at_least=0)
    warmup_steps: int = option("Steps over which the rate rises to its peak.", 0, at_least=0)
    warmup_fraction: float = option(
        "The same, as a share of `--decay-steps`.", 0.0, at_least=0, at_most=1
    )
    decay_steps: int | None = option(
        "The step at which a falling schedule reaches `--min-lr`.",
        None,
        at_least=1,
        shown_default="the last",
    )
    weight_decay: float = option("Decoupled weight decay.", 0.01, at_least=0)
    clip_grad: float = option("Clip the gradient to this norm; 0 is off.", 1.0, at_least=0)
    adam_beta1: float = option("Decay of AdamW's first moment.", 0.9, at_least=0, below=1)
    adam_beta2: float = option("Decay of AdamW's second moment.", 0.999, at_least=0, below=1)
    adam_eps: float = option("Added to AdamW's denominator.", 1e-8, above=0)
    muon_momentum: float = option("Decay of Muon's momentum.", 0.95, at_least=0, below=1)
    muon_scale: str = option(
        "How Muon sizes a matrix's update, as `adjust_lr_fn` of `torch.optim.Muon`. "
        "The default lets it share AdamW's learning rate.",
        "match_rms_adamw",
        choices=("match_rms_adamw", "original"),
    )
    moment_dtype: str = option(
        "Precision of the optimizer's moments.",
        Derived("as --dtype", lambda o: o["dtype"]),
        choices=DTYPES,
    )
    optimizer_on_host: bool = option(
        "Keep all of the optimizer's state in the host's memory, even if the GPU has room.", False
    )
    host_shares: dict[str, Any] | None = option(
        'How much the host keeps of the "optimizer", the "gradients" and the "reference", each '
        "from 0 to 1; `{}` offloads nothing.",
        None,
        shown_default="the fastest that fits",
    )
    loss_mean: str = option(
        "Give every token of a step the same weight, or every sequence.",
        _by_algorithm("sequence", "token"),
        choices=("token", "sequence"),
    )
    recompute: str = option(
        "Compute activations again in the backward pass to save memory.",
        "auto",
        choices=("auto", "all", "none"),
    )


@dataclass(frozen=True)
class LayoutOptions:
    """Parallel layout."""

    tp: int = option("Split each layer's heads and columns over N ranks.", 1, at_least=1)
    sp: bool = option("With `--tp`, split the residual stream's rows between layers too.", False)
    cp: int = option("Split each microbatch's tokens over N ranks.", 1, at_least=1)
    pp: int = option("Split the layers into N pipeline stages.", 1, at_least=1)
    ep: int = option("Share out the experts over N ranks, those of `--tp` included.", 1, at_least=1)
    fsdp: bool = option(
        "Share out weights and gradients among replicas, as the optimizer's state always is.", False
    )
    sampler_tp: int | None = option(
        "With `--fsdp`, sample from a copy of the weights that is split over N ranks, a multiple "
        "of `--tp`.",
        None,
        shown_default="the least at which that takes at most half of the free memory",
        at_least=1,
    )
    overlap_grad_reduce: bool = option(
        "Sum the replicas' gradients during the last microbatch's backward pass.", False
    )
    collective_timeout: float = option(
        "Seconds that a rank waits for the others before it gives up.",
        1800.0,
        at_least=1,
        at_most=10**6,
    )


@dataclass(frozen=True)
class TrainerOptions(
    LayoutOptions,
    QuantizationOptions,
    SparsityOptions,
    OptimizerOptions,
    LoraOptions,
    DecodingOptions,
    TextOptions,
    ModelOptions,
):
    """Training passes."""

    share_prompts: bool = option(
        "Train a group's prompt once, not once for each reply. Only rounding differs.", True
    )
    freeze: tuple[str, ...] = option(
        "Tensors to leave alone, by parts of their names, such as `embed_tokens,layers.[0-3]`.",
        (),
        metavar="NAME,NAME",
    )
    train_only: tuple[str, ...] = option(
        "Freeze all tensors but these, such as `experts`.", (), metavar="NAME,NAME"
    )
    mtp_loss_coef: float = option(
        "Weight of the loss that trains the model's MTP head; with 0 it stays as it is.",
        0.0,
        at_least=0,
    )
    disable_dropout: bool = option(
        "Train without the dropout that a config or an adapter asks for, as inphase has none.",
        Derived("off for sft, else on", lambda o: not _is_sft(o)),
    )

    @property
    def has_adapter(self) -> bool:
        return bool(self.lora_rank or self.adapter)

    def __post_init__(self) -> None:
        if self.optimizer_on_host and (self.host_shares or {}).get("optimizer", 1) != 1:
            raise InputError(
                "--optimizer-on-host contradicts the optimizer's share in --host-shares"
            )
        for part, share in (self.host_shares or {}).items():
            is_share = type(share) in (int, float) and 0 <= share <= 1
            if part not in HOST_PARTS or not is_share:
                raise InputError(
                    f"--host-shares takes numbers from 0 to 1 for {', '.join(HOST_PARTS)}, "
                    f"got {brief({part: share})}"
                )
        if self.adapter and (self.lora_rank or self.lora_alpha or self.lora_targets):
            raise InputError("--adapter brings its own rank, alpha and targets; drop --lora-*")
        if not self.lora_rank and not self.lora_experts:
            raise InputError("--no-lora-experts needs --lora-rank")
        if not self.lora_rank and (self.lora_alpha or self.lora_targets):
            raise InputError("--lora-alpha and --lora-targets need --lora-rank")
        if (self.freeze or self.train_only) and self.has_adapter:
            raise InputError("LoRA freezes the whole model; drop --freeze and --train-only")


@dataclass(frozen=True)
class TrainOptions(
    TrackingOptions,
    HookOptions,
    EngineOptions,
    EpisodeOptions,
    RewardOptions,
    RolloutOptions,
    PreferenceOptions,
    CorrectionOptions,
    AdvantageOptions,
    PolicyOptions,
    SamplingOptions,
    TrainerOptions,
):
    """The run."""

    data: str = option(
        "Training rows: a file, glob, folder, hub id, or a task such as `reasoning-gym:gcd`.",
        **_FILE,
    )
    data_sets: dict[str, Any] | None = option(
        "In place of `--data`, sets to mix, such as "
        '`{"sums": {"data": "sums.jsonl", "weight": 3, "reward": "math"}, "code": ...}`.',
        None,
    )
    out: str = option("The run's folder: new, empty, or a run to resume.", **_DIR)
    algorithm: str = option(
        "How to train.", "grpo", choices=(*ALGORITHMS, "sft", *PREFERENCE_METHODS)
    )
    reward: Functions = option(_REWARD_HELP, _USUAL_REWARD, **_REWARD)
    steps: int | None = option("Steps to train for, instead of `--epochs`.", None, at_least=1)
    epochs: int | None = option(
        "Passes over the data.",
        Derived("1 without --steps", lambda o: None if o["steps"] else 1),
        at_least=1,
    )
    batch_size: int = option("Prompts or rows in a step.", 32, at_least=1)
    shuffle: bool = option("Take the rows in a new order each epoch.", True)
    eval_data: str | None = option("Held-out rows, scored before and after.", None, **_FILE)
    eval_sets: dict[str, Any] | None = option(
        'More held-out sets by name, such as `{"aime": {"data": "aime.jsonl", "samples": 16}}`.',
        None,
    )
    eval_samples: int = option("Replies to each held-out row.", 1, at_least=1)
    eval_every: int = option("Also score them every N steps; 0 is off.", 0, at_least=0)
    eval_temperature: float = option("Temperature for held-out rows.", 0.0, at_least=0)
    save_every: int = option("Save every N steps; 0 is off.", 50, at_least=0)
    save_minutes: float = option(
        "Also save before so much training would go unsaved; 0 is off.", 15.0, at_least=0
    )
    keep_checkpoints: int = option(
        "How many of the latest to keep, beside one saved by time; 0 is all.", 2, at_least=0
    )
    keep_best: str | None = option(
        "Keep the checkpoint with the best held-out score in `best/`: a set's name, or a metric "
        "such as `aime-pass@4`. Higher is better, except for a loss.",
        None,
        metavar="SET|METRIC",
    )
    merge: bool = option(
        "Under LoRA, end by writing `model/`, with the adapter added in, beside `adapter/`.",
        True,
    )
    save_hf: str | None = option(
        "Also export the model here, with `--save-every` and at the end. "
        "`{rollout_id}` in it becomes the step, counted from 0.",
        None,
        **_DIR,
    )

    @property
    def is_offline(self) -> bool:
        """Whether it learns from the rows as they are, and samples nothing to train on."""
        return self.algorithm not in ALGORITHMS

    @property
    def has_reference(self) -> bool:
        if self.is_offline:
            return self.algorithm == "kto" or (self.algorithm == "dpo" and self.dpo_loss != "simpo")
        return bool(self.kl_loss_coef or self.kl_coef)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data and self.data_sets:
            raise InputError("give --data or --data-sets, not both")
        if not (self.merge or self.has_adapter):
            raise InputError("--no-merge needs --lora-rank or --adapter")
        if self.steps and self.epochs:
            raise InputError("give --steps or --epochs, not both")
        if self.eval_every and self.eval_data is None and not self.eval_sets:
            raise InputError("--eval-every needs --eval-data")
        if self.keep_best is not None and not self.eval_every:
            raise InputError("--keep-best needs --eval-every, to have steps to choose from")
        if self.warmup_steps and self.warmup_fraction:
            raise InputError("give --warmup-steps or --warmup-fraction, not both")
        if self.min_lr > self.lr:
            raise InputError(f"--min-lr {self.min_lr} is above --lr {self.lr}")
        check_combinations(self)


@dataclass(frozen=True)
class EvalOptions(
    LayoutOptions,
    QuantizationOptions,
    EpisodeOptions,
    RewardOptions,
    SamplingOptions,
    TextOptions,
    ModelOptions,
):
    """Evaluation."""

    data: str = option("Rows to score: a file, glob, folder, hub id or task.", **_FILE)
    reward: Functions = option(
        f"{_REWARD_HELP} Without one, the loss on the rows is reported.", _USUAL_REWARD, **_REWARD
    )
    temperature: float = option("Divides the logits; 0 is greedy.", 0.0, at_least=0)
    samples: int = option("Replies to each row. With several, pass@k is reported.", 1, at_least=1)
    metadata: dict[str, Any] | None = option("Entries to set in every row's `metadata`.", None)


@dataclass(frozen=True)
class _ResultOptions:
    """Results."""

    out: str | None = option(
        "A new folder for the scores and every reply, which `inphase report` shows.", None, **_DIR
    )


@dataclass(frozen=True)
class EvalCommandOptions(EvalOptions, _ResultOptions):
    """An evaluation's options, and those that only the command has."""


@dataclass(frozen=True)
class GenerateOptions(
    LayoutOptions, QuantizationOptions, SamplingOptions, TextOptions, ModelOptions
):
    """Generation."""

    prompt: str | None = option("One prompt, whose reply is printed as text.", None)
    data: str | None = option(
        "Rows of prompts, whose replies are printed as JSON Lines.", None, **_FILE
    )

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.data is None):
            raise InputError("give either --prompt or --data")


@dataclass(frozen=True)
class ExportOptions:
    """Export."""

    out: str = option("The Hugging Face folder to create.", **_DIR)
    dtype: str | None = option(
        "Precision of the saved weights.",
        Derived("the starting model's, unless rounding would undo training", lambda _: None),
        choices=DTYPES,
    )
    merge: bool = option("Add a run's adapter into the model. Off writes the adapter alone.", True)
    model: str | None = option(
        "The model that the run started from, if it has moved.",
        None,
        kind="path",
        metavar="DIR|HUB_ID",
    )


@dataclass(frozen=True)
class ReportOptions:
    """Report."""

    out: str = option("The page to write.", "report.html", kind="path", metavar="FILE")
    replies_mib: float = option(
        "Room in the page for replies. Beyond it, evenly spaced steps are shown.", 20.0, at_least=0
    )
    follow: bool = option(
        "Serve a page on this machine that follows the runs as they go, instead of writing one.",
        False,
    )
    port: int = option("Its port; 0 takes a free one.", 0, at_least=0, at_most=65535)

    def __post_init__(self) -> None:
        if self.port and not self.follow:
            raise InputError("--port is for --follow")


@dataclass(frozen=True)
class DemoOptions:
    """Demo."""

    out: str = option("The folder to write: new, empty, or an earlier demo's.", "runs/demo", **_DIR)
    device: str = option("Where to compute.", "cpu", choices=("cpu", "cuda"))
    seed: int = option_of(ModelOptions, "seed", "Seeds the rows, the weights and sampling.")


@dataclass(frozen=True)
class DoctorOptions:
    """It takes none."""


@dataclass(frozen=True)
class VerifyOptions(LayoutOptions):
    """Verification."""

    model: str = option("A Hugging Face folder or hub id.", kind="path", metavar="DIR|HUB_ID")
    dp: int = option(
        "Ranks that each take a share of the batch. Under torchrun, all that are left over do.",
        Derived(
            "as many as --ep needs, and 2 if there would otherwise be nothing to check",
            lambda o: max(
                o["ep"] // math.gcd(o["ep"], o["tp"] * o["cp"]), 2 if _needs_replicas(o) else 1
            ),
        ),
        at_least=1,
    )
    shrink: bool = option(
        "Keep the model's heads and kinds of layer, but make it small, with random weights.", True
    )
    lora_rank: int = option_of(LoraOptions, "lora_rank", "Train an adapter of this rank; 0 is off.")
    device: str = option("Where to compute.", "cpu", choices=("cpu", "cuda"))
    tolerance: float = option("The greatest relative error that passes in float32.", 1e-4, above=0)
    message_mib: float = option(
        "The size of the messages that each collective is checked with.",
        Derived("256 on cuda, 4 on cpu", lambda o: 256.0 if o["device"] == "cuda" else 4.0),
        above=0,
        at_most=2**14,
    )
    scratch: str | None = option(
        "Where the runs are kept meanwhile. All ranks must share it.",
        Derived("the temporary folder, or on several hosts the current one", lambda _: None),
        **_DIR,
    )
