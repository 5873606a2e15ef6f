"""The engine's sampling options, from a command's."""

from dataclasses import replace
from typing import Any, TypeVar

from inphase import _engine
from inphase._engine import InputError
from inphase.encoder import Encoder
from inphase.messages import say
from inphase.options import EvalOptions, GenerateOptions, TrainOptions
from inphase.serve_options import ServeOptions
from inphase.source import ModelSource

Options = TypeVar("Options", TrainOptions, EvalOptions, GenerateOptions)


def stopping_where_taught(options: Options, encoder: Encoder) -> Options:
    """A base model does not know the token with which a chat template ends a reply."""
    ending = encoder.unstopped_ending()
    if ending is None or ending in options.stop_token_ids:
        return options
    say(f"the chat template ends a reply with the token {ending}, so the model will stop there")
    return replace(options, stop_token_ids=(*options.stop_token_ids, ending))


def mention_endless_template(encoder: Encoder) -> None:
    if encoder.uses_template and encoder.turn_ending() is None:
        say(
            "the chat template ends a reply with no special token of this tokenizer, so it does "
            "not teach the model to stop; put {{ eos_token }} after an assistant's text"
        )


def sampling_options(
    options: TrainOptions | EvalOptions | GenerateOptions,
    source: ModelSource,
    group_size: int = 1,
) -> _engine.SamplingOptions:
    for token in options.stop_token_ids:
        if token >= source.info.vocab_size:
            raise InputError(
                f"--stop-token-ids has {token}, but the model has {source.info.vocab_size} tokens"
            )
    return _engine.SamplingOptions(
        max_new_tokens=options.max_new_tokens,
        group_size=group_size,
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=options.top_k,
        stop_tokens=[*source.stop_tokens, *options.stop_token_ids],
        seed=options.seed,
        **engine_settings(options),
    )


def engine_settings(
    options: TrainOptions | EvalOptions | GenerateOptions | ServeOptions,
) -> dict[str, Any]:
    """Those that concern speed and memory."""
    return {
        "max_sequences": options.max_sequences,
        "prefill_tokens": options.microbatch_tokens,
        "cache_bytes": int(options.cache_gib * 2**30),
        "graphs": options.cuda_graphs,
        "speculate": options.speculate,
        "draft_tokens": options.draft_tokens,
        "draft_batch": options.draft_batch,
    }
