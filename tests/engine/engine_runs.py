"""Drives `Run` with hooks that record what they see."""

import json
from pathlib import Path
from types import SimpleNamespace

from inphase import _engine
from inphase.config.options import TrainOptions
from inphase.config.schema import with_defaults
from inphase.training.loop import run_steps
from safetensors.torch import load_file

PATHS = {"model": "", "data": "", "out": "", "reward": ""}
OPTIONS = {
    **vars(with_defaults(TrainOptions, PATHS | {"device": "cpu"})),
    "algorithm": "sft",
    "shuffle": False,
    "batch_size": 3,
    "microbatch_tokens": 40,
    "loss_mean": "token",
    "lr": 3e-3,
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "adam_eps": 1e-4,  # so that a gradient that is all rounding noise does not take a full step
    "weight_decay": 0.0,
    "clip_grad": 0.0,
    "save_every": 0,
    "save_minutes": 0,
    "keep_checkpoints": 0,
    "kl_loss_type": "k3",
    "balance_loss_coef": 0.0,
    "int4_group_size": 8,
}
SAMPLING = {
    "max_new_tokens": 8,
    "group_size": 3,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "speculate": "none",
    "draft_batch": 0,
    "max_sequences": 256,
    "stop_tokens": range(0, 96, 8),
}


def reward_of(reply):
    return sum(reply.tokens) % 7 / 2


def drop_checksums(checkpoint):
    """Makes it one of version 1, whose files may be edited."""
    state = json.loads((checkpoint / "state.json").read_text())
    kept = {k: x for k, x in state.items() if k not in ("keep", "interim", "files", "checksum")}
    (checkpoint / "state.json").write_text(json.dumps(kept | {"format_version": 1}))


class Job:
    """A run and its hooks. Keywords override `OPTIONS` and `SAMPLING`."""

    def __init__(
        self, folder, device, data, out="", steps=3, metadata="{}", grammars=None, **changes
    ):
        assert changes.keys() <= OPTIONS.keys() | SAMPLING.keys()
        self.options = SimpleNamespace(
            **OPTIONS | SAMPLING | changes | {"device": device, "steps": steps}
        )
        sampling = _engine.SamplingOptions(**{key: getattr(self.options, key) for key in SAMPLING})
        if grammars is not None:
            sampling.read_grammars_with(_engine.Grammars(grammars))
        self.data = data
        self.out = Path(out)
        self.history = []
        self.current = SimpleNamespace(indices=[])
        self.submitted = {}
        self.engine = _engine.Run(
            *(folder, str(out), self.options, sampling, steps, len(data), metadata),
            teacher_folder=self.options.teacher or "",
        )

    def run(self):
        return run_steps(self.engine, self)

    def finish(self):
        assert self.run() is True
        return self

    def metric(self, name):
        return [step.metrics[name] for step in self.history]

    def saved(self, file="weights", step=None):
        folder = self.out / "checkpoints" / f"step-{step or self.engine.step:06}"
        return load_file(folder / f"{file}.safetensors")

    def rows(self, indices):
        self.current.indices += indices
        self.current.rows = [self.data[n] for n in indices]
        return self.current.rows

    def rewards(self, indices, replies):
        return [reward_of(reply) for reply in replies]

    def drop_reason(self, group, rewards):
        return ""

    def submit(self, group):
        assert group.id not in self.submitted
        self.submitted[group.id] = group

    def withdraw(self, id):
        self.submitted.pop(id, None)

    def verdicts(self, awaited):
        return [self.verdict(self.submitted.pop(id)) for id in list(self.submitted)]

    def verdict(self, group):
        replies = [sample.reply for sample in group.samples]
        rewards = self.rewards([group.row] * len(replies), replies)
        grades = [_engine.Grade(reward) for reward in rewards]
        return _engine.Verdict(group.id, grades, self.drop_reason(group, rewards))

    def record(self, groups, advantages):
        step = self.current
        step.groups = groups
        step.samples = [sample for group in groups for sample in group.samples]
        step.replies = [sample.reply for sample in step.samples]
        step.rewards = [sample.grade.reward for sample in step.samples]

    def after_step(self, step, metrics):
        assert step == self.engine.step
        self.current.metrics = metrics
        self.history.append(self.current)
        self.current = SimpleNamespace(indices=[])

    def should_stop(self):
        return False
