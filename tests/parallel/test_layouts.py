"""Every layout gives one device's gradients, weights and metrics, on real processes.

tests/engine checks one device against transformers.
"""

import itertools
import json

import pytest
import torch
from edge_support import CONFIG, read_replies, write_model_files, write_rows
from engine_models import SPARSE, read_tensors, write_folder
from engine_spellings import stored_in
from parallel_checks import TOLERANCE, assert_same_training, errors_of, parse_layout, read_whole
from parallel_ranks import Ranks, length_reward, once_not_finite, train

AXES = ["dp2", "dp2+overlap", "dp2+fsdp", "tp2", "tp2+sp", "cp2", "pp2"]
PAIRS = [f"{a}+{b}" for a, b in itertools.combinations(AXES, 2) if a[:2] != b[:2]]
LARGER = ["dp3", "tp4", "tp4+sp", "cp3", "cp5+fsdp", "pp3", "tp2+sp+cp2+pp2"]
EVERYTHING = "dp2+fsdp+overlap+tp2+sp+cp2+pp2"
ALGORITHMS = ["gspo stale", "cispo", "rloo", "reinforce++", "baseline teacher", "ppo", "hooks"]
ALGORITHMS += ["masked k1", "distill teacher k2"]
OFFLINE = ["dpo", "kto", "scores", "muon"]
COVERING = [
    *((layout, job) for layout in AXES for job in ("hybrid", "hybrid grpo lora")),
    *((layout, "hybrid") for layout in LARGER),
    ("tp2+sp+cp2+pp2", "hybrid grpo lora recompute"),
    ("dp2+fsdp+pp2", "hybrid grpo recompute"),
    ("dp2+overlap+pp2", "hybrid"),
    ("dp2+overlap+cp2", "hybrid-untied grpo"),
    ("dp2+fsdp+tp2+sp", "hybrid-untied lora"),
    ("tp2", "hybrid grpo filtered"),
    ("tp2+sp+pp2", "hybrid grpo centered"),
    ("dp2+fsdp+cp2", "hybrid-untied grpo lora centered weighted"),
    ("dp2+overlap", "hybrid mtp"),
    ("dp3+fsdp", "hybrid grpo mtp"),
    *(("dp2+cp2", f"hybrid grpo {words}") for words in ALGORITHMS),
    ("dp2+fsdp+tp2+sp+pp2", "hybrid grpo ppo teacher"),
    ("dp2+tp2+ep4", "qwen3-moe grpo ppo lora replay"),
    ("dp2+tp4+sp+ep8", "qwen3-moe"),
    ("dp2+fsdp+tp2+ep2", "qwen3-moe"),
    ("tp2+pp2", "hybrid grpo hooks"),
    ("dp2+fsdp+pp2+sampler_tp2", "hybrid grpo ppo moving"),
    ("dp2+fsdp+ep2", "qwen3.5-moe grpo hooks"),
    ("dp2+tp4", "llama-biases"),
    ("tp2+sp+pp2", "llama-biases grpo lora"),
    ("dp2+ep2", "qwen3-moe grpo replay aux"),
    ("dp2+overlap+cp2+ep2", "qwen3-next aux"),
    ("dp2+tp2+sp+ep4", "qwen3-next grpo lora"),
    ("dp2+fsdp+pp2+ep2", "qwen3.5-moe grpo replay recompute"),
    ("fsdp+tp2+sp+cp2+pp2", "qwen3-moe aux"),
    ("dp2+fsdp+pp2", "qwen3-next"),
    ("tp2+sp+cp2", "qwen3.5-moe aux"),
    ("tp2+sp", "deepseek-v3.2"),
    ("tp2+cp2", "deepseek-v3.2 aux lora"),
    ("dp3+fsdp+pp2", "deepseek-v3.2 grpo aux"),
    ("tp2+sp+cp2+pp2+ep4", "deepseek-v4 grpo aux replay filtered"),
    ("cp3+fsdp", "deepseek-v4 aux"),
    *((layout, f"hybrid {job}") for layout in ("dp2+fsdp+cp2", "tp2+sp+pp2") for job in OFFLINE),
    ("dp3+overlap", "hybrid-untied ipo lora"),
    ("dp2+tp2+ep4", "qwen3-moe scores lora"),
    ("dp2+fsdp+pp2+ep2", "qwen3.5-moe kto aux"),
    ("dp2+tp2", "hybrid-untied muon lora"),
    ("dp2+fsdp+pp2", "qwen3-moe muon lora"),
    ("dp2+tp2", "qwen3-moe grpo lora int4"),
    ("dp4+fsdp+ep2", "qwen3-moe muon"),
    ("dp2+tp2", "qwen3-next muon"),
    ("dp2+fsdp+sampler_tp2", "hybrid grpo mtp"),
    ("dp2+cp2+fsdp+sampler_tp2", "hybrid grpo stale"),
    ("dp2+tp2+fsdp+sampler_tp4", "hybrid-untied grpo lora"),
    ("dp2+pp2+fsdp+sampler_tp2", "hybrid grpo hooks"),
    ("dp4+fsdp+ep2+sampler_tp4", "qwen3-moe grpo replay"),
    ("dp4+fsdp+ep4+sampler_tp2", "deepseek-v3.2 grpo"),
    ("tp2+cp2+ep2", "deepseek-v3 aux"),
    ("cp3+fsdp", "glm4-moe-lite grpo lora"),
    ("tp2", "glm4-moe grpo aux replay"),
    ("cp2+pp2", "glm-moe-dsa aux lora recompute"),
    ("tp2+sp+cp2", "qwen4 grpo aux"),
    ("dp2+fsdp+sampler_tp2", "qwen4 grpo lora recompute"),
    ("dp2+fsdp+tp2+ep2", "gpt-oss grpo aux replay"),
    ("cp3+fsdp", "gpt-oss"),
    ("tp4+sp", "minimax-m2 grpo aux"),
    ("tp2+sp+pp2", "gemma3 grpo"),
]
EXPERT_LAYOUTS = ["dp2+ep2", "cp2+ep2", "dp4+fsdp+ep2", "dp2+tp2+ep4", "dp2+tp2+sp+cp2+ep8"]


