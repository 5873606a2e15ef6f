"""Rewards and filters groups of samples concurrently, while sampling goes on."""

import asyncio
import queue
import time
import zlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from inphase import _engine
from inphase._engine import InputError
from inphase.config.rl_options import RewardOptions
from inphase.data.dataset import Example
from inphase.rewards.filters import Filter
from inphase.rewards.outcome import Outcome, outcome_of
from inphase.rewards.reward import Reward
from inphase.rewards.runners import Inbox
from inphase.rewards.sample_maker import Extras, SampleMaker
from inphase.rewards.tally import Tally, by_episode, data_source_of
from inphase.rewards.teacher import RemoteTeacher
from inphase.runtime import background
from inphase.runtime.messages import brief, say
from inphase.runtime.redaction import redacted, storable
from inphase.runtime.stopping import StopRequest
from inphase.sample import Sample

_MOMENT = 0.02  # seconds
_FAILURES_TOLD = 3
_REPETITION_WINDOW = 10_000  # characters

# Is told of each group: its row, its episodes that have a reward, and whether it is dropped.
Note = Callable[[_engine.Group, Example, list[Outcome], bool], None]


@dataclass(frozen=True)
class _Case:
    group: _engine.Group
    samples: list[Sample]
    outcomes: Future[list[Outcome]]


