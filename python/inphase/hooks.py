"""What the engine's loop calls back: rows, rewards, and the bookkeeping after each step."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from inphase import _engine
from inphase.data import Dataset, Example
from inphase.evaluation import Evaluation
from inphase.messages import is_first_rank, say
from inphase.progress import Progress
from inphase.rewards import Reward
from inphase.run_folder import MetricsLog
from inphase.stopping import StopRequest


@dataclass(kw_only=True)
class Hooks:
    model: _engine.Model
    data: Dataset
    reward: Reward | None  # None unless replies are sampled for training
    evaluation: Evaluation | None
    group_size: int
    eval_every: int
    steps: int
    log: MetricsLog
    progress: Progress
    stop: StopRequest
    _baseline: dict[str, float] = field(default_factory=dict)
    _step_started: float = 0.0
    _step_examples: list[Example] = field(default_factory=list)

    def before_run(self, step: int) -> None:
        """Score the starting model, or make up an evaluation that a stop cut short."""
        if self.evaluation is not None:
            last = self.log.steps[-1] if self.log.steps else {}
            is_scored = any(name.startswith("eval/") and name.count("/") == 1 for name in last)
            if step == 0:
                self._baseline = self._evaluate(self.evaluation, step)
            elif self._is_due(step) and last.get("step") == step and not is_scored:
                self.log.amend_last(self._evaluate(self.evaluation, step))
        self._step_started = time.perf_counter()

    def rows(self, indices: list[int]) -> list[_engine.Row]:
        self._step_examples = [self.data.examples[index] for index in indices]
        return [example.row for example in self._step_examples]

    def rewards(self, indices: list[int], replies: list[_engine.Reply]) -> list[float]:
        assert self.reward is not None
        rewards = []
        for index, reply in zip(indices, replies, strict=True):
            rewards.append(self.reward.score(self.data.examples[index], reply))
            # Ctrl-C also kills programs that a reward has started, so its result is suspect.
            self.stop.raise_if_set()
        return rewards

    def after_step(self, step: int, metrics: Mapping[str, float]) -> None:
        entry = {**metrics, **self._baseline}
        self._baseline = {}
        try:
            seconds = time.perf_counter() - self._step_started
            self.progress.step(step, metrics, seconds, self._step_tokens(metrics))
            if metrics.get("train/skipped"):
                say(f"step {step}: the loss or gradient was not finite, so the update was skipped")
            if self.evaluation is not None and self._is_due(step):
                entry |= self._evaluate(self.evaluation, step)
        finally:
            # The engine saves this step even if the evaluation fails, so it needs its line.
            self.log.append(step, entry)
        self._step_started = time.perf_counter()

    def should_stop(self) -> bool:
        return self.stop.is_set()

    def _step_tokens(self, metrics: Mapping[str, float]) -> int:
        if self.reward is None:
            return sum(example.length for example in self._step_examples)
        replies = len(self._step_examples) * self.group_size
        return round(replies * metrics["rollout/response_len/mean"])

    def _is_due(self, step: int) -> bool:
        return step == self.steps or (self.eval_every > 0 and step % self.eval_every == 0)

    def _evaluate(self, evaluation: Evaluation, step: int) -> dict[str, float]:
        results = evaluation.measure(self.model, self.stop, scores=is_first_rank())
        if not results:
            return {}
        name, value = next(iter(results.items()))
        when = f"after step {step}" if step else "before training"
        say(f"held-out {name} {when}: {value:.4f}")
        return evaluation.as_metrics(results, "eval" if step else "eval/before")
