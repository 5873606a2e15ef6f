"""The fields of a request that change the logits before each draw, or ask to see them."""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from inphase import _engine

if TYPE_CHECKING:
    from inphase.serving.requests import Fields

MAX_TOP_LOGPROBS = 20
MAX_BIASED_TOKENS = 1024


@dataclass(frozen=True)
class Steering:
    logit_bias: dict[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    min_p: float = 0.0
    top_logprobs: int = 0

    def for_engine(self) -> _engine.Steering:
        return _engine.Steering(**vars(self))


def steering_of(fields: "Fields", vocabulary: int, top_logprobs: int) -> Steering | None:
    """None if the request asks for nothing, and so takes the sampler's fastest path."""
    steering = Steering(
        _logit_bias(fields, vocabulary),
        fields.number("repetition_penalty", 1, low=0.01, high=100),
        fields.number("frequency_penalty", 0, low=-2, high=2),
        fields.number("presence_penalty", 0, low=-2, high=2),
        fields.number("min_p", 0, high=1),
        top_logprobs,
    )
    return None if steering == Steering() else steering


def _logit_bias(fields: "Fields", vocabulary: int) -> dict[int, float]:
    given = fields.values.get("logit_bias") or {}
    is_proper = isinstance(given, dict) and len(given) <= MAX_BIASED_TOKENS
    if not is_proper or not all(
        re.fullmatch(r"[0-9]{1,9}", token)
        and int(token) < vocabulary
        and type(bias) in (int, float)
        and -100 <= bias <= 100
        for token, bias in given.items()
    ):
        needs = f"up to {MAX_BIASED_TOKENS} token ids below {vocabulary}, each with -100 to 100"
        fields.refuse("logit_bias", f"an object of {needs}")
    return {int(token): float(bias) for token, bias in given.items() if bias}
