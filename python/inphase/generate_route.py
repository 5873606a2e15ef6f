"""SGLang's `/generate`, as a generate hook reaches it within the training process."""

import operator
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from inphase import _engine
from inphase._engine import InputError
from inphase.messages import brief
from inphase.options import SamplingOptions
from inphase.source import ModelSource
from inphase.tokenizer import Tokenizer

# The address in the hooks' `args`. No name under .invalid resolves, so nothing can be sent there.
HOST, PORT = "sampler.invalid", 80
_LAYOUT_ONLY = ("no_stop_trim", "spaces_between_special_tokens", "sampling_seed")

Ask = Callable[[_engine.Row], Awaitable[_engine.Reply]]
current_sampler: ContextVar[tuple["GenerateRoute", Ask]] = ContextVar("current_sampler")


@dataclass(frozen=True)
class GenerateRoute:
    source: ModelSource
    options: SamplingOptions
    max_length: int

    def parameters(self, max_new_tokens: int) -> dict[str, Any]:
        return {
            "temperature": self.options.temperature,
            "top_p": self.options.top_p,
            "top_k": self.options.top_k or -1,
            "max_new_tokens": max_new_tokens,
            "stop": None,
            "stop_token_ids": None,
            "skip_special_tokens": False,
            "no_stop_trim": True,
            "spaces_between_special_tokens": False,
        }

    def checked_ids(self, ids: Any) -> list[int]:
        tokens = [operator.index(token) for token in ids]
        size = self.source.info.vocab_size
        if strays := [token for token in tokens if not 0 <= token < size]:
            raise InputError(f"the id {strays[0]} is outside the model's vocabulary of {size}")
        return tokens

    async def answer(self, payload: dict[str, Any], ask: Ask) -> dict[str, Any]:
        parameters = self._checked_parameters(payload.get("sampling_params") or {})
        if payload.get("input_ids") is not None:
            prompt = self.checked_ids(payload["input_ids"])
        else:
            prompt = self.checked_ids(self.tokenizer.encode(payload.get("text") or ""))
        if not prompt:
            raise InputError("a request to the sampler needs input_ids or text")
        limit = min(parameters["max_new_tokens"], self.max_length - len(prompt))
        reply = _engine.Reply([], [], truncated=True)
        if limit > 0:
            reply = await ask(_engine.Row(prompt, max_new_tokens=limit))
        early = self._first_stop(reply.tokens, parameters)
        tokens = reply.tokens[:early]
        finish: dict[str, Any] = {"type": "length", "length": len(tokens)}
        if early or not reply.truncated:
            finish = {"type": "stop", "matched": tokens[-1]}
        scored = zip(reply.logprobs, tokens, strict=False)
        decoder = self.source.tokenizer
        return {
            "text": decoder.decode(tokens, parameters["skip_special_tokens"]) if decoder else "",
            "output_ids": tokens,
            "meta_info": {
                "finish_reason": finish,
                "prompt_tokens": len(prompt),
                "completion_tokens": len(tokens),
                "cached_tokens": 0,
                "output_token_logprobs": [[logprob, token, None] for logprob, token in scored],
            },
        }

    @property
    def tokenizer(self) -> Tokenizer:
        if self.source.tokenizer is None:
            raise InputError(f"{self.source.name} has no tokenizer.json, so text cannot be used")
        return self.source.tokenizer

    def _checked_parameters(self, given: dict[str, Any]) -> dict[str, Any]:
        usual = self.parameters(self.options.max_new_tokens)
        for name, value in given.items():
            if name not in usual and name not in _LAYOUT_ONLY:
                raise InputError(f"the sampling parameter {name} is not supported")
            # The trainer scores the distribution that the options give.
            if name in ("temperature", "top_p", "top_k") and value != usual[name]:
                raise InputError(
                    f"a request asks for {name} {brief(value)}, "
                    f"but the run samples with {usual[name]}"
                )
        return usual | {name: value for name, value in given.items() if value is not None}

    def _first_stop(self, tokens: list[int], parameters: dict[str, Any]) -> int | None:
        """How many tokens it takes to reach one of the request's own stops."""
        ids, texts = parameters["stop_token_ids"] or [], parameters["stop"] or []
        texts = [texts] if isinstance(texts, str) else texts
        longest = max((len(text.encode()) for text in texts), default=0)
        for end, token in enumerate(tokens, start=1):
            tail = self.tokenizer.decode(tokens[max(end - longest - 1, 0) : end]) if texts else ""
            if token in ids or any(text in tail for text in texts):
                return end
        return None
