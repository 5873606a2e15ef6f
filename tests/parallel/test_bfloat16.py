"""Layouts in bfloat16 on two and four ranks: over Gloo on CPUs, and over NCCL with `--device cuda`.

On a GPU only kernels may run, and the ranks share the card if there is just one.
"""

import functools
import os
import random
from unittest.mock import patch

import inphase
import pytest
import torch
from parallel_checks import parse_layout, read_whole
from parallel_tasks import sample, sample_counting_graphs, train_counting_connections

pytestmark = [pytest.mark.slow, pytest.mark.nccl]

GAP = "train/train_rollout_logprob_abs_diff"
BFLOAT16 = {"dtype": "bfloat16", "moment_dtype": "float32"}
# Ranks that share a GPU take turns on it, so every collective is slow, and jobs must be short.
SHORT = {"batch_size": 4, "microbatch_tokens": 100, "eval_data": None, "cache_gib": 0.1}
MOE = "wide-qwen3.5-moe"


def cases(*rows):
    """Those with the same number of ranks share a crew, and under xdist a worker."""
    return [
        pytest.param(*row, marks=pytest.mark.xdist_group(f"{parse_layout(row[0])[0]}-ranks"))
        for row in rows
    ]


def kernels_only():
    return patch.dict(os.environ, INPHASE_FORBID_FALLBACK="1")


@pytest.fixture
def spread(crews):
    """Runs a task under a layout, and returns each rank's result."""

    def run(layout, task, options):
        ranks, flags = parse_layout(layout)
        with kernels_only():
            return crews[ranks].run(task, **options, **flags, collective_timeout=crews.timeout)

    return run


def gradient(out, step):
    moments = sorted(read_whole(out, step, "optimizer").items())
    return torch.cat([x.flatten() for name, x in moments if name.endswith(".exp_avg")])


@pytest.fixture(scope="session")
def error_ratio(jobs):
    """A run's gradient's distance from float32's, over that of one device in bfloat16."""

    @functools.cache
    def alone(model, dtype):
        out = jobs.root / f"short {model} {dtype}"
        options = jobs.options(model) | SHORT | BFLOAT16 | {"dtype": dtype, "steps": 2}
        inphase.train(**options, out=out)
        return out

    def ratio(out, model, step):
        exact, one = (gradient(alone(model, dtype), step) for dtype in ("float32", "bfloat16"))
        result = float((gradient(out, step) - exact).norm() / (one - exact).norm())
        print(f"{result:.2f} times the error of one device")
        return result

    return ratio


@pytest.mark.parametrize(
    ("layout", "model"),
    cases(
        *((axis, "wide") for axis in ("dp2", "dp2+overlap", "dp2+fsdp", "tp2", "tp2+sp", "cp2")),
        ("pp2", "wide"),
        ("dp2+ep2", MOE),
        ("tp2", "wide-deepseek-v3.2"),
        ("cp2+ep2", "wide-deepseek-v4"),
        *((pair, "wide") for pair in ("dp2+fsdp+tp2+sp", "dp2+overlap+pp2", "dp2+fsdp+cp2")),
        *((pair, "wide") for pair in ("tp2+cp2", "tp2+sp+pp2", "cp2+pp2")),
        ("dp2+tp2+ep4", "wide-moe-without-ties"),
        ("dp2+pp2+ep2", MOE),
        ("dp4+fsdp+ep2", MOE),
    ),
)
def test_the_gradient_is_within_twice_the_error_of_one_device(
    jobs, spread, error_ratio, layout, model, tmp_path
):
    options = jobs.options(model) | SHORT | BFLOAT16 | {"steps": 1, "out": tmp_path}
    connections = spread(layout, train_counting_connections, options)
    assert error_ratio(tmp_path, model, step=1) <= 2
    # A connection takes memory, so none may be made once that has been budgeted.
    for before, after in connections:
        assert after == before
        assert (before > 0) == (jobs.device == "cuda")


