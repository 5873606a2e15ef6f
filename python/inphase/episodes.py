"""Runs a generate hook for every sample at once, and batches what the hooks ask of the sampler."""

import asyncio
import inspect
import itertools
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from inphase import _engine, background
from inphase._engine import InputError
from inphase.generate_route import GenerateRoute, current_sampler
from inphase.messages import brief
from inphase.rewards.reward import outcome_of
from inphase.sample import Sample
from inphase.sample_maker import SampleMaker
from inphase.stopping import StopRequest
from inphase.user_code import Hook

# Seconds that requests wait for the hooks that are busy with something else, such as a tool.
_PATIENCE = 1.0
_MOMENT = 0.02


@dataclass(frozen=True)
class _Request:
    episode: int
    row: _engine.Row
    reply: Future[_engine.Reply] = field(default_factory=Future)


class Episodes:
    def __init__(
        self,
        choice: str | Callable[..., object],
        args: object,
        maker: SampleMaker,
        route: GenerateRoute,
        stop: StopRequest,
        evaluation: bool = False,
    ) -> None:
        self._hook = Hook(choice, "--generate-hook", "sample, sampling_params", args)
        wants_to_know = "evaluation" in inspect.signature(self._hook.function).parameters
        self._keywords = {"evaluation": evaluation} if wants_to_know else {}
        self._maker = maker
        self._route = route
        self._stop = stop
        self._groups: list[_engine.Group] = []
        self._running: list[Future[Any]] = []
        self._events: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._asked: list[_Request] = []

    def start(self, groups: list[_engine.Group]) -> None:
        self.close()
        self._groups = groups
        for group, member in itertools.product(groups, range(self._maker.group_size)):
            episode = background.start(self._play(len(self._running), group, member))
            episode.add_done_callback(lambda _: self._events.put(None))
            self._running.append(episode)

    def converse(self, replies: list[_engine.Reply]) -> list[_engine.Row]:
        for request, reply in zip(self._asked, replies, strict=True):
            if request.reply.set_running_or_notify_cancel():
                request.reply.set_result(reply)
        # The order decides the random draws, and so must not depend on timing.
        self._asked = sorted(self._gather_requests(), key=lambda request: request.episode)
        return [request.row for request in self._asked]

    def finish(self) -> list[list[_engine.Sample]]:
        results = (episode.result() for episode in self._running)
        return [
            [
                self._piece(group, member, sample)
                for member in range(self._maker.group_size)
                for sample in self._listed(next(results))
            ]
            for group in self._groups
        ]

    def close(self) -> None:
        for episode in self._running:
            episode.cancel()
        self._running, self._asked, self._events = [], [], queue.SimpleQueue()

    async def _play(self, episode: int, group: _engine.Group, member: int) -> Any:
        events = self._events

        async def ask(row: _engine.Row) -> _engine.Reply:
            events.put(request := _Request(episode, row))
            return await asyncio.wrap_future(request.reply)

        current_sampler.set((self._route, ask))
        sample = self._maker.blank(group, member)
        parameters = self._route.parameters(group.max_new_tokens)
        result = self._hook(sample, parameters, **self._keywords)
        with self._hook.blamed():
            return await result if inspect.isawaitable(result) else result

    def _gather_requests(self) -> list[_Request]:
        requests: list[_Request] = []
        deadline = None
        while True:
            self._stop.raise_if_set()
            try:
                if request := self._events.get(timeout=_MOMENT):
                    requests.append(request)
                    deadline = deadline or time.monotonic() + _PATIENCE
            except queue.Empty:
                pass
            if not self._events.empty():
                continue
            waiting = {request.episode for request in requests}
            is_settled = True
            for number, episode in enumerate(self._running):
                if episode.done():
                    episode.result()  # a failure ends the run at once
                else:
                    is_settled &= number in waiting
            if is_settled or (deadline and time.monotonic() > deadline):
                return requests

    def _listed(self, result: Any) -> list[Sample]:
        samples = result if isinstance(result, list) else [result]
        if not samples or not all(isinstance(sample, Sample) for sample in samples):
            raise InputError(
                f"{self._hook.title} must return a Sample or a list of them, "
                f"but returned {brief(result)}"
            )
        return samples

    def _piece(self, group: _engine.Group, member: int, sample: Sample) -> _engine.Sample:
        with self._hook.blamed():
            tokens, length = self._route.checked_ids(sample.tokens), int(sample.response_length)
            if length == 0:
                tokens = group.prompt
            if not 0 <= length < len(tokens):
                raise InputError(
                    f"its sample has {len(tokens)} tokens, which leaves no prompt "
                    f"before a response_length of {length}"
                )
            mask = [int(bool(each)) for each in _per_token(sample, "loss_mask")]
            logprobs = [float(each) for each in _per_token(sample, "rollout_log_probs")]
            is_cut = sample.truncated or sample.status == Sample.Status.TRUNCATED
            is_usual = sample.status == Sample.Status.PENDING
            status = None if is_usual else sample.status.value
        if sample.reward is not None and not isinstance(sample.reward, dict):
            sample.reward = outcome_of(sample.reward, None).number
        texts = {"prompt": sample.prompt, "response": sample.response, "status": status}
        notes = self._maker.notes_on(group, sample, "", **texts)
        grade = _engine.Grade(0, bool(sample.remove_sample), [], notes)
        cut = len(tokens) - length
        reply = _engine.Reply(tokens[cut:], logprobs, is_cut)
        return _engine.Sample(tokens[:cut], reply, member, mask, grade)


def _per_token(sample: Sample, name: str) -> list[Any]:
    values = getattr(sample, name)
    if values is not None and len(values) != sample.response_length:
        raise InputError(
            f"its sample has {len(values)} entries in {name}, "
            f"but a response_length of {sample.response_length}"
        )
    return [] if values is None else list(values)
