"""What `--reward` gives: one reward, or the weighted sum of several."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from inphase._engine import InputError
from inphase.config.reward_terms import Term, terms_of
from inphase.config.rl_options import Functions, RewardOptions
from inphase.data.fields import LabelRule
from inphase.hf.source import ModelSource
from inphase.rewards.graders import find_grader
from inphase.rewards.outcome import CORRECTNESS, Outcome
from inphase.rewards.runners import Inbox
from inphase.rewards.single import SingleReward
from inphase.sample import Sample


class Reward:
    def __init__(
        self,
        choice: Functions,
        source: ModelSource,
        options: RewardOptions,
        args: object,
        runs_ahead: bool = False,
    ) -> None:
        assert choice is not None
        self.inbox = Inbox()
        self._tokenizer = source.tokenizer
        self._terms: list[Term] = []
        if isinstance(choice, dict):
            if options.group_reward:
                raise InputError('of several rewards, mark each that takes a group: "group_reward"')
            self._terms = terms_of(choice)
            given = [(term.choice, *_settings_of(term, options, args)) for term in self._terms]
        else:
            given = [(choice, options, args)]
        self._parts = parts = [
            SingleReward(each, source, own, own_args, runs_ahead, self.inbox)
            for each, own, own_args in given
        ]
        self.name = " + ".join(term.name for term in self._terms) or parts[0].name
        self.key = options.reward_key if self._terms else parts[0].key
        self.models = [part.model for part in parts if part.model is not None]
        self.takes_groups = any(part.takes_groups for part in parts)
        self.has_slime_signature = any(part.has_slime_signature for part in parts)
        # If only some want the prompt after the chat template, `score` renders it for them.
        self.wants_rendered_prompts = all(part.has_slime_signature for part in parts)
        self.label_rule = _all_of([part.label_rule for part in parts if part.label_rule])

    async def score(self, samples: list[Sample]) -> list[Outcome]:
        """Sets each sample's `reward`: as the function returned it, or to the sum of several."""
        if not self._terms:
            return await self._parts[0].score(samples)
        by_part = []
        for part in self._parts:  # in turn, since each may read and change the samples
            with self._as_seen_by(part, samples):
                by_part.append(await part.score(samples))
        totals = [self._total(outcomes) for outcomes in zip(*by_part, strict=True)]
        for sample, total in zip(samples, totals, strict=True):
            sample.reward = None if total.failure else total.number
        return totals

    def close(self) -> None:
        for part in self._parts:
            part.close()

    @contextmanager
    def _as_seen_by(self, part: SingleReward, samples: list[Sample]) -> Iterator[None]:
        prompts = [sample.prompt for sample in samples]
        renders = part.has_slime_signature and not self.wants_rendered_prompts
        for sample in samples:
            sample.reward = None
            if renders and self._tokenizer is not None:
                length = len(sample.tokens) - sample.response_length
                sample.prompt = self._tokenizer.decode(sample.tokens[:length])
        yield
        for sample, prompt in zip(samples, prompts, strict=True):
            sample.prompt = prompt

    def _total(self, outcomes: tuple[Outcome, ...]) -> Outcome:
        retries = sum(outcome.retries for outcome in outcomes)
        total, numbers = 0.0, {}
        for term, outcome in zip(self._terms, outcomes, strict=True):
            if outcome.failure:
                return replace(outcome, retries=retries, culprit=term.name)
            total += term.weight * outcome.number
            numbers[term.name] = outcome.number
            numbers |= {f"{term.name}/{name}": x for name, x in outcome.numbers.items()}
        if not math.isfinite(total):
            return Outcome(failure="has a sum that is not finite", retries=retries)

        def tells_correctness(index: int) -> tuple[bool, ...]:
            has_entry = any(name in outcomes[index].numbers for name in CORRECTNESS)
            return self._terms[index].name in CORRECTNESS, has_entry, self._parts[index].is_grader

        is_right = outcomes[max(range(len(outcomes)), key=tells_correctness)].is_right
        return Outcome(total, retries=retries, numbers=numbers, is_right=is_right)


def _settings_of(term: Term, options: RewardOptions, args: object) -> tuple[RewardOptions, object]:
    """A grader takes its own key, and not the run's."""
    if grader := isinstance(term.choice, str) and find_grader(term.choice):
        own = replace(replace(options, reward_key=grader.key), **term.settings)
        return own, SimpleNamespace(reward_key=own.reward_key)
    return replace(options, **term.settings), args


def _all_of(rules: list[LabelRule]) -> LabelRule | None:
    def rule(label: Any, metadata: dict[str, Any]) -> Callable[[str], None] | None:
        checks = [check for each in rules if (check := each(label, metadata))]

        def check_all(text: str) -> None:
            for check in checks:
                check(text)

        return check_all if checks else None

    return rule if len(rules) > 1 else next(iter(rules), None)
