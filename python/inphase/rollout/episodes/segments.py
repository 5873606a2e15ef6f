"""From what a runner returns to the engine's samples."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import takewhile
from typing import Any

from more_itertools import ilen

from inphase import _engine
from inphase._engine import InputError
from inphase.rewards.outcome import outcome_of
from inphase.rewards.sample_maker import Extras, SampleMaker
from inphase.rollout.episodes.episode import Episode, Turn
from inphase.runtime.messages import brief
from inphase.sample import Sample
from inphase.serving.requests import Served


@dataclass(frozen=True)
class Segment:
    """One sequence to train on: a whole episode, or a part of one that rewrote its history."""

    prompt: list[int]
    reply: _engine.Reply
    member: int
    loss_mask: list[int]
    versions: list[int]
    is_removed: bool
    extras: Extras
    constraints: list[_engine.Constraint]
    images: Sequence[_engine.Image] = ()

    def for_engine(self, extras: str) -> _engine.Sample:
        grade = _engine.Grade(0, self.is_removed, [], extras)
        return _engine.Sample(
            self.prompt,
            self.reply,
            self.member,
            self.loss_mask,
            grade,
            self.versions,
            self.images,
            self.constraints,
        )


def segments_of(
    result: object, episode: Episode, maker: SampleMaker, served: Served
) -> list[Segment]:
    samples: list[Any] = result if isinstance(result, list) else [result]
    if not samples or not all(isinstance(sample, Sample) for sample in samples):
        raise InputError(f"it must return a Sample or a list of them, but returned {brief(result)}")
    segments = [_segment(sample, episode, maker, served) for sample in samples]
    if not episode.segment_images:
        return segments
    return [replace(x, images=own) for x, own in zip(segments, episode.segment_images, strict=True)]


def _segment(sample: Sample, episode: Episode, maker: SampleMaker, served: Served) -> Segment:
    length = int(sample.response_length)
    given = list(map(operator.index, sample.tokens)) if length else episode.group.prompt
    tokens = served.ids(given, "its sample's tokens")
    if not 0 <= length < len(tokens):
        raise InputError(
            f"its sample has {len(tokens)} tokens, which leaves no prompt "
            f"before a response_length of {length}"
        )
    mask = [1 if each else 0 for each in _per_token(sample, "loss_mask")]
    logprobs = list(map(float, _per_token(sample, "rollout_log_probs")))
    if sample.reward is not None and not isinstance(sample.reward, dict):
        sample.reward = outcome_of(sample.reward, None).number
    sample.status = Sample.Status(sample.status)  # slime's examples also give its text
    status = None if sample.status == Sample.Status.PENDING else sample.status.value
    texts: dict[str, Any] = {"prompt": sample.prompt, "response": sample.response, "status": status}
    texts |= {"starts_in_thought": sample.starts_in_thought, "ends_mid_turn": sample.ends_mid_turn}
    # slime's hooks leave notes for the reward as attributes of their own.
    declared = {field.name for field in fields(sample)}
    texts["attributes"] = {k: v for k, v in vars(sample).items() if k not in declared} or None
    if mask or tokens[: len(tokens) - length] != episode.group.prompt:
        texts["turns"] = _run_lengths([0] * (len(tokens) - length) + (mask or [1] * length))
    maker.set_cause_aside(sample)
    extras = maker.extras_in(episode.group, sample, **texts)

    cut, turns = len(tokens) - length, episode.turns_within(tokens)
    reply = _engine.Reply(
        tokens[cut:],
        logprobs or _recorded_logprobs(tokens, mask or [1] * length, turns),
        truncated=sample.truncated or sample.status == Sample.Status.TRUNCATED,
        drafted=sum(turn.reply.drafted for turn in turns),
        accepted=sum(turn.reply.accepted for turn in turns),
    )
    versions = _versions(len(tokens), turns, episode)[cut:]
    member = episode.number % maker.group_size
    return Segment(
        tokens[:cut],
        reply,
        member,
        mask,
        versions,
        bool(sample.remove_sample),
        extras,
        _constraints(tokens, cut, turns),
    )


def _constraints(tokens: list[int], cut: int, turns: list[Turn]) -> list[_engine.Constraint]:
    """The runs of the reply, which begins at `cut`, that were sampled under a grammar."""
    found: list[_engine.Constraint] = []
    end = len(tokens)
    for turn in reversed(turns):  # a later turn may go on from the midst of an earlier one
        first = len(turn.prompt)
        kept = ilen(takewhile(bool, map(operator.eq, tokens[first:end], turn.reply.tokens)))
        if turn.grammar and kept and first + kept > cut:
            if first < cut:
                raise InputError("its sample's response begins within a structured reply")
            found.insert(0, _engine.Constraint(first - cut, kept, turn.grammar))
        end = first if kept else end
    return found


def _run_lengths(mask: list[int]) -> list[int]:
    """For the log, which must tell the turns apart even if a failure masks them all."""
    return [len(list(run)) for _, run in itertools.groupby(mask)]


def _recorded_logprobs(tokens: list[int], mask: list[int], turns: list[Turn]) -> list[float]:
    """For a hook that kept none. Empty if it trains a token that was not sampled in that place."""
    sampled: dict[int, float] = {}
    for turn in turns:
        steps = zip(turn.reply.tokens, turn.reply.logprobs, strict=False)
        for position, (token, logprob) in enumerate(steps, len(turn.prompt)):
            if tokens[position : position + 1] != [token]:
                break
            sampled[position] = logprob
    positions = range(len(tokens) - len(mask), len(tokens))
    if any(
        is_trained and at not in sampled for at, is_trained in zip(positions, mask, strict=True)
    ):
        return []
    return [sampled.get(position, 0.0) for position in positions]


def _versions(count: int, turns: list[Turn], episode: Episode) -> list[int]:
    """A token that no turn sampled counts with the turn before it, or else with the oldest."""
    known = [turn.version for turn in episode.turns if turn.version is not None]
    if not known:
        return []
    versions = [min(known)] * count
    for turn in turns:
        versions[len(turn.prompt) :] = [turn.version or 0] * (count - len(turn.prompt))
    return versions


def _per_token(sample: Sample, name: str) -> list[Any]:
    values = getattr(sample, name)
    if values is not None and len(values) != sample.response_length:
        raise InputError(
            f"its sample has {len(values)} entries in {name}, "
            f"but a response_length of {sample.response_length}"
        )
    return [] if values is None else list(values)
