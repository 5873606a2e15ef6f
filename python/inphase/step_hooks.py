"""The hooks that see a whole step, called as slime calls them."""

import math
from statistics import fmean
from typing import Any, NoReturn

import torch

from inphase import _engine
from inphase._engine import InputError
from inphase.messages import brief
from inphase.options import TrainOptions
from inphase.rewards.reward import outcome_of
from inphase.sample import Sample
from inphase.sample_maker import SampleMaker
from inphase.schema import flag
from inphase.user_code import Hook

PerTarget = dict[str, torch.Tensor]

_PARAMETERS = {
    "buffer_hook": "rollout_id, buffer, count",
    "sample_hook": "groups",
    "post_process_hook": "samples",
    "advantage_hook": "data",
    "loss_hook": "batch, logits, reducer",
}


class NoLogits:
    """Stands where slime passes the logits, which the engine never holds for a whole batch."""

    def __init__(self, log_probs: list[torch.Tensor], entropy: list[torch.Tensor]) -> None:
        self.log_probs = log_probs
        self.entropy = entropy

    def _refuse(self: Any, /, *arguments: object, **keywords: object) -> NoReturn:
        raise InputError(
            "it uses the full logits, which inphase does not keep; use logits.log_probs and "
            "logits.entropy, or slime's get_log_probs_and_entropy"
        )

    __getattr__ = __getitem__ = __len__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = _refuse
    __torch_function__: Any = classmethod(_refuse)


class StepHooks:
    """Its methods are the engine's optional hooks. `given` names those that the options set."""

    def __init__(self, options: TrainOptions, args: Any, maker: SampleMaker) -> None:
        self._options = options
        self._args = args
        self._maker = maker
        self._hooks = {
            name: Hook(choice, flag(name), parameters, args)
            for name, parameters in _PARAMETERS.items()
            if (choice := getattr(options, name)) is not None
        }
        self.steps_done = 0

    def given(self) -> dict[str, Any]:
        methods = {
            "buffer_hook": self.choose_buffered,
            "sample_hook": self.review,
            "post_process_hook": self.review,
            "advantage_hook": self.advantages,
            "loss_hook": self.loss,
        }
        return {methods[name].__name__: methods[name] for name in self._hooks}

    def choose_buffered(
        self, groups: list[_engine.Group], count: int
    ) -> tuple[list[int], list[int]]:
        hook, maker = self._hooks["buffer_hook"], self._maker
        buffer = [maker.samples_of(group) or [maker.blank(group, 0)] for group in groups]
        chosen = hook(self.steps_done, buffer, count)
        with hook.blamed():
            ids = [group[0].group_index for group in chosen]
            if len(ids) > count or len(set(ids) & {group.id for group in groups}) != len(ids):
                raise InputError(f"it must return at most {count} groups of the buffer, each once")
            staying = {group[0].group_index for group in buffer} - set(ids)
        return ids, [group.id for group in groups if group.id in staying]

    def review(self, groups: list[_engine.Group]) -> _engine.Review:
        by_group = [self._with_stand_in_rewards(group) for group in groups]
        samples = [sample for group in by_group for sample in group]
        raw: list[float] = []
        shaped: list[float] = []
        if hook := self._hooks.get("sample_hook"):
            raw = self._rewards_after(hook, by_group, samples)
        if hook := self._hooks.get("post_process_hook"):
            answer = hook(list(samples))
            with hook.blamed():
                raw, shaped = (_numbers(part, len(samples)) for part in answer)
        for group, seen in zip(groups, by_group, strict=True):
            self._maker.check_masks(group, seen, "the sample or post-process hook")
        return _engine.Review([bool(sample.remove_sample) for sample in samples], raw, shaped)

    def advantages(
        self, samples: list[_engine.Sample], rewards: list[float], known: PerTarget
    ) -> PerTarget:
        hook, batch = self._hooks["advantage_hook"], _Batch(samples)
        data = batch.as_slime_has_it(rewards, known)
        hook(data)
        with hook.blamed():
            if "advantages" not in data:
                raise InputError('it must set data["advantages"]')
            advantages = batch.at_targets(data["advantages"])
            returns = batch.at_targets(data["returns"]) if "returns" in data else advantages
            if not (advantages.isfinite().all() and returns.isfinite().all()):
                raise InputError("an advantage or return that it set is not finite")
        return {"advantages": advantages, "returns": returns}

    def loss(
        self, samples: list[_engine.Sample], rewards: list[float], known: PerTarget
    ) -> tuple[torch.Tensor, dict[str, float]]:
        hook, batch = self._hooks["loss_hook"], _Batch(samples)
        data = _WatchedBatch(batch.as_slime_has_it(rewards, known))
        logits = NoLogits(data.pop("current_log_probs"), data.pop("entropy"))

        def reducer(values: torch.Tensor) -> torch.Tensor:
            return (values[batch.is_target] * known["weights"]).sum()

        answer = hook(data, logits, reducer)
        with hook.blamed():
            loss, metrics = answer if isinstance(answer, tuple) else (answer, {})
            if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
                raise InputError(
                    f"it must return a scalar that has a gradient, and a dict, not {brief(answer)}"
                )
            named = {
                f"train/{name}": _on_cpu(x, torch.float64).item() for name, x in metrics.items()
            }
        if self._options.correction != "none" and "rollout_log_probs" not in data.keys_read:
            weights = self._importance_weights(known)
            log_probs: Any = known["current_log_probs"]  # torch leaves this method untyped
            log_probs.register_hook(lambda gradient: gradient * weights)
        return loss.reshape(()), named

    def _importance_weights(self, known: PerTarget) -> torch.Tensor:
        """Weighing each token's gradient by them is the same as weighing its loss."""
        ratios = (known["log_probs"] - known["rollout_log_probs"]).clamp(-20, 20).exp().float()
        clipped = ratios.clamp(self._options.correction_low, self._options.correction_high)
        return clipped if self._options.correction == "clip" else ratios * (clipped == ratios)

    def _rewards_after(
        self, hook: Hook, by_group: list[list[Sample]], samples: list[Sample]
    ) -> list[float]:
        """Calls the sample hook. Returns nothing if it left the rewards alone."""
        before = [repr(sample.reward) for sample in samples]
        hook([list(group) for group in by_group])
        if before == [repr(sample.reward) for sample in samples]:
            return []
        outcomes = [outcome_of(sample.reward, self._args.reward_key) for sample in samples]
        if any(outcome.failure for outcome in outcomes):
            raise InputError(f"{hook.title} set a reward that is not a finite number")
        return [outcome.number for outcome in outcomes]

    def _with_stand_in_rewards(self, group: _engine.Group) -> list[Sample]:
        """Hooks count on whole groups, so a sample without a reward shows its group's mean."""
        samples = self._maker.samples_of(group)
        rewards = [piece.grade.reward for piece in group.samples]
        known = [reward for reward in rewards if not math.isnan(reward)] or [0.0]
        key = self._args.reward_key
        for sample, reward in zip(samples, rewards, strict=True):
            if math.isnan(reward):
                sample.reward = {key: fmean(known)} if key else fmean(known)
                sample.status, sample.remove_sample = Sample.Status.FAILED, True
        return samples


