"""SGLang's `/generate`."""

import itertools
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from inphase.serving import known_fields
from inphase.serving.answer import Answer
from inphase.serving.requests import Alternatives, Fields, Refusal, Sampler, Served
from inphase.serving.steering import MAX_TOP_LOGPROBS
from inphase.serving.structured import text_grammar

_USUAL_LIMIT = 128


class Generation:
    """The constructor validates the request."""

    def __init__(self, served: Served, payload: object) -> None:
        fields = Fields(payload).only(known_fields.GENERATE)
        parameters = Fields(fields.values.get("sampling_params", {}), "sampling_params")
        parameters.only(known_fields.SAMPLING_PARAMS)
        self._tokenizer = served.tokenizer if fields.get("return_text_in_logprobs", bool) else None
        if "input_ids" in fields.values:
            prompt = served.ids(fields.values["input_ids"], "input_ids")
        else:
            prompt = served.encode(fields.get("text", str, ""), add_special_tokens=True)
        self.streams = fields.get("stream", bool, False)
        self._has_logprobs = fields.get("return_logprob", bool, False)
        self._top_logprobs = fields.integer("top_logprobs_num", 0, high=MAX_TOP_LOGPROBS)
        if self._top_logprobs and not self._has_logprobs:
            raise Refusal("top_logprobs_num needs return_logprob")
        start = fields.integer("logprob_start_len", -1, low=-1, high=len(prompt))
        request = served.request(
            prompt,
            parameters.integer("max_new_tokens", _USUAL_LIMIT),
            parameters,
            "sampling_seed",
            score_from=start if self._has_logprobs and start >= 0 else None,
            name=fields.get("rid", str) or secrets.token_hex(16),
            grammar=text_grammar(served, parameters),
            top_logprobs=self._top_logprobs,
        )
        self.answer = Answer(
            request,
            served.source.tokenizer,
            skips_special_tokens=parameters.get("skip_special_tokens", bool, True),
            keeps_stop=parameters.get("no_stop_trim", bool, False),
        )

    async def whole(self, sampler: Sampler) -> dict[str, Any]:
        await self.answer.complete(sampler)
        return self._so_far()

    async def events(self, sampler: Sampler) -> AsyncGenerator[dict[str, Any], None]:
        async with aclosing(self.answer.follow(sampler)) as steps:
            async for _ in steps:
                yield self._so_far()

    def _so_far(self) -> dict[str, Any]:
        answer, latest = self.answer, self.answer.latest
        count = len(answer.tokens)
        meta_info: dict[str, Any] = {
            "id": answer.request.name,
            "finish_reason": self._finish_reason(),
            "prompt_tokens": len(answer.request.prompt),
            "completion_tokens": count,
            "cached_tokens": latest.cached_tokens,
            "weight_version": latest.version,
            "weight_versions": _version_spans(answer.versions, latest.version),
            "e2e_latency": answer.seconds,
        }
        if self._has_logprobs:
            start = answer.request.score_from
            scored = answer.request.prompt[-1 if start is None else start :]
            meta_info["input_token_logprobs"] = self._triples(
                [None, *answer.prompt_logprobs], scored
            )
            meta_info["output_token_logprobs"] = self._triples(answer.logprobs, answer.tokens)
        if self._top_logprobs:
            of_prompt = map(self._likeliest, answer.prompt_alternatives)
            meta_info["input_top_logprobs"] = [None, *of_prompt]
            meta_info["output_top_logprobs"] = [*map(self._likeliest, answer.alternatives[:count])]
        if latest.drafted:
            steps = max(count - latest.accepted, 1)
            meta_info |= {
                "spec_verify_ct": steps,
                "spec_accept_rate": latest.accepted / latest.drafted,
                "spec_accept_length": count / steps,
                "spec_accept_token_num": latest.accepted,
                "spec_draft_token_num": latest.drafted,
            }
        return {"text": answer.text, "output_ids": answer.tokens, "meta_info": meta_info}

    def _finish_reason(self) -> dict[str, Any] | None:
        details: dict[str, dict[str, Any]] = {
            "stop": {"matched": self.answer.matched},
            "length": {"length": len(self.answer.tokens)},
            "abort": {"message": "Aborted"},
        }
        finish = self.answer.finish
        return {"type": finish, **details[finish]} if finish else None

    def _likeliest(self, alternatives: Alternatives) -> list[list[Any]]:
        return self._triples([x for _, x in alternatives], [token for token, _ in alternatives])

    def _triples(self, logprobs: list[Any], tokens: list[int]) -> list[list[Any]]:
        return [
            [logprob, token, self._tokenizer and self._tokenizer.decode([token])]
            for logprob, token in zip(logprobs, tokens, strict=False)
        ]


def _version_spans(versions: list[str], current: str) -> list[dict[str, Any]]:
    """Which weights sampled which of the reply's tokens. Each end is exclusive."""
    spans, end = [], 0
    for version, run in itertools.groupby(versions):
        start, end = end, end + len(list(run))
        spans.append({"version": version, "start": start, "end": end})
    return spans or [{"version": current, "start": 0, "end": 0}]
