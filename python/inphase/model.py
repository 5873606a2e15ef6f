"""A model for use from Python: token ids in, log-probabilities and replies out."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import GenerateOptions, ModelOptions
from inphase.config.schema import parse_values, with_defaults
from inphase.files.field_names import MEDIA
from inphase.files.image_sources import Access
from inphase.hf.images import ImageProcessor, Placed, with_pixels
from inphase.hf.source import ModelSource
from inphase.runtime.messages import brief

# The engine updates its weights and caches in place, which tensors made in that mode forbid.
outside_inference_mode = torch.inference_mode(False)

Ids = Iterable[int] | Mapping[str, Any]  # or a dict of "input_ids" and the "images" among them


@dataclass(frozen=True)
class Reply:
    tokens: list[int]  # the stop token, if there is one, is the last
    logprobs: list[float]  # of each token, under the distribution that it was sampled from
    truncated: bool  # the reply ran into its length limit

    @classmethod
    def of(cls, reply: _engine.Reply) -> "Reply":
        return cls(reply.tokens, reply.logprobs, reply.truncated)


class IdReader:
    """Checks the ids that a caller gives, and finds the places of any images among them."""

    def __init__(
        self,
        source: ModelSource,
        processor: ImageProcessor | None,
        fetches: bool,
        load_tower: Callable[[], None],
    ) -> None:
        self._source = source
        self._processor = processor
        self._access = Access(fetches=fetches)
        self._load_tower = load_tower

    def read(
        self, sequences: Iterable[Ids], name: str
    ) -> tuple[list[list[int]], list[list[_engine.Image]]]:
        rows = [each if isinstance(each, Mapping) else {"input_ids": each} for each in sequences]
        ids = id_lists((row.get("input_ids") for row in rows), name, self._source.info.vocab_size)
        return ids, self.images(rows, ids, name)

    def images(
        self, rows: list[Mapping[str, Any]], ids: list[list[int]], name: str
    ) -> list[list[_engine.Image]]:
        """The first image makes the model load its vision tower."""
        opened: dict[int, Any] = {}  # a group's rows often hold the same objects
        placed = [
            self._placed(row, tokens, f"{name}[{index}]", opened)
            for index, (row, tokens) in enumerate(zip(rows, ids, strict=True))
        ]
        images = with_pixels(placed)
        if any(images):
            self._load_tower()
        return images

    def _placed(
        self, row: Mapping[str, Any], ids: list[int], name: str, opened: dict[int, Any]
    ) -> Placed:
        if others := [key for key in MEDIA if key != "images" and row.get(key) is not None]:
            raise InputError(f'{name} has "{others[0]}", but only a list of "images" is read')
        given = [] if row.get("images") is None else row["images"]
        if not isinstance(given, list | tuple):
            raise InputError(f'{name}["images"] must be a list, got {brief(given)}')
        if self._processor is None:
            if given:
                raise InputError(f"{name} has an image, but {self._source.why_no_images}")
            return ()
        for index, image in enumerate(given):
            if id(image) not in opened:
                own = f'{name}["images"][{index}]'
                opened[id(image)] = self._processor.open(image, own, self._access)
        try:
            return self._processor.place(ids, [opened[id(image)] for image in given])
        except InputError as error:
            raise InputError(f"{name}: {error}") from None


class Model:
    """A loaded model. `inphase.load` makes one."""

    @outside_inference_mode
    def __init__(self, source: ModelSource, options: ModelOptions) -> None:
        self._model = source.load(options)
        self._vocab_size = source.info.vocab_size
        self._stop_tokens = source.stop_tokens
        load_tower = self._model.load_vision_tower
        self._reader = IdReader(source, source.image_processor(), False, load_tower)

    @outside_inference_mode
    def logprobs(
        self,
        sequences: Iterable[Ids],
        temperature: float = 1.0,
        *,
        top_p: float = 1.0,
        top_k: int = 0,
    ) -> list[list[float]]:
        """For each sequence of ids, the log-probability of every token but the first."""
        given = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
        distribution = parse_values(GenerateOptions, given)
        ids, images = self._reader.read(sequences, "sequences")
        return self._model.logprobs(ids, images=images, **distribution)

    @outside_inference_mode
    def generate(
        self,
        prompts: Iterable[Ids],
        max_new_tokens: int = 64,
        temperature: float = 1.0,
        seed: int = 0,
        *,
        top_p: float = 1.0,
        top_k: int = 0,
        stop_tokens: Iterable[int] | None = None,
    ) -> list[Reply]:
        """A reply to each prompt of ids. `stop_tokens` replaces the model's own end tokens."""
        given = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}
        sampling = parse_values(GenerateOptions, {**given, "max_new_tokens": max_new_tokens})
        stops = (
            self._stop_tokens
            if stop_tokens is None
            else token_ids(stop_tokens, "stop_tokens", self._vocab_size)
        )
        rows = engine_rows(*self._reader.read(prompts, "prompts"))
        replies = self._model.generate(rows, _engine.SamplingOptions(stop_tokens=stops, **sampling))
        return [Reply.of(reply) for reply in replies]


def engine_rows(ids: list[list[int]], images: list[list[_engine.Image]]) -> list[_engine.Row]:
    return [_engine.Row(tokens, images=own) for tokens, own in zip(ids, images, strict=True)]


def id_lists(sequences: Iterable[Any], name: str, vocab_size: int) -> list[list[int]]:
    lists = [token_ids(ids, f"{name}[{index}]", vocab_size) for index, ids in enumerate(sequences)]
    if [] in lists:
        raise InputError(f"{name}[{lists.index([])}] is empty")
    return lists


def token_ids(values: Iterable[int], name: str, vocab_size: int) -> list[int]:
    try:
        ids = [*map(operator.index, values.tolist() if hasattr(values, "tolist") else values)]
    except TypeError:
        raise InputError(f"{name} must be a list of token ids, got {brief(values)}") from None
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocab_size:
            raise InputError(
                f"{name} has the id {token}, but the model's ids run from 0 to {vocab_size - 1}"
            )
    return ids


def load(
    path: str | os.PathLike[str],
    device: str = "cpu",
    dtype: str = "float32",
    exact: bool = False,
    *,
    adapter: str | os.PathLike[str] | None = None,
) -> Model:
    """Load a Hugging Face folder or hub id.

    With `exact`, `generate` and `logprobs` agree bit for bit, whatever the batch. `adapter` is the
    folder of a LoRA adapter to apply.
    """
    given = {"model": path, "device": device, "dtype": dtype, "exact": exact, "adapter": adapter}
    options = with_defaults(ModelOptions, parse_values(ModelOptions, given))
    return Model(ModelSource(options.model), options)
