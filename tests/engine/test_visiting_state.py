"""Offloaded optimizer state that comes ahead of each update changes no bit."""

import pytest
from engine_models import random_sequences
from engine_oracle import assert_same_bits
from engine_runs import Job
from inphase._engine import Row

pytestmark = pytest.mark.gpu

# The bus has time for the state only in long passes, and there is room early only if they differ.
ROWS = [Row(sequence) for sequence in random_sequences([5000, 8000, 6000, 4500])]
OPTIONS = {"dtype": "bfloat16", "exact": True, "batch_size": 4, "microbatch_tokens": 8192}


@pytest.mark.parametrize(
    ("shares", "more"),
    [
        ({"optimizer": 1}, {}),
        ({"optimizer": 0.6, "gradients": 0.2}, {"moment_dtype": "float32", "save_every": 1}),
        ({"optimizer": 1}, {"algorithm": "grpo", "updates_per_step": 2}),
        ({"optimizer": 1, "reference": 1}, {"algorithm": "grpo", "kl_loss_coef": 0.1}),
    ],
    ids=str,
)
def test_a_run_has_the_same_bits_and_resumes(zoo, tmp_path, shares, more):
    def saved_after(steps, name, host_shares):
        options = OPTIONS | more | {"host_shares": host_shares}
        job = Job(zoo.folder("wide-qwen3.5"), "cuda", ROWS, tmp_path / name, steps, **options)
        return job.finish().saved() | job.saved("optimizer")

    saved_after(3, "host", shares)
    assert_same_bits(saved_after(5, "host", shares), saved_after(5, "plain", {}))
