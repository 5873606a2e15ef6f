"""One reward with its retries. What still fails has no number, since a zero would mislead."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from inphase._engine import InputError
from inphase.config.rl_options import RewardOptions, is_url
from inphase.hf.source import ModelSource
from inphase.rewards.function import RewardFunction, find_reward
from inphase.rewards.graders import label_rule
from inphase.rewards.outcome import Outcome, outcome_of
from inphase.rewards.reward_model import RewardModel, names_a_model
from inphase.rewards.runners import Inbox, Raised, Runner, on_callers_thread, on_loop, on_thread
from inphase.rewards.user_code import located
from inphase.rewards.workers import InProcesses
from inphase.runtime.http_client import CONNECTIONS, seconds_before_retry
from inphase.runtime.messages import brief
from inphase.runtime.time_limits import Overdue
from inphase.sample import Sample

_WORKERS_WHEN_AHEAD = 4


class SingleReward:
    def __init__(
        self,
        choice: str | Callable[..., object],
        source: ModelSource,
        options: RewardOptions,
        args: object,
        runs_ahead: bool,
        inbox: Inbox,
    ) -> None:
        self.model = RewardModel(str(choice), source, options) if names_a_model(choice) else None
        if self.model is None:
            function = find_reward(choice, args)
        else:
            function = RewardFunction(str(choice), self.model.score)
        self._function = function
        self._by_group = options.group_reward or self.model is not None
        if function.grader and source.tokenizer is None:
            raise InputError(
                f"--reward {choice} reads text, but {source.name} has no tokenizer.json"
            )
        if options.group_reward and (function.grader or is_url(choice)):
            raise InputError(f"--group-reward needs a Python function, not {function.name}")
        self.name = function.name
        self.has_slime_signature = function.has_slime_signature
        self.label_rule = label_rule(function.name) if function.grader else None
        self.key = options.reward_key or (function.grader.key if function.grader else None)
        self.takes_groups = options.group_reward
        self.is_grader = function.grader is not None
        self._inbox = inbox
        self._options = options
        self._is_remote = is_url(choice)
        workers = 0 if self.model else options.reward_workers
        if workers is None:
            workers = _WORKERS_WHEN_AHEAD if runs_ahead and not function.is_async else 0
        self._processes: InProcesses | None = None
        self._run = self._make_runner(choice, args, workers)
        # Waiting for a turn does not count towards the time limit. InProcesses has its own queue.
        at_once = CONNECTIONS if self._is_remote else workers
        is_limited = at_once and self._processes is None
        self._turns = asyncio.Semaphore(at_once) if is_limited else nullcontext()

    async def score(self, samples: list[Sample]) -> list[Outcome]:
        """Sets each sample's `reward`, as the function returned it."""
        if self._by_group:
            return await self._keep_trying(samples)
        parts = await asyncio.gather(*(self._keep_trying([sample]) for sample in samples))
        return [outcome for (outcome,) in parts]

    def close(self) -> None:
        if self._processes is not None:
            self._processes.close()

    def _make_runner(self, choice: object, args: object, workers: int) -> Runner:
        call, seconds = self._function.call, self._options.reward_timeout
        if workers and isinstance(choice, str) and not self._is_remote:
            self._processes = InProcesses(choice, args, seconds, workers)
            return self._processes.run
        if self._function.is_async:
            return partial(on_loop, call, seconds)
        if workers:  # a function that has no name cannot be sent to another process
            return partial(on_thread, call, seconds)
        return partial(on_callers_thread, call, seconds, self._inbox)

    async def _keep_trying(self, samples: list[Sample]) -> list[Outcome]:
        outcomes = await self._try_once(samples)
        retries = 0
        while retries < self._options.reward_retries and any(each.failure for each in outcomes):
            retries += 1
            await asyncio.sleep(seconds_before_retry(retries) if self._is_remote else 0)
            outcomes = await self._try_once(samples)
        return [replace(each, retries=retries) for each in outcomes]

    async def _try_once(self, samples: list[Sample]) -> list[Outcome]:
        by_group = self._by_group
        try:
            async with self._turns:
                value = await self._run(samples if by_group else samples[0])
        except Overdue:
            seconds = self._options.reward_timeout
            return [Outcome(failure=f"took over --reward-timeout {seconds:g} s")] * len(samples)
        except Raised as raised:
            cause = raised.__cause__
            failure = f"raised {located(cause)}" if cause else str(raised)
            return [Outcome(failure=failure, cause=cause)] * len(samples)
        values = _as_list(value) if by_group else [value]
        if len(values) != len(samples):
            failure = f"must return a list of {len(samples)} rewards, but returned {brief(value)}"
            return [Outcome(failure=failure)] * len(samples)
        for sample, each in zip(samples, values, strict=True):
            sample.reward = each
        return [outcome_of(each, self.key) for each in values]


def _as_list(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else []
