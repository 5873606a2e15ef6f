"""What the engine's loop calls back: rows, rewards, and the bookkeeping after each step."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from inphase import _engine
from inphase.data import Dataset
from inphase.evaluation import Evaluation
from inphase.messages import say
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
    eval_every: int
    steps: int
    log: MetricsLog
    progress: Progress
    stop: StopRequest
    _baseline: dict[str, float] = field(default_factory=dict)
    _step_started: float = 0.0
    _step_tokens: int = 0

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
        examples = [self.data.examples[index] for index in indices]
        if self.reward is None:
            self._step_tokens += sum(example.length for example in examples)
        return [example.row for example in examples]

    def rewards(self, indices: list[int], replies: list[_engine.Reply]) -> list[float]:
        assert self.reward is not None
        rewards = []
        for index, reply in zip(indices, replies, strict=True):
            rewards.append(self.reward.score(self.data.examples[index], reply))
            # Ctrl-C also kills programs that a reward has started, so its result is suspect.
            self.stop.raise_if_set()
            self._step_tokens += len(reply.tokens)
        return rewards

    def after_step(self, step: int, metrics: Mapping[str, float]) -> None:
        entry = {**metrics, **self._baseline}
        self._baseline = {}
        try:
            seconds = time.perf_counter() - self._step_started
            self.progress.step(step, metrics, seconds, self._step_tokens)
            if metrics.get("train/skipped"):
                say(f"step {step}: the loss or gradient was not finite, so the update was skipped")
            if self.evaluation is not None and self._is_due(step):
                entry |= self._evaluate(self.evaluation, step)
        finally:
            # The engine saves this step even if the evaluation fails, so it needs its line.
            self.log.append(step, entry)
        self._step_started, self._step_tokens = time.perf_counter(), 0

    def should_stop(self) -> bool:
        return self.stop.is_set()

    def _is_due(self, step: int) -> bool:
        return step == self.steps or (self.eval_every > 0 and step % self.eval_every == 0)

    def _evaluate(self, evaluation: Evaluation, step: int) -> dict[str, float]:
        results = evaluation.measure(self.model, self.stop)
        name, value = next(iter(results.items()))
        when = f"after step {step}" if step else "before training"
        say(f"held-out {name} {when}: {value:.4f}")
        return evaluation.as_metrics(results, "eval" if step else "eval/before")
