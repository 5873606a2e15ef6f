"""One episode's line to the sampler, which remembers every turn."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from inphase import _engine
from inphase.hf.images import LazyImage
from inphase.sample import Sample
from inphase.serving.requests import Delta, Request


@dataclass(frozen=True)
class Turn:
    prompt: list[int]
    reply: _engine.Reply
    version: int | None = None  # of the weights, if they were not the run's present ones
    grammar: str = ""


@dataclass(eq=False)
class Episode:
    number: int  # among all of the run's
    group: _engine.Group
    sample: Sample  # with what its row gives
    ask: Callable[["Episode", _engine.Row], Awaitable[Turn]]
    row_images: Sequence[LazyImage] = ()
    turns: list[Turn] = field(default_factory=list)
    requests: int = 0
    # For each sample that a chat's runner returns, the images among its tokens.
    segment_images: list[Sequence[_engine.Image]] = field(default_factory=list)

    async def reply_to(
        self, prompt: list[int], limit: int, images: Sequence[_engine.Image] = (), grammar: str = ""
    ) -> _engine.Reply:
        self.requests += 1
        turn = await self.ask(
            self, _engine.Row(prompt, max_new_tokens=limit, images=images, grammar=grammar)
        )
        self.turns.append(replace(turn, grammar=grammar))
        return turn.reply

    async def sampler(self, request: Request) -> AsyncGenerator[Delta, None]:
        """The distribution is the run's, since that is what the trainer scores."""
        if request.max_new_tokens == 0:
            yield Delta(finish="length")
            return
        grammar = request.grammar.text if request.grammar else ""
        reply = await self.reply_to(request.prompt, request.max_new_tokens, request.images, grammar)
        yield Delta(reply.tokens, reply.logprobs, "length" if reply.truncated else "stop")

    def turns_within(self, tokens: list[int]) -> list[Turn]:
        """Those that sampled a part of these tokens, in order."""

        def begins(turn: Turn) -> bool:
            start = turn.prompt + turn.reply.tokens[:1]
            return tokens[: len(start)] == start

        return sorted(filter(begins, self.turns), key=lambda turn: len(turn.prompt))


class EpisodeRunner(Protocol):
    title: str

    async def play(self, episode: Episode) -> object:
        """Should return a Sample, or a list of them."""

    async def close(self) -> None: ...
