"""Samples under a layout, and has one device score the same tokens."""

import random

import torch

from inphase import _engine
from inphase.cli.verification.subject import BFLOAT16_FACTOR, Finding, Subject
from inphase.distributed.ranks import from_first_rank
from inphase.hf.source import ModelSource
from inphase.model import Reply
from inphase.training.trainer import Trainer

_REPLIES = 4  # to each prompt
_REPLY_TOKENS = 12  # past the step at which decoding updates the delta rule's state
_PROMPT_TOKENS = (3, 60, 70)  # the second one's replies cross the edge of a page


def check(subject: Subject, dtype: str, seed: int) -> Finding:
    model, rng = subject.model(dtype), random.Random(seed)
    lengths = _PROMPT_TOKENS * (subject.layout.dp * subject.layout.cp)
    prompts = [rng.choices(range(model.info.vocab_size), k=length) for length in lengths]
    trainer = Trainer(**subject.model_options(model, dtype), **subject.flags)
    groups = trainer.sample(prompts, _REPLIES, _REPLY_TOKENS, stop_tokens=[], seed=seed)
    del trainer  # to make room for one device's model
    pairs = [(ids, reply) for ids, group in zip(prompts, groups, strict=True) for reply in group]
    return from_first_rank(subject.mesh, lambda: _judge(subject, model, dtype, pairs))


def _judge(
    subject: Subject, model: ModelSource, dtype: str, pairs: list[tuple[list[int], Reply]]
) -> Finding:
    def scored(precision: str) -> torch.Tensor:
        seed = 0 if model.random_weights else None
        one = _engine.Model(str(model.folder), subject.options.device, precision, seed)
        rows = one.logprobs([prompt + reply.tokens for prompt, reply in pairs])
        return torch.tensor([row[-_REPLY_TOKENS:] for row in rows], dtype=torch.float64)

    exact = scored("float32")
    gap = torch.tensor([reply.logprobs for _, reply in pairs]) - exact
    if dtype == "float32":
        error = float(gap.norm() / exact.norm())
        passes, verdict = error <= subject.options.tolerance, f"a relative error of {error:.1e}"
    else:
        factor = float(gap.abs().mean() / (scored(dtype) - exact).abs().mean())
        passes, verdict = factor <= BFLOAT16_FACTOR, f"{factor:.2f} times one device's error"
    text = f"In {dtype}, the log-probabilities of {gap.numel()} sampled tokens have {verdict}."
    return Finding(
        text, "" if passes else f"the layout differs from one device in {dtype} sampling"
    )
