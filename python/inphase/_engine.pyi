"""The C++ engine as Python sees it. It works in token ids, and long calls release the GIL."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

class InputError(ValueError):
    """A file, row or option is unusable. The message names the cause and is fit to show as is."""

class OutOfMemory(RuntimeError):
    """The device ran out of memory. The message names the options that use less."""

class RanksLost(RuntimeError):
    """Another rank has died or stalled. The message names the collective."""

class Interrupted(Exception):
    """A `should_stop` callback ended a call before it had a result."""

def check_device(device: str) -> None:
    """Raise InputError unless this build and machine can use `device` ("cpu" or "cuda")."""

class Layout:
    def __init__(
        self,
        *,
        dp: int = 1,
        tp: int = 1,
        cp: int = 1,
        pp: int = 1,
        sp: bool = False,
        fsdp: bool = False,
        overlap_grad_reduce: bool = False,
        ep: int = 1,
    ) -> None: ...
    def groups_of(self, rank: int) -> dict[str, list[int]]:
        """By name, the members of each group of several ranks that `rank` is in."""

class Mesh:
    """One rank's place in a layout. Without arguments, a single device."""

    def __init__(
        self,
        layout: Layout = ...,
        rank: int = ...,
        process_groups: dict[str, str] = ...,  # c10d's name for each of `layout.groups_of(rank)`
    ) -> None: ...
    def together(self, task: Callable[[], object]) -> None:
        """If any rank's task raises, all ranks raise InputError or Interrupted."""

def check_layout(folder: str, layout: Layout, exact: bool) -> None:
    """Raise InputError unless the layout fits the model's config."""

class LayoutPlan:
    """For the rank where each is greatest."""

    state_bytes: int  # weights, masters, gradients and moments
    peak_bytes: int  # with all activations kept
    least_peak_bytes: int  # with every block recomputed
    sent_bytes: dict[str, int]  # in one step, by purpose

def plan_layout(
    folder: str,
    layout: Layout,
    dtype: str,
    moment_dtype: str,
    lora_rank: int,
    reference: bool,
    microbatch_rows: int,  # on each rank of CP
    microbatches: int,  # on each rank of DP
) -> LayoutPlan: ...

class ModelInfo:
    model_type: str
    vocab_size: int
    max_positions: int
    eos_ids: list[int]  # from config.json and generation_config.json
    parameter_count: int
    experts: int  # routed ones in a layer; 0 in a dense model
    has_indexers: bool

def inspect_model(folder: str, random_weights: bool = False) -> ModelInfo:
    """Check config.json against the tensor headers, without reading any weight."""

class Row:
    """One example: a whole conversation for SFT, or a prompt for RL and generation."""

    tokens: list[int]
    loss_mask: list[int]  # SFT: whether each token is a target; empty means all but the first
    max_new_tokens: int  # a prompt's own limit; 0 leaves it to the options
    def __init__(
        self, tokens: Sequence[int], loss_mask: Sequence[int] = (), max_new_tokens: int = 0
    ) -> None: ...

class Reply:
    tokens: list[int]  # the stop token, if any, is the last
    logprobs: list[float]  # under the distribution that was sampled
    truncated: bool  # it ran into its length limit
    routes: list[int]  # if kept: [tokens but the last, layers, experts per token], flat

class SamplingOptions:
    def __init__(
        self,
        *,
        max_new_tokens: int = 64,
        group_size: int = 1,
        temperature: float = 1.0,  # 0 is greedy
        top_p: float = 1.0,
        top_k: int = 0,  # 0 is off
        stop_tokens: Sequence[int] = (),
        seed: int = 0,
        max_sequences: int = 256,  # decoded at once
        prefill_tokens: int = 8192,  # a prefill batch's size
        cache_bytes: int = 0,  # 0 takes what is needed, up to most of the free memory
        graphs: bool = True,
        keep_routes: bool = False,
    ) -> None: ...

class Tuning:
    def __init__(
        self,
        *,
        quantization: str = "none",
        int4_group_size: int = 128,
        balance_loss_coef: float = 0.0,
        indexer_loss_coef: float = 0.0,
    ) -> None: ...

