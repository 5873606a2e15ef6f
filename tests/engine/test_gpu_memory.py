"""Running out of a GPU's memory, and giving it back. These need the card to themselves."""

import gc

import pytest
import torch
from engine_models import random_sequences
from engine_runs import Job
from inphase import _testing
from inphase._engine import OutOfMemory, Row

pytestmark = pytest.mark.gpu

MIB = 2**20
LONG_ROWS = [Row(sequence) for sequence in random_sequences([8000] * 8)]


@pytest.fixture
def allow():
    """Limits this process to some more bytes than it holds."""

    def limit(size):
        gc.collect()
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)
    gc.collect()
    torch.cuda.empty_cache()


def long_step(zoo, microbatch_tokens):
    options = {"dtype": "bfloat16", "batch_size": 8, "recompute": "none", "steps": 1}
    folder = zoo.folder("wide-qwen3.5")
    return Job(folder, "cuda", LONG_ROWS, microbatch_tokens=microbatch_tokens, **options).finish()


def test_running_out_names_an_option_that_helps(zoo, allow):
    allow(600 * MIB)
    with pytest.raises(OutOfMemory, match="ran out of memory; lower --microbatch-tokens"):
        long_step(zoo, 64_000)
    assert long_step(zoo, 8000).metric("train/grad_norm")[0] > 0


def test_cached_blocks_are_released_for_a_retry(zoo, allow):
    allow(600 * MIB)
    crumbs = [torch.empty(MIB // 2, dtype=torch.uint8, device="cuda") for _ in range(1160)]
    del crumbs  # blocks this small never serve a large tensor
    before = torch.cuda.memory_stats()["num_alloc_retries"]
    assert long_step(zoo, 8000).metric("train/grad_norm")[0] > 0
    assert torch.cuda.memory_stats()["num_alloc_retries"] > before


def requested_bytes(which="current"):
    """Without the allocator's rounding, which differs with expandable segments."""
    return torch.cuda.memory_stats()[f"requested_bytes.all.{which}"]


class Watched(Job):
    def record(self, groups, advantages):
        super().record(groups, advantages)
        self.current.reserved = torch.cuda.memory_reserved()

    def after_step(self, step, metrics):
        self.current.requested = requested_bytes()
        super().after_step(step, metrics)


@pytest.mark.usefixtures("allow")
@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_offloaded_state_is_on_the_gpu_around_updates_but_adds_no_peak(zoo, algorithm):
    def use(shares):
        gc.collect()
        options = {"dtype": "bfloat16", "batch_size": 2, "microbatch_tokens": 8192}
        options |= {"algorithm": algorithm, "host_shares": shares}
        job = Watched(zoo.folder("wide-qwen3.5"), "cuda", LONG_ROWS, **options)
        before = requested_bytes()
        torch.cuda.reset_peak_memory_stats()
        held = job.finish().history[-1].requested
        return held - before, requested_bytes("peak") - before, before

    use({})  # libraries keep their workspaces
    (usual, usual_peak, with_state), (held, peak, without) = use({}), use({"optimizer": 1})
    assert held - usual > (with_state - without) / 8 > 0
    assert peak < 1.01 * usual_peak


@pytest.mark.usefixtures("allow")
def test_a_run_that_captures_its_graphs_anew_at_each_step_keeps_no_more_memory(zoo):
    rows = [Row(prompt) for prompt in random_sequences([5] * 16)]
    options = {"algorithm": "grpo", "dtype": "bfloat16", "batch_size": 16, "group_size": 16}
    options |= {"max_new_tokens": 2**19, "microbatch_tokens": 4096, "steps": 5}
    job = Watched(zoo.folder("wide-qwen3"), "cuda", rows, **options).finish()
    assert job.history[-1].requested < job.history[1].requested + MIB


def steps_with_a_large_cache(zoo, **more):
    """Replies end early, but the cache is planned for their limit."""
    torch.cuda.reset_peak_memory_stats()
    rows = [Row(prompt) for prompt in random_sequences([5] * 8)]
    options = {"algorithm": "grpo", "dtype": "bfloat16", "batch_size": 8, "group_size": 32}
    options |= {"max_new_tokens": 2**19, "microbatch_tokens": 4096, "steps": 2}
    return Watched(zoo.folder("wide-qwen3"), "cuda", rows, **options | more).finish().history


@pytest.mark.usefixtures("allow")
def test_a_large_sampling_cache_is_released_for_training(zoo):
    free = torch.cuda.mem_get_info()[0]
    steps = steps_with_a_large_cache(zoo)
    assert torch.cuda.max_memory_allocated() > free / 2
    assert max(step.reserved for step in steps) < free / 20


@pytest.mark.usefixtures("allow")
def test_with_an_offloaded_reference_the_allocator_keeps_the_released_cache(zoo):
    """Giving it back to the driver would slow the reference's way to the GPU."""
    free = torch.cuda.mem_get_info()[0]
    steps = steps_with_a_large_cache(zoo, kl_loss_coef=0.01, host_shares={"reference": 1})
    assert max(step.requested for step in steps) < free / 20
    assert min(step.reserved for step in steps) > free / 2


@pytest.mark.usefixtures("allow", "kernels_only")
@pytest.mark.parametrize("name", ["wide-deepseek-v3.2", "wide-deepseek-v4"])
def test_sparse_attention_never_holds_a_byte_for_each_pair_of_tokens(zoo, name):
    model = zoo.load(name, "bfloat16")

    def peak(length):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        _testing.gradients(model, [Row(*random_sequences([length]))], length, "all")
        return torch.cuda.max_memory_allocated() - before

    short, long = peak(2**16), peak(2**17)
    print(name, short / MIB, long / MIB)
    assert long < 2.3 * short
    assert long < 2**17 * 2**17
