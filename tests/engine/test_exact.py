"""In exact mode the sampler and the trainer agree bit for bit, and a run repeats from its seed."""

from types import SimpleNamespace

import pytest
import torch
from engine_models import WIDE, page_bytes, random_sequences
from engine_runs import Job
from inphase._engine import Model, Row, SamplingOptions

pytestmark = pytest.mark.usefixtures("kernels_only")

GAP = "train/train_rollout_logprob_abs_diff"
CPU_CASES = [
    ("qwen3.5", "float32"),
    ("qwen3.5", "bfloat16"),
    ("llama-biases", "float32"),
    ("qwen3", "bfloat16"),
    ("wide-qwen3.5", "float32"),
]
GPU_CASES = [(name, "bfloat16") for name in WIDE]
PROMPTS = random_sequences([1, 2, 63, 64, 65, 66, 130, 200])
DISTRIBUTIONS = [
    {"temperature": 0.7},
    {"temperature": 0},
    {"top_k": 5},
    {"top_p": 0.8},
    {"temperature": 1.3, "top_k": 40, "top_p": 0.9},
]


def pytest_generate_tests(metafunc):
    cases = GPU_CASES if metafunc.config.getoption("--device") == "cuda" else CPU_CASES
    metafunc.parametrize("case", cases, ids="-".join, indirect=True)


@pytest.fixture
def case(request, zoo):
    name, dtype = request.param
    return SimpleNamespace(folder=zoo.folder(name), dtype=dtype)


@pytest.fixture
def model(case, device):
    return Model(case.folder, device, case.dtype, exact=True)


@pytest.fixture
def length(device):
    """Of a reply. A GPU's decode steps must cross the edges of its chunks."""
    return 140 if device == "cuda" else 12


def bits(logprobs):
    return torch.tensor([x for row in logprobs for x in row]).view(torch.int32)


def assert_same_bits(actual, expected):
    assert torch.equal(bits(actual), bits(expected)), (
        f"{(bits(actual) != bits(expected)).sum()} of {len(bits(expected))} log-probs differ"
    )


def generate(model, prompts, **options):
    return model.generate([Row(prompt) for prompt in prompts], SamplingOptions(**options))


