"""A request for samples, from the SDK's JSON to the sampler, and its result as protobuf."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import dataclass, field, replace

import numpy as np
from tinker import types
from tinker.proto import tinker_public_pb2 as wire

from inphase._engine import PAGE_TOKENS
from inphase.data.encoder import Encoder
from inphase.serving.requests import Fields, Refusal, Request, Sampler, Served
from inphase.serving.tinker.model_input import Chunk, ImageChunk, joined_chunks, refuse_chunk

MOST_SAMPLES = 1024
_NOT_SERVED = (
    *("topk_prompt_logprobs", "topk_sample_logprobs"),
    *("target_prompt_logprobs", "prompt_alt_tokens_k"),
)


def read_request(asked: types.SampleRequest, served: Served, encoder: Encoder) -> Request:
    for name in _NOT_SERVED:
        if getattr(asked, name):
            raise Refusal(f"this server does not give {name}")
    settings = asked.sampling_params
    if settings.max_tokens is not None and settings.max_tokens < 1:
        raise Refusal(f"max_tokens must be at least 1, got {settings.max_tokens}")
    tokens, images = joined_chunks(_chunks(asked.prompt), served, encoder)
    stops = [settings.stop] if isinstance(settings.stop, str) else [*(settings.stop or ())]
    fields = settings.model_dump() | {
        "stop": [each for each in stops if isinstance(each, str)],
        "stop_token_ids": [each for each in stops if isinstance(each, int)],
        "ignore_eos": settings.stop is not None and not stops,
    }
    scored = len(tokens) if asked.prompt_logprobs_last_n is None else asked.prompt_logprobs_last_n
    score_from = max(len(tokens) - 1 - max(scored, 0), 0) if asked.prompt_logprobs else None
    return served.request(
        tokens, settings.max_tokens, Fields(fields), "seed", score_from=score_from, images=images
    )


async def sample_group(request: Request, count: int, sampler: Sampler, served: Served) -> bytes:
    replies = [_Reply() for _ in range(count)]

    async def draw(index: int) -> None:
        own = request
        if index > 0:
            # The first reply's prefill leaves a long prompt in the prefix cache for the others.
            if len(request.prompt) > 2 * PAGE_TOKENS:
                await replies[0].has_begun.wait()
            own = replace(request, seed=_seed_of(request.seed, index), score_from=None)
        await replies[index].fill(own, sampler, served)

    try:
        async with asyncio.TaskGroup() as group:
            for index in range(count):
                group.create_task(draw(index))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None

    first = replies[0]
    message = wire.SampleResponse(prompt_cache_hit_tokens=first.cached_tokens)
    if request.score_from is not None:
        unscored = [math.nan] * (request.score_from + 1)
        message.prompt_logprobs = np.array(unscored + first.prompt_logprobs, np.float32).tobytes()
    for reply in replies:
        message.sequences.add(
            stop_reason=wire.STOP_REASON_STOP if reply.has_stopped else wire.STOP_REASON_LENGTH,
            tokens=np.array(reply.tokens, np.int32).tobytes(),
            logprobs=np.array(reply.logprobs, np.float32).tobytes(),
        )
    return bytes(message.SerializeToString())


def _seed_of(seed: int, index: int) -> int:
    """Callers count their seeds up, so those of a group must not."""
    return int(np.random.SeedSequence([seed, index]).generate_state(1, np.uint64)[0])


@dataclass
class _Reply:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    has_stopped: bool = False
    has_begun: asyncio.Event = field(default_factory=asyncio.Event)

    async def fill(self, request: Request, sampler: Sampler, served: Served) -> None:
        """A stop string ends the reply with the token that completes it."""
        # No token is shorter than a byte, so this many of the last ones hold any stop string.
        window = max((len(text.encode(errors="replace")) for text in request.stop_texts), default=0)
        async with aclosing(sampler(request)) as deltas:
            async for delta in deltas:
                self.has_begun.set()
                self.prompt_logprobs += delta.prompt_logprobs
                self.cached_tokens = delta.cached_tokens
                self.has_stopped = delta.finish == "stop"
                for token, logprob in zip(delta.tokens, delta.logprobs, strict=True):
                    self.tokens.append(token)
                    self.logprobs.append(logprob)
                    text = served.tokenizer.decode(self.tokens[-window - 1 :]) if window else ""
                    if any(stop in text for stop in request.stop_texts):
                        self.has_stopped = True
                        return
                if delta.finish == "abort":
                    raise Refusal("the request was aborted")


def _chunks(prompt: types.ModelInput) -> Iterator[Chunk]:
    for chunk in prompt.chunks:
        if isinstance(chunk, types.EncodedTextChunk):
            yield list(chunk.tokens)
        elif isinstance(chunk, types.ImageChunk):
            yield ImageChunk(chunk.data, chunk.expected_tokens)
        else:
            raise refuse_chunk(chunk.type)
