"""How replies end, and that batching, chunking and memory decide nothing about them."""

import math

import pytest
from engine_models import VOCABULARY, page_bytes, random_sequences
from engine_oracle import joined
from hypothesis import given, settings
from hypothesis import strategies as st
from inphase._engine import InputError, Interrupted, Row, SamplingOptions

ROWS = [Row(prompt) for prompt in random_sequences([60, 1, 65, 2, 64, 130])]
MODELS = ["llama", "qwen3.5"]


def generate(model, rows=ROWS, **options):
    return model.generate(rows, SamplingOptions(**options))


def assert_same_replies(actual, expected):
    assert [(r.tokens, r.truncated) for r in actual] == [(r.tokens, r.truncated) for r in expected]
    gaps = joined(r.logprobs for r in actual) - joined(r.logprobs for r in expected)
    assert gaps.abs().max() < 1e-4


def test_a_stop_token_ends_a_reply_and_is_its_last(zoo):
    model = zoo.load("qwen3.5")
    stop_tokens = [3, 17, 40, 77]
    endless = generate(model, max_new_tokens=20, group_size=3)
    stopped = generate(model, max_new_tokens=20, group_size=3, stop_tokens=stop_tokens)
    assert {reply.truncated for reply in stopped} == {False, True}
    for whole, reply in zip(endless, stopped, strict=True):
        ends = [n + 1 for n, token in enumerate(whole.tokens) if token in stop_tokens]
        assert reply.tokens == whole.tokens[: min(ends, default=20)]
        assert len(reply.logprobs) == len(reply.tokens)
        assert reply.truncated == (not ends)


def test_a_stop_token_at_the_limit_is_not_a_truncation(zoo):
    replies = generate(zoo.load("llama"), max_new_tokens=1, stop_tokens=range(VOCABULARY))
    assert [(len(reply.tokens), reply.truncated) for reply in replies] == [(1, False)] * len(ROWS)


def test_a_row_may_set_its_own_limit(zoo):
    rows = [Row([5, 6], max_new_tokens=limit) for limit in (1, 0, 70)]
    replies = generate(zoo.load("llama"), rows, max_new_tokens=4, group_size=2)
    assert [len(reply.tokens) for reply in replies] == [1, 1, 4, 4, 70, 70]
    assert all(reply.truncated for reply in replies)


@pytest.mark.parametrize("name", MODELS)
def test_a_group_shares_one_prefill(zoo, name):
    model = zoo.load(name)
    generate(model, max_new_tokens=3, group_size=8)
    stats = model.sampler_stats()
    # A prompt's last token is the input of the first decode step.
    assert stats["prefill_tokens"] == sum(len(row.tokens) - 1 for row in ROWS)
    assert (stats["decode_steps"], stats["preemptions"]) == (3, 0)


def test_a_waiting_prompt_takes_over_a_finished_one_s_slot(zoo):
    model = zoo.load("llama")
    rows = [Row([1], max_new_tokens=30)] + [Row([2], max_new_tokens=5)] * 6
    generate(model, rows, max_sequences=2)
    assert model.sampler_stats()["decode_steps"] == 30


def test_the_longest_reply_starts_first_and_keeps_its_place_and_draws(zoo):
    model = zoo.load("llama")
    rows = [Row([2], max_new_tokens=5)] * 6 + [Row([1], max_new_tokens=30)]
    replies = generate(model, rows, max_sequences=2)
    assert model.sampler_stats()["decode_steps"] == 30
    alike = generate(model, [Row(row.tokens, max_new_tokens=30) for row in rows])
    assert [r.tokens for r in replies] == [r.tokens[:5] for r in alike[:6]] + [alike[6].tokens]


@pytest.mark.parametrize("name", MODELS)
def test_preemption_changes_no_reply(zoo, name):
    model = zoo.load(name)
    rows = [Row(prompt) for prompt in random_sequences([60, 62])]
    options = {"max_new_tokens": 155, "group_size": 2}
    expected = generate(model, rows, **options)
    budget = model.sampler_stats()["cache_bytes"] - 2 * page_bytes(model)
    assert_same_replies(generate(model, rows, cache_bytes=budget, **options), expected)
    assert model.sampler_stats()["preemptions"] > 0
    assert model.sampler_stats()["cache_bytes"] <= budget


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    shapes=st.lists(
        st.tuples(st.sampled_from([1, 2, 3, 58, 63, 64, 65, 66, 125, 129]), st.integers(1, 14)),
        min_size=2,
        max_size=5,
    ),
    group_size=st.integers(1, 4),
    max_sequences=st.integers(1, 20),
    prefill_tokens=st.sampled_from([7, 63, 64, 100, 8192]),
    room=st.floats(1, 4),
)
def test_scheduling_changes_no_reply(
    zoo, name, shapes, group_size, max_sequences, prefill_tokens, room
):
    prompts = random_sequences([length for length, _ in shapes])
    rows = [Row(p, max_new_tokens=limit) for p, (_, limit) in zip(prompts, shapes, strict=True)]
    model = zoo.load(name)
    generate(model, [max(rows, key=lambda row: len(row.tokens) + row.max_new_tokens)])
    budget = math.floor(room * model.sampler_stats()["cache_bytes"])

    options = {"group_size": group_size, "stop_tokens": [3, 17, 40]}
    limits = {"max_sequences": max_sequences, "prefill_tokens": prefill_tokens}
    actual = generate(model, rows, cache_bytes=budget, **limits, **options)
    assert_same_replies(actual, generate(model, rows, **options))


def test_should_stop_interrupts_and_leaves_the_model_usable(zoo):
    model = zoo.load("qwen3.5")
    expected = generate(model, max_new_tokens=8)
    answers = iter([False, False, False, True])
    with pytest.raises(Interrupted):
        model.generate(ROWS, SamplingOptions(max_new_tokens=8, seed=9), lambda: next(answers))
    assert_same_replies(generate(model, max_new_tokens=8), expected)


def test_no_prompts_give_no_replies(zoo):
    assert generate(zoo.load("llama"), []) == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cache_bytes": 1000}, r"needs \d+ bytes of sampling cache.* only 1000"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"group_size": 0}, "group_size"),
        ({"max_sequences": 0}, "max_sequences"),
        ({"prefill_tokens": 0}, "prefill_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": math.nan}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": -1}, "top_k"),
    ],
)
def test_bad_options_are_refused(zoo, options, cause):
    with pytest.raises(InputError, match=cause):
        generate(zoo.load("qwen3.5"), **options)


@pytest.mark.parametrize("token", [-1, VOCABULARY])
def test_ids_outside_the_vocabulary_are_refused(zoo, token):
    model = zoo.load("llama")
    with pytest.raises(InputError, match=f"prompt 1 holds the token id {token}, outside"):
        generate(model, [Row([1]), Row([1, token])])
    with pytest.raises(InputError, match=f"sequence 1 holds the token id {token}, outside"):
        model.logprobs([[1, 2], [1, token]])


def test_an_empty_prompt_is_refused(zoo):
    with pytest.raises(InputError, match="prompt 0 is empty"):
        generate(zoo.load("llama"), [Row([])])
