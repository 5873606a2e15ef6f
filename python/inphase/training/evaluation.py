"""Scores a model on held-out rows, during a run or on its own."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from statistics import fmean

from inphase import _engine
from inphase._engine import InputError
from inphase.config.named_sets import held_out_settings
from inphase.config.options import EvalOptions, TrainOptions
from inphase.config.schema import options_of
from inphase.data.dataset import Dataset, prompt_set, target_set
from inphase.data.encoder import Encoder, stopping_where_taught
from inphase.data.named_fields import with_metadata, with_usual_names
from inphase.files import Location, read_records
from inphase.hf.sampling import sampling_options
from inphase.hf.source import ModelSource
from inphase.rewards.judge import Judge
from inphase.rewards.reward import Reward
from inphase.rewards.sample_maker import SampleMaker
from inphase.rewards.tally import means
from inphase.rewards.trial import reward_trial
from inphase.rewards.user_code import forget_files
from inphase.rollout.episodes.host import Host
from inphase.rollout.episodes.runners import for_image_rows, runner_of, served_by
from inphase.runs.saved_replies import Described, describe
from inphase.runtime.messages import brief
from inphase.runtime.stopping import StopRequest
from inphase.slime.sample import hook_arguments, renders_prompts, sample_class


class Scored(ABC):
    """A held-out set."""

    name: str
    data: Dataset
    samples = False
    replies: Sequence[Described] = ()  # of the latest measurement, on the first rank

    @abstractmethod
    def measure(
        self, model: _engine.Model, stop: StopRequest, scores: bool = True
    ) -> dict[str, float]:
        """All ranks of a run must call this, and just the first scores any replies."""

    def trial(self, unless: object) -> str:
        """What a dry run shows of its reward, `unless` that is the same as this one."""
        return ""

    def as_metrics(self, results: dict[str, float], prefix: str = "eval") -> dict[str, float]:
        """slime's names: the set's own for its reward, with a suffix for the rest."""
        name = f"{prefix}/{self.name}"
        return {
            name if key == "reward" else f"{name}-{self._suffix(key)}": x
            for key, x in results.items()
        }

    def _suffix(self, key: str) -> str:
        return key if self.samples else key.replace("/", "_")


class Evaluation(Scored):
    """With a reward, it scores replies. Without one, it takes the loss on the rows' answers."""

    def __init__(
        self,
        options: EvalOptions,
        source: ModelSource,
        name: str = "",
        args: object = None,
        keeps_replies: bool = False,
    ) -> None:
        self.name = name or Location.parse(options.data).title
        self._source = source
        self._keeps_replies = keeps_replies
        if args is None:  # it is a job of its own
            forget_files()
        self._args = args or hook_arguments(options, source)
        self._reward = None
        if options.reward is not None:
            self._reward = Reward(options.reward, source, options, self._args)
        self.samples = bool(self._reward or options.episode_options)
        encoder = Encoder(source, options)
        stored = read_records(options.data, options.prompt_key, held_out=True)
        records = with_metadata(with_usual_names(stored, options), options.metadata)
        if self.samples:
            check = self._reward.label_rule if self._reward else None
            self.data = prompt_set(options.data, records, encoder, options.max_new_tokens, check)
            options = stopping_where_taught(options, encoder)
        else:
            self.data = target_set(options.data, records, encoder)
        if self.data.has_images:
            options = for_image_rows(options)
        self.needs_vision = options.vision != "auto"
        self._options = options
        self._sampling = sampling_options(options, source, options.samples)
        self._runner = runner_of(options, source, self._args)
        renders = renders_prompts(options, self._reward)
        self._new_maker = partial(
            SampleMaker,
            *(self.data, source.tokenizer, options.samples, renders),
            sample_class(options, self._reward),
            options.stop,
        )

    def measure(
        self, model: _engine.Model, stop: StopRequest, scores: bool = True
    ) -> dict[str, float]:
        if not self.samples:
            return {"loss": self._loss(model)}
        self._maker = self._new_maker()  # each evaluation numbers its groups from 0
        play = self._play if self._options.episode_options else self._sample
        groups = play(model, stop, scores)
        if not scores:
            return {}
        verdicts = self._judge(groups, stop)
        if self._keeps_replies:
            self.replies = [
                {"set": self.name} | describe(self._maker, group, verdicts[group.id].grades)
                for group in groups
            ]
        return self._summary(groups, verdicts)

    def trial(self, unless: object) -> str:
        if self._reward is None or self._options.reward == unless:
            return ""
        stop_tokens = self._source.stop_tokens
        return reward_trial(self._reward, self._new_maker(), self._options, stop_tokens)

    def _loss(self, model: _engine.Model) -> float:
        losses, targets = [], []
        for _, rows in self.data.in_parts():
            if count := sum(sum(row.loss_mask) for row in rows):
                losses.append(model.loss(rows, self._options.pass_tokens))
                targets.append(count)
        return losses[0] if len(losses) == 1 else fmean(losses, targets)

    def _groups(self, samples: list[list[_engine.Sample]]) -> list[_engine.Group]:
        return [
            _engine.Group(index, index, each.row.tokens, each.row.max_new_tokens, own)
            for index, (each, own) in enumerate(zip(self.data.examples, samples, strict=True))
        ]

    def _sample(self, model: _engine.Model, stop: StopRequest, leads: bool) -> list[_engine.Group]:
        sampled = [
            reply
            for first, rows in self.data.in_parts()
            for reply in model.generate(rows, self._sampling, stop.is_set, first)
        ]
        if not leads:
            return []
        replies, members, blank = iter(sampled), range(self._options.samples), _engine.Grade(0)
        return self._groups(
            [
                [_engine.Sample(each.row.tokens, next(replies), n, [], blank) for n in members]
                for each in self.data.examples
            ]
        )

    def _play(self, model: _engine.Model, stop: StopRequest, leads: bool) -> list[_engine.Group]:
        served = served_by(self._options, self._source)
        groups = self._groups([[] for _ in self.data.rows])
        with closing(Host([self._runner], [self._maker], served, stop)) as host:
            if leads:
                host.start(groups)
            model.converse(host, self._sampling, stop.is_set)
            return self._groups([host.finish(group.id) for group in groups]) if leads else []

    def _judge(self, groups: list[_engine.Group], stop: StopRequest) -> dict[int, _engine.Verdict]:
        window = len(groups) * self._options.samples
        judge = Judge(self._maker, self._reward, self._options, window, stop)
        verdicts: dict[int, _engine.Verdict] = {}
        with closing(judge):
            for group in groups:
                judge.submit(group)
            for group in groups:
                while group.id not in verdicts:
                    stop.raise_if_set()
                    verdicts |= {verdict.id: verdict for verdict in judge.verdicts([group.id])}
        return verdicts

    def _summary(
        self, groups: list[_engine.Group], verdicts: dict[int, _engine.Verdict]
    ) -> dict[str, float]:
        rewards = [_episode_rewards(group, verdicts[group.id]) for group in groups]
        every = [reward for group in rewards for reward in group]
        known = [reward for reward in every if not math.isnan(reward)]
        replies = [sample.reply for group in groups for sample in group.samples]
        results = {
            "reward": fmean(known or [math.nan]),
            "truncated_ratio": fmean(reply.truncated for reply in replies),
            "response_len": fmean(len(reply.tokens) for reply in replies),
        }
        if len(known) < len(every):
            results["reward_failures"] = len(every) - len(known)
        sums: Counter[str] = Counter()
        for verdict in verdicts.values():
            sums.update(verdict.counts)
        parts, rates = means(sums)
        results |= rates if self._options.samples > 1 else {}
        return results | {
            x: parts[x] for x in sorted(parts) if x.startswith(("reward/", "source/"))
        }