class _WatchedBatch(dict[str, Any]):
    """A loss that reads the sampler's log-probabilities corrects itself, and must not be twice."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.keys_read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.keys_read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None, /) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class _Batch:
    """The engine has a value for each target, and slime one for each token of each reply."""

    def __init__(self, samples: list[_engine.Sample]) -> None:
        self._samples = samples
        self._masks = [_on_cpu(sample.loss_mask, torch.int32) for sample in samples]
        self._lengths = [len(mask) for mask in self._masks]
        self.is_target = torch.cat(self._masks).bool()

    def as_slime_has_it(self, rewards: list[float], known: PerTarget) -> dict[str, Any]:
        tokens = [_on_cpu(each.prompt + each.reply.tokens, torch.int64) for each in self._samples]
        return {
            "tokens": tokens,
            "unconcat_tokens": tokens,
            "total_lengths": [len(each) for each in tokens],
            "response_lengths": self._lengths,
            "loss_masks": self._masks,
            "rewards": rewards,
            "raw_reward": [sample.grade.reward for sample in self._samples],
            **{name: self._by_reply(values) for name, values in known.items()},
        }

    def _by_reply(self, values: torch.Tensor) -> list[torch.Tensor]:
        spread = values.new_zeros(len(self.is_target)).masked_scatter(self.is_target, values)
        return list(torch.split(spread, self._lengths))

    def at_targets(self, per_reply: Any) -> torch.Tensor:
        parts = [_on_cpu(part, torch.float64).detach() for part in per_reply]
        if [part.shape for part in parts] != [(length,) for length in self._lengths]:
            raise InputError("it must give one tensor for each sample, as long as its response")
        return torch.cat(parts)[self.is_target]


def _on_cpu(values: Any, dtype: torch.dtype) -> torch.Tensor:
    """A file that loads a reward model may have changed torch's default device and dtype."""
    return torch.as_tensor(values, dtype=dtype, device="cpu")


def _numbers(values: Any, count: int) -> list[float]:
    numbers = [outcome_of(value, None).number for value in values]
    if len(numbers) != count or any(map(math.isnan, numbers)):
        raise InputError(f"it must return two lists of {count} finite numbers")
    return numbers
