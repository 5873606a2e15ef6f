"""The hooks that see a whole step, called as slime calls them."""

import math
from statistics import fmean
from typing import Any

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import TrainOptions
from inphase.config.schema import flag
from inphase.rewards.outcome import outcome_of
from inphase.rewards.sample_maker import SampleMaker
from inphase.rewards.user_code import Hook
from inphase.sample import Sample
from inphase.training.hook_batch import HookBatch, PerTarget

_PARAMETERS = {
    "buffer_hook": "rollout_id, buffer, count",
    "sample_hook": "groups",
    "post_process_hook": "samples",
    "advantage_hook": "data",
}


class StepHooks:
    """Its methods are the loop's optional hooks. `given` names those that the options set."""

    def __init__(self, options: TrainOptions, args: Any, maker: SampleMaker) -> None:
        self._args = args
        self._maker = maker
        self._hooks = {
            name: Hook(choice, flag(name), parameters, args)
            for name, parameters in _PARAMETERS.items()
            if (choice := getattr(options, name)) is not None
        }
        self.steps_done = 0

    def given(self) -> dict[str, Any]:
        methods = {
            "buffer_hook": self.choose_buffered,
            "sample_hook": self.review,
            "post_process_hook": self.review,
            "advantage_hook": self.advantages,
        }
        return {methods[name].__name__: methods[name] for name in self._hooks}

    def choose_buffered(
        self, groups: list[_engine.Group], count: int
    ) -> tuple[list[int], list[int]]:
        hook, maker = self._hooks["buffer_hook"], self._maker
        buffer = [maker.samples_of(group) or [maker.blank(group, 0)] for group in groups]
        chosen = hook(self.steps_done, buffer, count)
        with hook.blamed():
            ids = [group[0].group_index for group in chosen]
            if len(ids) > count or len(set(ids) & {group.id for group in groups}) != len(ids):
                raise InputError(f"it must return at most {count} groups of the buffer, each once")
            staying = {group[0].group_index for group in buffer} - set(ids)
        return ids, [group.id for group in groups if group.id in staying]

    def review(self, groups: list[_engine.Group]) -> _engine.Review:
        by_group = [self._with_stand_in_rewards(group) for group in groups]
        samples = [sample for group in by_group for sample in group]
        raw: list[float] = []
        shaped: list[float] = []
        if hook := self._hooks.get("sample_hook"):
            raw = self._rewards_after(hook, by_group, samples)
        if hook := self._hooks.get("post_process_hook"):
            answer = hook(list(samples))
            with hook.blamed():
                raw, shaped = (_numbers(part, len(samples)) for part in answer)
        for group, seen in zip(groups, by_group, strict=True):
            self._maker.check_masks(group, seen, "the sample or post-process hook")
        return _engine.Review([bool(sample.remove_sample) for sample in samples], raw, shaped)

    def advantages(
        self, samples: list[_engine.Sample], rewards: list[float], known: PerTarget
    ) -> PerTarget:
        hook, batch = self._hooks["advantage_hook"], HookBatch(samples)
        data = batch.for_hook(rewards, known)
        hook(data)
        with hook.blamed():
            if "advantages" not in data:
                raise InputError('it must set data["advantages"]')
            advantages = batch.at_targets(data["advantages"])
            returns = batch.at_targets(data["returns"]) if "returns" in data else advantages
            if not (advantages.isfinite().all() and returns.isfinite().all()):
                raise InputError("an advantage or return that it set is not finite")
        return {"advantages": advantages, "returns": returns}

    def _rewards_after(
        self, hook: Hook, by_group: list[list[Sample]], samples: list[Sample]
    ) -> list[float]:
        """Calls the sample hook. Returns nothing if it left the rewards alone."""
        before = [repr(sample.reward) for sample in samples]
        hook([list(group) for group in by_group])
        if before == [repr(sample.reward) for sample in samples]:
            return []
        outcomes = [outcome_of(sample.reward, self._args.reward_key) for sample in samples]
        if any(outcome.failure for outcome in outcomes):
            raise InputError(f"{hook.title} set a reward that is not a finite number")
        return [outcome.number for outcome in outcomes]

    def _with_stand_in_rewards(self, group: _engine.Group) -> list[Sample]:
        """Hooks count on whole groups, so a sample without a reward shows its group's mean."""
        samples = self._maker.samples_of(group)
        rewards = [segment.grade.reward for segment in group.samples]
        known = [reward for reward in rewards if not math.isnan(reward)] or [0.0]
        key = self._args.reward_key
        for sample, reward in zip(samples, rewards, strict=True):
            if math.isnan(reward):
                sample.reward = {key: fmean(known)} if key else fmean(known)
                sample.status, sample.remove_sample = Sample.Status.FAILED, True
        return samples


def _numbers(values: Any, count: int) -> list[float]:
    numbers = [outcome_of(value, None).number for value in values]
    if len(numbers) != count or any(map(math.isnan, numbers)):
        raise InputError(f"it must return two lists of {count} finite numbers")
    return numbers