def evaluations_of(
    options: TrainOptions, make: Callable[[EvalOptions, str], Scored]
) -> list[Scored]:
    """A run's held-out sets. Each takes the run's options but for those that it sets itself."""
    shared = {name: getattr(options, name, None) for name in options_of(EvalOptions)}
    shared |= {"temperature": options.eval_temperature, "samples": options.eval_samples}
    usual = EvalOptions(**shared)  # type: ignore[arg-type]
    evaluations = [
        make(dataclasses.replace(usual, **settings), name)
        for name, settings in held_out_settings(options).items()
    ]
    if len({each.name for each in evaluations}) < len(evaluations):
        raise InputError(f"--eval-data and --eval-sets both have a set named {evaluations[0].name}")
    return evaluations


def score_named(name: str | None, evaluations: list[Scored]) -> tuple[str, str] | None:
    """The metric that `--keep-best` means, and the fingerprint of its set."""
    if name is None:
        return None
    name = name.removeprefix("eval/")
    for each in sorted(evaluations, key=lambda each: -len(each.name)):
        if name == each.name or name.startswith(f"{each.name}-"):
            metric = f"{name}-loss" if name == each.name and not each.samples else name
            return f"eval/{metric}", each.data.fingerprint
    names = ", ".join(each.name for each in evaluations)
    raise InputError(f"--keep-best {brief(name)} names no held-out set; there are: {names}")


def _episode_rewards(group: _engine.Group, verdict: _engine.Verdict) -> list[float]:
    segments: dict[int, list[float]] = {}
    for sample, grade in zip(group.samples, verdict.grades, strict=True):
        segments.setdefault(sample.member, []).append(grade.reward)
    return [fmean(rewards) for rewards in segments.values()]
