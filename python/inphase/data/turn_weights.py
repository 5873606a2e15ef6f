"""How much of a turn is trained, from the keys by which other trainers say so.

They become `loss_weight`, a factor of the turn's loss, and for a turn that is weighted in parts
`content_weights` and `reasoning_weights`: lists of (start, end, factor), in characters.
"""

import math
from collections.abc import Sequence
from typing import Any

from inphase.files import Record, unwrapped
from inphase.hf.template import Message
from inphase.runtime.messages import brief

Ranges = list[tuple[int, int, float]]
RANGE_KEYS = {"content": "content_weights", "reasoning_content": "reasoning_weights"}

# LLaMA-Factory and axolotl train any turn that asks for it. OpenAI's `weight`, ms-swift's `loss`
# and `loss_scale`, verl's `loss_mask` and slime's `step_loss_mask` apply to an assistant's alone.
_OF_ANY_TURN = ("loss_weight", "train", "training")
_OF_A_REPLY = (*_OF_ANY_TURN, "weight", "loss", "loss_scale", "loss_mask", "step_loss_mask")
_DETAILS = {
    "content": ("train_detail", "training_detail"),
    "reasoning_content": ("reasoning_train_detail", "reasoning_training_detail"),
}


class Needs(Exception):
    """Says what a message should have had, and what it has."""


def weight_of(message: Message) -> float:
    return float(message.get("loss_weight", message["role"] == "assistant"))


def is_trained(message: Message) -> bool:
    ranges = (each for key in RANGE_KEYS.values() for each in message.get(key, ()))
    return weight_of(message) > 0 or any(factor for _, _, factor in ranges)


def stated_weight(holder: dict[str, Any], keys: Sequence[str] = _OF_A_REPLY) -> float | None:
    """The product of those of the keys that a message or a part of one has."""
    factors = [_factor(key, holder[key]) for key in keys if holder.get(key) is not None]
    return math.prod(factors) if factors else None


def row_weight(record: Record) -> float:
    try:
        weight = stated_weight(record.fields, ["loss_weight"])
    except Needs as fault:
        problem = f"must be a number from 0 to a million, got {brief(fault.args[1])}"
        raise record.error("loss_weight", problem) from None
    return 1 if weight is None else weight


def settle_weights(message: Message, of_parts: dict[str, Ranges]) -> None:
    """`of_parts` has the ranges of the texts whose parts carried weights."""
    weight = stated_weight(message, _OF_A_REPLY if message["role"] == "assistant" else _OF_ANY_TURN)
    if weight is not None:
        message["loss_weight"] = weight
    for text_key, key in RANGE_KEYS.items():
        message.pop(key, None)
        ranges = of_parts.get(text_key)
        for detail_key in _DETAILS[text_key]:
            if details := unwrapped(message.get(detail_key)):
                ranges = _detailed(detail_key, details, len(message.get(text_key, "")))
        if ranges:
            scale = 1.0 if weight is None else weight
            message[key] = [(start, end, factor * scale) for start, end, factor in ranges]


def _detailed(key: str, details: Any, length: int) -> Ranges:
    """axolotl's offsets include their ends, and text that none covers is not trained."""
    try:
        stated = sorted(
            (int(each["begin_offset"]), int(each["end_offset"]) + 1, _factor(key, each["train"]))
            for each in details
        )
    except (KeyError, TypeError, ValueError, OverflowError):
        needs = f'objects with "begin_offset", "end_offset" and "train" as its "{key}"'
        raise Needs(needs, details) from None
    ranges: Ranges = []
    reached = 0
    for first, last, factor in stated:
        start, end = min(max(first, 0), length), min(last, length)
        ranges += [(reached, start, 0.0), (start, end, factor)]
        reached = max(reached, end)
    return [each for each in [*ranges, (reached, length, 0.0)] if each[0] < each[1]]


def _factor(key: str, given: object) -> float:
    value = unwrapped(given.lower()) if isinstance(given, str) else given
    if not isinstance(value, int | float) or not 0 <= value <= 1e6:
        raise Needs(f'true, false or a number from 0 to a million as its "{key}"', given)
    return float(value)