class Model:
    def __init__(
        self,
        folder: str,
        device: str,
        dtype: str,
        random_seed: int | None = None,
        exact: bool = False,
        adapter: str = "",
        tuning: Tuning = ...,
    ) -> None:
        """Load a Hugging Face folder. With `random_seed`, only its config.json is needed."""
    def logprobs(
        self,
        sequences: Sequence[Sequence[int]],
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        microbatch_tokens: int = 8192,
    ) -> list[list[float]]: ...
    def loss(self, rows: Sequence[Row], microbatch_tokens: int = 8192) -> float:
        """The mean negative log-probability of the rows' targets."""
    def generate(
        self,
        prompts: Sequence[Row],
        options: SamplingOptions,
        should_stop: Callable[[], bool] | None = None,
    ) -> list[Reply]:
        """`group_size` replies for each prompt, prompt by prompt. Ctrl-C interrupts it."""
    def sampler_stats(self) -> dict[str, float]:
        """Of the latest `generate`: prefill_tokens, decode_steps, preemptions, cache_bytes."""
    def gradients(
        self,
        rows: Sequence[Row],
        microbatch_tokens: int = 8192,
        recompute: str = "auto",
        shared_tokens: int = 0,  # rows that start with the same this many tokens share them
    ) -> dict[str, torch.Tensor]:
        """The gradient of `loss(rows)`, under the checkpoint's tensor names and shapes."""
    def export(self, folder: str, dtype: str = "") -> None:
        """Write a new Hugging Face folder, atomically. No dtype: each tensor's published one."""

class TrainOptions(Protocol):
    """What the engine reads from the options object."""

    algorithm: str  # "grpo" or "sft"
    device: str
    dtype: str
    exact: bool
    adapter: str | None
    lora_rank: int  # 0 is off
    lora_alpha: float | None
    lora_targets: Sequence[str]  # empty means all
    random_weights: bool
    seed: int
    shuffle: bool
    batch_size: int
    microbatch_tokens: int
    recompute: str  # "auto", "all" or "none"
    loss_mean: str  # "token" or "sequence"
    optimizer: str  # "adamw" or "sgd"
    moment_dtype: str  # "float32" or "bfloat16"
    lr: float
    min_lr: float
    lr_schedule: str  # "constant", "linear" or "cosine"
    warmup_steps: int
    adam_beta1: float
    adam_beta2: float
    adam_eps: float
    weight_decay: float
    clip_grad: float
    save_every: int  # 0: only at the end and on a stop
    keep_checkpoints: int  # 0: all
    updates_per_step: int  # GRPO: optimizer updates that one rollout is split into
    eps_clip: float
    eps_clip_high: float
    kl_loss_coef: float  # above 0, a frozen copy of the starting model is kept
    kl_loss_type: str  # "k1", "k2", "k3" or "low_var_kl"
    entropy_coef: float
    std_normalization: bool
    share_prompts: bool
    optimizer_on_host: bool
    routing_replay: bool
    balance_loss_coef: float
    selection_bias_rate: float
    indexer_loss_coef: float
    quantization: str  # "none", "fp8", "mxfp8", "int4" or "int4-experts"
    int4_group_size: int

class Hooks(Protocol):
    """What the loop asks of the edge. An exception ends the run after saving its last step."""

    def rows(self, indices: list[int]) -> list[Row]: ...
    def rewards(self, indices: list[int], replies: list[Reply]) -> list[float]:
        """One finite reward a reply; `indices[i]` is the row that `replies[i]` answers.

        A call gets whole groups. On a GPU it comes while other replies are still being sampled.
        """
    def after_step(self, step: int, metrics: dict[str, float]) -> None:
        """Called before the step's checkpoint. `train/skipped` is 1 for a non-finite step."""
    def should_stop(self) -> bool: ...

class Run:
    """A training run. It resumes from the latest checkpoint under `out`, if there is one."""

    step: int  # steps done
    model: Model  # the live weights
    def __init__(
        self,
        model_folder: str,
        out: str,  # receives checkpoints/ and model/; "" saves nothing
        options: Any,  # has the attributes of TrainOptions
        sampling: SamplingOptions,
        steps: int,
        row_count: int,  # an epoch is ceil(row_count / batch_size) steps; its last may be short
        notes: str,  # JSON that every checkpoint carries for the edge
        model_name: str = "",  # by which an exported adapter names its base
        mesh: Mesh = ...,
    ) -> None: ...
    def run(self, hooks: Hooks) -> bool:
        """Train to the last step, save and export: True. Or save on a stop request: False."""

class StoredTensors:
    """Whole tensors, however many ranks wrote their pieces."""

    def names(self) -> list[str]: ...
    def read(self, name: str) -> torch.Tensor: ...

class CheckpointInfo:
    folder: str
    step: int
    notes: str
    def masters(self) -> StoredTensors: ...
    def moments(self) -> StoredTensors: ...

def read_checkpoint(folder: str) -> CheckpointInfo: ...
def latest_checkpoint(out: str) -> CheckpointInfo | None: ...
def export_checkpoint(checkpoint: str, model_folder: str, folder: str, dtype: str = "") -> None:
    """Write a checkpoint's weights as a new Hugging Face folder, laid out like `model_folder`."""

def export_adapter(checkpoint: str, model_folder: str, folder: str, model_name: str) -> None:
    """Write a checkpoint's adapter as a new folder that peft loads."""

def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None,
    initial_state: torch.Tensor | None,
    output_final_state: bool,
    normalize: bool,
    boundaries: Sequence[int] | None,
) -> tuple[torch.Tensor, torch.Tensor | None]: ...
