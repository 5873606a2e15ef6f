"""A teacher behind SGLang's `/generate`, which scores the ids that it is sent."""

import asyncio
import math
from typing import Any

from inphase._engine import InputError
from inphase.rewards.user_code import name_of
from inphase.runtime.http_client import CONNECTIONS, check_url, post_json, seconds_before_retry
from inphase.runtime.time_limits import Overdue, within
from inphase.sample import Sample

_SECONDS = 600
_TRIES = 10


class RemoteTeacher:
    def __init__(self, url: str) -> None:
        check_url(url, "--teacher")
        self._url = url
        self._turns = asyncio.Semaphore(CONNECTIONS)

    async def score(self, sample: Sample) -> None:
        """Sets `teacher_log_probs`. Nothing can be learnt without them, so a failure is final."""
        payload = {
            "input_ids": sample.tokens,
            "sampling_params": {"temperature": 0, "max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": 0,
        }
        answer = await self._ask(payload)
        sample.teacher_log_probs = self._read(answer, sample)

    async def _ask(self, payload: dict[str, Any]) -> Any:
        for failures in range(_TRIES):
            await asyncio.sleep(seconds_before_retry(failures) if failures else 0)
            try:
                async with self._turns:
                    return await within(_SECONDS, post_json(self._url, payload))
            except (InputError, Overdue) as error:
                cause = str(error)
        raise InputError(f"--teacher {name_of(self._url)} failed {_TRIES} times: {cause}")

    def _read(self, answer: Any, sample: Sample) -> list[float]:
        first = len(sample.tokens) - sample.response_length
        try:
            entries = answer["meta_info"]["input_token_logprobs"]
            entries = entries[len(entries) - sample.response_length :]
            logprobs = [float(entry[0]) for entry in entries]
            fits = [entry[1] for entry in entries] == sample.tokens[first:]
        except (KeyError, IndexError, TypeError, ValueError):
            fits = False
        if not fits or not all(map(math.isfinite, logprobs)):
            raise InputError(
                f"--teacher {name_of(self._url)} did not answer with a finite log-probability "
                "for each id, in meta_info.input_token_logprobs"
            )
        return logprobs
