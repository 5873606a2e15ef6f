"""What a script's steps are made of: its rollout function, batches, schedule and losses."""

import json
import math
from contextlib import suppress

from inphase._engine import InputError
from inphase.config.rl_options import is_url
from inphase.config.schema import flag
from inphase.slime.command_line import number_or_text
from inphase.slime.settings import Settings

# The last two parts of their own functions' paths, which move between packages and versions.
_SFT = "sft_rollout.generate_rollout"
_PLAIN = ("sglang_rollout.generate_rollout", "inference_rollout_common.InferenceRolloutFn")
_FULLY_ASYNC = (
    "fully_async_rollout.generate_rollout_fully_async",
    "fully_async_rollout.FullyAsyncRolloutFn",
)
_DATA_SOURCE = "data_source.RolloutDataSourceWithBuffer"
# Our options that slime reads only beside a switch, and their value if only that is given.
_SWITCHED = {
    "use-kl-loss": ("kl_loss_coef", 0.0),
    "use-opsm": ("opsm_delta", 1e-4),
    "enable-mtp-training": ("mtp_loss_coef", 0.2),
    "use-wandb": ("wandb_project", "inphase"),
}


def find_switched(s: Settings) -> None:
    for switch, (option, value) in _SWITCHED.items():
        if switch in s.given:
            s.values.setdefault(option, value)
        elif s.is_script and s.values.pop(option, None):
            s.remarks.append(f"{flag(option)} has no effect without --{switch}, as in slime")
    if "rollout-seed" in s.given:
        s.values.setdefault("seed", s.parsed("rollout-seed", like="seed"))


def find_batches(s: Settings) -> None:
    if "num-rollout" in s.given and "num-epoch" in s.given:
        s.values.pop("epochs", None)
        s.remarks.append("--num-epoch has no effect beside --num-rollout, as in slime")
    if "use-dynamic-global-batch-size" in s.given:  # the whole rollout, whatever the other flags
        s.values["updates_per_step"] = 1
    elif "global-batch-size" in s.given:
        size = s.parsed("global-batch-size", like="batch_size")
        replies = s.value("batch_size") * s.value("group_size")
        if replies % size:
            raise InputError(f"--global-batch-size {size} does not divide the {replies} samples")
        s.set("updates_per_step", replies // size, "--global-batch-size")


def find_rollout_function(s: Settings) -> None:
    function = _ending(s, "rollout-function-path", _PLAIN[0])
    if function in _FULLY_ASYNC:
        s.values.setdefault("sample_ahead", 1)
    elif function == _SFT:
        _make_supervised(s)
    elif function not in _PLAIN:
        path = s.word("rollout-function-path")
        s.lacks(f"rollout-function-path {path}", "use --custom-generate-function-path")
    if _ending(s, "eval-function-path", _PLAIN[0]) not in _PLAIN:
        advice = "use --eval-config, or evaluate the folders of --save-hf"
        s.lacks(f"eval-function-path {s.word('eval-function-path')}", advice)
    if _ending(s, "data-source-path", _DATA_SOURCE) != _DATA_SOURCE:
        s.lacks(f"data-source-path {s.word('data-source-path')}", "use --prompt-data")


def find_schedule(s: Settings) -> None:
    """Megatron counts updates, and we count steps."""
    for name, option in (("lr-warmup-iters", "warmup_steps"), ("lr-decay-iters", "decay_steps")):
        if name in s.given:
            updates = s.parsed(name, like=option)
            s.set(option, math.ceil(updates / s.value("updates_per_step")), f"--{name}")
    if "lr-warmup-fraction" in s.given and "lr-warmup-iters" in s.given:
        del s.values["warmup_steps"]
        s.remarks.append("--lr-warmup-iters has no effect beside --lr-warmup-fraction, as in slime")


def find_momentum(s: Settings) -> None:
    momentum = s.word("sgd-momentum", "0.9" if s.is_script else "0")  # Megatron's default
    if s.value("optimizer") == "sgd" and number_or_text(momentum) != 0:
        s.lacks(f"sgd-momentum {momentum}", "SGD has no momentum, so pass --sgd-momentum 0")


def find_images(s: Settings) -> None:
    if "multimodal-keys" not in s.given:
        return
    fields = None
    with suppress(ValueError, RecursionError):
        fields = json.loads(s.word("multimodal-keys"))
    if not isinstance(fields, dict) or fields.keys() != {"image"}:
        s.lacks("multimodal-keys", 'give only images, as in {"image": "images"}')
        return
    s.set("image_key", fields["image"], "--multimodal-keys")
    if "vision" not in s.values:
        s.remarks.append("the vision tower stays frozen; with --vision train it learns too")


def find_sampling(s: Settings) -> None:
    if "sglang-context-length" in s.given:
        limit = s.parsed("sglang-context-length", like="max_length")
        s.values["max_length"] = min(limit, s.values.get("max_length", limit))
    if addresses := s.given.get("rollout-external-engine-addrs"):
        urls = [each if is_url(each) else f"http://{each}" for each in addresses]
        s.set("engine_urls", urls, "--rollout-external-engine-addrs")
    tokenizer = s.model.tokenizer if s.model else None
    for text in filter(None, s.given.get("rollout-stop", [])):
        if tokenizer and text in tokenizer.added_tokens:
            s.values["stop_token_ids"] = (*s.value("stop_token_ids"), tokenizer.vocabulary[text])
        else:
            s.values["stop"] = (*s.value("stop"), text)


def find_losses(s: Settings) -> None:
    loss, is_sft = s.word("loss-type", "policy_loss"), _ending(s, "rollout-function-path") == _SFT
    if loss == "custom_loss":
        s.set("loss_hook", s.word("custom-loss-function-path"), "--custom-loss-function-path")
    elif loss != ("sft_loss" if is_sft else "policy_loss"):
        s.lacks(f"loss-type {loss}", "slime's SFT needs its sft_rollout and sft_loss together")
    if "use-routing-replay" in s.given and not s.value("routing_replay"):
        s.lacks("use-routing-replay", "use --use-rollout-routing-replay")
    balancing = s.word("moe-router-load-balancing-type", "aux_loss")
    if balancing == "none":
        s.values["balance_loss_coef"] = 0.0
    elif s.value("balance_loss_coef") and balancing not in ("aux_loss", "global_aux_loss"):
        s.lacks(f"moe-router-load-balancing-type {balancing}", "use aux_loss")


def _make_supervised(s: Settings) -> None:
    """Nothing is sampled, so each of a rollout's updates becomes a step of its own."""
    updates = s.values.pop("updates_per_step", 1)
    if s.value("batch_size") % updates:
        raise InputError(f"{updates} updates do not divide --rollout-batch-size")
    s.values |= {"algorithm": "sft", "batch_size": s.value("batch_size") // updates}
    for option in s.values.keys() & {"steps", "save_every", "eval_every"}:
        s.values[option] *= updates
    if limit := s.values.pop("max_prompt_tokens", None):  # its "prompt" is the whole chat
        s.values["max_length"] = min(limit, s.values.get("max_length", limit))
    s.defaults.pop("group_size", None)


def _ending(s: Settings, name: str, default: str = "") -> str:
    return ".".join(s.word(name, default).split(".")[-2:])
