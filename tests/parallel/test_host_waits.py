"""No host waits for another inside a layer or a decode step."""

import os

import inphase
import pytest
from edge_support import write_rows
from engine_models import SPARSE, write_folder
from parallel_checks import assert_same_training, parse_layout
from parallel_ranks import train


def report_growth():
    """Makes the rank return the host collectives of a step, for each change to the options."""
    run = inphase.train

    def counted(changes, out, **options):
        return [
            run(**options | change, out=out / str(number))[-1]["perf/host_collectives"]
            for number, change in enumerate(changes)
        ]

    inphase.train = counted


@pytest.mark.parametrize("layout", ["dp2+tp2+ep4", "tp2+sp+pp2", "cp2+fsdp+ep2"])
@pytest.mark.mostly_slow(quick=1)
def test_host_collectives_grow_with_neither_layers_nor_each_token(jobs, layout, tmp_path):
    config = SPARSE["qwen3-moe"] | {"vocab_size": 101}
    shallow, deep = (
        write_folder(tmp_path / f"{layers}-layers", config | {"num_hidden_layers": layers})
        for layers in (2, 4)
    )
    options = jobs.options("qwen3-moe grpo") | {"model": shallow, "random_weights": True}
    options |= {"data": write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5, 6, 7]}] * 2)}
    options |= {"eval_data": None, "steps": 1, "batch_size": 2, "out": tmp_path}
    options |= {"stop_token_ids": [], "max_new_tokens": 8, "microbatch_tokens": 1000}
    changes = [{}, {"model": deep}, {"max_new_tokens": 8 + 48}]
    ranks, flags = parse_layout(layout)
    base, with_layers, with_tokens = train(
        ranks, options | flags | {"changes": changes}, report_growth
    )
    assert with_layers == base
    # EP agrees on every eighth step, and TP and PP on every sixteenth.
    every_16 = ("tp" in flags) + ("pp" in flags)
    assert with_tokens - base == 48 // 8 * ("ep" in flags) + 48 // 16 * every_16


def recompute_on_the_last_rank():
    run = inphase.train
    is_last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
    inphase.train = lambda **options: run(**options, recompute="all" if is_last else "none")


@pytest.mark.parametrize(
    ("layout", "job"), [("dp2+tp2+ep4", "qwen3-moe aux"), ("tp2+cp2", "deepseek-v3.2 aux")]
)
@pytest.mark.slow
def test_all_ranks_recompute_what_one_could_not_keep(jobs, layout, job, tmp_path):
    ranks, flags = parse_layout(layout)
    steps = train(ranks, jobs.options(job) | flags | {"out": tmp_path}, recompute_on_the_last_rank)
    assert [step["perf/recomputed_blocks_ratio"] for step in steps] == [1] * 3
    assert_same_training(tmp_path, jobs.alone(job), steps=(1, 2, 3))


@pytest.mark.parametrize("layout", ["dp4+ep4", "dp2+pp2+ep2"])
@pytest.mark.slow
def test_replicas_prefill_and_decode_on_schedules_of_their_own(jobs, layout, tmp_path):
    """Few sequences run at once, so prompts start within other replicas' windows of steps."""
    options = jobs.options("qwen3-next grpo replay") | {"max_sequences": 4, "steps": 1}
    options |= {"batch_size": 13, "max_new_tokens": 30, "eval_data": None}
    ranks, flags = parse_layout(layout)
    train(1, options | {"out": tmp_path / "alone"})
    train(ranks, options | flags | {"out": tmp_path / "spread"})
    assert_same_training(tmp_path / "spread", tmp_path / "alone", steps=(1,))
