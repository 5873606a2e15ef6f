"""With images, too, every layout gives one device's gradients, weights and metrics."""

import functools
import os
from unittest.mock import patch

import inphase
import pytest
import torch
from edge_support import write_rows
from image_support import image_rows, picture, sequence, write_vision_model
from parallel_checks import TOLERANCE, assert_same_training, errors_of, parse_layout, read_whole
from parallel_ranks import parity_reward, train
from parallel_tasks import Screen, sample

GRPO = {"algorithm": "grpo", "reward": parity_reward, "group_size": 3, "max_new_tokens": 6}
JOBS = {
    "sft": {"algorithm": "sft", "vision": "train"},
    "grpo": GRPO | {"vision": "train", "kl_loss_coef": 0.3},
    "recomputed": GRPO | {"vision": "train", "recompute": "all"},
    "lora": GRPO | {"lora_rank": 2, "sample_ahead": 1},
    "screens": GRPO | {"environment": Screen},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    return functools.cache(lambda name: write_vision_model(root / name, name))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", image_rows(10))


@pytest.fixture(scope="module")
def alone(tmp_path_factory, models, data, device):
    @functools.cache
    def run(model, job):
        out = tmp_path_factory.mktemp("alone")
        options = {"model": models(model), "data": data, "eval_data": data}
        options |= {"device": device, "dtype": "float32", "steps": 2, "save_every": 1}
        options |= {"batch_size": 5, "microbatch_tokens": 50, "shuffle": False}
        options |= {"lr": 3e-3, "adam_beta1": 0, "adam_eps": 1e-2} | JOBS[job]
        train(1, options | {"out": out})
        return options, out

    return run


@pytest.fixture
def spread(crews):
    def run(layout, task, options):
        ranks, flags = parse_layout(layout)
        return crews[ranks].run(task, **options, **flags, collective_timeout=crews.timeout)

    return run


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize(
    ("layout", "model", "job"),
    [
        ("tp2+sp", "dense", "sft"),
        ("dp2+overlap", "dense", "grpo"),
        ("dp2+fsdp+sampler_tp2", "dense", "grpo"),
        ("dp2+fsdp+ep2", "experts", "lora"),
        ("tp2+pp2", "dense", "recomputed"),
        ("dp2+fsdp+cp2", "dense", "sft"),
        ("dp4+fsdp+ep4+sampler_tp2", "experts", "screens"),
    ],
)
def test_two_steps_match_one_device(alone, spread, layout, model, job, tmp_path):
    options, expected = alone(model, job)
    spread(layout, inphase.train, options | {"out": tmp_path})
    assert_same_training(tmp_path, expected, steps=(1, 2))


@pytest.mark.slow
def test_a_trained_tower_resumes_in_another_layout(alone, spread, tmp_path):
    options, expected = alone("dense", "sft")
    spread("tp2+sp", inphase.train, options | {"out": tmp_path, "steps": 1})
    spread("dp2+fsdp", inphase.train, options | {"out": tmp_path})
    errors = errors_of(*(read_whole(out, 2, "weights") for out in (tmp_path, expected)))
    assert "model.visual.pos_embed.weight" in errors
    assert max(errors.values()) <= TOLERANCE


@pytest.mark.slow
@pytest.mark.nccl
@pytest.mark.xdist_group("2-ranks")
@pytest.mark.parametrize(
    ("layout", "model"),
    [("tp2", "wide"), ("pp2", "wide"), ("dp2+fsdp+sampler_tp2", "wide"), ("dp2+ep2", "wide-moe")],
)
def test_a_trainer_samples_within_twice_the_error_of_one_device(
    models, spread, device, layout, model
):
    """It loads the tower on meeting an image. On a GPU it decodes under graphs."""
    prompts = [
        sequence(3, picture(5, 2), 5),
        sequence(9),
        sequence(picture(7, 9), picture(1, 6), 2),
    ]
    options = {"model": models(model), "device": device, "dtype": "bfloat16", "cache_gib": 0.1}
    with patch.dict(os.environ, INPHASE_FORBID_FALLBACK="1"):
        groups, other = spread(layout, sample, options | {"prompts": prompts})
    assert other == groups

    rows = [
        prompt | {"input_ids": prompt["input_ids"] + reply}
        for prompt, group in zip(prompts, groups, strict=True)
        for reply, _ in group
    ]
    exact, one = (
        torch.tensor([x[-10:] for x in inphase.load(models(model), device, dtype).logprobs(rows)])
        for dtype in ("float32", "bfloat16")
    )
    sampled = torch.tensor([logprobs for group in groups for _, logprobs in group])
    assert (sampled - exact).abs().mean() <= 2 * (one - exact).abs().mean()


@pytest.mark.slow
@pytest.mark.nccl
@pytest.mark.xdist_group("2-ranks")
@pytest.mark.parametrize(("layout", "model"), [("dp2+fsdp+ep2", "wide-moe"), ("pp2", "wide")])
def test_exact_mode_holds(models, data, spread, device, layout, model, tmp_path):
    options = GRPO | {"model": models(model), "data": data, "out": tmp_path, "device": device}
    options |= {"dtype": "bfloat16", "cache_gib": 0.1, "steps": 2, "batch_size": 3, "lr": 1e-3}
    steps = spread(layout, inphase.train, options | {"exact": True, "vision": "train"})[0]
    assert [step["train/train_rollout_logprob_abs_diff"] for step in steps] == [0, 0]
    assert min(step["train/grad_norm"] for step in steps) > 0