@pytest.mark.parametrize(
    ("layout", "model"),
    cases(
        *((axis, "wide") for axis in ("dp2+fsdp", "tp2", "pp2", "dp2+fsdp+sampler_tp2")),
        ("dp2+ep2", MOE),
        ("dp4+fsdp+ep4+sampler_tp2", MOE),
        ("tp2+pp2", "wide"),
        ("dp2+fsdp+tp2+ep4", MOE),
    ),
)
def test_sampled_log_probabilities_are_within_twice_the_error_of_one_device(
    jobs, spread, layout, model
):
    rng, folder = random.Random(0), jobs.model(model)
    prompts = [rng.choices(range(272), k=length) for length in (3, 60, 70)]
    options = {"model": folder, "device": jobs.device, "dtype": "bfloat16", "cache_gib": 0.1}
    groups, *others = spread(layout, sample, options | {"prompts": prompts})
    assert others == [groups] * len(others)

    rows = [ids + reply for ids, group in zip(prompts, groups, strict=True) for reply, _ in group]
    exact, one = (
        torch.tensor([row[-10:] for row in inphase.load(folder, jobs.device, dtype).logprobs(rows)])
        for dtype in ("float32", "bfloat16")
    )
    sampled = torch.tensor([logprobs for group in groups for _, logprobs in group])
    ratio = (sampled - exact).abs().mean() / (one - exact).abs().mean()
    print(f"{ratio:.2f} times the error of one device")
    assert ratio <= 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layout", "model", "prompts"),
    cases(
        *((layout, "wide", 2) for layout in ("tp2", "pp2", "dp2+fsdp+sampler_tp2", "tp2+pp2")),
        ("tp2+ep2", MOE, 2),
        ("dp2+ep2", MOE, 3),  # the replicas' batches differ
        ("dp2+ep2", MOE, 1),  # one replica only serves its experts
        ("dp2+tp2+ep4", MOE, 1),
        ("dp2+pp2+ep2", MOE, 3),
    ),
)
def test_decoding_runs_under_graphs_with_the_same_bits(jobs, spread, layout, model, prompts):
    options = {"model": jobs.model(model), "device": "cuda", "dtype": "bfloat16", "cache_gib": 0.1}
    options |= {"prompts": [[5, 6, 7], [8] * 70, [9]][:prompts]}
    eager = spread(layout, sample, options | {"cuda_graphs": False})
    for expected, (groups, graphs) in zip(
        eager, spread(layout, sample_counting_graphs, options), strict=True
    ):
        assert groups == expected
        # The graph of each of the ten steps is cut wherever EP or PP communicates.
        assert graphs > 10 if "pp" in layout or layout.startswith("dp2+ep") else graphs >= 10


@pytest.mark.parametrize(("layout", "resumed"), cases(("tp2+sp", "dp2+fsdp"), ("cp2+pp2", "dp4")))
def test_another_layout_resumes(jobs, spread, error_ratio, layout, resumed, tmp_path):
    options = jobs.options("wide") | SHORT | BFLOAT16 | {"out": tmp_path}
    spread(layout, inphase.train, options | {"steps": 1})
    spread(resumed, inphase.train, options | {"steps": 2})
    assert error_ratio(tmp_path, "wide", step=2) <= 2


def exact_rl(jobs, model):
    sizes = {"steps": 2, "batch_size": 2, "max_new_tokens": 6, "microbatch_tokens": 400}
    options = {"exact": True, "updates_per_step": 1, "kl_loss_coef": 0, "kl_loss_type": None}
    return jobs.options(f"{model} grpo") | SHORT | BFLOAT16 | sizes | options


@pytest.mark.parametrize(("layout", "model"), cases(("dp2+ep2", MOE), ("dp2+fsdp+pp2", "wide")))
def test_exact_mode_holds_and_resumes_with_the_same_bits(jobs, spread, layout, model, tmp_path):
    options = exact_rl(jobs, model) | {"out": tmp_path}
    steps = spread(layout, inphase.train, options)[0]
    assert [step[GAP] for step in steps] == [0, 0]
    assert min(step["train/grad_norm"] for step in steps) > 0

    unbroken = read_whole(tmp_path, 2, "weights")
    (tmp_path / "checkpoints/step-000002").rename(tmp_path / "unbroken")
    spread(layout, inphase.train, options)
    resumed = read_whole(tmp_path, 2, "weights")
    assert [name for name, x in unbroken.items() if not torch.equal(x, resumed[name])] == []


@pytest.mark.parametrize(("layout", "model"), cases(("dp2+fsdp+ep2", MOE), ("dp2+pp2", "wide")))
def test_an_engine_gets_the_very_weights_that_the_ranks_hold(jobs, spread, layout, model, tmp_path):
    options = exact_rl(jobs, model) | {"out": tmp_path, "engines": 1}
    if jobs.device == "cuda":
        options["engine_gpus"] = [0]
    steps = spread(layout, inphase.train, options)[0]
    assert [step[GAP] for step in steps] == [0, 0]
    assert min(step["train/grad_norm"] for step in steps) > 0
