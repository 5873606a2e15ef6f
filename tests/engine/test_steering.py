"""Grammars, penalties and biases change what is drawn, and training scores what was drawn."""

import copy
from collections import Counter, defaultdict

import pytest
import torch
import transformers
from engine_models import random_sequences
from engine_oracle import distribution, joined, next_token_logits, pick, reply_logprobs
from engine_runs import Job
from engine_training_oracle import assert_matches_oracle
from inphase import _engine
from inphase._engine import InputError, Row, SamplingOptions, Service, Steering
from test_many_adapters import Setup
from test_service import drain

PROMPTS = random_sequences([1, 9, 2, 30, 64, 17])
ROWS = [Row(prompt, grammar=str(prompt[-1])) for prompt in PROMPTS]
GAP = "train/train_rollout_logprob_abs_diff"


def allowed_after(previous, width):
    """After every fourth token only three may come, and else two in three."""
    tokens, previous = torch.arange(width), previous.unsqueeze(-1)
    few = (tokens >= 1) & (tokens <= 3)
    return torch.where(previous % 4 == 0, few, (tokens + previous) % 3 != 0)


class Chain:
    """A grammar's text is the token before its first. One of "fails" fails at its third token."""

    def start(self, grammar):
        return [grammar == "fails", int(grammar) if grammar.isdigit() else 1]

    def advance(self, states, tokens):
        for state, new in zip(states, tokens, strict=True):
            state += new
        allowed = allowed_after(torch.tensor([state[-1] for state in states]), 288)
        bits = (allowed.view(len(states), -1, 8) * 2 ** torch.arange(8)).sum(2).to(torch.uint8)
        return bits, ["too complex" * (state[0] and len(state) > 3) for state in states]


def sampling(steering=None, **options):
    options = SamplingOptions(**options)
    options.read_grammars_with(_engine.Grammars(Chain()))
    if steering:
        options.steer(Steering(**steering))
    return options


def under_the_chain(oracle):
    def mask(module, arguments, keywords, output):
        allowed = allowed_after(keywords["input_ids"], output.logits.shape[-1])
        output.logits = output.logits.masked_fill(~allowed, -1e4)

    masked = copy.deepcopy(oracle)
    masked.register_forward_hook(mask, with_kwargs=True)
    return masked


@pytest.fixture
def case(device):
    """On a GPU, a model that runs on the decode kernels, under their graphs."""
    return ("wide-qwen3.5", "bfloat16") if device == "cuda" else ("qwen3.5", "float32")


@pytest.mark.parametrize("filters", [{}, {"temperature": 0.6, "top_k": 5}, {"top_p": 0.8}], ids=str)
def test_replies_follow_their_grammar_with_its_logprobs(zoo, filters):
    options = sampling(max_new_tokens=12, group_size=2, max_sequences=5, **filters)
    replies = zoo.load("qwen3.5").generate(ROWS, options)
    expected = reply_logprobs(under_the_chain(zoo.oracle("qwen3.5")), PROMPTS, replies, **filters)
    assert expected.min() > -50
    torch.testing.assert_close(joined(x.logprobs for x in replies), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"kl_loss_coef": 0.5, "entropy_coef": 0.1, "temperature": 0.8},
        {"optimizer": "sgd", "lr": 0.05, "top_k": 5, "microbatch_tokens": 8192},
        {"updates_per_step": 2, "batch_size": 6, "adam_eps": 1e-3},
    ],
    ids=str,
)
def test_training_scores_the_constrained_distribution(zoo, device, tmp_path, options):
    folder = zoo.folder("llama")
    job = Job(folder, device, ROWS, tmp_path, 2, grammars=Chain(), algorithm="grpo", **options)
    assert min(job.finish().metric("train/grad_norm")) > 0
    assert_matches_oracle(job, under_the_chain(zoo.oracle("llama")))


@pytest.mark.parametrize("exact", [True, False])
def test_the_sampler_and_the_trainer_agree_under_a_grammar(zoo, device, case, exact, kernels_only):
    name, dtype = case
    options = {"algorithm": "grpo", "dtype": dtype, "exact": exact, "max_new_tokens": 70}
    options |= {"stop_tokens": [], "lr": 1e-4}
    job = Job(zoo.folder(name), device, ROWS, steps=2, grammars=Chain(), **options).finish()
    # Without the masks, a token's log-probability is lower by about 0.4 or more.
    assert max(job.metric(GAP)) <= (0 if exact else 0.05)
    assert job.metric("train/skipped") == [0, 0] and min(job.metric("train/grad_norm")) > 0
    for sample in job.history[-1].samples:
        tokens = torch.tensor(sample.prompt[-1:] + sample.reply.tokens)
        assert allowed_after(tokens[:-1], 288).gather(1, tokens[1:, None]).all()


def steered_logprobs(oracle, prompt, reply, steering, **filters):
    """[tokens, vocabulary], by transformers' processors and OpenAI's formula."""
    with torch.no_grad():
        (logits,) = next_token_logits(oracle, [prompt + reply])
    rows = []
    for place, scores in enumerate(logits[-len(reply) :].unsqueeze(1)):
        repeats = transformers.RepetitionPenaltyLogitsProcessor(steering["repetition_penalty"])
        scores = repeats(torch.tensor([prompt + reply[:place]]), scores)
        for token, bias in steering["logit_bias"].items():
            scores[0, token] += bias
        for token, count in Counter(reply[:place]).items():
            scores[0, token] -= count * steering["frequency_penalty"] + steering["presence_penalty"]
        scores = transformers.MinPLogitsWarper(steering["min_p"])(
            None, scores / filters["temperature"]
        )
        rows.append(distribution(scores, **filters | {"temperature": 1}))
    return torch.cat(rows)


