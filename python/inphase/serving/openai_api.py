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

from inphase.data.encoder import Encoder
from inphase.hf.images import LazyImage, Placed
from inphase.serving import known_fields
from inphase.serving.answer import Answer
from inphase.serving.chat_images import ChatImages
from inphase.serving.chat_prompt import ChatPrompt
from inphase.serving.harmony import open_header, split_harmony
from inphase.serving.reply_parts import Parts, asks_for_bare_calls, split_reply
from inphase.serving.requests import Fields, Refusal, Request, Sampler, Served
from inphase.serving.steering import MAX_TOP_LOGPROBS
from inphase.serving.structured import text_grammar
from inphase.serving.tool_calls import Call

MAX_CHOICES = 64
Json = dict[str, Any]


def model_list(name: str, served: Served) -> Json:
    model = {
        "object": "model",
        "created": 0,
        "owned_by": "inphase",
        "max_model_len": served.context,
    }
    return {"object": "list", "data": [{"id": id, **model} for id in served.adapters or [name]]}


class Completion(ABC):
    """The constructor validates the request."""

    kind = chunk_kind = "text_completion"

    def __init__(
        self, served: Served, fields: Fields, request: Request, has_markers: bool = False
    ) -> None:
        self.streams = fields.get("stream", bool, False)
        self._served = served
        options = Fields(fields.get("stream_options", dict, {})).only(known_fields.STREAM_OPTIONS)
        self._reports_usage = options.get("include_usage", bool, False)
        self._reports_all_usage = options.get("continuous_usage_stats", bool, False)
        self._has_ids = fields.get("return_token_ids", bool, False)
        name = fields.get("rid", str) or fields.get("request_id", str)
        self._head = {"id": name or f"cmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head["model"] = fields.get("model", str, "")
        seeds = ((request.seed + n) % 2**64 for n in range(fields.integer("n", 1, 1, MAX_CHOICES)))
        requests = (dataclasses.replace(request, seed=s, name=str(self._head["id"])) for s in seeds)
        # The markers of calls and channels may be special tokens.
        skips = fields.get("skip_special_tokens", bool, False) and not has_markers
        keeps = fields.get("include_stop_str_in_output", bool) or fields.get("no_stop_trim", bool)
        self.answers = [Answer(each, served.tokenizer, skips, bool(keeps)) for each in requests]

    async def whole(self, sampler: Sampler) -> Json:
        tasks = [asyncio.ensure_future(answer.complete(sampler)) for answer in self.answers]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        choices = [
            {"index": index, **self._choice(answer), **self._ids(answer, 0)}
            for index, answer in enumerate(self.answers)
        ]
        whole = {**self._head, "object": self.kind, "choices": choices, "usage": self._usage()}
        return whole | self._prompt_ids()

    async def events(self, sampler: Sampler) -> AsyncGenerator[Json, None]:
        head = {**self._head, "object": self.chunk_kind}
        for index, answer in enumerate(self.answers):
            news, sent = self._follower(answer), 0
            async with aclosing(answer.follow(sampler)) as steps:
                async for _ in steps:
                    choice = {"index": index, **news(), **self._ids(answer, sent)}
                    more = {"usage": self._usage()} if self._reports_all_usage else {}
                    more |= {} if sent else self._prompt_ids()
                    yield {**head, "choices": [choice], **more}
                    sent = len(answer.tokens)
        if self._reports_usage:
            yield {**head, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _choice(self, answer: Answer) -> Json: ...

    @abstractmethod
    def _follower(self, answer: Answer) -> Callable[[], Json]:
        """Each call gives what is new since the last."""

    def _prompt_ids(self) -> Json:
        """vLLM has them beside a chat's choices, and within a text's; here they are in both."""
        return {"prompt_token_ids": self.answers[0].request.prompt} if self._has_ids else {}

    def _ids(self, answer: Answer, first: int) -> Json:
        ids = {"token_ids": answer.tokens[first:]} if self._has_ids else {}
        return ids if first else ids | self._prompt_ids()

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
        fields = Fields(payload).only(known_fields.COMPLETION)
        given = fields.values.get("prompt", "")
        if isinstance(given, list) and len(given) == 1 and type(given[0]) is not int:
            (given,) = given
        prompt = (
            served.encode(given, fields.get("add_special_tokens", bool, True))
            if isinstance(given, str)
            else served.ids(given, "a prompt that is not one text")
        )
        alternatives = fields.integer("logprobs", None, high=MAX_TOP_LOGPROBS)
        self._has_alternatives = bool(alternatives)
        self._has_logprobs = alternatives is not None
        self._echoed = prompt if fields.get("echo", bool) else []
        score_from = 0 if self._has_logprobs and self._echoed else None
        limit = fields.integer("max_tokens", 16)
        request = served.request(
            prompt,
            limit,
            fields,
            "seed",
            None,
            text_grammar(served, fields),
            alternatives or 0,
            score_from=score_from,
        )
        super().__init__(served, fields, request)

    def _choice(self, answer: Answer) -> Json:
        return self._follower(answer)()

    def _follower(self, answer: Answer) -> Callable[[], Json]:
        echo = self._served.tokenizer.decode(self._echoed)
        characters = tokens = offset = 0

        def news() -> Json:
            nonlocal characters, tokens, offset
            text = echo + answer.text
            logprobs: Json | None = None
            if self._has_logprobs:
                words = self._spelt((self._echoed + answer.tokens)[tokens:])
                of_prompt = [None, *answer.prompt_logprobs] if self._echoed else []
                *starts, offset = itertools.accumulate(map(len, words), initial=offset)
                values = [*of_prompt, *answer.logprobs][tokens:]
                logprobs = {"tokens": words, "token_logprobs": values, "text_offset": starts}
                if self._has_alternatives:
                    likeliest = self._likeliest(answer, tokens)
                    logprobs["top_logprobs"] = likeliest[: len(words)]
                tokens += len(words)
            text, characters = text[characters:], len(text)
            return {"text": text, "logprobs": logprobs, "finish_reason": answer.finish}

        return news

    def _likeliest(self, answer: Answer, first: int) -> list[dict[str, float] | None]:
        """Tokens that are spelt alike share a key, which goes to the likeliest of them."""
        of_prompt = [None, *answer.prompt_alternatives] if self._echoed else []
        decode, found = self._served.tokenizer.decode, []
        for place in [*of_prompt, *answer.alternatives][first:]:
            by_text: dict[str, float] = {}
            for token, logprob in place or ():
                by_text.setdefault(decode([token]), logprob)
            found.append(None if place is None else by_text)
        return found


class ChatCompletion(Completion):
    kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        served: Served,
        encoder: Encoder,
        payload: object,
        encode: Callable[[str, list[LazyImage]], tuple[list[int], Placed]] | None = None,
        images: ChatImages | None = None,
    ) -> None:
        fields = Fields(payload).only(known_fields.CHAT)
        images = images or ChatImages(served, encoder)
        self._prompt = ChatPrompt(fields, encoder, images)
        shown = self._prompt.images
        self.prompt_text = self._prompt.text
        self._has_bare_calls = asks_for_bare_calls(self.prompt_text)
        self._harmony_header = open_header(self.prompt_text)
        self._most_calls = None if fields.get("parallel_tool_calls", bool, True) else 1
        self._splits_reasoning = fields.get("separate_reasoning", bool, True)
        self._shows_reasoning = fields.get("include_reasoning", bool, True)
        self._has_logprobs = fields.get("logprobs", bool, False)
        top_logprobs = fields.integer("top_logprobs", 0, high=MAX_TOP_LOGPROBS)
        if top_logprobs and not self._has_logprobs:
            raise Refusal("top_logprobs needs logprobs to be true")
        self._call_prefix = f"call_{secrets.token_hex(8)}"
        limit = fields.integer("max_completion_tokens", fields.integer("max_tokens", None, 1), 1)
        adds_special_tokens = fields.get("add_special_tokens", bool, False)
        if encode and not adds_special_tokens:
            prompt, self.placed = encode(self.prompt_text, shown)
        else:
            ids = served.encode(self.prompt_text, adds_special_tokens)
            prompt, self.placed = images.expand(ids, shown)
        ending, grammar = encoder.unstopped_ending(), self._prompt.grammar(served)
        request = served.request(prompt, limit, fields, "seed", ending, grammar, top_logprobs)
        request = dataclasses.replace(request, images=images.load(self.placed))
        has_markers = bool(self._prompt.tools) or self._harmony_header is not None
        super().__init__(served, fields, request, has_markers)

    def message(self, answer: Answer) -> Json:
        parts = self._parts(answer)
        message: Json = {"role": "assistant", "content": parts.content}
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.calls:
            message["tool_calls"] = [self._call(n, call) for n, call in enumerate(parts.calls)]
        return message

    def _parts(self, answer: Answer) -> Parts:
        prompt, text, is_whole = self._prompt, answer.text, bool(answer.finish)
        is_thinking = prompt.is_thinking if self._splits_reasoning else None
        if self._harmony_header is None:
            parts = split_reply(text, is_thinking, prompt.tools, is_whole, self._has_bare_calls)
        else:
            parts = split_harmony(self._harmony_header + text, prompt.tools, is_whole)
        reasoning = parts.reasoning if self._shows_reasoning else ""
        return Parts(reasoning, parts.content, parts.calls[: self._most_calls])

    def _call(self, index: int, call: Call) -> Json:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        label = call.id or f"{self._call_prefix}_{index}"
        if "[AVAILABLE_TOOLS]" in self.prompt_text:  # Mistral's templates take only such an id back
            label = f"{self._call_prefix[-6:]}{index:03}"
        return {"id": label, "type": "function", "function": function}

    def _scored(self, token: int, logprob: float) -> Json:
        tokenizer = self._served.tokenizer
        known = tokenizer.token_bytes  # embeddings are padded beyond the vocabulary
        spelt = list(known[token]) if token < len(known) else []
        return {"token": tokenizer.decode([token]), "logprob": logprob, "bytes": spelt}

    def _scored_place(self, answer: Answer, place: int) -> Json:
        others = answer.alternatives[place] if answer.alternatives else []
        likeliest = [self._scored(*each) for each in others]
        return self._scored(answer.tokens[place], answer.logprobs[place]) | {
            "top_logprobs": likeliest
        }

    def _ending(self, answer: Answer, first_token: int, has_calls: bool) -> Json:
        logprobs = None
        if self._has_logprobs:
            places = range(first_token, len(answer.tokens))
            logprobs = {"content": [self._scored_place(answer, place) for place in places]}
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
