"""The user's side of learning from replies: rewards, filters, hooks and the teacher."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import TrainOptions
from inphase.config.rl_options import ALGORITHMS, is_url
from inphase.data.dataset import Dataset
from inphase.hf.source import ModelSource
from inphase.rewards.filters import Filter
from inphase.rewards.judge import Judge
from inphase.rewards.judges import Judges
from inphase.rewards.sample_maker import SampleMaker
from inphase.rewards.tally import means
from inphase.rewards.teacher import RemoteTeacher
from inphase.rewards.trial import reward_trial
from inphase.rollout.engines.pool import EnginePool
from inphase.rollout.engines.vetting import check_agreement
from inphase.rollout.episodes.host import Host
from inphase.rollout.episodes.runners import runner_of, served_by
from inphase.runs.prompt_log import PromptLog
from inphase.runs.saved_replies import describe
from inphase.runtime.messages import say
from inphase.runtime.stopping import StopRequest
from inphase.slime.sample import renders_prompts, sample_class
from inphase.training.step_hooks import StepHooks
from inphase.training.training_sets import TrainingSet


class Rollouts:
    """Making one loads and checks all of the user's code."""

    def __init__(
        self,
        options: TrainOptions,
        source: ModelSource,
        data: Dataset,
        sets: Sequence[TrainingSet],
        args: object,
        stop: StopRequest,
    ) -> None:
        if options.kl_loss_coef and options.kl_loss_type == "k1" and not options.unbiased_kl:
            say("as a loss, --kl-loss-type k1 restrains nothing; drop it, or add --unbiased-kl")
        maker = SampleMaker(data, source.tokenizer, options.group_size, False, stop=options.stop)
        self._options = options
        self._sets = [(each, each.given.within(options)) for each in sets]
        # They share what they remember of the samples.
        self._makers = [
            replace(
                maker,
                renders_prompts=renders_prompts(own, each.reward),
                kind=sample_class(own, each.reward),
            )
            for each, own in self._sets
        ]
        self._maker = maker = self._makers[0]
        self._step_hooks = StepHooks(options, args, maker)
        self.prompt_log = PromptLog(Path(options.out)) if options.save_groups else None
        dynamic_filter = Filter(options.dynamic_filter, args) if options.dynamic_filter else None
        teacher = RemoteTeacher(options) if is_url(options.teacher) else None
        judges = [
            Judge(
                own_maker,
                each.reward,
                own,
                options.batch_size * options.group_size,
                stop,
                dynamic_filter,
                teacher,
                needs_rewards=ALGORITHMS[options.algorithm].uses_rewards,
                note=self.prompt_log.note if self.prompt_log else None,
            )
            for (each, own), own_maker in zip(self._sets, self._makers, strict=True)
        ]
        self._judge = Judges(data, judges)
        served = served_by(options, source)
        self._pool = EnginePool(options, served) if options.has_engines else None
        self._episodes = None
        if options.has_engines or any(own.episode_options for _, own in self._sets):
            if any(each.data.has_images and not own.episode_options for each, own in self._sets):
                raise InputError("beside a set of episodes, a set with images needs episodes too")
            runners = [runner_of(own, source, each.args) for each, own in self._sets]
            self._episodes = Host(runners, self._makers, served, stop, self._pool)
        self.shown: list[dict[str, Any]] = []  # of the latest step
        self._of_engines: dict[str, float] = {}

    def hooks(self) -> dict[str, Any]:
        judge = self._judge
        return {
            "submit": judge.submit,
            "withdraw": judge.withdraw,
            "verdicts": judge.verdicts,
            "episodes": self._episodes,
            "publish_weights": self._pool and self._pool.publish,
            "record": self._record,
            "recorded_groups": self._options.save_groups,
            "forget": self._forget,
            **self._step_hooks.given(),
        }

    def trials(self, stop_tokens: list[int]) -> list[str]:
        return [
            reward_trial(each.reward, replace(maker, data=each.data), own, stop_tokens)
            for (each, own), maker in zip(self._sets, self._makers, strict=True)
            if each.reward is not None
        ]

    def begin_step(self, steps_done: int) -> None:
        self._step_hooks.steps_done = steps_done

    def with_means(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """A step's metrics, in which the engine has added up the judges' sums."""
        found, rates = means(metrics)
        # The engine's own pass@k is of the total, which serves if that is all there is.
        if any(name.startswith("reward/") for name in found):
            found |= {f"passrate/{name}": rate for name, rate in rates.items()}
        return found | self._of_engines

    def check_step(self, metrics: Mapping[str, float]) -> None:
        if self._options.engine_urls:
            check_agreement(metrics, self._options)

    def close(self) -> None:
        self._judge.close()
        if self._episodes is not None:
            self._episodes.close()
        if self._pool is not None:
            self._pool.close()

    def _record(self, groups: list[_engine.Group], advantages: list[float]) -> None:
        rest = iter(advantages)
        self.shown = []
        for group in groups:
            grades = [sample.grade for sample in group.samples]
            self.shown.append(describe(self._maker, group, grades, [next(rest) for _ in grades]))
        self._of_engines = self._pool.take_metrics() if self._pool else {}

    def _forget(self, ids: list[int]) -> None:
        for id in ids:
            self._maker.forget(id)


def local_teacher(options: TrainOptions, student: ModelSource, is_dry: bool) -> ModelSource | None:
    if options.is_offline or not options.teacher or is_url(options.teacher):
        return None
    return _scorer("--teacher", options.teacher, student, is_dry)


def given_reference(options: TrainOptions, policy: ModelSource, is_dry: bool) -> ModelSource | None:
    """It takes the microbatches that were packed for the policy."""
    if not (options.has_reference and options.reference):
        return None
    reference = _scorer("--reference", options.reference, policy, is_dry)
    kinds = [
        f"{x.info.model_type.removesuffix('_text')} with {x.info.parameter_count:,} parameters"
        for x in (reference, policy)
    ]
    if kinds[0] != kinds[1]:
        raise InputError(f"--reference {reference.name} is {kinds[0]}, but the model is {kinds[1]}")
    return reference


def _scorer(flag: str, name: str, student: ModelSource, is_dry: bool) -> ModelSource:
    """It scores the student's ids, which must therefore mean the same to it."""
    lacks_weights = is_dry and not any(Path(name).glob("*.safetensors"))
    scorer = ModelSource(name, random_weights=lacks_weights)
    if scorer.info.vocab_size < student.info.vocab_size:
        raise InputError(
            f"{flag} {scorer.name} has {scorer.info.vocab_size} tokens, "
            f"fewer than the model's {student.info.vocab_size}"
        )
    if scorer.tokenizer and student.tokenizer:
        theirs = scorer.tokenizer.vocabulary
        for token, id in student.tokenizer.vocabulary.items():
            if theirs.get(token) != id:
                raise InputError(
                    f"{flag} {scorer.name} has another tokenizer: "
                    f"it does not give {token!r} the id {id}"
                )
    return scorer
