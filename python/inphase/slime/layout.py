"""From a script's GPUs, parallel sizes and number formats to ours."""

import os

from inphase._engine import InputError
from inphase.config.options import LayoutOptions
from inphase.config.schema import options_of, with_defaults
from inphase.distributed.layouts import Layout
from inphase.distributed.ranks import rank_count
from inphase.runtime.messages import count
from inphase.slime.settings import Settings
from inphase.slime.weights import quantization_of

_INT4_SWITCH, _INT4_GROUP = "OPEN_TRAINING_INT4_FAKE_QAT_FLAG", "OPEN_TRAINING_INT4_GROUP_SIZE"
# Those of the FSDP backend, where they differ from Megatron's.
_FSDP_DEFAULTS = {"lr_schedule": "constant", "weight_decay": 0.0, "adam_beta2": 0.95}


def find_layout(s: Settings) -> None:
    backend = s.word("train-backend", "megatron")
    if backend == "fsdp":
        s.set("fsdp", True, "--train-backend")
        s.defaults |= _FSDP_DEFAULTS if s.defaults else {}
    elif backend != "megatron":
        raise InputError(f"--train-backend must be megatron or fsdp, got {backend}")
    _place_experts(s)
    wants_same_bits = "deterministic-mode" in s.given or "true-on-policy-mode" in s.given
    if wants_same_bits and s.value("tp") * s.value("cp") > 1:
        s.remarks.append(
            "TP and CP change the order of sums, so for --exact their ranks go to FSDP, "
            "which gives the same gradient"
        )
        s.values |= {"tp": 1, "cp": 1, "fsdp": True}
    if "sequence-parallel" in s.given and s.value("tp") > 1:
        s.set("sp", True, "--sequence-parallel")
    if "actor-num-nodes" in s.given or "actor-num-gpus-per-node" in s.given:
        _check_against_gpus(s)


def find_precision(s: Settings) -> None:
    if "fp8-format" in s.given:
        recipe = s.word("fp8-recipe", "delayed")
        if s.word("fp8-format") == "e4m3" and recipe in ("blockwise", "mxfp8"):
            s.set("quantization", "fp8" if recipe == "blockwise" else recipe, "--fp8-recipe")
        else:
            s.lacks(f"fp8-recipe {recipe}", "FP8 is e4m3, with the recipe blockwise or mxfp8")
    variables = dict(os.environ)
    if "train-env-vars" in s.given:
        variables |= s.parsed("train-env-vars", like="hook_args")
    if str(variables.get(_INT4_SWITCH)) == "1":
        s.set("quantization", "int4-experts", _INT4_SWITCH)
        s.set("int4_group_size", variables.get(_INT4_GROUP, "128"), _INT4_GROUP)
    is_frozen = s.values.get("lora_rank") or s.values.get("adapter")
    if s.is_script and s.values.get("quantization", "none") == "none" and not is_frozen:
        method = quantization_of(s.parsed("hf-checkpoint", like="model"))
        if method:
            way = "add --quantization fp8" if method == "fp8" else f"export {_INT4_SWITCH}=1"
            s.remarks.append(
                "--hf-checkpoint is quantised, but this run samples as it trains, unquantised; "
                f"to round both, {way}"
            )


def _place_experts(s: Settings) -> None:
    """Megatron cuts each expert over its expert TP. We spread whole ones over as many ranks."""
    if "expert-model-parallel-size" not in s.given:
        return
    ep = s.parsed("expert-model-parallel-size", like="ep")
    name = "expert-tensor-parallel-size"
    spread = ep * (s.parsed(name, like="tp") if name in s.given else s.value("tp"))
    fits = ep > 1 and s.model and s.model.info.experts % spread == 0
    s.set("ep", spread if fits else ep, "--expert-model-parallel-size")


def _check_against_gpus(s: Settings) -> None:
    nodes, each = (
        s.parsed(name, like="gpus") if name in s.given else default
        for name, default in (("actor-num-nodes", 1), ("actor-num-gpus-per-node", 8))
    )
    gpus, asked = nodes * each, f"--actor-num-* ask for {count(nodes * each, 'GPU')}"
    if s.model is not None:
        sizes = {name: s.value(name) for name in options_of(LayoutOptions)}
        try:
            Layout.checked(with_defaults(LayoutOptions, sizes), gpus, s.model.folder)
        except InputError as error:
            raise InputError(f"{asked}, but {error}") from None
    if s.value("dry_run") and rank_count() == 1:
        s.set("gpus", s.values.get("gpus", gpus), "--actor-num-*")
        s.values.setdefault("device", "cuda")
    elif gpus != rank_count():
        s.remarks.append(f"{asked}, but this run has {count(rank_count(), 'rank')}, from torchrun")
