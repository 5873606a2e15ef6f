"""What the loop calls: rows, and the bookkeeping after each step."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from inphase import _engine
from inphase._engine import InputError
from inphase.data.dataset import Dataset, whole_rows
from inphase.distributed.ranks import rank_count
from inphase.runs.best_checkpoint import BestCheckpoint
from inphase.runs.progress import Progress
from inphase.runs.run_folder import MetricsLog
from inphase.runs.saved_replies import SavedReplies
from inphase.runs.trackers import Trackers
from inphase.runtime.messages import is_first_rank, say
from inphase.runtime.stopping import StopRequest
from inphase.runtime.time_limits import Overdue, call_within
from inphase.training.evaluation import Scored
from inphase.training.loss_hook import LossHook
from inphase.training.rollouts import Rollouts
from inphase.training.stalls import StallWatch

_OF_USERS = ("verdicts", "choose_buffered", "review", "advantages", "loss")
_NO_LIMIT = 1e9  # seconds
# Once a step has changed the weights, only its end can be saved, and is worth waiting for.
_SECONDS_IN_MID_STEP = 20


@dataclass(kw_only=True)
class Hooks:
    model: _engine.Model
    mesh: _engine.Mesh
    data: Dataset
    rollouts: Rollouts | None  # None unless the run samples
    preference_step: Callable[[], dict[str, float]] | None
    loss: LossHook | None
    evaluations: Sequence[Scored]
    eval_every: int
    steps: int
    log: MetricsLog
    progress: Progress
    stop: StopRequest
    stalls: StallWatch
    has_critic: bool  # which is updated before the policy
    keeps_best: bool
    save: Callable[[], None]
    describe_exports: Callable[[int], None]  # of a step, if it has any
    # On the first rank:
    trackers: Trackers | None = None
    saved_replies: SavedReplies | None = None
    held_out_replies: SavedReplies | None = None
    best: BestCheckpoint | None = None
    _baseline: dict[str, float] = field(default_factory=dict)
    _step_started: float = 0.0
    _has_updated: bool = False
    _expected: tuple[list[int], Future[list[_engine.Row]]] | None = None

    def for_loop(self) -> SimpleNamespace:
        own: dict[str, Any] = {
            "rows": self.rows,
            "after_step": self.after_step,
            "should_stop": self.stop.is_set,
        }
        own["after_save"] = self._after_save
        others = {"loss": self.loss, **(self.rollouts.hooks() if self.rollouts else {})}
        others["expect_rows"] = self._expect_rows if self.data.has_images else None
        for name in filter(others.get, _OF_USERS):
            others[name] = partial(self._call_stoppably, name, others[name])
        return SimpleNamespace(**own, **others, preference_step=self.preference_step)

    def before_run(self, step: int) -> None:
        """Score the starting model, or make up an evaluation that a stop cut short."""
        last = self.log.steps[-1] if self.log.steps else {}
        is_scored = any(name.startswith("eval/") and name.count("/") == 1 for name in last)
        if step == 0:
            self._baseline = self._evaluate(step)
            self.mesh.together(
                lambda: self.best.require_among(self._baseline) if self.best else None
            )
        elif self._is_due(step) and last.get("step") == step and not is_scored:
            self.log.amend_last(results := self._evaluate(step))
            if self.trackers and results:
                self.trackers.log(step, results, amends=True)
        if step > 0:  # the run may have stopped between saving a step and keeping it
            self._keep_if_best(step)
        self._begin_step(step)

    def rows(self, indices: list[int]) -> list[_engine.Row]:
        expected, self._expected = self._expected, None
        if expected is not None and expected[0] == indices:
            return expected[1].result()
        return whole_rows([self.data.examples[index] for index in indices])

    def _expect_rows(self, indices: list[int]) -> None:
        """Decodes their images while the present step runs."""
        with suppress(InputError):  # `rows` raises it again, where all ranks hear of it
            examples = [self.data.examples[index] for index in indices]
            thread = ThreadPoolExecutor(1)
            self._expected = indices, thread.submit(whole_rows, examples)
            thread.shutdown(wait=False)

    def after_step(self, step: int, metrics: Mapping[str, float]) -> None:
        entry = {
            **(self.rollouts.with_means(metrics) if self.rollouts else metrics),
            **self._baseline,
        }
        self._baseline = {}
        try:
            if self.rollouts:
                self.rollouts.check_step(metrics)
            seconds = time.perf_counter() - self._step_started
            self.progress.step(step, metrics, seconds, self._step_tokens(metrics))
            if metrics.get("train/skipped"):
                say(f"step {step}: the loss or gradient was not finite, so the update was skipped")
            self.stalls.note(step, metrics)
            if self._is_due(step):
                entry |= self._evaluate(step)
        finally:
            # The loop saves this step even if the evaluation fails, so it needs its line.
            self.log.append(step, entry)
            if self.trackers:
                self.trackers.log(step, entry)
            if self.saved_replies and self.rollouts:
                self.saved_replies.write(step, self.rollouts.shown)
            if self.rollouts and self.rollouts.prompt_log:
                self.rollouts.prompt_log.write(step)
        self._begin_step(step)

    def _after_save(self, step: int) -> None:
        self._keep_if_best(step)
        self.describe_exports(step)

    def _keep_if_best(self, step: int) -> None:
        if not (self.keeps_best and self._is_due(step)):
            return
        entry = next((x for x in self.log.steps[-1:] if x["step"] == step), {})
        if self.mesh.any(self.best is not None and self.best.is_beaten_by(entry)):
            self.save()
            self.mesh.together(lambda: self.best.keep(step, entry) if self.best else None)

    def _call_stoppably(self, name: str, hook: Callable[..., Any], *arguments: object) -> Any:
        """A stop signal breaks out of whatever runs under a time limit."""
        is_mid_step = name == "loss" and (self.has_critic or self._has_updated)
        self._has_updated |= name == "loss"
        least_seconds = _SECONDS_IN_MID_STEP if is_mid_step else 0
        try:
            return call_within(_NO_LIMIT, partial(hook, *arguments), least_seconds)
        except Overdue:
            raise _engine.Interrupted from None

    def _begin_step(self, steps_done: int) -> None:
        self._has_updated = False
        if self.rollouts:
            self.rollouts.begin_step(steps_done)
        self._step_started = time.perf_counter()

    def _step_tokens(self, metrics: Mapping[str, float]) -> int:
        if self.rollouts is None:
            return round(metrics["perf/actor_train_tok_per_s"] * metrics["perf/actor_train_time"])
        rate = metrics.get("perf/tokens_per_gpu_per_sec", 0) * rank_count()
        return round(rate * metrics["perf/rollout_time"])

    def _is_due(self, step: int) -> bool:
        return step == self.steps or (self.eval_every > 0 and step % self.eval_every == 0)

    def _evaluate(self, step: int) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for evaluation in self.evaluations:
            # The other ranks must not go on to the next set if the first rank's reward has failed.
            self.mesh.together(partial(self._add_scores, evaluation, step, metrics))
        if self.held_out_replies:
            self.held_out_replies.write(
                step, [x for each in self.evaluations for x in each.replies]
            )
        return metrics

    def _add_scores(self, evaluation: Scored, step: int, metrics: dict[str, float]) -> None:
        results = evaluation.measure(self.model, self.stop, scores=is_first_rank())
        if results:
            name, value = next(iter(results.items()))
            which = f" on {evaluation.name}" if len(self.evaluations) > 1 else ""
            when = f"after step {step}" if step else "before training"
            say(f"held-out {name}{which} {when}: {value:.4f}")
        metrics.update(evaluation.as_metrics(results, "eval" if step else "eval/before"))
