"""Work that is overlapped or skipped, which no comparison of results would show."""

import inphase
import pytest
from parallel_ranks import train
from torch.profiler import profile

LETTERS = {"autograd::engine": "b", "c10d::_reduce_scatter": "r", "aten::_foreach_norm": " "}


def report_order():
    """Makes the rank return a word for each step, of its backward ops and its reductions."""
    run = inphase.train

    def watched(**options):
        with profile() as profiler:
            run(**options)
        events = sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns())
        names = [event.name() for event in events]
        return "".join(x for name in names for key, x in LETTERS.items() if name.startswith(key))

    inphase.train = watched


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.slow
def test_reductions_begin_during_the_backward_pass_of_every_step(jobs, overlap, tmp_path):
    options = {"out": tmp_path, "overlap_grad_reduce": overlap, "eval_data": None}
    steps = train(2, jobs.options("hybrid") | options, report_order).split()
    assert [("r" in step, "rb" in step) for step in steps] == [(True, overlap)] * 3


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
