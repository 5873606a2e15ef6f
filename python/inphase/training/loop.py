"""The loop of `inphase train`. Its stages run in the engine, and hooks are calls between them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from inphase import _engine
from inphase.distributed.ranks import from_first_rank

Metrics = dict[str, float]
PerTarget = dict[str, torch.Tensor]


def run_steps(run: _engine.Run, hooks: Any) -> bool:
    """Trains to the last step, saves and exports: True. Or saves on a request to stop: False.

    `hooks` has `rows`, `after_step` and `should_stop`. For reinforcement learning it also has what
    sampling calls while it goes on (src/rl/hooks.h). It may have `review`, `advantages`, `loss` and
    `record`, which only the first rank calls. An exception saves the last whole step too.
    """
    rollouts = None if run.is_supervised else _engine.RolloutStage(run, hooks)
    try:
        while run.step < run.steps:
            if run.mesh.any(hooks.should_stop()):
                raise _engine.Interrupted
            run.begin_step()
            metrics = _rl_step(run, rollouts, hooks) if rollouts else _sft_step(run, hooks)
            metrics = run.end_step(metrics)
            run.mesh.together(partial(hooks.after_step, run.step, metrics))
            run.save_if_due(metrics)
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
    review, advantages, loss, record = (
        getattr(hooks, name, None) for name in ("review", "advantages", "loss", "record")
    )

    # Sample. Each group is rewarded as it ends, while the others go on.
    batch = rollouts.collect()
    reviewed = review and from_first_rank(run.mesh, lambda: review(batch.groups()))

    # Score the replies, and turn rewards into advantages.
    update = run.policy_update(batch, reviewed, scores_first=bool(advantages or loss))
    given = advantages and from_first_rank(
        run.mesh, lambda: advantages(update.samples(), update.rewards(), update.known_values())
    )
    update.find_advantages(given)
    if record:
        from_first_rank(run.mesh, lambda: record(update.groups(), update.mean_advantages()))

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
    rows = hooks.rows(run.take_rows())
    update = run.supervised_update(rows)
    loss = getattr(hooks, "loss", None)
    custom = loss and _gradient(
        run, partial(loss, [_as_sample(row) for row in rows], [0.0] * len(rows)), update.forward()
    )
    return update.update_policy(custom)


def _gradient(
    run: _engine.Run, loss: Callable[[PerTarget], tuple[torch.Tensor, Metrics]], known: PerTarget
) -> _engine.LossGradient:
    """A hook's loss sees a whole minibatch, whatever the layout, so it is differentiated here."""

    @torch.enable_grad()
    def differentiate() -> tuple[torch.Tensor, torch.Tensor | None, Metrics]:
        logprobs, entropy = known["current_log_probs"], known["entropy"]
        logprobs.requires_grad_()
        entropy.requires_grad_()
        value, metrics = loss(known)
        torch.autograd.backward(value)
        d_logprobs = torch.zeros_like(logprobs) if logprobs.grad is None else logprobs.grad
        return d_logprobs, entropy.grad, metrics | {"train/loss": value.item()}

    return _engine.LossGradient(*from_first_rank(run.mesh, differentiate))


def _as_sample(row: _engine.Row) -> _engine.Sample:
    """As in slime, the response begins with the row's first target."""
    tokens = row.tokens
    mask = row.loss_mask or [1] * len(tokens)
    start = next((at for at in range(1, len(mask)) if mask[at]), len(mask))
    reply = _engine.Reply(tokens[start:], [], truncated=False)
    return _engine.Sample(tokens[:start], reply, 0, mask[start:], _engine.Grade(0))