def pytest_generate_tests(metafunc):
    if "layout" not in metafunc.fixturenames or "job" not in metafunc.fixturenames:
        return
    cases = COVERING
    if metafunc.config.getoption("--all-layouts"):
        jobs = ["hybrid", "hybrid lora", "hybrid-untied grpo recompute", "hybrid grpo lora"]
        cases = [*cases, *itertools.product([*AXES, *PAIRS, *LARGER, EVERYTHING], jobs)]
        jobs = [f"{name} {words}" for name in SPARSE for words in ("aux", "grpo lora replay")]
        cases += itertools.product([*AXES, *EXPERT_LAYOUTS], jobs)
        cases += itertools.product(AXES, ["mistral grpo lora", "gemma3 grpo"])
    metafunc.parametrize(("layout", "job"), list(dict.fromkeys(cases)))


@pytest.mark.mostly_slow(quick=2)
def test_three_steps_match_one_device(jobs, layout, job, tmp_path):
    ranks, flags = parse_layout(layout)
    train(ranks, jobs.options(job) | flags | {"out": tmp_path})
    assert_same_training(tmp_path, jobs.alone(job), steps=(1, 2, 3))
    for folder in ("model", "adapter") if "lora" in job else ("model",):
        exported, expected = (read_tensors(out / folder) for out in (tmp_path, jobs.alone(job)))
        assert max(errors_of(exported, expected).values()) <= TOLERANCE


@pytest.mark.parametrize(
    ("layout", "lengths"),
    [
        ("dp2+fsdp", [9, 9, 3, 3]),  # the ranks get different numbers of microbatches
        ("dp3+overlap", [5]),  # two ranks get nothing
        ("cp3", [2]),  # two ranks get only padding
        ("cp2", [38, 52, 41]),
        ("cp4", [301]),  # two ranks lie wholly inside a sequence
        ("cp3", [10, 15]),  # a sequence starts one row before a rank's first
        ("pp3", [30]),  # fewer microbatches than stages
        ("tp4+sp", [2]),  # fewer rows than ranks
    ],
    ids=str,
)
@pytest.mark.mostly_slow(quick=1)
def test_awkward_batches(jobs, layout, lengths, tmp_path):
    rows = [{"input_ids": [(7 * n + length) % 101 for n in range(length)]} for length in lengths]
    options = jobs.options("hybrid") | {
        "data": write_rows(tmp_path / "rows.jsonl", rows),
        "steps": 2,
        "microbatch_tokens": 8 if "dp" in layout else 1000,
    }
    ranks, flags = parse_layout(layout)
    train(1, options | {"out": tmp_path / "alone"})
    train(ranks, options | flags | {"out": tmp_path / "spread"})
    assert_same_training(tmp_path / "spread", tmp_path / "alone", steps=(1, 2))


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("dp4+ep4", "qwen3-moe"),  # three ranks have no rows, and some get no token
        ("dp4+ep4", "qwen3-moe grpo"),  # or no prompt
        ("cp3", "deepseek-v4 aux"),  # no block is complete
    ],
)
@pytest.mark.slow
def test_one_short_row_with_experts(jobs, layout, name, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5, 6]}])
    options = jobs.options(name) | {"data": data, "steps": 2}
    ranks, flags = parse_layout(layout)
    train(1, options | {"out": tmp_path / "alone"})
    train(ranks, options | flags | {"out": tmp_path / "spread"})
    assert_same_training(tmp_path / "spread", tmp_path / "alone", steps=(1, 2))


