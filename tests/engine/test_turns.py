"""Episodes in the run's own sampler: each keeps its cache, and none waits for another."""

import random
import time

import pytest
import torch
from engine_models import SPARSE_CACHES
from engine_oracle import next_token_logits
from inphase._engine import InputError, Interrupted, Model, Row, SamplingOptions


class Partner:
    """Plays episodes whose every turn adds the reply and some more tokens to the history.

    An episode's `delay` is the number of exchanges that it lets pass before it asks again.
    """

    def __init__(self, prompts, turns, limit=20, added=30, delay=lambda episode: 0):
        self.limit, self.added, self.turns, self.delay = limit, added, turns, delay
        self.prompts = {(episode, 0): prompt for episode, prompt in enumerate(prompts)}
        self.due = dict.fromkeys(self.prompts, 0)
        self.exchanges = 0
        self.replies = {}
        self.playing = len(prompts)

    def converse(self, replies):
        self.exchanges += 1
        self.replies |= replies
        for (episode, turn), reply in replies.items():
            if turn + 1 == self.turns:
                self.playing -= 1
                continue
            history = self.prompts[episode, turn] + reply.tokens + [episode + 1] * self.added
            self.prompts[episode, turn + 1] = history
            self.due[episode, turn + 1] = self.exchanges + self.delay(episode)
        time.sleep(0.001)  # leaves the core to the sampler
        ready = [key for key, moment in self.due.items() if self.is_ready(key, moment)]
        for key in ready:
            del self.due[key]
        rows = [(key, Row(self.prompts[key], max_new_tokens=self.limit)) for key in ready]
        return rows, self.playing

    def is_ready(self, key, moment):
        return moment <= self.exchanges

    def play(self, model, **options):
        self.hit_rate = model.converse(self, SamplingOptions(**options), lambda: False)
        return self

    def sampled(self):
        return {key: (reply.tokens, reply.logprobs) for key, reply in self.replies.items()}

    def prefilled(self):
        return round((1 - self.hit_rate) * sum(map(len, self.prompts.values())))


def prompts_of(*lengths):
    rng = random.Random(0)
    return [rng.choices(range(90), k=length) for length in lengths]


@pytest.mark.parametrize("name", ["llama", "qwen3.5", "mistral", *SPARSE_CACHES])
@pytest.mark.parametrize("speculate", ["none", "ngram"])
@pytest.mark.mostly_slow(quick=2)
def test_cached_turns_have_the_models_log_probabilities(zoo, name, speculate):
    """The histories grow past the first cache, which then grows in mid-turn."""
    partner = Partner(prompts_of(1, 5, 30), turns=5, limit=25, added=45, delay=lambda n: 10 * n)
    partner.play(zoo.load(name), speculate=speculate, draft_batch=4)
    assert len(partner.replies) == 15
    for key, reply in partner.replies.items():
        with torch.no_grad():
            (logits,) = next_token_logits(zoo.oracle(name), [partner.prompts[key] + reply.tokens])
        expected = logits[-25:].log_softmax(1)[range(25), reply.tokens]
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
@pytest.mark.parametrize("seats", [2, 256])
def test_a_turn_prefills_only_what_is_new_and_the_rest_of_a_page(zoo, name, seats):
    partner = Partner(prompts_of(*[300] * 8), turns=8).play(zoo.load(name), max_sequences=seats)
    assert 8 * 299 < partner.prefilled() <= 8 * (300 + 7 * (30 + 64))


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_histories_that_outgrow_the_first_cache_are_not_prefilled_again(zoo, name):
    """Each reply ends one token past a page's edge."""
    partner = Partner(prompts_of(66, 66), turns=8, limit=64, added=64).play(zoo.load(name))
    assert partner.prefilled() == 2 * 8 * 65


def test_episodes_that_begin_alike_share_their_prompts_prefill(zoo):
    partner = Partner(prompts_of(270) * 6, turns=1).play(zoo.load("qwen3.5"))
    assert partner.prefilled() == 256 + 6 * 13
    assert len({tuple(reply.tokens) for reply in partner.replies.values()}) == 6


class Stalling(Partner):
    def is_ready(self, key, moment):
        return key != (0, 1) or self.playing == 1


def test_superseded_prefixes_go_before_those_of_a_stalled_episode(zoo):
    """Every prompt and every reply leaves a prefix, so the slots for them are all taken."""
    partner = Stalling(prompts_of(*[194] * 6), turns=4, limit=64, added=64)
    assert partner.play(zoo.load("qwen3.5")).prefilled() == 6 * (193 + 3 * 65)


