"""A teacher behind SGLang's `/generate`, which scores the ids that it is sent."""

import asyncio
import math
from typing import Any

from inphase._engine import InputError
from inphase.config.rl_options import AdvantageOptions
from inphase.rewards.user_code import name_of
from inphase.runtime.http_client import CONNECTIONS, check_url, post_json, seconds_before_retry
from inphase.runtime.messages import brief
from inphase.runtime.time_limits import Overdue, within
from inphase.sample import Sample

_SECONDS = 600
_TRIES = 10


class RemoteTeacher:
    """One server, or one of several by the name in each row's metadata."""

    def __init__(self, options: AdvantageOptions) -> None:
        self._usual_url = str(options.teacher)
        self._urls = {name: str(url) for name, url in (options.teacher_urls or {}).items()}
        self._key = options.teacher_key
        check_url(self._usual_url, "--teacher")
        for name, url in self._urls.items():
            check_url(url, f"--teacher-urls {brief(name)}")
        self._turns = asyncio.Semaphore(CONNECTIONS)

    async def score(self, sample: Sample) -> None:
        """Sets `teacher_log_probs`. Nothing can be learnt without them, so a failure is final."""
        payload = {
            "input_ids": sample.tokens,
            "sampling_params": {"temperature": 0, "max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": 0,
        }
        url = self._urls.get(str((sample.metadata or {}).get(self._key)), self._usual_url)
        sample.teacher_log_probs = self._read(url, await self._ask(url, payload), sample)

    async def _ask(self, url: str, payload: dict[str, Any]) -> Any:
        for failures in range(_TRIES):
            await asyncio.sleep(seconds_before_retry(failures) if failures else 0)
            try:
                async with self._turns:
                    return await within(_SECONDS, post_json(url, payload))
            except (InputError, Overdue) as error:
                cause = str(error)
        raise InputError(f"--teacher {name_of(url)} failed {_TRIES} times: {cause}")

    def _read(self, url: str, answer: Any, sample: Sample) -> list[float]:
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
                f"--teacher {name_of(url)} did not answer with a finite log-probability "
                "for each id, in meta_info.input_token_logprobs"
            )
        return logprobs
