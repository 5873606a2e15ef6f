"""The C++ engine as Python sees it. It works in token ids, and long calls release the GIL."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

class InputError(ValueError):
    """A file, row or option is unusable. The message names the cause and is fit to show as is."""

class DamagedCheckpoint(InputError):
    """A checkpoint's files are not what was written."""

class Diverged(RuntimeError):
    """Training has wrecked the weights, or cannot update them. Nothing of that was saved."""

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
    most_sent_bytes: dict[str, int]  # with every block recomputed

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
    balance_loss_coef: float  # of the loss that the config asks transformers to add
    has_dropout: bool

def inspect_model(folder: str, random_weights: bool = False) -> ModelInfo:
    """Check config.json against the tensor headers, without reading any weight."""

class Row:
    """One example: a whole conversation for SFT, or a prompt for RL and generation."""

    tokens: list[int]
    loss_mask: list[int]  # SFT: whether each token is a target; empty means all but the first
    max_new_tokens: int  # a prompt's own limit; 0 leaves it to the options
    weights: list[float]  # SFT: for each token, a factor of its loss; empty means 1
    def __init__(
        self,
        tokens: Sequence[int],
        loss_mask: Sequence[int] = (),
        max_new_tokens: int = 0,
        weights: Sequence[float] = (),
    ) -> None: ...

class Reply:
    tokens: list[int]  # the stop token, if any, is the last
    logprobs: list[float]  # under the distribution that was sampled
    truncated: bool  # it ran into its length limit
    routes: list[int]  # if kept: [tokens but the last, layers, experts per token], flat
    ended: bool  # else it was set aside, to be carried on
    drafted: int  # tokens that speculation guessed
    accepted: int  # those that were right
    def __init__(
        self,
        tokens: Sequence[int],
        logprobs: Sequence[float],
        truncated: bool,
        drafted: int = 0,
        accepted: int = 0,
    ) -> None: ...

class Grade:
    reward: float  # NaN leaves the sample out of its group
    removed: bool  # it has no targets, though its reward counts
    teacher_logprobs: list[float]
    notes: str  # kept for the caller
    def __init__(
        self,
        reward: float,
        removed: bool = False,
        teacher_logprobs: Sequence[float] = (),
        notes: str = "",
    ) -> None: ...

class Sample:
    """A whole episode, or one piece of it."""

    prompt: list[int]
    reply: Reply
    member: int  # the episode's place in its group
    versions: list[int]  # for each token of the reply, the steps that the weights had been through
    loss_mask: list[int]  # likewise; empty means that all are targets
    grade: Grade
    def __init__(
        self,
        prompt: Sequence[int],
        reply: Reply,
        member: int,
        loss_mask: Sequence[int],
        grade: Grade,
        versions: Sequence[int] = (),  # empty stands for the present one
    ) -> None: ...

class Group:
    id: int  # the row's place among all that the run takes
    row: int
    prompt: list[int]
    max_new_tokens: int
    samples: list[Sample]
    def __init__(
        self,
        id: int,
        row: int,
        prompt: Sequence[int],
        max_new_tokens: int,
        samples: Sequence[Sample] = (),
    ) -> None: ...

class Verdict:
    id: int
    grades: list[Grade]
    counts: dict[str, float]  # to be added to the step's metrics
    def __init__(
        self,
        id: int,
        grades: Sequence[Grade],
        drop_reason: str = "",  # empty keeps the group
        counts: Mapping[str, float] = ...,
    ) -> None: ...

class Review:
    """Each list is empty, or has a value for each of a step's samples."""

    def __init__(
        self, removed: Sequence[bool], rewards: Sequence[float], shaped_rewards: Sequence[float]
    ) -> None: ...

def pass_rates(groups: Sequence[Sequence[float]]) -> dict[str, float]:
    """pass@1, pass@2, pass@4 and so on, where a reward of 1 is a pass."""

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
        speculate: str = "none",
        draft_tokens: int = 3,
        draft_batch: int = 0,
    ) -> None: ...

class Tuning:
    def __init__(
        self,
        *,
        quantization: str = "none",
        int4_group_size: int = 128,
        balance_loss_coef: float = 0.0,
        indexer_loss_coef: float = 0.0,
        has_predictor: bool = False,  # the MTP head
        predictor_loss_coef: float = 0.0,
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
    def converse(
        self, partner: Any, options: SamplingOptions, should_stop: Callable[[], bool]
    ) -> float:
        """Answer the first rank's episodes, and return the prefix cache's hit rate.

        `partner.converse` gets replies by (episode, turn). It returns a list of such keys, each
        with a new row, and the number of episodes that have not ended.
        """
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

class Progress:
    id: int
    reply: Reply  # with just the new tokens
    reused_tokens: int
    prompt_logprobs: list[float]  # with the first tokens

class Service:
    """A sampler whose requests come and go. One thread at a time may call it."""

    running: int
    seats: int
    def __init__(self, model: Model, context: int, options: SamplingOptions) -> None: ...
    def submit(
        self, prompt: Sequence[int], options: SamplingOptions, score_from: int | None = None
    ) -> int: ...
    def cancel(self, id: int) -> None: ...
    def run(self, seconds: float, only_begun: bool = False) -> list[Progress]: ...
    def retract(self) -> None: ...
    def forget_prefixes(self) -> None: ...
    def stats(self) -> dict[str, int]: ...

class WeightSnapshot:
    tensors: dict[str, torch.Tensor]
    def export(self, folder: str) -> None: ...

def reload_weights(model: Model, folder: str) -> None: ...
def replace_weights(model: Model, tensors: Mapping[str, torch.Tensor]) -> None: ...

class Run:
    """A training run. It resumes from the latest sound checkpoint under `out`, if there is one."""

    step: int  # steps done
    model: Model  # the live weights
    remarks: list[str]  # on the damaged checkpoints that were set aside
    def __init__(
        self,
        model_folder: str,
        out: str,  # receives checkpoints/ and model/; "" saves nothing
        options: Any,  # inphase.options.TrainOptions
        sampling: SamplingOptions,
        steps: int,
        row_count: int,  # an epoch is ceil(row_count / batch_size) steps; its last may be short
        notes: str,  # JSON that every checkpoint carries for the edge
        model_name: str = "",  # by which an exported adapter names its base
        mesh: Mesh = ...,
        teacher_folder: str = "",
        export_files: Mapping[str, str | None] = ...,  # texts by name; None leaves a file out
    ) -> None: ...
    def run(self, hooks: Any) -> bool:
        """Train to the last step, save and export: True. Or save on a stop request: False.

        `hooks` has the functions of src/rl/hooks.h, but those for episodes are the `start`,
        `converse` and `finish` of its `episodes`. An exception in one saves the last whole step.
        """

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
def checkpoint_folders(out: str) -> list[str]:
    """A run's checkpoints, the newest first."""

def latest_checkpoint(out: str) -> CheckpointInfo | None:
    """The newest whose state.json is sound. Its tensors are verified only when they are used."""

COMPANION_PATTERNS: list[str]  # of the files that an export copies from the starting model

def export_checkpoint(
    checkpoint: str,
    model_folder: str,
    folder: str,
    dtype: str = "",
    trained_in_float32: bool = False,
    files: Mapping[str, str | None] = ...,
) -> None:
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
