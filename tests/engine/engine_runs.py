"""Drives `Run` with hooks that record what they see."""

from pathlib import Path
from types import SimpleNamespace

from inphase import _engine
from safetensors.torch import load_file

OPTIONS = {
    "algorithm": "sft",
    "dtype": "float32",
    "exact": False,
    "adapter": None,
    "lora_rank": 0,
    "lora_alpha": None,
    "lora_targets": (),
    "share_prompts": True,
    "random_weights": False,
    "seed": 0,
    "shuffle": False,
    "batch_size": 3,
    "microbatch_tokens": 40,
    "recompute": "auto",
    "loss_mean": "token",
    "optimizer": "adamw",
    "moment_dtype": "float32",
    "lr": 3e-3,
    "min_lr": 0.0,
    "lr_schedule": "constant",
    "warmup_steps": 0,
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "adam_eps": 1e-4,  # so that a gradient that is all rounding noise does not take a full step
    "weight_decay": 0.0,
    "clip_grad": 0.0,
    "save_every": 0,
    "keep_checkpoints": 0,
    "updates_per_step": 1,
    "eps_clip": 0.2,
    "eps_clip_high": 0.2,
    "kl_loss_coef": 0.0,
    "kl_loss_type": "k3",
    "entropy_coef": 0.0,
    "std_normalization": True,
    "optimizer_on_host": False,
    "routing_replay": False,
    "balance_loss_coef": 0.0,
    "selection_bias_rate": 0.0,
    "indexer_loss_coef": 0.0,
    "quantization": "none",
    "int4_group_size": 8,
}
SAMPLING = {
    "max_new_tokens": 8,
    "group_size": 3,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "stop_tokens": range(0, 96, 8),
}


def reward_of(reply):
    return sum(reply.tokens) % 7 / 2


class Job:
    """A run and its hooks. Keywords override `OPTIONS` and `SAMPLING`."""

    def __init__(self, folder, device, data, out="", steps=3, notes="{}", **changes):
        assert changes.keys() <= OPTIONS.keys() | SAMPLING.keys()
        self.options = SimpleNamespace(**OPTIONS | SAMPLING | changes, device=device, steps=steps)
        sampling = _engine.SamplingOptions(**{key: getattr(self.options, key) for key in SAMPLING})
        self.data = data
        self.out = Path(out)
        self.history = []
        self.engine = _engine.Run(folder, str(out), self.options, sampling, steps, len(data), notes)

    def run(self):
        return self.engine.run(self)

    def finish(self):
        assert self.run() is True
        return self

    def metric(self, name):
        return [step.metrics[name] for step in self.history]

    def saved(self, file="weights", step=None):
        folder = self.out / "checkpoints" / f"step-{step or self.engine.step:06}"
        return load_file(folder / f"{file}.safetensors")

    def rows(self, indices):
        self.current = SimpleNamespace(indices=indices, rows=[self.data[n] for n in indices])
        self.current.groups = {}
        return self.current.rows

    def rewards(self, indices, replies):
        """A GPU hands over each group as it ends, so the step's order is restored here."""
        size, step = self.options.group_size, self.current
        for first in range(0, len(replies), size):
            assert indices[first : first + size] == [indices[first]] * size
            assert indices[first] in step.indices
            assert indices[first] not in step.groups
            step.groups[indices[first]] = replies[first : first + size]
        step.replies = [reply for index in step.indices for reply in step.groups.get(index, [])]
        step.rewards = [reward_of(reply) for reply in step.replies]
        return [reward_of(reply) for reply in replies]

    def after_step(self, step, metrics):
        assert step == self.engine.step
        self.current.metrics = metrics
        self.history.append(self.current)

    def should_stop(self):
        return False
