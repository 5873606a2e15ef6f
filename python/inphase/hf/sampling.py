"""The engine's sampling options, from a command's."""

from typing import Any

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import (
    EvalOptions,
    GenerateOptions,
    SamplingOptions,
    TrainerOptions,
    TrainOptions,
)
from inphase.config.serve_options import ServeOptions
from inphase.hf.grammars import format_rule, grammars_of, regex_rule
from inphase.hf.source import ModelSource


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
    sampling = _engine.SamplingOptions(
        max_new_tokens=options.max_new_tokens,
        group_size=group_size,
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=options.top_k,
        stop_tokens=[*source.stop_tokens, *options.stop_token_ids],
        seed=options.seed,
        **engine_settings(options),
    )
    if options.stop:
        if source.tokenizer is None:
            raise InputError("--stop needs a tokenizer.json, which the model lacks")
        texts = [text.encode(errors="replace") for text in options.stop]
        sampling.stop_at_texts(texts, source.tokenizer.token_bytes)
    if source.tokenizer is not None and source.stop_tokens:  # an episode may ask at any turn
        sampling.read_grammars_with(grammars_of(source, options.stop_token_ids).for_engine())
    return sampling


def answer_rule_of(options: SamplingOptions) -> str | None:
    """The rule that every answer must follow, or None if they are free."""
    if options.regex and options.response_format:
        raise InputError("give --regex or --response-format, not both")
    if options.response_format:
        return format_rule(options.response_format)
    return regex_rule(options.regex) if options.regex else None


def engine_settings(
    options: TrainerOptions | EvalOptions | GenerateOptions | ServeOptions,
) -> dict[str, Any]:
    """The sampler's settings for speed and memory."""
    return {
        "max_sequences": options.max_sequences,
        "prefill_tokens": options.pass_tokens,
        "cache_bytes": int(options.cache_gib * 2**30),
        "graphs": options.cuda_graphs,
        "speculate": options.speculate,
        "draft_tokens": options.draft_tokens,
        "draft_batch": options.draft_batch,
    }