PLAIN = {"logit_bias": {}, "repetition_penalty": 1.0, "min_p": 0.0}
PLAIN |= {"frequency_penalty": 0.0, "presence_penalty": 0.0}
STEERINGS = [
    {},
    {"logit_bias": {5: 4.0, 7: -100.0, 9: 3.0}},
    {"repetition_penalty": 1.7},
    {"logit_bias": {5: 6.0}, "frequency_penalty": 0.7, "presence_penalty": -0.4},
    {"min_p": 0.3, "repetition_penalty": 0.8},
]


@pytest.mark.parametrize(
    "filters", [{"temperature": 0.7}, {"temperature": 1.2, "top_k": 3}], ids=str
)
def test_penalties_biases_and_min_p_are_those_of_transformers(zoo, filters):
    service, prompt = Service(zoo.load("llama"), 128, SamplingOptions()), PROMPTS[3]
    ids = [
        service.submit(prompt, sampling(each | {"top_logprobs": 4}, max_new_tokens=24, **filters))
        for each in STEERINGS
    ]
    done = drain(service)
    for id, steering in zip(ids, STEERINGS, strict=True):
        reply = done[id]
        every = steered_logprobs(
            zoo.oracle("llama"), prompt, reply.tokens, PLAIN | steering, **filters
        )
        assert reply.logprobs == pytest.approx(pick(every, reply.tokens).tolist(), abs=1e-4)
        for listed, row in zip(reply.likeliest, every, strict=True):
            values, tokens = row.topk(min(4, row.isfinite().sum().item()))
            assert [token for token, _ in listed] == tokens.tolist()
            assert [value for _, value in listed] == pytest.approx(values.tolist(), abs=1e-4)


def test_a_scored_prompt_has_its_likeliest_tokens(zoo):
    service, prompt = (
        Service(zoo.load("llama"), 128, SamplingOptions(prefill_tokens=20)),
        PROMPTS[4],
    )
    service.submit(prompt, sampling({"top_logprobs": 2}, max_new_tokens=1), 3)
    (reply,) = drain(service).values()
    values, tokens = distribution(next_token_logits(zoo.oracle("llama"), [prompt])[0][3:]).topk(2)
    assert [[token for token, _ in place] for place in reply.likeliest_of_prompt] == tokens.tolist()
    found = joined([value for _, value in place] for place in reply.likeliest_of_prompt)
    torch.testing.assert_close(found, values.flatten(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("speculate", ["none", "ngram"])
def test_a_request_gets_the_same_reply_in_any_company(zoo, device, case, speculate):
    """Steered requests join plain ones, and all are preempted on the way."""
    name, dtype = case
    exact = speculate == "none" or device == "cpu"
    model = _engine.Model(zoo.folder(name), device, dtype, exact=exact)
    kinds = [({}, ""), ({}, "4"), ({"frequency_penalty": 1, "top_logprobs": 2}, "5"), ({}, "")]
    kinds += [({"min_p": 0.2, "logit_bias": {5: 2}}, "")]

    def submit(service, n):
        steering, grammar = kinds[n]
        length = 90 if n == 0 else 30
        options = sampling(steering, max_new_tokens=length, seed=n, temperature=0.3 + n % 2)
        return service.submit(PROMPTS[n] * 2, options, grammar=grammar)

    service = Service(model, 256, SamplingOptions(speculate=speculate, draft_batch=8))
    together = defaultdict(list)
    for n in range(len(kinds)):
        assert submit(service, n) == n
        for progress in [each for _ in range(7) for each in service.run(0)]:
            together[progress.id] += progress.reply.tokens
        if n == 2:
            service.retract()
    for id, rest in drain(service).items():
        together[id] += rest.tokens
    tokens = torch.tensor([4, *together[1]])
    assert len(tokens) == 31 and allowed_after(tokens[:-1], 288).gather(1, tokens[1:, None]).all()
    for n in range(len(kinds)) if exact else ():
        alone = Service(model, 256, SamplingOptions(graphs=False))
        submit(alone, n)
        assert drain(alone)[0].tokens == together[n]


def test_a_grammar_that_fails_ends_only_its_own_request(zoo):
    model = zoo.load("llama")
    service = Service(model, 64, SamplingOptions())
    for grammar in ("fails", "3"):
        service.submit([1], sampling(max_new_tokens=9), grammar=grammar)
    failed, sound = drain(service).values()
    assert (failed.failure, sound.failure, len(sound.tokens)) == ("too complex", "", 9)
    with pytest.raises(InputError, match="grammar could not go on: too complex"):
        model.generate([Row([1], grammar="fails")], sampling(max_new_tokens=9))
    with pytest.raises(InputError, match="has a grammar, which this sampler cannot read"):
        model.generate(ROWS, SamplingOptions())


def test_a_steered_step_uses_each_row_s_adapter(zoo, tmp_path, kernels_only):
    setup = Setup(zoo, "wide-qwen3.5", tmp_path, "bfloat16", exact=True)

    def replies(steering):
        service = setup.service()
        for adapter in [*setup.fixed, None]:
            service.submit(PROMPTS[3], sampling(steering, max_new_tokens=8), adapter=adapter)
        return [(reply.tokens, reply.logprobs) for reply in drain(service).values()]

    assert replies({"top_logprobs": 1}) == replies(None)
