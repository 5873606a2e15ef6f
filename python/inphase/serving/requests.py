"""What is asked of a sampler and what comes back, whichever protocol carries it."""

import secrets
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from inphase._engine import FixedAdapter, Image, InputError
from inphase.hf.grammars import Grammar, Grammars, grammars_of
from inphase.hf.source import ModelSource
from inphase.hf.tokenizer import Tokenizer
from inphase.runtime.messages import brief, printable
from inphase.serving.known_fields import NEUTRAL
from inphase.serving.steering import Steering, steering_of

MAX_STOPS = 32
MAX_STOP_LENGTH = 1024
_MOST_CHARACTERS_IN_A_TOKEN = 128

Finish = Literal["stop", "length", "abort"]
Alternatives = list[tuple[int, float]]  # the likeliest tokens in a place, with log-probabilities


class Refusal(InputError):
    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


@dataclass(frozen=True, eq=False)
class WholeWeights:
    """One of several sets of weights, which the served model takes on in turns."""

    load: Callable[[], None]


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    stop_tokens: tuple[int, ...] = ()
    stop_texts: tuple[str, ...] = ()
    score_from: int | None = None  # the prompt's tokens after this one get log-probabilities
    name: str = ""  # by which it can be aborted
    images: tuple[Image, ...] = ()
    adapter: FixedAdapter | None = None
    whole_weights: WholeWeights | None = None
    grammar: Grammar | None = None
    steering: Steering | None = None


@dataclass(frozen=True)
class Delta:
    """A reply's next tokens. The counts are of the whole reply so far."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish: Finish | None = None
    version: str = ""
    prompt_logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    alternatives: list[Alternatives] = field(default_factory=list)  # on request, for each token
    prompt_alternatives: list[Alternatives] = field(default_factory=list)


Sampler = Callable[[Request], AsyncGenerator[Delta, None]]


class Fields:
    """An object of a request's JSON. A null counts as absent."""

    def __init__(self, given: object, title: str = "the request") -> None:
        if not isinstance(given, dict):
            raise Refusal(f"{title} must be a JSON object, got {brief(given)}")
        self.values: dict[str, Any] = {k: v for k, v in given.items() if v is not None}

    def get(self, name: str, kind: type, default: Any = None) -> Any:
        value = self.values.get(name, default)
        if value is not default and type(value) is not kind:
            kinds = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}
            self.refuse(name, kinds[kind])
        return value

    def integer(self, name: str, default: Any, low: int = 0, high: int = 2**31 - 1) -> Any:
        value = self.values.get(name, default)
        if name in self.values and not (type(value) is int and low <= value <= high):
            self.refuse(name, f"an integer from {low} to {high}")
        return value

    def number(self, name: str, default: float, high: float, low: float = 0) -> float:
        value = self.values.get(name, default)
        if type(value) not in (int, float) or not low <= value <= high:
            self.refuse(name, f"a number from {low} to {high}")
        return float(value)

    def only(self, known: Collection[str]) -> "Fields":
        """Refuses any other field, unless its value asks for nothing."""
        for name, value in self.values.items():
            neutral = NEUTRAL.get(name, False if name.startswith("return_") else "")
            if name not in known and value not in (neutral, [], "") and not _is_empty(name, value):
                shown = f" {brief(value)}" if name in NEUTRAL or neutral is False else ""
                raise Refusal(f"{printable(name[:60])}{shown} is not supported")
        return self

    def refuse(self, name: str, needs: str) -> NoReturn:
        raise Refusal(f"{name} must be {needs}, got {brief(self.values.get(name))}")


def _is_empty(name: str, value: object) -> bool:
    """An empty schema still asks for JSON, and empty search options for a search."""
    return value == {} and name not in ("guided_json", "json_schema", "web_search_options")