def test_a_stalled_episode_holds_up_no_other_and_keeps_its_cache(zoo):
    partner = Stalling(prompts_of(400, 70, 70, 70), turns=6).play(zoo.load("qwen3.5"))
    assert list(partner.replies)[-5:] == [(0, turn) for turn in range(1, 6)]
    assert partner.prefilled() <= 610 + 4 * 5 * (30 + 64)


@pytest.mark.parametrize("name", ["llama", "qwen3.5-moe"])
def test_timing_seats_and_memory_change_no_bit_on_a_cpu(zoo, device, name):
    if device != "cpu":
        pytest.skip("a GPU rounds by the batch, unless it is in exact mode")
    rng, model, prompts = random.Random(1), zoo.load(name), prompts_of(3, 70, 70, 130, 9)
    usual = Partner(prompts, 4).play(model).sampled()
    model.generate([Row([1] * 400)], SamplingOptions(max_new_tokens=1))
    scarce = 4 * model.sampler_stats()["cache_bytes"]
    for options in ({}, {"max_sequences": 2}, {"cache_bytes": scarce}):
        partner = Partner(prompts, 4, delay=lambda _: rng.randrange(30))
        assert partner.play(model, **options).sampled() == usual
    assert Partner(prompts, 4).play(model, seed=1).sampled() != usual


def test_a_history_that_needs_the_memory_of_the_slots_gets_it(zoo):
    model = zoo.load("qwen3.5")

    def bytes_for(length):
        model.generate([Row([1] * length)], SamplingOptions(max_new_tokens=1))
        return model.sampler_stats()["cache_bytes"]

    page = bytes_for(70) - bytes_for(10)
    slot = bytes_for(10) - page
    scarce = 3 * slot + 62 * page  # one seat, and the long history

    def play(**options):
        partner = Partner(prompts_of(*[3] * 6), 2, limit=4, delay=lambda episode: episode)
        partner.prompts[5, 0], partner.due[5, 0] = prompts_of(3900)[0], 3
        return partner.play(model, **options)

    tight, roomy = play(cache_bytes=scarce), play()
    assert len(tight.replies) == 12
    for key, reply in roomy.replies.items():
        assert tight.replies[key].logprobs == pytest.approx(reply.logprobs, abs=2e-4)


# Outside exact mode, rounding may send a token to another expert.
@pytest.mark.parametrize(
    ("name", "exact"), [("wide-qwen3.5", False), ("wide-qwen3.5", True), ("wide-qwen3.5-moe", True)]
)
@pytest.mark.usefixtures("kernels_only")
def test_cached_turns_on_the_kernels_agree_with_the_trainer(zoo, device, name, exact):
    model = Model(zoo.folder(name), device, "bfloat16", exact=exact)
    partner = Partner(prompts_of(130, 65, 64, 1), 3, limit=40, delay=lambda n: 10 * n).play(model)
    assert partner.hit_rate > 0.3
    for key, reply in partner.replies.items():
        scored = torch.tensor(model.logprobs([partner.prompts[key] + reply.tokens])[0][-40:])
        assert (scored - torch.tensor(reply.logprobs)).abs().mean() <= (0 if exact else 0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("speculate", ["none", "ngram"])
@pytest.mark.usefixtures("kernels_only")
def test_the_graphs_follow_a_cache_that_grows(zoo, speculate):
    model = zoo.load("wide-qwen3.5", "bfloat16")
    partner = Partner(prompts_of(3, 9, 20), 5, limit=40, added=250, delay=lambda n: 10 * n)
    partner.play(model, speculate=speculate, draft_batch=4)
    for key, reply in partner.replies.items():
        scored = torch.tensor(model.logprobs([partner.prompts[key] + reply.tokens])[0][-40:])
        assert (scored - torch.tensor(reply.logprobs)).abs().mean() <= 0.05


def test_failures_and_stops_end_it_and_leave_the_model_usable(zoo):
    class Failing(Partner):
        def converse(self, replies):
            return super().converse(replies) if not replies else 1 / 0

    model = zoo.load("qwen3.5")
    with pytest.raises(ZeroDivisionError):
        Failing(prompts_of(5, 9), 3).play(model)
    with pytest.raises(InputError, match="outside the model's vocabulary"):
        Partner([[1], [10**6]], 3).play(model)
    with pytest.raises(InputError, match="bytes of cache"):
        Partner([[1]], 3).play(model, cache_bytes=100)
    partner = Partner(prompts_of(5, 9), 3)
    with pytest.raises(Interrupted):
        model.converse(partner, SamplingOptions(), lambda: len(partner.replies) > 1)
    assert len(Partner(prompts_of(5, 9), 3).play(model).replies) == 6