class Judge:
    def __init__(
        self,
        maker: SampleMaker,
        reward: Reward | None,
        options: RewardOptions,
        window: int,  # the samples over which failures are counted
        stop: StopRequest,
        dynamic_filter: Filter | None = None,
        teacher: RemoteTeacher | None = None,
        needs_rewards: bool = True,
        note: Note | None = None,
    ) -> None:
        self._maker = maker
        self._reward = reward
        self._options = options
        self._stop = stop
        self._filter = dynamic_filter
        self._teacher = teacher
        self._needs_rewards = needs_rewards
        self._note = note
        self._inbox = reward.inbox if reward else Inbox()
        self._cases: dict[int, _Case] = {}
        self._recent: deque[bool] = deque(maxlen=window)
        self._failures = 0
        self._tally = Tally()
        self._pulse = background.Pulse()

    def submit(self, group: _engine.Group) -> None:
        samples = self._maker.samples_of(group)
        outcomes = background.start(self._score(samples))
        outcomes.add_done_callback(lambda _: self._inbox.put(lambda: None))
        self._cases[group.id] = _Case(group, samples, outcomes)

    def withdraw(self, id: int) -> None:
        self._maker.forget(id)
        if case := self._cases.pop(id, None):
            case.outcomes.cancel()

    def close(self) -> None:
        for id in list(self._cases):
            self.withdraw(id)
        if self._reward is not None:
            self._reward.close()

    def verdicts(self, awaited: list[int]) -> list[_engine.Verdict]:
        self._work(awaited)
        ready = [id for id, case in self._cases.items() if case.outcomes.done()]
        if awaited and not ready and self._pulse.seconds_blocked() > self._options.reward_timeout:
            raise InputError(
                f"an async reward or hook has run for over {self._options.reward_timeout:g} s "
                "without awaiting, and holds up all others; give the reward --reward-workers"
            )
        return [self._verdict(self._cases.pop(id)) for id in ready]

    def _work(self, awaited: list[int]) -> None:
        """Runs queued reward calls on this thread, briefly or until the awaited groups are done."""
        end = time.monotonic() + _MOMENT
        last = self._cases[awaited[-1]].outcomes if awaited else None
        while (left := end - time.monotonic()) > 0:
            try:
                call = self._inbox.get(block=last is not None and not last.done(), timeout=left)
            except queue.Empty:
                return
            call()
            # Ctrl-C also kills programs that a reward has started, so its result is suspect.
            self._stop.raise_if_set()

    async def _score(self, samples: list[Sample]) -> list[Outcome]:
        asked = [s for s in samples if s.reward is None and s.status != Sample.Status.ABORTED]
        if self._reward and self._reward.takes_groups and asked:
            asked = samples
        if self._teacher is not None:
            await asyncio.gather(*map(self._teacher.score, samples))
        scored = await self._reward.score(asked) if self._reward and asked else []
        by_sample = dict(zip(map(id, asked), scored, strict=False))
        return [by_sample.get(id(sample)) or self._unasked(sample) for sample in samples]

    def _unasked(self, sample: Sample) -> Outcome:
        if sample.status == Sample.Status.ABORTED:
            cause = self._maker.cause_of_abort(sample)
            return Outcome(failure=f"is missing, as the episode {cause},")
        if sample.reward is None and not self._needs_rewards:
            return Outcome(0.0)
        if sample.reward is None:
            ending = "ran into a limit" if sample.truncated else "ended"
            return Outcome(failure=f"is missing, as the episode {ending} without one,")
        return outcome_of(
            sample.reward, self._reward.key if self._reward else self._options.reward_key
        )

    def _verdict(self, case: _Case) -> _engine.Verdict:
        group, outcomes = case.group, case.outcomes.result()
        rewarded = []
        for sample, outcome in zip(case.samples, outcomes, strict=True):
            self._account_for(group, sample, outcome)
            if outcome.failure or not isinstance(sample.reward, dict):
                sample.reward = None if outcome.failure else outcome.number
            if not outcome.failure:
                rewarded.append(sample)
        reason = self._filter.drop_reason(rewarded) if self._filter else ""
        self._maker.check_masks(group, case.samples, "the reward or the filter")
        extras = [
            earlier | self._extras(group, sample, outcome)
            for earlier, sample, outcome in zip(
                self._maker.extras_of(group), case.samples, outcomes, strict=True
            )
        ]
        carried = self._maker.keep(group, extras, may_be_saved=False)
        if reason:
            self._maker.forget(group.id)
        grades = [
            self._grade(*parts) for parts in zip(case.samples, outcomes, carried, strict=True)
        ]
        counts: dict[str, float] = {
            "rollout/reward_failures": len(outcomes) - len(rewarded),
            "rollout/reward_retries": sum(outcome.retries for outcome in outcomes),
        }
        episodes = by_episode((each.member for each in group.samples), outcomes)
        example = self._maker.data.examples[group.row]
        if not reason:
            counts |= self._tally.sums(episodes, data_source_of(example.metadata))
        if self._note is not None:
            self._note(group, example, episodes, bool(reason))
        return _engine.Verdict(group.id, grades, reason, counts)

    def _extras(self, group: _engine.Group, sample: Sample, outcome: Outcome) -> Extras:
        return self._maker.extras_in(
            group,
            sample,
            failure=storable(outcome.failure) or None,
            culprit=outcome.culprit or None,
            numbers=outcome.numbers or None,
            is_right=outcome.is_right or None,
        )

    def _grade(self, sample: Sample, outcome: Outcome, extras: str) -> _engine.Grade:
        teacher = sample.teacher_log_probs if self._teacher else None
        removed, repetitive = bool(sample.remove_sample), _is_repetitive(sample.response)
        return _engine.Grade(outcome.number, removed, teacher or [], extras, repetitive)

    def _account_for(self, group: _engine.Group, sample: Sample, outcome: Outcome) -> None:
        self._recent.append(bool(outcome.failure))
        if not outcome.failure:
            return
        name = outcome.culprit or (self._reward.name if self._reward else "of the episode")
        message = (
            f"{self._maker.place_of(group)}: the reward {name} {redacted(outcome.failure)} "
            f"on the reply {brief(sample.response)}"
        )
        failed, window = sum(self._recent), self._recent.maxlen or 1
        if failed > self._options.max_reward_failures * window:
            raise InputError(
                f"{message}. That makes {failed} failed of the last {len(self._recent)}, more than "
                f"--max-reward-failures {self._options.max_reward_failures:g} of {window} allows"
            ) from outcome.cause
        self._failures += 1
        if self._failures <= _FAILURES_TOLD:
            more = "; further ones are only counted" if self._failures == _FAILURES_TOLD else ""
            say(f"{message}, so the sample is left out{more}", on_any_rank=True)


def _is_repetitive(response: object) -> bool:
    """As in slime: a long reply whose end compresses more than tenfold."""
    if not isinstance(response, str) or len(response) <= _REPETITION_WINDOW:
        return False
    tail = response[-_REPETITION_WINDOW:].encode(errors="replace")
    return len(tail) > 10 * len(zlib.compress(tail))
