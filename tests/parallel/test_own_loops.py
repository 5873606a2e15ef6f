"""A user's loop on the Trainer gives one device's results under every layout."""

import random

import inphase
import pytest
import torch
from engine_models import read_tensors
from parallel_checks import TOLERANCE, errors_of, parse_layout
from parallel_ranks import Ranks

OPTIONS = {"dtype": "float32", "microbatch_tokens": 90, "adam_eps": 1e-2, "clip_grad": 0.5}


def contrast(logprobs):
    return (logprobs[0].mean() - logprobs[-1].mean()).square()


def own_loop(model, out, start=None, **options):
    trainer, rng = inphase.Trainer(model, **OPTIONS | options), random.Random(0)
    if start:
        trainer.load(start)
    figures = []
    for _ in range(2):
        prompts = [rng.choices(range(101), k=length) for length in (70, 3, 20)]
        groups = trainer.sample(prompts, n=3, max_new_tokens=6)
        rows = [
            {
                "input_ids": prompt + reply.tokens,
                "advantages": [0] * len(prompt) + [rng.gauss()] * len(reply.tokens),
                "logprobs": [0] * len(prompt) + [x - 0.1 for x in reply.logprobs],
            }
            for prompt, group in zip(prompts, groups, strict=True)
            for reply in group
        ]
        calls = (
            (rows, "gspo"),
            ([{"input_ids": rows[3]["input_ids"]}], "cross_entropy"),
            ([{"input_ids": [5]}], "cross_entropy"),
        )
        for given, loss in (*calls, (rows, contrast)):
            result = trainer.forward_backward(given, loss)
            figures += [result.loss, *(x for row in result.logprobs for x in row)]
        figures.append(trainer.optim_step(3e-3).grad_norm)
    trainer.save(out / "checkpoint")
    trainer.export(out / "model")
    return figures


@pytest.mark.parametrize(
    ("layout", "model", "options"),
    [
        ("dp2", "hybrid", {}),
        ("dp2+overlap+pp2", "hybrid", {}),
        ("dp2+fsdp+tp2+sp", "hybrid", {"lora_rank": 4}),
        ("tp2+cp2", "hybrid-untied", {}),
        ("dp2+overlap+ep2", "qwen3.5-moe", {"balance_loss_coef": 0.5}),
    ],
    ids=str,
)
@pytest.mark.mostly_slow(quick=1)
def test_gradients_add_up_over_calls_as_on_one_device(jobs, tmp_path, layout, model, options):
    options = options | {"model": jobs.model(model), "device": jobs.device}
    ranks, flags = parse_layout(layout)
    own_loop(**options, out=tmp_path / "start")
    options["start"] = tmp_path / "start/checkpoint"
    expected = own_loop(**options, out=tmp_path / "alone")
    with Ranks(ranks, options | flags | {"out": tmp_path / "spread"}, task=own_loop) as running:
        for figures in running.outcomes():
            assert figures == pytest.approx(expected, rel=TOLERANCE, abs=2e-6)

    one = inphase.Trainer(**OPTIONS | {k: x for k, x in options.items() if k != "start"})
    one.load(tmp_path / "spread/checkpoint")
    one.export(tmp_path / "again")
    for folder in (tmp_path / "spread/model", tmp_path / "again"):
        errors = errors_of(read_tensors(folder), read_tensors(tmp_path / "alone/model"))
        assert max(errors.values()) <= TOLERANCE


def sharded_loop(model, **options):
    trainer = inphase.Trainer(model, device="cpu", **options)
    trainer.forward_backward([{"input_ids": [1, 2, torch.distributed.get_rank()]}])


def test_ranks_that_bring_their_own_rows_are_refused(jobs):
    with Ranks(2, {"model": jobs.model("hybrid")}, task=sharded_loop) as running:
        assert all("the ranks differ" in str(outcome) for outcome in running.outcomes())
