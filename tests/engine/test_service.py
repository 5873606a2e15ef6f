"""Requests that come and go get the replies that they would get alone, from less work."""

import random
from collections import defaultdict
from types import SimpleNamespace

import pytest
from engine_models import (
    CONFIGS,
    SPARSE_CACHES,
    WIDE,
    random_sequences,
    random_tensors,
    write_folder,
)
from inphase import _engine
from inphase._engine import InputError, Row, SamplingOptions, Service


def drain(service, done=None):
    if done is None:
        lists = "tokens", "logprobs", "of_prompt", "likeliest", "likeliest_of_prompt"
        done = defaultdict(lambda: SimpleNamespace(**{name: [] for name in lists}))
    while news := service.run(0.001):
        for progress in news:
            own = done[progress.id]
            own.tokens += progress.reply.tokens
            own.logprobs += progress.reply.logprobs
            own.of_prompt += progress.prompt_logprobs
            own.likeliest += progress.alternatives
            own.likeliest_of_prompt += progress.prompt_alternatives
            own.reused = progress.reused_tokens
            own.failure = progress.reply.failure
    return done


def ask(service, prompt, score_from=None, **options):
    id = service.submit(prompt, SamplingOptions(**options), score_from)
    return drain(service)[id]


def assert_as_alone(model, reply, prompt, exact=False, **options):
    (alone,) = model.generate([Row(prompt)], SamplingOptions(**options))
    assert reply.tokens == alone.tokens
    assert reply.logprobs == pytest.approx(alone.logprobs, abs=0 if exact else 1e-4)


@pytest.mark.parametrize("speculate", ["none", "ngram"])
@pytest.mark.parametrize("name", ["llama", "qwen3.5", "mistral", *SPARSE_CACHES])
@pytest.mark.mostly_slow(quick=3)
def test_a_next_turn_costs_only_its_new_tokens(zoo, name, speculate):
    model = zoo.load(name)
    service = Service(model, 512, SamplingOptions(speculate=speculate, draft_batch=8))
    history, *additions = random_sequences([70, 5, 60, 1])
    for addition in additions:
        reply = ask(service, history, max_new_tokens=80, temperature=0.3)
        (scored,) = model.logprobs([history + reply.tokens], 0.3)
        assert reply.logprobs == pytest.approx(scored[-80:], abs=1e-4)
        known, before = len(history) + 80, service.stats()["prefill_tokens"]
        history = history + reply.tokens + addition
        assert known - 66 < ask(service, history, max_new_tokens=1).reused <= known
        assert service.stats()["prefill_tokens"] - before < 66 + len(addition)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("name", WIDE)
def test_prefixes_hold_on_the_decode_kernels(zoo, device, name, exact):
    model = _engine.Model(zoo.folder(name), device, "bfloat16", exact=exact)
    service = Service(model, 512, SamplingOptions(max_sequences=4))
    first, more = random_sequences([61, 14])
    second = first + ask(service, first, max_new_tokens=75).tokens + more
    reply = ask(service, second, max_new_tokens=20)
    assert reply.reused == 128
    fresh = model.logprobs([second + reply.tokens])[0][-20:]
    assert reply.logprobs == pytest.approx(fresh, abs=0 if exact else 0.15)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
@pytest.mark.mostly_slow(quick=2)
def test_a_crowded_cache_changes_no_reply(zoo, device, name, seed):
    """Shared beginnings, many distributions, cancellations and retractions, with little room.

    Of so many draws, one may fall within rounding of the edge between two tokens. Exact mode rules
    that out, but on a GPU it refuses speculation.
    """
    rng, exact = random.Random(seed), device == "cpu"
    model = _engine.Model(zoo.folder(name), device, "float32", exact=exact)
    roomy = Service(model, 300, SamplingOptions(max_sequences=6))
    settings = {
        "max_sequences": 6,
        "cache_bytes": roomy.stats()["cache_bytes"] // (5 - 2 * (seed % 2)),
    }
    settings |= {"prefill_tokens": 50, "speculate": ["none", "ngram"][seed % 2], "draft_batch": 2}
    service = Service(model, 300, SamplingOptions(**settings))
    stems, asked, done = random_sequences([200, 130, 64]), {}, drain(service)
    for _ in range(40):
        prompt = rng.choice(stems)[: rng.choice([1, 64, 65, 66, 129, 200])]
        options = {"max_new_tokens": rng.randint(1, 100), "seed": rng.randrange(99)}
        options |= rng.choice([{}, {"temperature": 0}, {"top_k": 5}, {"stop_tokens": [3, 4]}])
        asked[service.submit(prompt, SamplingOptions(**options))] = prompt, options
        for progress in service.run(0):
            done[progress.id].tokens += progress.reply.tokens
            done[progress.id].logprobs += progress.reply.logprobs
        if rng.random() < 0.15:
            service.cancel(id := rng.choice(list(asked)))
            del asked[id]
        if rng.random() < 0.1:
            service.retract()
    drain(service, done)
    assert any(getattr(reply, "reused", 0) for reply in done.values())
    for id, (prompt, options) in asked.items():
        assert_as_alone(model, done[id], prompt, exact, **options)


@pytest.mark.parametrize("start", [0, 70, 148, 149, 150])
def test_a_prompt_is_scored_even_where_it_is_cached(zoo, start):
    model, (prompt,) = zoo.load("qwen3.5"), random_sequences([150])
    service = Service(model, 512, SamplingOptions(prefill_tokens=50))
    ask(service, prompt, max_new_tokens=1)
    reply = ask(service, prompt, start, max_new_tokens=2, temperature=0.5)
    assert reply.of_prompt == pytest.approx(model.logprobs([prompt])[0][start:], abs=1e-4)


def test_new_weights_meet_no_old_cache(zoo, device, tmp_path):
    tensors = {name: x.flip(0) for name, x in random_tensors(CONFIGS["qwen3.5"]).items()}
    other = write_folder(tmp_path / "other", CONFIGS["qwen3.5"], tensors)
    model, (prompt,) = zoo.load("qwen3.5"), random_sequences([120])
    service = Service(model, 512, SamplingOptions())
    service.submit(prompt, SamplingOptions(max_new_tokens=80))
    begun = service.run(0)[0].reply.tokens
    _engine.reload_weights(model, other)
    service.forget_prefixes()
    (rest,) = drain(service).values()
    reply = ask(service, longer := prompt + begun + rest.tokens, max_new_tokens=5)
    assert reply.reused == 0
    assert_as_alone(_engine.Model(other, device, "float32"), reply, longer, max_new_tokens=5)


def test_weights_that_do_not_fit_change_nothing(zoo):
    model, sequences = zoo.load("qwen3.5"), random_sequences([9])
    before = model.logprobs(sequences)
    with pytest.raises(InputError, match=r"lacks the tensor|has the shape"):
        _engine.reload_weights(model, zoo.folder("llama"))
    tensors = {name: x * 2 for name, x in random_tensors(CONFIGS["qwen3.5"]).items()}
    with pytest.raises(InputError, match="has the shape"):
        _engine.replace_weights(model, tensors | {max(tensors): tensors[max(tensors)][:1]})
    assert model.logprobs(sequences) == before


def test_limits(zoo):
    service = Service(zoo.load("llama"), 64, SamplingOptions())
    with pytest.raises(InputError, match="exceed the context length of 64"):
        service.submit([1] * 60, SamplingOptions(max_new_tokens=6))
    with pytest.raises(InputError, match="lower --max-length or raise --cache-gib"):
        Service(zoo.load("llama"), 4096, SamplingOptions(cache_bytes=1000))
