"""The loop of `inphase train`. Its stages run in the engine, and hooks are calls between them."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from inphase import _engine
from inphase.distributed.ranks import from_first_rank

Metrics = dict[str, float]
PerTarget = dict[str, torch.Tensor]
T = TypeVar("T")

_NOTHING = torch.empty(0, device="cpu")


def run_steps(run: _engine.Run, hooks: Any) -> bool:
    """Trains to the last step, saves and exports: True. Or saves on a request to stop: False.

    `hooks` has `rows`, `after_step` and `should_stop`. For reinforcement learning it also has what
    sampling calls while it goes on (src/rl/hooks.h). It may have `review`, `advantages` and `loss`,
    for which the first rank gathers a whole step, `record`, for which it gathers the first
    `recorded_groups`, `forget`, `after_save`, and `expect_rows`, which is told SFT's next rows a
    step ahead. For preferences it has `preference_step` in place of `rows`. An exception saves the
    last whole step too.
    """
    rollouts = None if run.is_supervised else _engine.RolloutStage(run, hooks)
    try:
        while run.step < run.steps:
            if run.mesh.any(hooks.should_stop()):
                raise _engine.Interrupted
            if preference_step := getattr(hooks, "preference_step", None):
                metrics = preference_step()
            else:
                run.begin_step()
                metrics = _rl_step(run, rollouts, hooks) if rollouts else _sft_step(run, hooks)
                metrics = run.end_step(metrics)
            run.mesh.together(partial(hooks.after_step, run.step, metrics))
            run.save_if_due(metrics)
            if after_save := getattr(hooks, "after_save", None):
                after_save(run.step)
    except _engine.Diverged:
        raise
    except _engine.Interrupted:
        run.save()
        return False
    except BaseException as error:
        # Ranks that know nothing of a failure cannot join a save.
        if run.mesh.ranks == 1 or isinstance(error, _engine.SharedFailure):
            run.save()
        raise
    run.save()
    run.export_results()
    return True


def _rl_step(run: _engine.Run, rollouts: _engine.RolloutStage, hooks: Any) -> Metrics:
    review, advantages, loss, record, forget = (
        getattr(hooks, name, None) for name in ("review", "advantages", "loss", "record", "forget")
    )
    mesh = run.mesh

    # Sample. Each group is rewarded as it ends, while the others go on.
    batch = rollouts.collect()
    ids = batch.ids()
    reviewed = review and from_first_rank(mesh, partial(review, run.gather_groups(batch)))

    # Send the replies to the ranks that train on them, score them, and find their advantages.
    recorded = getattr(hooks, "recorded_groups", None) if record else 0
    update = run.policy_update(batch, reviewed, recorded, shows_values=bool(advantages or loss))
    given = advantages and _on_first_rank(
        mesh,
        partial(advantages, update.samples(), update.rewards(), update.known_values()),
        elsewhere={"advantages": _NOTHING, "returns": _NOTHING},
    )
    update.find_advantages(given)
    if record:
        means = update.mean_advantages()
        _on_first_rank(mesh, partial(record, update.recorded_groups(), means), elsewhere=None)
    if forget:
        forget(ids)

    # Update, once for each minibatch.
    for part in range(update.minibatches):
        update.update_critic(part)
        if update.trains_policy:
            custom = loss and _gradient(
                run, partial(loss, update.samples(part), update.rewards(part)), update.forward(part)
            )
            update.update_policy(part, custom)
    return batch.metrics | update.metrics()


def _sft_step(run: _engine.Run, hooks: Any) -> Metrics:
    rows: list[_engine.Row] = []
    run.mesh.together(lambda: rows.extend(hooks.rows(run.take_rows())))
    if expect := getattr(hooks, "expect_rows", None):
        expect(run.upcoming_rows())
    update = run.supervised_update(rows)
    custom = None
    if loss := getattr(hooks, "loss", None):
        samples = [_as_sample(row) for row in update.rows()]
        custom = _gradient(run, partial(loss, samples, [0.0] * len(samples)), update.forward())
    return update.update_policy(custom)


def _on_first_rank(mesh: _engine.Mesh, task: Callable[[], T], elsewhere: T) -> T:
    """The answer stays there. If `task` raises, all ranks do."""
    answers: list[T] = []
    mesh.together(lambda: answers.append(task() if mesh.is_first else elsewhere))
    return answers[0]


def _gradient(
    run: _engine.Run, loss: Callable[[PerTarget], tuple[torch.Tensor, Metrics]], known: PerTarget
) -> _engine.LossGradient:
    """A hook's loss sees a whole minibatch, whatever the layout, so it is differentiated here."""

    @torch.enable_grad()
    def differentiate() -> _engine.LossGradient:
        logprobs, entropy = known["current_log_probs"], known["entropy"]
        logprobs.requires_grad_()
        entropy.requires_grad_()
        value, metrics = loss(known)
        torch.autograd.backward(value)
        d_logprobs = torch.zeros_like(logprobs) if logprobs.grad is None else logprobs.grad
        return _engine.LossGradient(
            d_logprobs, entropy.grad, metrics | {"train/loss": value.item()}
        )

    return _on_first_rank(run.mesh, differentiate, _engine.LossGradient(_NOTHING, None, {}))


def _as_sample(row: _engine.Row) -> _engine.Sample:
    """As in slime, the response begins with the row's first target."""
    tokens = row.tokens
    mask = row.loss_mask or [1] * len(tokens)
    start = next((at for at in range(1, len(mask)) if mask[at]), len(mask))
    reply = _engine.Reply(tokens[start:], [], truncated=False)
    return _engine.Sample(tokens[:start], reply, 0, mask[start:], _engine.Grade(0))