@pytest.mark.parametrize("layout", ["dp2", "dp3+fsdp", "tp2+pp2", "dp4+fsdp+sampler_tp2"])
@pytest.mark.slow
def test_filtered_partial_rollouts_resume_under_another_layout(jobs, layout, tmp_path):
    """Each replica stops sampling by itself, so the replies are not those of one device."""
    options = jobs.options("hybrid grpo ppo dynamic") | {"out": tmp_path, "batch_size": 3}
    options |= {"over_sampling": 9, "partial_rollout": True, "save_groups": 3}
    ranks, flags = parse_layout(layout)
    train(ranks, options | flags | {"steps": 2})
    steps = train(2, options | {"steps": 4, "cp": 2})
    assert [step["rollout/zero_std/ratio"] for step in steps] == [0] * 4
    assert steps[2]["rollout/staleness/max"] > 0
    ids = [group["group"] for step in (1, 2, 3, 4) for group in read_replies(tmp_path, step)]
    assert len(set(ids)) == len(ids) == 12


@pytest.mark.parametrize(
    ("layout", "quantization"),
    [("dp2+fsdp+ep2", "int4"), ("tp2+pp2", "int4-experts"), ("dp2+overlap", "int4")],
)
def test_int4_rounds_the_same_groups_under_a_layout(jobs, layout, quantization, tmp_path):
    """Only the first step is compared, since weights a rounding apart may fall on other levels."""
    options = {"quantization": quantization, "int4_group_size": 8, "steps": 1, "eval_data": None}
    options = jobs.options("qwen3-moe") | options
    ranks, flags = parse_layout(layout)
    train(1, options | {"out": tmp_path / "alone"})
    train(ranks, options | flags | {"out": tmp_path / "spread"})
    assert_same_training(tmp_path / "spread", tmp_path / "alone", steps=(1,))


def test_an_untrained_export_has_the_same_bits_under_tp(jobs, tmp_path):
    train(4, jobs.options("hybrid") | {"out": tmp_path / "run", "tp": 2, "lr": 0, "steps": 1})
    exported, start = read_tensors(tmp_path / "run/model"), read_tensors(jobs.root / "hybrid")
    assert [name for name, x in start.items() if not torch.equal(x, exported[name])] == []


@pytest.mark.parametrize(
    ("scheme", "layout"), [("fp8", "dp2+tp2+ep4"), ("int4", "tp2+pp2"), ("int4", "dp2+fsdp")]
)
@pytest.mark.mostly_slow(quick=1)
def test_a_quantised_base_trains_as_its_values_do_on_one_device(jobs, scheme, layout, tmp_path):
    """TP cuts through the files' blocks."""
    config = SPARSE["qwen3.5-moe"] | {
        "vocab_size": 101,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    }
    settings, stored, plain = stored_in(scheme, config, (32, 32))
    options = jobs.options("hybrid grpo") | {"lora_rank": 2, "steps": 2, "eval_data": None}
    ranks, flags = parse_layout(layout)
    model = write_folder(tmp_path / "stored", config | settings, stored)
    train(ranks, options | flags | {"model": model, "out": tmp_path / "spread"})
    model = write_folder(tmp_path / "plain", config, plain)
    train(1, options | {"model": model, "out": tmp_path / "alone"})
    assert_same_training(tmp_path / "spread", tmp_path / "alone", steps=(1, 2))


def test_an_adapter_on_one_stage_only(jobs, tmp_path):
    options = jobs.options("hybrid") | {"lora_rank": 2, "lora_targets": ["layers.2.mlp.up_proj"]}
    train(1, options | {"out": tmp_path / "alone"})
    for steps in (2, 3):
        train(2, options | {"out": tmp_path / "spread", "pp": 2, "steps": steps, "eval_every": 3})
    for stem in ("weights", "optimizer"):
        actual, expected = (read_whole(tmp_path / name, 3, stem) for name in ("spread", "alone"))
        assert max(errors_of(actual, expected).values()) <= TOLERANCE


def test_all_ranks_skip_a_step_that_is_not_finite_on_one(jobs, tmp_path):
    options = jobs.options("hybrid-untied grpo") | {"eval_data": None, "steps": 2, "pp": 2}
    options |= {"loss_hook": once_not_finite, "updates_per_step": 1}
    with Ranks(4, options | {"out": tmp_path / "run"}) as ranks:
        for steps in ranks.outcomes():
            assert [step["train/skipped"] for step in steps] == [1, 0]


@pytest.mark.parametrize("layout", ["tp2+pp2", "dp2+cp2"])
@pytest.mark.slow
def test_a_layout_scores_replies_under_their_grammar(jobs, layout, tmp_path):
    """The grammar allows no token of the second rank of TP."""
    model = write_model_files(tmp_path / "model")
    (model / "config.json").write_text(json.dumps(CONFIG | {"linear_num_key_heads": 2}))
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "?" * n} for n in range(1, 8)])
    options = jobs.options("hybrid grpo") | {"model": model, "random_weights": True, "data": rows}
    options |= {"regex": "[a-f]{2,5}[0-9]!?", "stop_token_ids": [], "eval_data": None}
    options |= {"reward": length_reward, "steps": 2}
    ranks, flags = parse_layout(layout)
    train(1, options | {"out": tmp_path / "alone"})
    train(ranks, options | flags | {"out": tmp_path / "spread"})
    assert_same_training(tmp_path / "spread", tmp_path / "alone", steps=(1, 2))
