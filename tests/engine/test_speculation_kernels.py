"""Speculation on a GPU's decode kernels, which need bfloat16 and the published head widths."""

import functools

import pytest
import torch
from engine_models import CONFIGS, random_sequences, write_folder
from engine_oracle import assert_as_good, joined, load_oracle, reply_logprobs
from engine_runs import Job
from inphase._engine import Model, Row, SamplingOptions, Service, Tuning
from test_service import drain

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernels_only")]

CYCLE = [5, 9, 2, 9, 9, 7, 1]
PROMPTS = [(CYCLE * 12)[start : start + 9 + 11 * start] for start in range(5)]
# The limits differ, so the batch shrinks through the sizes that have graphs.
ROWS = [Row(prompt, max_new_tokens=60 + 30 * n) for n, prompt in enumerate(PROMPTS)]
METHODS = pytest.mark.parametrize("method", ["ngram", "mtp"])


@pytest.fixture(scope="module")
def taught(tmp_path_factory, device):
    """The folder of a model that has learnt the cycle, and so has its MTP head."""

    @functools.cache
    def make(name):
        root = tmp_path_factory.mktemp("taught")
        rows = [Row((CYCLE * 30)[start:]) for start in range(7)]
        options = {
            "dtype": "bfloat16",
            "random_weights": True,
            "steps": 150,
            "lr_schedule": "cosine",
        }
        options |= {"mtp_loss_coef": 1.0, "batch_size": 7, "lr": 5e-3, "microbatch_tokens": 2000}
        folder = write_folder(root / "files", CONFIGS[name])
        Job(folder, device, rows, root / "run", **options).finish()
        return str(root / "run/model")

    return make


@pytest.fixture
def load(taught, device):
    def make(name="wide-qwen3.5", dtype="bfloat16"):
        return Model(taught(name), device, dtype, tuning=Tuning(has_mtp_head=True))

    return make


def accepted_share(replies):
    return sum(r.accepted for r in replies) / sum(r.drafted for r in replies)


def assert_scored_well(folder, prompts, replies):
    rounded, exact = (
        reply_logprobs(load_oracle(folder, dtype), prompts, replies)
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert_as_good(joined(reply.logprobs for reply in replies), rounded, exact)


@METHODS
@pytest.mark.parametrize("name", ["wide-qwen3.5", "wide-qwen3.5-moe"])
@pytest.mark.parametrize("batch", [0, 3, 64], ids=["timed", "in the tail", "always"])
def test_greedy_replies_are_the_plain_ones(load, name, method, batch):
    model = load(name)
    plain = model.generate(ROWS, SamplingOptions(temperature=0))
    options = SamplingOptions(temperature=0, speculate=method, draft_batch=batch)
    replies = model.generate(ROWS, options)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in plain]
    assert accepted_share(replies) > 0.5


@pytest.mark.parametrize("name", ["wide-qwen3.5", "wide-qwen3"])
@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (3, 1), (64, 3), (64, 16)])
def test_wrong_guesses_leave_the_log_probabilities_right(zoo, name, batch, tokens):
    """Random weights hang on all of their past, so a trace of a wrong guess would show."""
    prompts = random_sequences([150, 61, 200, 64, 90])
    rows = [Row(prompt, max_new_tokens=100 + 50 * n) for n, prompt in enumerate(prompts)]
    options = {"speculate": "ngram", "draft_batch": batch, "draft_tokens": tokens}
    replies = zoo.load(name, "bfloat16").generate(rows, SamplingOptions(temperature=0, **options))
    assert batch < 64 or accepted_share(replies) < 1
    assert_scored_well(zoo.folder(name), prompts, replies)


@METHODS
def test_samples_are_the_plain_ones_but_for_rounding(load, method):
    """A wrong rule of acceptance would change most replies; rounding tips one draw in hundreds."""
    options = {"temperature": 2.0, "top_k": 4, "max_new_tokens": 8, "group_size": 200}
    model, rows = load(), [Row(prompt) for prompt in PROMPTS]
    plain = model.generate(rows, SamplingOptions(**options))
    replies = model.generate(rows, SamplingOptions(**options, speculate=method, draft_batch=256))
    assert 0.1 < accepted_share(replies) < 0.9
    assert sum(a.tokens != b.tokens for a, b in zip(replies, plain, strict=True)) < 50


@pytest.mark.parametrize("name", ["wide-qwen3.5", "wide-qwen3.5-moe"])
def test_the_head_guesses_as_well_as_in_float32(load, name, monkeypatch):
    monkeypatch.delenv("INPHASE_FORBID_FALLBACK")
    options = {"temperature": 1.5, "group_size": 20, "speculate": "mtp", "draft_batch": 100}
    on_kernels, as_prefill = (
        accepted_share(load(name, dtype).generate(ROWS, SamplingOptions(**options)))
        for dtype in ("bfloat16", "float32")
    )
    assert on_kernels == pytest.approx(as_prefill, abs=0.03)


def test_the_head_guesses_as_well_after_plain_steps(load):
    """Short replies keep the batch too large for guesses during the first 20 steps."""
    options = {"temperature": 1.5, "group_size": 20, "speculate": "mtp"}
    rows = [*ROWS, Row(CYCLE, max_new_tokens=20)]
    always, later = (
        accepted_share(load().generate(rows, SamplingOptions(draft_batch=batch, **options))[:100])
        for batch in (120, 100)
    )
    assert later == pytest.approx(always, abs=0.03)


def test_auto_drafts_from_text_at_no_cost_in_cache_and_yields_to_exact_mode(load, taught, device):
    model, stats = load(), {}
    for method in ("none", "auto"):
        replies = model.generate(ROWS, SamplingOptions(temperature=0, speculate=method))
        stats[method] = [reply.tokens for reply in replies], model.sampler_stats()["cache_bytes"]
    assert stats["auto"] == stats["none"]
    options = SamplingOptions(temperature=0, speculate="auto", draft_batch=8)
    assert accepted_share(model.generate(ROWS, options)) > 0.5
    exact = Model(taught("wide-qwen3.5"), device, "bfloat16", exact=True)
    assert not any(reply.drafted for reply in exact.generate(ROWS, options))


@METHODS
def test_graphs_change_no_bit(load, method):
    options = {"temperature": 1.5, "group_size": 4, "speculate": method, "draft_batch": 16}
    with_graphs, without = (
        [(r.tokens, r.logprobs, r.accepted) for r in load().generate(ROWS, sampling)]
        for sampling in (SamplingOptions(graphs=graphs, **options) for graphs in (True, False))
    )
    assert with_graphs == without


def test_prefixes_and_mixed_distributions_in_a_service(zoo):
    model = zoo.load("wide-qwen3.5", "bfloat16")
    service = Service(model, 512, SamplingOptions(speculate="ngram", draft_batch=4))
    prompts = [prompt * 3 for prompt in random_sequences([20, 33])]
    for _ in range(2):
        ids = [
            service.submit(prompt, SamplingOptions(max_new_tokens=90, temperature=temperature))
            for prompt, temperature in zip(prompts, (0, 1), strict=True)
        ]
        done = drain(service)
        replies = [done[id] for id in ids]
        assert_scored_well(zoo.folder("wide-qwen3.5"), prompts, replies)
        prompts = [old + reply.tokens + [3] for old, reply in zip(prompts, replies, strict=True)]
    assert [reply.reused for reply in replies] == [128, 128]
