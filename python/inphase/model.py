"""A model for use from Python: token ids in, log-probabilities and replies out."""

import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import GenerateOptions, ModelOptions
from inphase.config.schema import parse_values, with_defaults
from inphase.hf.source import ModelSource
from inphase.runtime.messages import brief

# The engine updates its weights and caches in place, which tensors made in that mode forbid.
outside_inference_mode = torch.inference_mode(False)


@dataclass(frozen=True)
class Reply:
    tokens: list[int]  # the stop token, if there is one, is the last
    logprobs: list[float]  # of each token, under the distribution that it was sampled from
    truncated: bool  # the reply ran into its length limit

    @classmethod
    def of(cls, reply: _engine.Reply) -> "Reply":
        return cls(reply.tokens, reply.logprobs, reply.truncated)


class Model:
    """A loaded model. `inphase.load` makes one."""

    @outside_inference_mode
    def __init__(self, source: ModelSource, options: ModelOptions) -> None:
        self._model = source.load(options)
        self._vocab_size = source.info.vocab_size
        self._stop_tokens = source.stop_tokens

    def logprobs(
        self,
        sequences: Iterable[Iterable[int]],
        temperature: float = 1.0,
        *,
        top_p: float = 1.0,
        top_k: int = 0,
    ) -> list[list[float]]:
        """For each sequence of ids, the log-probability of every token but the first."""
        given = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
        distribution = parse_values(GenerateOptions, given)
        return self._model.logprobs(
            id_lists(sequences, "sequences", self._vocab_size), **distribution
        )

    @outside_inference_mode
    def generate(
        self,
        prompts: Iterable[Iterable[int]],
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
        rows = [_engine.Row(tokens) for tokens in id_lists(prompts, "prompts", self._vocab_size)]
        replies = self._model.generate(rows, _engine.SamplingOptions(stop_tokens=stops, **sampling))
        return [Reply.of(reply) for reply in replies]


def id_lists(sequences: Iterable[Iterable[int]], name: str, vocab_size: int) -> list[list[int]]:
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
