"""Work that is overlapped or skipped, which no comparison of results would show."""

import re

import inphase
import pytest
from engine_models import CONFIGS
from parallel_ranks import train
from torch.profiler import profile

LETTERS = {"autograd::engine": "b", "c10d::_reduce_scatter": "r", "aten::_foreach_norm": " "}


def letter_of(event):
    if event.name() == "c10d::_allgather_base_":
        return "g" if event.dtypes()[0] == "float" else ""  # the hosts' messages are integers
    return "".join(x for key, x in LETTERS.items() if event.name().startswith(key))


def report_order():
    """Makes the rank return a word for each step: its backward ops, reductions and gathers."""
    run = inphase.train

    def watched(**options):
        with profile(record_shapes=True) as profiler:
            run(**options)
        events = sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns())
        return "".join(map(letter_of, events))

    inphase.train = watched


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.slow
def test_reductions_begin_during_the_backward_pass_of_every_step(jobs, overlap, tmp_path):
    options = {"out": tmp_path, "overlap_grad_reduce": overlap, "eval_data": None}
    order = train(2, jobs.options("hybrid") | options, report_order)
    steps = order.replace("g", "").lstrip("r").split()  # connecting the ranks reduces too
    assert [("r" in step, "rb" in step) for step in steps] == [(True, overlap)] * 3


@pytest.mark.slow
def test_fsdp_gathers_each_block_at_once_and_one_block_ahead(jobs, tmp_path):
    options = {"out": tmp_path, "fsdp": True, "eval_data": None, "microbatch_tokens": 1000}
    options |= {"save_every": 0}
    order = train(2, jobs.options("hybrid") | options, report_order)
    blocks = 2 * CONFIGS["qwen3.5"]["num_hidden_layers"]
    forward = "g" + "g" * blocks  # the embedding comes first
    head = "gbr"
    backward = "g" + "gbr" * (blocks - 1) + "br" + "r"
    assert re.sub("b+", "b", order.split()[1]) == forward + head + backward


@pytest.mark.slow
def test_old_log_probabilities_take_a_pass_only_for_later_updates(jobs, tmp_path):
    def traffic(name, **changes):
        options = {"out": tmp_path / name, "tp": 2, "steps": 1, "kl_loss_coef": 0}
        (step,) = train(2, jobs.options("hybrid grpo") | options | changes)
        return step["perf/sent_bytes/tp"]

    for updates in (1, 2):
        scored = traffic(f"scored-{updates}", updates_per_step=updates)
        given = traffic(f"given-{updates}", updates_per_step=updates, use_rollout_logprobs=True)
        assert (scored > given) == (updates > 1)
