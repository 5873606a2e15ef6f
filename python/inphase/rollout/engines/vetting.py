"""Refuses an engine, such as SGLang, whose replies the trainer would misread."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inphase._engine import InputError
from inphase.config.options import TrainOptions
from inphase.files import read_json_object
from inphase.rollout.engines.client import Client
from inphase.runtime.messages import brief

_COLD = 0.01  # a temperature at which the likeliest token has nearly all of the probability
_ROUNDING = 0.02  # in a log-probability
_WIDEST_GAP = 0.5  # on average; it is far more than rounding gives


class Unsuitable(InputError):
    """Asking the engine again is of no use, and the run stops."""


async def check_settings(client: Client, options: TrainOptions) -> None:
    """Before the first push, which could spoil an engine that is unfit for it."""
    if client.is_ours:
        return
    if (options.top_k or options.top_p < 1) and _reads_logprobs(options):
        raise Unsuitable(
            "reports log-probabilities from before top-k and top-p, and the trainer's are from "
            "after them; drop --top-k and --top-p, or sample with `inphase serve`"
        )
    if method := _quantization(client.model_info, await client.server_info()):
        raise Unsuitable(
            f"holds quantized weights ({brief(method)}), and cannot take the trainer's; "
            "start it from an unquantized copy of the model, without --quantization"
        )


async def check_temperature(client: Client, options: TrainOptions) -> None:
    """No route tells whether log-probabilities are from after the temperature, so this tries it."""
    if client.is_ours or options.temperature == 1 or not _reads_logprobs(options):
        return
    # A greedy token is scored at temperature 1.
    greedy, cold = await _first_logprob(client, 0), await _first_logprob(client, _COLD)
    if cold < min(greedy + _ROUNDING, -2 * _ROUNDING):
        raise Unsuitable(
            "reports log-probabilities from before the temperature, and the trainer's are from "
            "after it; start it without SGLANG_RETURN_ORIGINAL_LOGPROB, or use --temperature 1"
        )


def check_agreement(metrics: Mapping[str, float], options: TrainOptions) -> None:
    """After a step. An engine may take weights without complaint, and still misread them."""
    gap = metrics.get("train/train_rollout_logprob_abs_diff", 0)
    is_comparable = not (options.generate_hook or options.use_rollout_logprobs)
    is_fresh = not metrics.get("rollout/staleness/max")
    if is_comparable and is_fresh and _reads_logprobs(options) and gap > _WIDEST_GAP:
        raise InputError(
            f"with the same weights, the engines' log-probabilities differ from the trainer's by "
            f"{gap:.1f} a token; start each from an unquantized copy of the model"
        )


async def _first_logprob(client: Client, temperature: float) -> float:
    parameters = {"max_new_tokens": 1, "temperature": temperature, "top_p": 1, "top_k": -1}
    while (reply := await client.generate([0], parameters)) is None:  # someone aborted it
        await asyncio.sleep(0.05)
    return reply.logprobs[0]


def _reads_logprobs(options: TrainOptions) -> bool:
    is_corrected = options.correction != "none" or options.reject != "none" or options.veto_below
    has_hook = options.advantage_hook or options.loss_hook
    return bool(is_corrected or options.use_rollout_logprobs or has_hook)


def _quantization(model_info: dict[str, Any], server_info: dict[str, Any]) -> object:
    """The engine's --quantization, or else that of its model's config, if it is readable here."""
    if method := server_info.get("quantization"):
        return method
    for path in filter(None, (server_info.get("model_path"), model_info.get("model_path"))):
        if (file := Path(str(path), "config.json")).is_file():
            settings = read_json_object(file).get("quantization_config")
            if isinstance(settings, dict):
                return settings.get("quant_method", "unknown")
    return None
