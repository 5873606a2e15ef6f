"""`--loss-hook`, called as slime calls it."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import TrainOptions
from inphase.rewards.user_code import Hook
from inphase.runtime.messages import brief
from inphase.training.hook_batch import HookBatch, PerTarget, on_cpu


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


class LossHook:
    def __init__(
        self, choice: str | Callable[..., object], options: TrainOptions, args: object
    ) -> None:
        self._hook = Hook(choice, "--loss-hook", "batch, logits, reducer", args)
        self._options = options

    def __call__(
        self, samples: list[_engine.Sample], rewards: list[float], known: PerTarget
    ) -> tuple[torch.Tensor, dict[str, float]]:
        hook, batch = self._hook, HookBatch(samples)
        data = _WatchedBatch(batch.for_hook(rewards, known))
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
                f"train/{name}": on_cpu(x, torch.float64).item() for name, x in metrics.items()
            }
        corrects = self._options.correction != "none" and self._options.algorithm != "sft"
        if corrects and "rollout_log_probs" not in data.keys_read:
            weights = self._importance_weights(known)
            log_probs: Any = known["current_log_probs"]  # torch leaves this method untyped
            log_probs.register_hook(lambda gradient: gradient * weights)
        return loss.reshape(()), named

    def _importance_weights(self, known: PerTarget) -> torch.Tensor:
        """Weighing each token's gradient by them is the same as weighing its loss."""
        ratios = (known["log_probs"] - known["rollout_log_probs"]).clamp(-20, 20).exp().float()
        clipped = ratios.clamp(self._options.correction_low, self._options.correction_high)
        return clipped if self._options.correction == "clip" else ratios * (clipped == ratios)
