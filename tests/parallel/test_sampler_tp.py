"""The default of `--sampler-tp`, on real ranks."""

import io
from contextlib import redirect_stderr, redirect_stdout
from functools import partial

import inphase
import pytest
from inphase import cli
from inphase._engine import inspect_model
from inphase.config.schema import flag
from inphase.distributed import gpus
from parallel_checks import assert_same_training
from parallel_ranks import Ranks, own_rank, train


def give_memory(least):
    """Only the last of four ranks has so little."""
    gpus.own_memory = lambda _: (own_rank(), least if own_rank() == 3 else 2**40)


def with_output(task, **options):
    with redirect_stderr(io.StringIO()) as errors, redirect_stdout(io.StringIO()) as out:
        result = task(**options)
    return result, out.getvalue(), errors.getvalue()


def on_four_ranks(jobs, copies, task, **options):
    """The first rank's result and output, where the least memory holds `copies` of the weights."""
    size = 4 * inspect_model(str(jobs.model("hybrid"))).parameter_count
    prepare = partial(give_memory, int(copies * size))
    with Ranks(4, options | {"fsdp": True}, prepare, partial(with_output, task)) as ranks:
        return ranks.outcomes()[0]


def generate(fsdp=False, **options):
    words = [f"{flag(name)}={value}" for name, value in options.items()]
    return cli.main(["generate", *words, *["--fsdp"] * fsdp])


def sample(**options):
    (replies,) = inphase.Trainer(**options).sample([[1, 2, 3]], n=2, max_new_tokens=6, seed=1)
    return [reply.tokens for reply in replies]


@pytest.mark.slow
def test_it_follows_the_least_memory_and_may_change_on_resuming(jobs, tmp_path):
    """A rank's state is one copy: a quarter of the weights, of two moments and of the reference."""
    options = jobs.options("hybrid grpo") | {"out": tmp_path / "run", "eval_data": None}
    for step, (copies, ranks) in enumerate([(1.9, 4), (2.9, 2), (4, 1)], start=1):
        _, _, errors = on_four_ranks(jobs, copies, inphase.train, **options | {"steps": step})
        assert f"--sampler-tp is {ranks}:" in errors
    train(1, options | {"out": tmp_path / "alone"})
    assert_same_training(tmp_path / "run", tmp_path / "alone", steps=(1, 2, 3))


@pytest.mark.slow
def test_a_trainer_counts_its_state_and_generate_only_the_weights(jobs):
    options = {"model": jobs.model("hybrid"), "device": jobs.device, "dtype": "float32"}
    replies, _, errors = on_four_ranks(jobs, 1.75, sample, **options)
    assert (replies, "--sampler-tp is 4:" in errors) == (sample(**options), True)

    options |= {"data": jobs.held_out, "max_new_tokens": 4, "temperature": 0}
    _, out, errors = on_four_ranks(jobs, 1.75, generate, **options)
    assert "--sampler-tp is 2:" in errors
    assert out == with_output(generate, **options)[1] != ""
