"""A reply as it grows: its tokens, its text, and the stop strings that end it."""

import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from inphase.hf.tokenizer import Tokenizer
from inphase.serving.requests import Alternatives, Delta, Finish, Request, Sampler


def unfinished_end(text: str, markers: Iterable[str]) -> int:
    """How many of the text's last characters may be the beginning of a marker."""
    sizes = (
        size
        for marker in markers
        for size in range(1, min(len(marker) - 1, len(text)) + 1)
        if marker[size - 1] == text[-1] and text.endswith(marker[:size])
    )
    return max(sizes, default=0)


class Answer:
    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer | None,
        skips_special_tokens: bool = False,
        keeps_stop: bool = False,
    ) -> None:
        self.request = request
        self.tokens: list[int] = []  # with those of any stop
        self.logprobs: list[float] = []
        self.versions: list[str] = []  # for each token
        self.prompt_logprobs: list[float] = []
        # With `top_logprobs`, one for each of those log-probabilities, and perhaps more:
        self.alternatives: list[Alternatives] = []
        self.prompt_alternatives: list[Alternatives] = []
        self.finish: Finish | None = None
        self.matched: int | str | None = None
        self.latest = Delta()
        self._tokenizer = tokenizer
        self._skips_special_tokens = skips_special_tokens
        self._keeps_stop = keeps_stop
        self._started = time.monotonic()
        self._text = ""
        self._window = self._decoded = 0  # token offsets: the context's start, and its end

    @property
    def text(self) -> str:
        """The text so far, less any end that may turn out to begin a stop string."""
        held = 0 if self.finish else unfinished_end(self._text, self.request.stop_texts)
        return self._text[: len(self._text) - held]

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    async def follow(self, sampler: Sampler) -> AsyncGenerator[None, None]:
        """Yields whenever there is more. Closing it ends the sampling."""
        async with aclosing(sampler(self.request)) as deltas:
            async for delta in deltas:
                self._take(delta)
                yield
                if self.finish:
                    return

    async def complete(self, sampler: Sampler) -> "Answer":
        async with aclosing(self.follow(sampler)) as steps:
            async for _ in steps:
                pass
        return self

    def _take(self, delta: Delta) -> None:
        self.latest = delta
        self.prompt_logprobs += delta.prompt_logprobs
        self.prompt_alternatives += delta.prompt_alternatives
        self.alternatives += delta.alternatives
        for token, logprob in zip(delta.tokens, delta.logprobs, strict=True):
            self.tokens.append(token)
            self.logprobs.append(logprob)
            self.versions.append(delta.version)
            if token in self.request.stop_tokens:
                self.finish, self.matched = "stop", token
                self._decode(len(self.tokens) - (not self._keeps_stop))
            elif self.request.stop_texts:
                self._decode(len(self.tokens))
            if self.finish:
                return
        self.finish = delta.finish
        self._decode(len(self.tokens))

    def _decode(self, end: int) -> None:
        """A token's text depends on the one before it, so that is decoded again."""
        if self._tokenizer is None or end <= self._decoded:
            return
        known, more = (
            self._tokenizer.decode(self.tokens[self._window : last], self._skips_special_tokens)
            for last in (self._decoded, end)
        )
        if more.endswith("\ufffd") and not self.finish:  # the next token may complete a character
            return
        self._window, self._decoded = self._decoded, end
        start = len(self._text)
        self._text += more[len(known) :]
        places = {
            text: self._text.find(text, max(start - len(text), 0))
            for text in self.request.stop_texts
        }
        if found := [(place, text) for text, place in places.items() if place >= 0]:
            place, text = min(found)
            self.finish, self.matched = "stop", text
            self._text = self._text[: place + len(text) * self._keeps_stop]
