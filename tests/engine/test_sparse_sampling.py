"""Sampling from models with experts and sparse attention, and replaying their routes."""

import pytest
import torch
from engine_models import SPARSE, WIDE_SPARSE, WIDE_WINDOWED, WINDOWED, page_bytes, random_sequences
from engine_oracle import (
    joined,
    load_oracle,
    mean_loss_and_gradients,
    relative_error,
    reply_logprobs,
    sequence_logprobs,
)
from engine_runs import Job
from inphase import _testing
from inphase._engine import InputError, Model, Row, SamplingOptions

# Some replies cross a page's edge, and the end of a block of 128.
PROMPTS = random_sequences([60, 1, 120, 3, 250])
ROWS = [Row(prompt) for prompt in PROMPTS]


@pytest.mark.parametrize("name", SPARSE | WINDOWED)
def test_decoding_with_caches_matches_the_full_forward(zoo, name):
    options = SamplingOptions(max_new_tokens=20, group_size=2, prefill_tokens=53, max_sequences=7)
    replies = zoo.load(name).generate(ROWS, options)
    expected = reply_logprobs(zoo.oracle(name), PROMPTS, replies)
    torch.testing.assert_close(joined(r.logprobs for r in replies), expected, rtol=1e-4, atol=0)


@torch.no_grad()
def oracle_routes(oracle, tokens):
    """[tokens, layers, experts per token], sorted."""
    routes = []
    hooks = [
        layer.mlp.gate.register_forward_hook(lambda _, __, output: routes.append(output[2]))
        for layer in oracle.model.layers
    ]
    oracle(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(routes, 1).sort().values


@pytest.mark.parametrize("name", ["qwen3.5-moe", "deepseek-v4"])
@pytest.mark.mostly_slow(quick=1)
def test_routes_are_kept_through_chunks_and_preemption(zoo, name):
    model = zoo.load(name)
    rows = [Row(prompt) for prompt in random_sequences([60, 62])]
    settings = {"max_new_tokens": 155, "group_size": 2, "prefill_tokens": 53, "keep_routes": True}
    model.generate(rows, SamplingOptions(**settings))
    room = int(model.sampler_stats()["cache_bytes"] - 2 * page_bytes(model))
    replies = model.generate(rows, SamplingOptions(**settings, cache_bytes=room))
    assert model.sampler_stats()["preemptions"] > 0
    for index, reply in enumerate(replies):
        expected = oracle_routes(zoo.oracle(name), rows[index // 2].tokens + reply.tokens[:-1])
        assert torch.equal(torch.tensor(reply.routes).view_as(expected).sort().values, expected)


def test_replay_trains_through_the_experts_that_were_sampled(zoo, device):
    """The first update moves the routers so far that the second would choose other experts."""
    folder = zoo.folder("qwen3.5-moe")
    settings = {"algorithm": "grpo", "steps": 1, "optimizer": "sgd", "lr": 0.3, "batch_size": 2}
    settings |= {"updates_per_step": 2, "group_size": 2, "stop_tokens": [], "eps_clip": 1e9}
    settings |= {"eps_clip_high": 1e9, "std_normalization": False}
    jobs = [
        Job(folder, device, ROWS[:2], routing_replay=on, **settings).finish()
        for on in (True, False)
    ]
    (step,) = jobs[0].history

    oracle = load_oracle(folder)
    sequences = [PROMPTS[n // 2] + reply.tokens for n, reply in enumerate(step.replies)]
    routes = [oracle_routes(oracle, tokens) for tokens in sequences]

    def reply_logprobs_on_routes(index):
        def steer(layer):
            def hook(_, __, output):
                chosen = routes[index][:, layer]
                return output[0], output[0].gather(1, chosen).softmax(1), chosen

            return hook

        gates = [layer.mlp.gate for layer in oracle.model.layers]
        hooks = [gate.register_forward_hook(steer(n)) for n, gate in enumerate(gates)]
        (logprobs,) = sequence_logprobs(oracle, [sequences[index]])
        for each in hooks:
            each.remove()
        return logprobs[-len(step.replies[index].tokens) :]

    optimizer = torch.optim.SGD(oracle.parameters(), lr=0.3)
    for group in ((0, 1), (2, 3)):
        mean = sum(step.rewards[n] for n in group) / 2
        gains = [
            (reply_logprobs_on_routes(n) - torch.tensor(step.replies[n].logprobs)).exp()
            * (step.rewards[n] - mean)
            for n in group
        ]
        optimizer.zero_grad()
        (-torch.cat(gains).mean()).backward()
        optimizer.step()

    with torch.no_grad():
        expected = torch.cat(sequence_logprobs(oracle, PROMPTS))
    replayed, free = (joined(job.engine.model.logprobs(PROMPTS)) for job in jobs)
    assert relative_error(replayed, expected) < 1e-4 < relative_error(free, expected) / 10


def test_replay_needs_experts(zoo, device):
    with pytest.raises(InputError, match="--routing-replay needs a model with experts"):
        Job(zoo.folder("llama"), device, ROWS, algorithm="grpo", routing_replay=True).run()


# On a small CPU, each of these takes up to a minute in bfloat16.
ONLY_ON_A_GPU = {"wide-deepseek-v3", "wide-glm4-moe-lite", "wide-glm-moe-dsa", "wide-qwen4"}


@pytest.mark.usefixtures("kernels_only")
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.gpu] * (name in ONLY_ON_A_GPU)) for name in WIDE_SPARSE],
)
@pytest.mark.slow
def test_bfloat16_is_within_twice_the_error_of_transformers(zoo, name):
    """Rounding tips some choices on both sides, so errors are judged over the whole model."""
    sequences = random_sequences([140, 2, 200, 65, 190, 130, 170])
    exact, rounded = (
        mean_loss_and_gradients(zoo.oracle(name, dtype), sequences)
        for dtype in (torch.float32, torch.bfloat16)
    )
    model = zoo.load(name, "bfloat16")
    logprobs = joined(model.logprobs(sequences))
    assert relative_error(logprobs, exact[0]) <= 2 * relative_error(rounded[0], exact[0])

    ours, theirs, truth = (
        torch.cat([gradients[key].cpu().flatten() for key in exact[2]])
        for gradients in (
            _testing.gradients(model, [Row(s) for s in sequences]),
            rounded[2],
            exact[2],
        )
    )
    assert relative_error(ours, truth) <= 2 * relative_error(theirs, truth)

    replies = model.generate(ROWS, SamplingOptions(max_new_tokens=24, group_size=4))
    truth, theirs = (
        reply_logprobs(zoo.oracle(name, dtype), PROMPTS, replies)
        for dtype in (torch.float32, torch.bfloat16)
    )
    sampled = joined(reply.logprobs for reply in replies)
    assert relative_error(sampled, truth) <= 2 * relative_error(theirs, truth)


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels_only")
@pytest.mark.parametrize(
    "name", [name for name in WIDE_SPARSE | WIDE_WINDOWED if name != "wide-qwen3.5-moe"]
)
def test_every_kind_of_attention_decodes_under_graphs(zoo, name):
    """The batch shrinks, so some rows are padding, and the longest outgrows a page table."""
    # Most indexers are too slow in transformers for that length.
    prompts = random_sequences([1000 if name.endswith(("v3", "v4")) else 200, 120, 3])
    rows = [Row(prompt, max_new_tokens=60 - 20 * n) for n, prompt in enumerate(prompts)]
    model = zoo.load(name, "bfloat16")
    with torch.profiler.profile() as profile:
        replies = model.generate(rows, SamplingOptions())
    assert sum(event.name == "cudaGraphLaunch" for event in profile.events()) == 60
    eager = model.generate(rows, SamplingOptions(graphs=False))
    assert [(r.tokens, r.logprobs) for r in replies] == [(r.tokens, r.logprobs) for r in eager]
    drafted = model.generate(rows, SamplingOptions(temperature=0, speculate="ngram", draft_batch=2))
    for sampled in (replies, drafted):
        truth, theirs = (
            reply_logprobs(zoo.oracle(name, dtype), prompts, sampled)
            for dtype in (torch.float32, torch.bfloat16)
        )
        ours = joined(reply.logprobs for reply in sampled)
        assert relative_error(ours, truth) <= 2 * relative_error(theirs, truth)


@pytest.mark.parametrize("name", ["wide-qwen3.5-moe", "wide-glm4-moe", "wide-minimax-m2"])
def test_exact_mode_holds_with_experts(zoo, device, name):
    model = Model(zoo.folder(name), device, "bfloat16", exact=True)
    replies = model.generate(ROWS, SamplingOptions(max_new_tokens=30, group_size=2))
    for index, reply in enumerate(replies):
        (scored,) = model.logprobs([PROMPTS[index // 2] + reply.tokens])
        assert scored[-30:] == reply.logprobs


@pytest.mark.parametrize(
    "name", ["deepseek-v3", "deepseek-v3.2", "deepseek-v4", "qwen4", "gemma3", "gpt-oss"]
)
def test_exact_mode_refuses_sparse_attention(zoo, device, name):
    with pytest.raises(InputError, match="--exact does not go with the latent, sparse or windowed"):
        Model(zoo.folder(name), device, "float32", exact=True)
