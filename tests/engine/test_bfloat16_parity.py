"""In bfloat16, the engine is at most twice as far from float32 as transformers' own bfloat16.

These models have the published head widths, so on a GPU everything here runs our kernels.
"""

import functools

import pytest
import torch
from engine_models import (
    WIDE,
    WIDE_WINDOWED,
    page_bytes,
    random_sequences,
    random_tensors,
    write_folder,
)
from engine_oracle import (
    assert_as_good,
    assert_gradients_as_good,
    joined,
    load_oracle,
    mean_loss_and_gradients,
    reply_logprobs,
)
from inphase import _testing
from inphase._engine import Model, Row, SamplingOptions

pytestmark = pytest.mark.usefixtures("kernels_only")

SEQUENCES = random_sequences([63, 1, 200, 2, 64, 3, 65, 66])
HYBRID = "wide-qwen3.5"


@pytest.fixture(scope="module")
def both_oracles(zoo):
    def run(name, sequences):
        oracles = zoo.oracle(name), zoo.oracle(name, torch.bfloat16)
        return [mean_loss_and_gradients(oracle, sequences) for oracle in oracles]

    cached = functools.cache(run)
    return lambda name, sequences: cached(name, tuple(map(tuple, sequences)))


def sample_and_check(zoo, name, prompts, **options):
    model = zoo.load(name, "bfloat16")
    replies = model.generate([Row(prompt) for prompt in prompts], SamplingOptions(**options))
    assert_as_good(
        joined(reply.logprobs for reply in replies),
        reply_logprobs(zoo.oracle(name, torch.bfloat16), prompts, replies),
        reply_logprobs(zoo.oracle(name), prompts, replies),
    )
    return model.sampler_stats()


@pytest.mark.parametrize("name", WIDE | WIDE_WINDOWED)
@pytest.mark.mostly_slow(quick=1)
def test_logprobs(zoo, both_oracles, name):
    exact, rounded = both_oracles(name, SEQUENCES)
    assert_as_good(joined(zoo.load(name, "bfloat16").logprobs(SEQUENCES)), rounded[0], exact[0])


@pytest.mark.parametrize("name", WIDE | WIDE_WINDOWED)
@pytest.mark.parametrize(("microbatch_tokens", "recompute"), [(8192, "none"), (130, "all")])
def test_gradients(zoo, both_oracles, name, microbatch_tokens, recompute):
    exact, rounded = both_oracles(name, SEQUENCES)
    rows = [Row(sequence) for sequence in SEQUENCES]
    actual = _testing.gradients(zoo.load(name, "bfloat16"), rows, microbatch_tokens, recompute)
    assert {gradient.dtype for gradient in actual.values()} == {torch.float32}
    assert_gradients_as_good(actual, rounded[2], exact[2])


@pytest.mark.parametrize("name", [HYBRID, "wide-qwen3"])
@pytest.mark.parametrize("shared", [2, 70])
def test_gradients_through_a_shared_prefix(zoo, both_oracles, name, shared):
    first, other, alone = random_sequences([shared] * 3, seed=1)
    prefixes = [first, first, first, alone, other, other]
    endings = random_sequences([66, 2, 3, 9, 5, 30], seed=2)
    sequences = [prefix + ending for prefix, ending in zip(prefixes, endings, strict=True)]
    exact, rounded = both_oracles(name, sequences)
    actual = _testing.gradients(
        zoo.load(name, "bfloat16"), [Row(s) for s in sequences], shared_tokens=shared
    )
    assert_gradients_as_good(actual, rounded[2], exact[2])


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", ["none", "all"])
def test_gradients_with_enough_work_for_the_fused_swiglu(tmp_path, recompute):
    config = WIDE["wide-qwen3"] | {"intermediate_size": 8192}
    folder = write_folder(tmp_path / "model", config, random_tensors(config))
    sequences = random_sequences([130] * 9)
    exact, rounded = (
        mean_loss_and_gradients(load_oracle(folder, dtype), sequences)[2]
        for dtype in (torch.float32, torch.bfloat16)
    )
    actual = _testing.gradients(
        Model(folder, "cuda", "bfloat16"), list(map(Row, sequences)), 8192, recompute
    )
    assert_gradients_as_good(actual, rounded, exact)