@dataclass(frozen=True)
class Served:
    """What parsing a request needs of the model: its tokenizer, vocabulary and context."""

    source: ModelSource
    context: int
    why_no_images: str = ""  # if the model has a vision tower, but the sampler lacks it
    # By the names that requests may give as `model`, if there are adapters. None is the base.
    adapters: Mapping[str, FixedAdapter | None] = field(default_factory=dict)
    base_weights: WholeWeights | None = None  # if the model takes on others too
    turn_endings: tuple[int, ...] = ()  # these also end a structured reply
    why_no_grammars: str = ""
    why_no_steering: str = ""

    @property
    def grammars(self) -> Grammars:
        if self.why_no_grammars:
            raise Refusal(f"structured output is not possible: {self.why_no_grammars}")
        return grammars_of(self.source, self.turn_endings)

    @property
    def takes_images(self) -> bool:
        return self.source.info.has_vision_tower and not self.why_no_images

    @property
    def tokenizer(self) -> Tokenizer:
        if self.source.tokenizer is None:
            raise Refusal("the model has no tokenizer.json, so text cannot be used")
        return self.source.tokenizer

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        is_too_long = len(text) > self.context * _MOST_CHARACTERS_IN_A_TOKEN
        if is_too_long or self.tokenizer.is_far_longer(text, self.context):
            self._refuse_length(f"{len(text):,} characters")
        return self.tokenizer.encode(text, add_special_tokens)

    def check_image_tokens(self, tokens: int) -> None:
        if tokens > self.context:
            self._refuse_length(f"{tokens:,} tokens of images")

    def ids(self, given: object, name: str) -> list[int]:
        size = self.source.info.vocab_size
        if not isinstance(given, list) or not set(map(type, given)) <= {int}:
            raise Refusal(f"{name} must be a list of token ids, got {brief(given)}")
        if given and not 0 <= min(given) <= max(given) < size:
            stray = next(token for token in given if not 0 <= token < size)
            raise Refusal(f"the id {brief(stray)} is outside the model's vocabulary of {size}")
        return given

    def request(
        self,
        prompt: list[int],
        limit: int | None,
        fields: Fields,
        seed_name: str,
        turn_ending: int | None = None,
        grammar: Grammar | None = None,
        top_logprobs: int = 0,
        **more: Any,
    ) -> Request:
        """From the fields that both protocols have. A limit is cut to what the context leaves."""
        room = self.context - len(self.ids(prompt, "the prompt"))
        if not prompt:
            raise Refusal("the prompt is empty; it needs a token")
        if room < (0 if limit == 0 else 1):
            self._refuse_length(f"{len(prompt):,} tokens")
        if (top_p := fields.number("top_p", 1, high=1)) == 0:
            fields.refuse("top_p", "above 0")
        temperature = fields.number("temperature", 1, high=100)
        own_stops = self.ids(fields.values.get("stop_token_ids", []), "stop_token_ids")
        ends = [*self.source.stop_tokens, *([] if turn_ending is None else [turn_ending])]
        if grammar is not None:
            if fields.get("ignore_eos", bool):
                raise Refusal("ignore_eos does not go with structured output, which has an end")
            ends += grammar.reader.ends
        steering = steering_of(fields, self.source.info.vocab_size, top_logprobs)
        if steering is not None and self.why_no_steering:
            name = next(k for k, v in vars(steering).items() if v != getattr(Steering(), k))
            raise Refusal(f"{name} is not supported: {self.why_no_steering}")
        return Request(
            prompt=prompt,
            max_new_tokens=room if limit is None else min(room, limit),
            temperature=temperature if temperature >= 1e-5 else 0,  # or the logits would overflow
            top_p=max(top_p, 1e-9),
            top_k=max(fields.integer("top_k", 0, low=-1), 0),
            seed=fields.integer(seed_name, secrets.randbits(63), -(2**63), 2**64 - 1) % 2**64,
            stop_tokens=tuple({*own_stops, *([] if fields.get("ignore_eos", bool) else ends)}),
            stop_texts=self._stop_texts(fields),
            adapter=self._adapter(fields),
            whole_weights=self.base_weights,
            grammar=grammar,
            steering=steering,
            **more,
        )

    def _adapter(self, fields: Fields) -> FixedAdapter | None:
        name = fields.values.get("model")
        if not self.adapters or name is None:
            return None
        if not isinstance(name, str) or name not in self.adapters:
            known = ", ".join(self.adapters)
            raise Refusal(f"there is no model {brief(name)}, but {known}", 404, "model_not_found")
        return self.adapters[name]

    def _stop_texts(self, fields: Fields) -> tuple[str, ...]:
        given = fields.values.get("stop", [])
        texts = given if isinstance(given, list) else [given]
        fits = all(isinstance(text, str) and len(text) <= MAX_STOP_LENGTH for text in texts)
        if len(texts) > MAX_STOPS or not fits:
            fields.refuse("stop", f"up to {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters")
        if any(texts) and self.source.tokenizer is None:
            raise Refusal("stop strings need a tokenizer.json, which the model lacks")
        return tuple(filter(None, texts))

    def _refuse_length(self, size: str) -> NoReturn:
        # Clients detect this error by OpenAI's wording.
        raise Refusal(
            f"this model's maximum context length is {self.context:,} tokens, "
            f"which a prompt of {size} and its reply would exceed",
            code="context_length_exceeded",
        )
