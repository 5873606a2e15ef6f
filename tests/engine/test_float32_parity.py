"""In float32, packed log-probs and gradients are those of transformers on each sequence alone."""

import functools

import pytest
import torch
from engine_models import NARROW, SPARSE, random_sequences
from engine_oracle import assert_all_close, joined, mean_loss_and_gradients
from inphase import _testing
from inphase._engine import Model, Row

TOLERANCE = 1e-4
SEQUENCES = random_sequences([63, 1, 270, 2, 64, 3, 65, 66])
ROWS = [Row(sequence) for sequence in SEQUENCES]
ONE_OF_EACH_MIXER = ["llama-biases", "qwen3.5", "deepseek-v3.2", "deepseek-v4"]
ONE_OF_EACH_MIXER += ["deepseek-v3", "glm-moe-dsa", "qwen4", "gpt-oss"]


@pytest.fixture(scope="module")
def expected(zoo):
    return functools.cache(lambda name: mean_loss_and_gradients(zoo.oracle(name), SEQUENCES))


@pytest.mark.parametrize("name", NARROW | SPARSE)
@pytest.mark.mostly_slow(quick=5)
def test_logprobs_and_loss_match_transformers(zoo, expected, name):
    logprobs, loss, _ = expected(name)
    model = zoo.load(name)
    actual = model.logprobs(SEQUENCES)
    assert [len(values) for values in actual] == [len(sequence) - 1 for sequence in SEQUENCES]
    torch.testing.assert_close(joined(actual), logprobs, rtol=TOLERANCE, atol=0)
    assert model.loss(ROWS) == pytest.approx(loss, rel=1e-6)


@pytest.mark.parametrize("name", NARROW | SPARSE)
def test_every_gradient_matches_transformers(zoo, expected, name):
    assert_all_close(_testing.gradients(zoo.load(name), ROWS), expected(name)[2], TOLERANCE)


@pytest.mark.parametrize("name", ONE_OF_EACH_MIXER)
@pytest.mark.parametrize("microbatch_tokens", [1, 64, 130, 300])
def test_microbatch_size_changes_nothing(zoo, expected, name, microbatch_tokens):
    logprobs, _, gradients = expected(name)
    model = zoo.load(name)
    actual = joined(model.logprobs(SEQUENCES, microbatch_tokens=microbatch_tokens))
    torch.testing.assert_close(actual, logprobs, rtol=TOLERANCE, atol=0)
    assert_all_close(_testing.gradients(model, ROWS, microbatch_tokens), gradients, TOLERANCE)


@pytest.mark.parametrize("name", ONE_OF_EACH_MIXER)
def test_recompute_changes_nothing(zoo, expected, name):
    model = zoo.load(name)  # used twice, so gradients left behind by a call would show too
    for recompute in ["all", "none"]:
        assert_all_close(
            _testing.gradients(model, ROWS, recompute=recompute), expected(name)[2], TOLERANCE
        )


def test_recomputing_a_block_skips_its_last_product(zoo):
    # The profiler sees only ATen's products. A GPU's bypass ATen, as do float32 ones on some CPUs.
    model = Model(zoo.folder("llama"), "cpu", "bfloat16")

    def products(recompute):
        with torch.autograd.profiler.profile() as profile:
            _testing.gradients(model, ROWS, recompute=recompute)
        return sum(event.name in ("aten::mm", "aten::addmm") for event in profile.function_events)

    # Of each layer's four, those into attention and into the feed-forward network.
    layers = zoo.oracle("llama").config.num_hidden_layers
    assert products("all") - products("none") == 2 * layers


@pytest.mark.parametrize("name", ONE_OF_EACH_MIXER)
@pytest.mark.parametrize("shared", [1, 2, 3, 64, 70])
@pytest.mark.mostly_slow(quick=7)
def test_sharing_a_prefix_changes_nothing(zoo, name, shared):
    first, other, alone = random_sequences([shared] * 3, seed=1)
    prefixes = [first, first, first, first, alone, other, other]
    endings = random_sequences([66, 0, 1, 2, 9, 5, 30], seed=2)
    sequences = [prefix + ending for prefix, ending in zip(prefixes, endings, strict=True)]
    _, _, gradients = mean_loss_and_gradients(zoo.oracle(name), sequences)
    model = zoo.load(name)
    for microbatch_tokens, recompute in [(8192, "none"), (shared + 66, "all")]:
        actual = _testing.gradients(
            model, [Row(s) for s in sequences], microbatch_tokens, recompute, shared
        )
        assert_all_close(actual, gradients, TOLERANCE)


@pytest.mark.parametrize("name", ONE_OF_EACH_MIXER)
def test_only_masked_in_tokens_are_targets(zoo, name):
    masks = random_sequences([len(sequence) for sequence in SEQUENCES], seed=3, vocabulary=2)
    masks[0] = [0] * 63
    masks[4] = [1] * 10 + [0] * 54
    _, loss, gradients = mean_loss_and_gradients(zoo.oracle(name), SEQUENCES, masks)
    rows = [Row(sequence, mask) for sequence, mask in zip(SEQUENCES, masks, strict=True)]
    model = zoo.load(name)
    assert model.loss(rows) == pytest.approx(loss, rel=1e-6)
    assert_all_close(_testing.gradients(model, rows, microbatch_tokens=150), gradients, TOLERANCE)


@pytest.mark.parametrize("lengths", [(6, 6), (2, 5), (65, 70)])
def test_neither_state_nor_conv_history_crosses_into_the_next_sequence(zoo, lengths):
    first, second = random_sequences(lengths, seed=4)
    (altered,) = random_sequences(lengths[:1], seed=5)
    assert altered[:-1] != first[:-1]
    model = zoo.load("qwen3.5")
    packed = model.logprobs([first, second])[1]
    assert model.logprobs([altered, second])[1] == packed
    assert packed == pytest.approx(model.logprobs([second])[0], rel=1e-5)


def test_the_fixture_remembers_far_enough_for_leaks_to_show(zoo):
    model = zoo.load("qwen3.5")
    first, second = random_sequences([5, 70], seed=6)
    assert model.logprobs([first + second])[0][-1] != pytest.approx(
        model.logprobs([second])[0][-1], rel=10 * TOLERANCE
    )
