"""The sampler draws from the distribution that it reports, and the trainer scores the same one."""

import pytest
import torch
from engine_models import random_sequences
from engine_oracle import distribution, joined, next_token_logits, reply_logprobs
from inphase._engine import Row, SamplingOptions

PROMPTS = random_sequences([1, 2, 7, 64, 65, 66])
ROWS = [Row(prompt) for prompt in PROMPTS]
FILTERS = [
    {},
    {"temperature": 0.6},
    {"top_k": 2},
    {"top_p": 0.7},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.8},
    {"top_k": 1000},
]


@pytest.mark.parametrize("name", ["llama-untied", "qwen2", "qwen3", "qwen3.5-equal-heads"])
def test_greedy_replies_are_those_of_transformers(zoo, name):
    prompts = [PROMPTS[0], PROMPTS[3]]
    options = SamplingOptions(max_new_tokens=20, temperature=0)
    replies = zoo.load(name).generate([Row(prompt) for prompt in prompts], options)
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = zoo.oracle(name).generate(
            torch.tensor([prompt]), max_new_tokens=20, do_sample=False, eos_token_id=None
        )
        assert prompt + reply.tokens == ids[0].tolist()


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_sampler_trainer_and_transformers_agree_on_logprobs(zoo, name, filters):
    model = zoo.load(name)
    replies = model.generate(ROWS, SamplingOptions(max_new_tokens=12, group_size=2, **filters))
    sampled = joined(reply.logprobs for reply in replies)
    sequences = [PROMPTS[n // 2] + reply.tokens for n, reply in enumerate(replies)]
    scored = joined(values[-12:] for values in model.logprobs(sequences, **filters))
    expected = reply_logprobs(zoo.oracle(name), PROMPTS, replies, **filters)
    torch.testing.assert_close(sampled, scored, rtol=0, atol=1e-4)
    torch.testing.assert_close(sampled, expected, rtol=0, atol=1e-4)


def assert_frequencies_fit(tokens, probabilities):
    """Pearson's test, at about five standard deviations."""
    counts = torch.bincount(torch.tensor(tokens), minlength=len(probabilities))
    kept = probabilities > 0
    assert counts[~kept].sum() == 0
    expected = probabilities[kept] * len(tokens)
    freedom = len(expected) - 1
    statistic = ((counts[kept] - expected) ** 2 / expected).sum()
    assert statistic < freedom + 5 * (2 * freedom) ** 0.5 + 5


@pytest.mark.parametrize("filters", FILTERS[:5], ids=str)
def test_frequencies_follow_the_distribution(zoo, filters):
    prompt = PROMPTS[2]
    options = SamplingOptions(max_new_tokens=1, group_size=3000, **filters)
    replies = zoo.load("llama-untied").generate([Row(prompt)], options)
    (logits,) = next_token_logits(zoo.oracle("llama-untied"), [[*prompt, 0]])
    probabilities = distribution(logits.detach(), **filters)[-1].exp()
    assert_frequencies_fit([reply.tokens[0] for reply in replies], probabilities)


@pytest.mark.usefixtures("kernels_only")
def test_frequencies_follow_the_distribution_in_bfloat16(zoo):
    prompt = PROMPTS[2]
    options = SamplingOptions(max_new_tokens=1, group_size=3000, temperature=1.3)
    replies = zoo.load("wide-llama", "bfloat16").generate([Row(prompt)], options)
    (logits,) = next_token_logits(zoo.oracle("wide-llama"), [[*prompt, 0]])
    probabilities = distribution(logits.detach(), temperature=1.3)[-1].exp()
    assert_frequencies_fit([reply.tokens[0] for reply in replies], probabilities)


def test_successive_tokens_are_drawn_independently(zoo):
    """With two candidates a step, a reused random number would tie the second to the first."""
    prompt = PROMPTS[2]
    options = SamplingOptions(max_new_tokens=2, group_size=2000, top_k=2)
    replies = zoo.load("llama-untied").generate([Row(prompt)], options)
    chances = {tuple(reply.tokens): sum(reply.logprobs) for reply in replies}
    assert len(chances) == 4
    outcomes = [list(chances).index(tuple(reply.tokens)) for reply in replies]
    assert_frequencies_fit(outcomes, torch.tensor(list(chances.values())).exp())


def test_the_seed_alone_decides_the_replies(zoo):
    model = zoo.load("qwen3.5")

    def sample(seed):
        options = SamplingOptions(max_new_tokens=10, group_size=2, seed=seed)
        return [tuple(reply.tokens) for reply in model.generate([ROWS[2]] * 2, options)]

    first, other, again = sample(1), sample(2), sample(1)
    assert first == again
    assert len(set(first + other)) == 8
