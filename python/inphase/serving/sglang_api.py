"""SGLang's `/generate`."""

import itertools
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from inphase.serving.answer import Answer
from inphase.serving.requests import Fields, Refusal, Sampler, Served

_USUAL_LIMIT = 128
_PARAMETERS = {
    *("max_new_tokens", "temperature", "top_p", "top_k", "sampling_seed"),
    *("stop", "stop_token_ids", "ignore_eos", "skip_special_tokens", "no_stop_trim"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "min_p", "logit_bias"),
    *("n", "min_new_tokens", "spaces_between_special_tokens"),
}
_LACKING = {"return_routed_experts": False, "return_hidden_states": False, "top_logprobs_num": 0}
_LACKING |= dict.fromkeys(("image_data", "input_embeds", "lora_path", "token_ids_logprob"), False)


class Generation:
    """Making one checks the request."""

    def __init__(self, served: Served, payload: object) -> None:
        fields = Fields(payload)
        fields.only_neutral(_LACKING)
        parameters = Fields(fields.values.get("sampling_params", {}), "sampling_params")
        if unknown := parameters.values.keys() - _PARAMETERS:
            raise Refusal(f"the sampling parameter {min(unknown)} is not supported")
        parameters.only_neutral({"n": 1, "min_new_tokens": 0})
        if "input_ids" in fields.values:
            prompt = served.ids(fields.values["input_ids"], "input_ids")
        else:
            prompt = served.encode(fields.get("text", str, ""), add_special_tokens=True)
        self.streams = fields.get("stream", bool, False)
        self._has_logprobs = fields.get("return_logprob", bool, False)
        start = fields.integer("logprob_start_len", -1, low=-1, high=len(prompt))
        request = served.request(
            prompt,
            parameters.integer("max_new_tokens", _USUAL_LIMIT),
            parameters,
            "sampling_seed",
            score_from=start if self._has_logprobs and start >= 0 else None,
            name=fields.get("rid", str) or secrets.token_hex(16),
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
            "weight_versions": [
                [v, len(list(run))] for v, run in itertools.groupby(answer.versions)
            ],
            "e2e_latency": answer.seconds,
        }
        if self._has_logprobs:
            start = answer.request.score_from
            scored = answer.request.prompt[-1 if start is None else start :]
            meta_info["input_token_logprobs"] = _triples([None, *answer.prompt_logprobs], scored)
            meta_info["output_token_logprobs"] = _triples(answer.logprobs, answer.tokens)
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


def _triples(logprobs: list[Any], tokens: list[int]) -> list[list[Any]]:
    return [[logprob, token, None] for logprob, token in zip(logprobs, tokens, strict=False)]
