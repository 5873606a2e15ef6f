"""What `inphase plan` predicts, against the heap of runs on a CPU and an H100's figures."""

import ctypes
import gc
import json
import re
from operator import attrgetter

import pytest
from edge_support import CONFIG, write_rows
from engine_models import write_folder
from engine_spellings import stored_in
from inphase import _engine, _testing
from inphase.cli.bench import SHAPES, Hooks
from inphase.cli.planning import candidates
from inphase.config.plan_options import plan_options
from inphase.training.loop import run_steps

WIDE = CONFIG | {"hidden_size": 256, "intermediate_size": 2048, "head_dim": 128}


@pytest.fixture
def folder(tmp_path):
    def write(config, name="model"):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        return str(tmp_path / name)

    return write


def predict(model, gpus=1, **options):
    found = candidates(plan_options(None, {"model": model, "gpus": gpus, **options}))
    return {each.step.layout.flags: each for each in found} if gpus > 1 else found[0]


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def heap_bytes():
    """What glibc has handed out, in mappings of their own and from its arenas."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    counts = mallinfo().counts
    return counts[4] + counts[7]


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16", "kl_loss_coef": 0.1, "algorithm": "ppo"},
        {"dtype": "bfloat16", "kl_loss_coef": 0.1, "quantization": "int4", "int4_group_size": 8},
        {"kl_loss_coef": 0.1, "lora_rank": 16, "quantization": "fp8", "algorithm": "ppo"},
        {"lora_rank": 16, "quantization": "int4", "int4_group_size": 8, "widen_weights": True},
        {"dtype": "bfloat16", "kl_loss_coef": 0.1, "freeze": ("layers.0",), "optimizer": "sgd"},
        {"algorithm": "distill"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_the_bytes_between_steps_are_those_on_the_heap(folder, model_dir, options):
    """The cache is planned for --max-new-tokens, though every reply ends at its first token."""
    teacher = str(model_dir) if options.get("algorithm") == "distill" else None
    given = {"device": "cpu", "random_weights": True, "batch_size": 2, "group_size": 2}
    given |= {"prompt_tokens": 5, "max_new_tokens": 2000, "teacher": teacher, **options}
    model = folder(WIDE)
    plan = predict(model, **given)
    sampling = _engine.SamplingOptions(max_new_tokens=2000, group_size=2, stop_tokens=range(288))

    def trained():
        run = _engine.Run(
            model, "", plan.step.options, sampling, 1, 2, "", "", _engine.Mesh(), teacher or ""
        )
        run_steps(run, Hooks([_engine.Row([n] * 5) for n in range(2)]))
        return run

    run = trained()
    with_run = heap_bytes()
    del run
    gradients = plan.step.policy[0].memory.gradients
    predicted = sum(plan.memory.parts.values()) - gradients + plan.memory.sampling.cache
    assert predicted == pytest.approx(with_run - heap_bytes(), rel=0.02)


@pytest.mark.parametrize(
    ("shape", "options", "tokens_per_s", "peak_gib"),
    [
        ("qwen3.5-0.8b", {}, 100_400, 38.9),
        ("qwen3.5-4b", {"microbatch_tokens": 4096}, 21_000, 68.6),
        ("qwen3.5-4b", {"microbatch_tokens": 4096, "quantization": "fp8"}, 25_200, None),
        ("qwen3.5-35b-4-layers", {}, 104_600, 59.1),
        ("qwen3-1.7b", {}, 48_700, None),
        ("qwen3-1.7b", {"max_length": 16384}, 34_600, None),
    ],
)
def test_a_training_step_is_near_an_h100s(folder, shape, options, tokens_per_s, peak_gib):
    """The figures here and below are those of docs/performance.md."""
    plan = predict(
        folder(SHAPES[shape]), step_tokens=2**16, **{"microbatch_tokens": 2**14} | options
    )
    assert 2**16 / plan.seconds.total == pytest.approx(tokens_per_s, rel=0.1)
    if peak_gib:
        assert plan.memory.peak / 2**30 == pytest.approx(peak_gib, rel=0.1)


@pytest.mark.parametrize(
    ("shape", "batch", "quantization", "milliseconds"),
    [
        ("qwen3.5-0.8b", 1, "none", 0.639),
        ("qwen3.5-0.8b", 32, "none", 1.22),
        ("qwen3.5-0.8b", 256, "none", 4.71),
        ("qwen3.5-4b", 8, "none", 3.50),
        ("qwen3.5-4b", 1, "fp8", 2.06),
        ("qwen3.5-35b-a3b", 1, "none", 2.79),
    ],
)
def test_a_decode_step_is_near_an_h100s(folder, shape, batch, quantization, milliseconds):
    """Replies of 2,048 tokens have a mean context of 1,024."""
    sizes = {"prompt_tokens": 1, "reply_tokens": 2048, "max_new_tokens": 2048, "group_size": 1}
    plan = predict(
        folder(SHAPES[shape]),
        **sizes | {"algorithm": "reinforce++", "batch_size": batch, "gpu_gib": 1000},
        quantization=quantization,
    )
    assert plan.seconds.sampling / 2.048 == pytest.approx(milliseconds, rel=0.2)


@pytest.mark.parametrize(
    ("prompts", "prompt", "reply", "limit", "sampling", "training"),
    [
        (32, 256, 544, 1024, 2.89, 1.46),
        (8, 256, 4352, 8192, 13.2, 3.22),
        (8, 4096, 512, 512, 1.37, 0.6),
    ],
)
def test_a_grpo_step_is_near_an_h100s(folder, prompts, prompt, reply, limit, sampling, training):
    sizes = {"batch_size": prompts, "prompt_tokens": prompt, "reply_tokens": reply}
    seconds = predict(folder(SHAPES["qwen3.5-0.8b"]), max_new_tokens=limit, **sizes).seconds
    assert (seconds.sampling, seconds.training) == pytest.approx((sampling, training), rel=0.2)


def planned_under_fsdp(model, **options):
    """The layout on 32 GPUs that has no other axis than those that are asked for."""
    found = predict(model, 32, **{"algorithm": "grpo", "fsdp": True} | options).values()
    axes = options.get("tp", 1), 1, 1, 1
    return next(x for x in found if attrgetter("tp", "cp", "pp", "ep")(x.step.layout) == axes)


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({"gpu_gib": 146}, 1),
        ({"gpu_gib": 143}, 2),
        ({"gpu_gib": 78}, 2),
        ({"gpu_gib": 78, "kl_loss_coef": 0.1}, 4),
        ({"gpu_gib": 60, "tp": 2}, 4),
        ({"gpu_gib": 146, "tp": 2}, 2),
        ({"gpu_gib": 5}, 16),  # it has 16 heads
        ({"gpu_gib": 146, "sampler_tp": 8}, 8),
        ({"gpu_gib": 60, "sampler_tp": 1}, 1),
        ({"gpu_gib": 60, "exact": True}, 1),
        ({"gpu_gib": 60, "speculate": "ngram"}, 1),
    ],
    ids=str,
)
def test_the_samplers_weights_take_at_most_half_of_what_is_left(folder, options, ranks):
    """Of 0.95 of the GPU, the state takes 8.1 GiB, and the reference 2. The weights are 64.6."""
    model = folder(SHAPES["qwen3.5-35b-a3b"])
    sampling = planned_under_fsdp(model, **options).memory.sampling
    assert (sampling.layout.tp, sampling.layout.dp) == (ranks, 32 // ranks)
    whole = 2 * _engine.inspect_model(model, True).parameter_count
    assert sampling.weights == pytest.approx(whole / ranks, rel=0.03)


@pytest.fixture
def dry(folder, cli, tmp_path):
    model = folder(SHAPES["qwen3.5-35b-a3b"])
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3], "label": "1"}])
    (tmp_path / "reward.py").write_text("def zero(sample):\n    return 0\n")
    fixed = {"model": model, "data": rows, "reward": f"{tmp_path / 'reward.py'}:zero"}
    return lambda words: cli("train", "--dry-run", "--device=cuda", *words.split(), **fixed)


def test_the_dry_run_chooses_as_the_plan_does(dry, tmp_path):
    planned = planned_under_fsdp(str(tmp_path / "model"), algorithm="ppo").step.layout
    assert planned.flags == "--sampler-tp 4 --fsdp"
    status, out, errors = dry("--gpus=32 --fsdp --algorithm=ppo")
    assert (status, "--sampler-tp is 4" in errors, "under TP 4" in out) == (0, True, True)
    for words in ("--quantization=fp8", "--algorithm=sft"):
        status, _, errors = dry(f"--gpus=32 --fsdp {words}")
        assert (status, "--sampler-tp" in errors) == (0, False), errors


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--sampler-tp=2", "--sampler-tp needs --fsdp"),
        ("--fsdp --tp=4 --sampler-tp=2", "not a multiple of --tp 4"),
        ("--fsdp --pp=2 --sampler-tp=32", "does not divide the 16 ranks of a pipeline stage"),
        ("--fsdp --sampler-tp=32", "--sampler-tp is the sampler's --tp, and"),
        ("--fsdp --sampler-tp=2 --exact", "--exact"),
        ("--fsdp --sampler-tp=2 --quantization=fp8", "does not go with FP8"),
        ("--fsdp --sampler-tp=2 --speculate=ngram", "does not go with --speculate ngram"),
    ],
)
def test_refusals_of_the_samplers_tp(dry, words, message):
    status, _, errors = dry(f"--gpus=32 {words}")
    assert (status, message in errors) == (2, True), errors


def test_a_flag_that_turns_an_axis_off_holds(folder):
    flags = predict(folder(SHAPES["qwen3.5-4b"]), 8, tp=1, fsdp=False, eval_every=5)
    assert len(flags) > 1
    assert not [each for each in flags if "--tp" in each or "--fsdp" in each]


def test_only_traffic_that_leaves_a_node_takes_the_networks_time(folder):
    model = folder(SHAPES["qwen3.5-0.8b"])

    def slowdown(gpus):
        """For DP alone, when the network goes from 4 GB/s for each of 8 links to 2."""
        slow, fast = (predict(model, gpus, network_gb_per_s=x)["no layout flags"] for x in (2, 4))
        return slow.seconds.total - fast.seconds.total

    # A ring reduce-scatters 4 bytes for each parameter, and all-gathers 2.
    sent = 6 * _engine.inspect_model(model, True).parameter_count * 15 / 16
    assert (slowdown(8), slowdown(16)) == pytest.approx((0, sent / 16e9 - sent / 32e9), rel=0.01)


def test_it_takes_a_recipe_and_prints_what_it_assumes(folder, cli, tmp_path):
    teacher = folder(SHAPES["qwen3.5-4b"], "teacher")
    recipe = {"model": folder(SHAPES["qwen3.5-0.8b"]), "data": "absent.jsonl", "algorithm": "ppo"}
    recipe |= {"teacher": teacher, "kl_coef": 0.1, "quantization": "fp8", "optimizer_on_host": True}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    status, out, errors = cli(
        "plan", tmp_path / "recipe.yaml", "--gpus=4", "--tp=2", "--tflops=500"
    )
    assert (status, "500 TFLOP/s" in errors, "ppo, in steps of 32" in errors) == (0, True, True)
    header, *rows = (re.split(r"\s{2,}", line) for line in out.splitlines())
    assert {"quantised", "reference", "critic", "on host", "cache", "step"} <= set(header)
    assert all(row[0].startswith("--tp 2") for row in rows)
    halved = _engine.inspect_model(teacher, True).parameter_count / 2**30
    assert max(float(row[header.index("teacher")]) for row in rows) == pytest.approx(halved, 0.02)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--gpus=4 --tp=3", "do not divide 4 GPUs"),
        ("--gpus=3 --tp=3", "heads"),
        ("--gpus=1 --reply-tokens=2000", "above the 1024"),
        ("--gpus=1 --algorithm=grpo --max-length=100", "leaves no reply"),
        ("--gpus=1 --freeze=nothing", "names no tensor"),
        ("--gpus=1 --gpu-gib=1", "no layout fits"),
    ],
)
def test_refusals(folder, cli, words, message):
    status, _, errors = cli("plan", "--model", folder(SHAPES["qwen3.5-0.8b"]), *words.split())
    assert (status, message in errors) == (2, True), errors


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_a_quantised_base_counts_as_the_bytes_that_it_takes(tmp_path, scheme):
    config = WIDE | {"intermediate_size": 1024}
    settings, stored, _ = stored_in(scheme, config, (128, 32))
    model = write_folder(tmp_path / "model", config | settings, stored)

    def both(widens):
        plan = predict(model, algorithm="sft", lora_rank=2, dtype="bfloat16", widen_weights=widens)
        loaded = _engine.Model(model, "cpu", "bfloat16", tuning=_engine.Tuning(widens=widens))
        return plan.step.policy[0].memory.weights, _testing.block_bytes(loaded)

    (planned, held), (planned_wide, held_wide) = both(False), both(True)
    assert planned_wide - planned == pytest.approx(held_wide - held, rel=0.02)
    assert held < 0.52 * held_wide


def test_a_recipe_may_keep_its_best_checkpoint(folder):
    options = {"eval_data": "held.jsonl", "eval_every": 5, "keep_best": "held"}
    assert predict(folder(WIDE), **options).fits