def score(model, prompts, replies, **options):
    """The trainer's log-probs of the replies, which come in equal groups."""
    size = len(replies) // len(prompts)
    sequences = [prompts[n // size] + reply.tokens for n, reply in enumerate(replies)]
    scores = model.logprobs(sequences, **options)
    return [row[-len(reply.tokens) :] for row, reply in zip(scores, replies, strict=True)]


def assert_on_policy(model, prompts, replies, **options):
    sampled = [reply.logprobs for reply in replies]
    assert bits(sampled).view(torch.float32).isfinite().all()
    assert_same_bits(sampled, score(model, prompts, replies, **options))


def assert_same_replies(actual, expected):
    assert [reply.tokens for reply in actual] == [reply.tokens for reply in expected]
    assert_same_bits([r.logprobs for r in actual], [r.logprobs for r in expected])


def test_a_large_batch_of_groups(model, device):
    """The limits differ, so the batch shrinks from 288 sequences to 8."""
    on_gpu = device == "cuda"
    prompts = random_sequences([1 + (7 if on_gpu else 2) * n for n in range(36)])
    limits = [200 + 10 * n if on_gpu else 2 + n // 3 for n in range(36)]
    rows = [Row(p, max_new_tokens=limit) for p, limit in zip(prompts, limits, strict=True)]
    replies = model.generate(rows, SamplingOptions(group_size=8, max_sequences=288))
    assert sum(len(reply.tokens) for reply in replies) >= (100_000 if on_gpu else 2000)
    assert_on_policy(model, prompts, replies)


def test_one_long_sequence(model, device):
    prompts = random_sequences([2000 if device == "cuda" else 500])
    assert_on_policy(model, prompts, generate(model, prompts, max_new_tokens=140))


def test_microbatch_sizes(model, length):
    replies = generate(model, PROMPTS, max_new_tokens=length)
    for size in (1, 150, 500, 8192):
        assert_on_policy(model, PROMPTS, replies, microbatch_tokens=size)


@pytest.mark.parametrize(
    "limits",
    [
        {"max_sequences": 1},
        {"max_sequences": 3},
        {"prefill_tokens": 7},
        {"prefill_tokens": 64, "max_sequences": 5},
        {"prefill_tokens": 100, "graphs": False},
    ],
    ids=str,
)
def test_batch_sizes_and_prefill_chunks(model, length, limits):
    options = {"max_new_tokens": length, "group_size": 2, "stop_tokens": [3]}
    replies = generate(model, PROMPTS, **options, **limits)
    assert_on_policy(model, PROMPTS, replies)
    assert_same_replies(replies, generate(model, PROMPTS, **options))


def test_preemption(model):
    prompts = random_sequences([60, 62])
    options = {"max_new_tokens": 155, "group_size": 2}
    expected = generate(model, prompts, **options)
    budget = model.sampler_stats()["cache_bytes"] - 2 * page_bytes(model)
    replies = generate(model, prompts, cache_bytes=budget, **options)
    assert model.sampler_stats()["preemptions"] > 0
    assert_on_policy(model, prompts, replies)
    assert_same_replies(replies, expected)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS, ids=str)
def test_temperatures_and_filters(model, length, distribution):
    replies = generate(model, PROMPTS, max_new_tokens=length, group_size=2, **distribution)
    assert_on_policy(model, PROMPTS, replies, **distribution)


def test_thread_counts(model, device, length):
    if device != "cpu":
        pytest.skip("a GPU does not use the host's threads")
    expected = generate(model, PROMPTS, max_new_tokens=length, group_size=4)
    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            replies = generate(model, PROMPTS, max_new_tokens=length, group_size=4)
            assert_same_replies(replies, expected)
            assert_on_policy(model, PROMPTS, expected)
    finally:
        torch.set_num_threads(threads)


def run_grpo(case, device, length, out="", **changes):
    """Each group shares a prompt, and most prompts are longer than a chunk."""
    prompts = [Row(prompt) for prompt in random_sequences([70, 131, 5, 65, 200, 129])]
    options = {
        "algorithm": "grpo",
        "dtype": case.dtype,
        "exact": True,
        "max_new_tokens": length,
        "stop_tokens": [3, 17],
        "group_size": 4,
        "microbatch_tokens": 8192,
    }
    return Job(case.folder, device, prompts, out, **options | changes).finish()


@pytest.mark.parametrize(
    "changes",
    [
        {"recompute": "none"},
        {"recompute": "all", "microbatch_tokens": 230, "temperature": 0.8, "top_p": 0.9},
        {"share_prompts": False, "top_k": 20},
        {"lora_rank": 4, "lora_alpha": 8.0},
    ],
    ids=str,
)
@pytest.mark.mostly_slow(quick=7)
def test_the_training_forward_after_weight_updates(case, device, length, changes):
    job = run_grpo(case, device, length, **changes)
    assert min(job.metric("train/grad_norm")) > 0
    assert job.metric("train/skipped") == [0, 0, 0]
    assert job.metric(GAP) == [0, 0, 0]

    trained = job.engine.model
    assert_on_policy(trained, PROMPTS, generate(trained, PROMPTS, max_new_tokens=length))
    start = Model(case.folder, device, case.dtype, exact=True)
    assert trained.logprobs(PROMPTS) != start.logprobs(PROMPTS)


@pytest.mark.gpu
def test_the_training_forward_over_100_000_tokens_after_an_update(case, device):
    job = run_grpo(case, device, 420, stop_tokens=[], group_size=80, steps=2)
    assert sum(len(reply.tokens) for reply in job.history[1].replies) >= 100_000
    assert min(job.metric("train/grad_norm")) > 0
    assert job.metric(GAP) == [0, 0]


@pytest.mark.mostly_slow(quick=2)
def test_a_run_repeats_from_its_seed(case, device, length, tmp_path):
    options = {"shuffle": True, "clip_grad": 0.5, "kl_loss_coef": 0.1, "entropy_coef": 0.01}
    first, again, other = (
        run_grpo(case, device, length, tmp_path / name, seed=seed, **options)
        for name, seed in [("first", 5), ("again", 5), ("other", 6)]
    )

    def checkpoint(job):
        files = sorted((job.out / "checkpoints").glob("*/*.safetensors"))
        return {file.name: file.read_bytes() for file in files}

    assert "weights.safetensors" in checkpoint(first)
    assert [name for name, x in checkpoint(first).items() if x != checkpoint(again)[name]] == []
    assert first.metric("train/grad_norm") == again.metric("train/grad_norm")
    assert checkpoint(first)["weights.safetensors"] != checkpoint(other)["weights.safetensors"]
