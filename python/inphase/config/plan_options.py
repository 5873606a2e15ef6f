"""The options of `inphase plan`: those of a run, and what it would run on."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from inphase.config.options import LayoutOptions, TrainerOptions, TrainOptions
from inphase.config.recipe import read_recipe
from inphase.config.schema import option, options_of, with_defaults

GPU_GIB = 79.0
_STEP_TOKENS = 2**19
_OF_SFT = {*options_of(TrainerOptions), "batch_size", "steps", "epochs"}


@dataclass(frozen=True)
class HardwareOptions:
    """Hardware."""

    gpus: int = option("How many GPUs the job has.", at_least=1, at_most=2**16)
    gpu_gib: float = option("The memory of each.", GPU_GIB, above=0, at_most=2**20)
    host_gib: float = option("The host's memory that each may offload to.", 116.0, at_least=0)
    gpus_per_node: int = option("`--tp` is kept within one node.", 8, at_least=1)
    tflops: float = option(
        "What a GPU sustains in large matrix products of `--dtype`.", 700.0, at_least=1e-6
    )
    memory_gb_per_s: float = option("The rate of a GPU's memory.", 3000.0, at_least=1e-6)
    node_gb_per_s: float = option(
        "Bus bandwidth within a node, as `inphase bench` measures it.", 350.0, at_least=1e-6
    )
    network_gb_per_s: float = option(
        "The same between nodes, for the link of one GPU.", 45.0, at_least=1e-6
    )
    host_gb_per_s: float = option(
        "Between a GPU and its host, each way while both are busy, for offloading.",
        32.0,
        at_least=1e-6,
    )
    latency_us: float = option("Of a collective in a decode step.", 10.0, at_least=0)


def _or_any(name: str, **limits: Any) -> Any:
    return option(options_of(LayoutOptions)[name].help, None, shown_default="any", **limits)


@dataclass(frozen=True)
class PlanOptions(HardwareOptions, TrainOptions):
    """Planning."""

    # Each holds in every layout, if it is given.
    tp: int | None = _or_any("tp", at_least=1)  # type: ignore[assignment]
    cp: int | None = _or_any("cp", at_least=1)  # type: ignore[assignment]
    pp: int | None = _or_any("pp", at_least=1)  # type: ignore[assignment]
    ep: int | None = _or_any("ep", at_least=1)  # type: ignore[assignment]
    sp: bool | None = _or_any("sp")  # type: ignore[assignment]
    fsdp: bool | None = _or_any("fsdp")  # type: ignore[assignment]

    prompt_tokens: int | None = option(
        "Mean tokens in a prompt. Without sampling or `--reply-tokens`, in a whole row or pair.",
        None,
        at_least=1,
        shown_default="512, or for SFT --max-length, which is 4096 here",
    )
    reply_tokens: int | None = option(
        "Mean tokens in a reply.", None, at_least=1, shown_default="half of --max-new-tokens"
    )
    step_tokens: int | None = option(
        "Tokens in one step, over all ranks, in place of `--batch-size`.",
        None,
        at_least=1,
        shown_default=f"{_STEP_TOKENS} for SFT without a recipe or --batch-size",
    )
    kl: bool = option("Keep a reference model, as any `--kl-loss-coef` does.", False)
    top: int = option("How many layouts to list; 0 is all.", 12, at_least=0)


def plan_options(recipe: str | None, given: Mapping[str, Any]) -> PlanOptions:
    """A plan reads no rows and calls no reward, so it needs neither."""
    values = ({} if recipe is None else read_recipe(recipe)) | dict(given)
    if values.get("kl") and not values.get("kl_coef"):
        values.setdefault("kl_loss_coef", 1.0)
    of_run = values.keys() & {field.name for field in dataclasses.fields(TrainOptions)}
    if recipe is None and of_run <= _OF_SFT and "reply_tokens" not in values:
        values["algorithm"] = "sft"
    if recipe is None and values.get("algorithm") == "sft" and "batch_size" not in values:
        values.setdefault("step_tokens", _STEP_TOKENS)
    unread = {"data": "", "out": "", "reward": "", "device": "cuda"}
    return with_defaults(
        PlanOptions,
        unread
        | values
        | {"steps": 1, "epochs": None, "data_sets": None, "eval_every": 0, "keep_best": None},
    )
