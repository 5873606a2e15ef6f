"""Says why a run may be learning nothing."""

from collections.abc import Mapping

from inphase.runtime.messages import count, say

_STEPS_BEFORE_SAYING = 10


class StallWatch:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._idle = 0  # steps in a row that had nothing to learn from
        self._next_remark = _STEPS_BEFORE_SAYING

    def note(self, step: int, metrics: Mapping[str, float]) -> None:
        if not _is_idle(metrics):
            self._idle, self._next_remark = 0, _STEPS_BEFORE_SAYING
            return
        self._idle += 1
        is_short_run = self._idle == step == self._steps < _STEPS_BEFORE_SAYING
        if self._idle == self._next_remark or is_short_run:
            self._next_remark *= 10
            say(f"step {step}: no gradient for {count(self._idle, 'step')}: {_cause(metrics)}")


def _is_idle(metrics: Mapping[str, float]) -> bool:
    # A KL or entropy term has a gradient even when the rewards give none.
    unrewarded = _all_tied(metrics) and metrics.get("train/pg_loss") == 0
    return unrewarded or metrics.get("train/grad_norm") == 0


def _all_tied(metrics: Mapping[str, float]) -> bool:
    return metrics.get("rollout/zero_std/ratio", 0) > 1 - 1e-9


def _cause(metrics: Mapping[str, float]) -> str:
    if "train/rewards/chosen" in metrics:
        return "the replies are the same, or their order is already certain"
    if "rollout/raw_reward" not in metrics:
        return "the rows' targets are all masked, have no weight, or are already certain"
    if not _all_tied(metrics):
        return (
            "every token's advantage is 0, or its loss is masked or clipped; check --group-size, "
            "the hooks, and the bounds of the corrections"
        )
    varies = sum(name.startswith("rollout/zero_std/count_") for name in metrics) > 1
    mean = f"{metrics['rollout/raw_reward']:.3g}{' on average over the prompts' * varies}"
    tie = f"all replies to a prompt get the same reward ({mean})"
    if (cut := metrics["rollout/truncated_ratio"]) > 0.5:
        return f"{tie}, and {cut:.0%} of them are cut off; raise --max-new-tokens"
    if metrics["rollout/zero_std/all_one_percentage"] > 0.5:
        return f"{tie}; the rows are too easy, or the reward accepts anything"
    return (
        f"{tie}; the rows may be too hard, the reward may not find the answer, or the replies may "
        "all be alike. Read some in replies/"
    )
