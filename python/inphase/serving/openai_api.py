"""OpenAI's completions, of text and of chats."""

import asyncio
import dataclasses
import itertools
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from inphase import chats
from inphase.encoder import Encoder
from inphase.files import Record
from inphase.serving.answer import Answer
from inphase.serving.reply_parts import Call, Parts, opens_thought, split_reply
from inphase.serving.requests import Fields, Refusal, Request, Sampler, Served
from inphase.template import Tools

MAX_CHOICES = 64
Json = dict[str, Any]


def model_list(name: str, served: Served) -> Json:
    model = {"id": name, "object": "model", "created": 0, "owned_by": "inphase"}
    return {"object": "list", "data": [model | {"max_model_len": served.context}]}


class Completion(ABC):
    """Making one checks the request."""

    kind = chunk_kind = "text_completion"

    def __init__(self, served: Served, fields: Fields, request: Request) -> None:
        self.streams = fields.get("stream", bool, False)
        self._served = served
        self._reports_usage = fields.get("stream_options", dict, {}).get("include_usage")
        self._head = {"id": f"cmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head["model"] = fields.get("model", str, "")
        seeds = ((request.seed + n) % 2**64 for n in range(fields.integer("n", 1, 1, MAX_CHOICES)))
        requests = (dataclasses.replace(request, seed=s, name=str(self._head["id"])) for s in seeds)
        self.answers = [Answer(each, served.tokenizer) for each in requests]

    async def whole(self, sampler: Sampler) -> Json:
        tasks = [asyncio.ensure_future(answer.complete(sampler)) for answer in self.answers]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        choices = [{"index": n, **self._choice(each)} for n, each in enumerate(self.answers)]
        return {**self._head, "object": self.kind, "choices": choices, "usage": self._usage()}

    async def events(self, sampler: Sampler) -> AsyncGenerator[Json, None]:
        head = {**self._head, "object": self.chunk_kind}
        for index, answer in enumerate(self.answers):
            news = self._follower(answer)
            async with aclosing(answer.follow(sampler)) as steps:
                async for _ in steps:
                    yield {**head, "choices": [{"index": index, **news()}]}
        if self._reports_usage:
            yield {**head, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _choice(self, answer: Answer) -> Json: ...

    @abstractmethod
    def _follower(self, answer: Answer) -> Callable[[], Json]:
        """Each call gives what is new since the last."""

    def _spelt(self, tokens: list[int]) -> list[str]:
        return [self._served.tokenizer.decode([token]) for token in tokens]

    def _usage(self) -> Json:
        first = self.answers[0]
        prompt, replies = len(first.request.prompt), sum(len(a.tokens) for a in self.answers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": replies,
            "total_tokens": prompt + replies,
            "prompt_tokens_details": {"cached_tokens": first.latest.cached_tokens},
        }


class TextCompletion(Completion):
    def __init__(self, served: Served, payload: object) -> None:
        fields = Fields(payload)
        fields.only_neutral({"suffix": "", "best_of": 1})
        given = fields.values.get("prompt", "")
        if isinstance(given, list) and len(given) == 1 and type(given[0]) is not int:
            (given,) = given
        prompt = (
            served.encode(given, add_special_tokens=True)
            if isinstance(given, str)
            else served.ids(given, "a prompt that is not one text")
        )
        self._has_logprobs = fields.integer("logprobs", None, high=1) is not None
        self._echoed = prompt if fields.get("echo", bool) else []
        score_from = 0 if self._has_logprobs and self._echoed else None
        limit = fields.integer("max_tokens", 16)
        request = served.request(prompt, limit, fields, "seed", score_from=score_from)
        super().__init__(served, fields, request)

    def _choice(self, answer: Answer) -> Json:
        return self._follower(answer)()

    def _follower(self, answer: Answer) -> Callable[[], Json]:
        echo = self._served.tokenizer.decode(self._echoed)
        characters = tokens = offset = 0

        def news() -> Json:
            nonlocal characters, tokens, offset
            text, logprobs = echo + answer.text, None
            if self._has_logprobs:
                words = self._spelt((self._echoed + answer.tokens)[tokens:])
                of_prompt = [None, *answer.prompt_logprobs] if self._echoed else []
                *starts, offset = itertools.accumulate(map(len, words), initial=offset)
                values = [*of_prompt, *answer.logprobs][tokens:]
                logprobs = {"tokens": words, "token_logprobs": values, "text_offset": starts}
                tokens += len(words)
            text, characters = text[characters:], len(text)
            return {"text": text, "logprobs": logprobs, "finish_reason": answer.finish}

        return news


class ChatCompletion(Completion):
    kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        served: Served,
        encoder: Encoder,
        payload: object,
        encode: Callable[[str], list[int]] | None = None,
    ) -> None:
        fields = Fields(payload)
        fields.only_neutral({"top_logprobs": 0, "response_format": {"type": "text"}})
        self._tools = _tools_of(fields)
        messages = chats.messages(
            Record("the request", {"messages": None} | fields.values), "messages"
        )
        variables = fields.get("chat_template_kwargs", dict, {})
        self.prompt_text = encoder.render_chat(messages, self._tools, variables)
        self._has_logprobs = fields.get("logprobs", bool, False)
        self._call_prefix = f"call_{secrets.token_hex(8)}"
        limit = fields.integer("max_completion_tokens", fields.integer("max_tokens", None, 1), 1)
        prompt = (encode or served.encode)(self.prompt_text)
        super().__init__(served, fields, served.request(prompt, limit, fields, "seed"))

    def message(self, answer: Answer) -> Json:
        parts = self._parts(answer)
        message: Json = {"role": "assistant", "content": parts.content}
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.calls:
            message["tool_calls"] = [self._call(n, call) for n, call in enumerate(parts.calls)]
        return message

    def _parts(self, answer: Answer) -> Parts:
        is_thinking = opens_thought(self.prompt_text)
        return split_reply(answer.text, is_thinking, self._tools, bool(answer.finish))

    def _call(self, index: int, call: Call) -> Json:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        return {"id": f"{self._call_prefix}_{index}", "type": "function", "function": function}

    def _ending(self, answer: Answer, first_token: int, has_calls: bool) -> Json:
        logprobs = None
        if self._has_logprobs:
            words = self._spelt(answer.tokens[first_token:])
            entries: list[Json] = [
                {"token": word, "logprob": logprob, "bytes": None, "top_logprobs": []}
                for word, logprob in zip(words, answer.logprobs[first_token:], strict=True)
            ]
            logprobs = {"content": entries}
        reason = "tool_calls" if has_calls and answer.finish == "stop" else answer.finish
        return {"logprobs": logprobs, "finish_reason": reason}

    def _choice(self, answer: Answer) -> Json:
        message = self.message(answer)
        return {"message": message, **self._ending(answer, 0, "tool_calls" in message)}

    def _follower(self, answer: Answer) -> Callable[[], Json]:
        sent, tokens = Parts("", "", []), 0

        def news() -> Json:
            nonlocal sent, tokens
            parts = self._parts(answer)
            calls = [{"index": n, **self._call(n, call)} for n, call in enumerate(parts.calls)]
            delta = {
                "role": None if tokens else "assistant",
                "reasoning_content": parts.reasoning[len(sent.reasoning) :],
                "content": parts.content[len(sent.content) :],
                "tool_calls": calls[len(sent.calls) :],
            }
            ending = self._ending(answer, tokens, bool(calls))
            sent, tokens = parts, len(answer.tokens)
            return {"delta": {name: value for name, value in delta.items() if value}, **ending}

        return news


def _tools_of(fields: Fields) -> Tools:
    tools = fields.get("tools", list, [])
    if not all(isinstance(tool, dict) for tool in tools):
        fields.refuse("tools", "a list of objects")
    choice = fields.values.get("tool_choice", "auto")
    if choice not in ("auto", "none"):
        raise Refusal('tool_choice must be "auto" or "none": the sampler cannot force a call')
    return chats.wrapped_tools(tools) if tools and choice == "auto" else None