@pytest.mark.gpu
def test_gradients_with_enough_work_for_two_streams(tmp_path):
    """The MLP's and the head's GEMMs are long. Later passes reuse memory, as a race would need."""
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "vocab_size": 8192}
    config = WIDE["wide-qwen3"] | sizes | {"num_hidden_layers": 2}
    folder = write_folder(tmp_path / "model", config, random_tensors(config))
    sequences = random_sequences([250] * 17, vocabulary=8192)
    exact, rounded = (
        mean_loss_and_gradients(load_oracle(folder, dtype), sequences)[2]
        for dtype in (torch.float32, torch.bfloat16)
    )
    model = Model(folder, "cuda", "bfloat16")
    for recompute in ["none", "all"] * 2:
        actual = _testing.gradients(model, list(map(Row, sequences)), 8192, recompute)
        assert_gradients_as_good(actual, rounded, exact)


@pytest.mark.parametrize("name", WIDE | WIDE_WINDOWED)
def test_sampling_one_reply_across_several_pages(zoo, name):
    sample_and_check(zoo, name, random_sequences([5]), max_new_tokens=200)


@pytest.mark.parametrize("name", [HYBRID, "wide-qwen3", "wide-qwen2-12-to-1", "wide-gemma3"])
def test_sampling_a_few_replies_after_a_chunked_prefill(zoo, name):
    prompts = random_sequences([1, 2, 64, 65, 130])
    sample_and_check(zoo, name, prompts, max_new_tokens=70, prefill_tokens=50)


@pytest.mark.parametrize("name", [HYBRID, "wide-llama"])
def test_sampling_many_replies_in_groups(zoo, device, name):
    prompts = random_sequences([3, 40, 60, 65, 66, 20])
    length = 140 if device == "cuda" else 10
    stats = sample_and_check(zoo, name, prompts, max_new_tokens=length, group_size=7)
    assert stats["decode_steps"] == length


@pytest.mark.parametrize("name", [HYBRID, "wide-qwen3"])
def test_sampling_under_preemption(zoo, name):
    prompts = random_sequences([60, 62])
    options = {"max_new_tokens": 155, "group_size": 2, "seed": 1}
    model = zoo.load(name, "bfloat16")
    model.generate([Row(prompt) for prompt in prompts], SamplingOptions(**options))
    budget = model.sampler_stats()["cache_bytes"] - 2 * page_bytes(model)
    assert sample_and_check(zoo, name, prompts, cache_bytes=budget, **options)["preemptions"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*WIDE, "wide-qwen3.5-moe"])
@pytest.mark.parametrize("count", [1, 5, 44])
def test_graphs_change_no_bit(zoo, name, count):
    """The limits differ, so the batch shrinks through the sizes that have graphs. A step that
    waited for the host could not be captured.
    """
    prompts = random_sequences([1 + 3 * n for n in range(count)])
    rows = [Row(prompt, max_new_tokens=200 - 4 * n) for n, prompt in enumerate(prompts)]
    model = zoo.load(name, "bfloat16")
    for filters in [{}, {"temperature": 0.7, "top_k": 20, "top_p": 0.9}, {"temperature": 0}]:
        with_graphs, without = (
            model.generate(rows, SamplingOptions(graphs=graphs, **filters))
            for graphs in (True, False)
        )
        assert [reply.tokens for reply in with_graphs] == [reply.tokens for reply in without]
        assert [reply.logprobs for reply in with_graphs] == [reply.logprobs for reply in without]


@pytest.mark.parametrize("name", [HYBRID, "wide-llama"])
def test_slots_that_stop_tokens_free_are_clean_for_the_next_prompt(zoo, name):
    prompts = random_sequences([70, 1, 2, 30, 64, 3, 9, 65])
    stop_tokens = list(range(0, 264, 12))
    options = {"max_new_tokens": 30, "group_size": 2, "max_sequences": 5}
    sample_and_check(zoo, name, prompts, stop_tokens=stop_tokens, **options)
