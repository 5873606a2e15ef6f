"""`inphase verify` passes the engine as it is, and finds the faults that other trainers shipped."""

import json

import pytest
from engine_models import CONFIGS, SPARSE, WIDE, WIDE_SPARSE, WIDE_WINDOWED, write_folder
from inphase import _engine, cli
from inphase.cli.bench import SHAPES
from inphase.cli.shrinking import shrink
from inphase.distributed.layouts import Layout
from parallel_faults import verify_with_fault
from parallel_ranks import Ranks
from parallel_tasks import command


@pytest.fixture
def large_model(tmp_path):
    config = {"model_type": "qwen3_5", "text_config": SHAPES["qwen3.5-4b"]}
    return write_folder(tmp_path / "model", json.loads(json.dumps(config)))


def passes(crew, *flags):
    """On ranks that are already there, as under a user's torchrun."""
    (status, out), *others = crew.run(command, words=["verify", *flags])
    print(out)
    assert others == [(0, "")] * len(others)
    return status == 0 and "In bfloat16, the log-probabilities" in out


@pytest.mark.nccl
@pytest.mark.slow
def test_a_large_model_is_shrunk_and_passes(large_model, device, capsys):
    flags = ["--cp=2", "--fsdp", f"--device={device}", "--collective-timeout=120"]
    flags += ["--message-mib=64"] if device == "cuda" else []
    status = cli.main(["verify", "--model", large_model, *flags])
    out, err = capsys.readouterr()
    print(out, err)
    assert status == 0
    assert ("over NCCL" if device == "cuda" else "2 ranks on the CPUs of 1 host, over Gloo") in out
    assert "In float32, all 55 tensors agree within 0.0001." in out
    assert "In bfloat16, the gradient has" in out
    assert out.count("log-probabilities of 288 sampled tokens") == 2


@pytest.mark.slow
def test_the_ranks_that_a_layout_leaves_over_are_for_dp(crews, large_model):
    assert passes(crews[4], "--model", large_model, "--tp=2", "--sp")


@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.slow
def test_a_model_with_experts_is_shrunk_and_passes(jobs, crews, name):
    assert passes(crews[2], "--model", jobs.model(name), "--ep=2")


@pytest.mark.slow
def test_gemma_is_shrunk_from_a_config_that_leaves_its_heads_unsaid(crews, tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    config = {"model_type": "gemma3", "text_config": text | {"sliding_window": 1024}}
    assert passes(crews[2], "--model", write_folder(tmp_path / "model", config), "--tp=2", "--sp")


@pytest.mark.parametrize("name", WIDE | WIDE_WINDOWED | WIDE_SPARSE)
def test_shrinking_for_a_gpu_keeps_the_kernels_running(name, device, kernels_only, tmp_path):
    config = shrink(CONFIGS[name], Layout(), keeps_head_widths=True)
    widths = {key: x for key, x in CONFIGS[name].items() if key.endswith("head_dim")}
    assert widths.items() <= config.items()
    model = _engine.Model(write_folder(tmp_path / "model", config), device, "bfloat16", 0)
    assert max(model.logprobs([[1, 2, 3]])[0]) < 0


@pytest.mark.slow
def test_rounding_in_deepseeks_indexer_is_no_false_alarm(published, crews, tmp_path):
    config = json.loads((published / "configs/DeepSeek-V3.2.json").read_text())
    assert passes(crews[2], "--model", write_folder(tmp_path / "model", config), "--tp=2")


@pytest.mark.parametrize(
    ("model", "layout", "cause"),
    [
        ("deepseek-v4", "--tp=4", "2 groups of attention heads (o_groups)"),
        ("qwen3-moe", "--ep=3", "does not divide the model's 8 experts"),
        ("hybrid", "--ep=2", "--ep needs a model with experts"),
    ],
)
def test_an_axis_that_a_family_cannot_take_says_why(jobs, model, layout, cause, capsys):
    assert cli.main(["verify", "--model", jobs.model(model), layout]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_a_model_passes_as_it_is_with_an_adapter(jobs, crews, tmp_path):
    flags = ["--no-shrink", "--pp=2", "--lora-rank=2", "--scratch", tmp_path]
    assert passes(crews[2], "--model", jobs.model("hybrid"), *flags)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("fault", "ranks", "layout", "named"),
    [
        ("slice", 2, "--cp=2", "step 1, gradient of "),
        ("unsummed", 2, "--tp=2", "linear_attn.norm.weight: off by"),
        ("leak", 3, "--cp=3", "step 1, gradient of "),
        ("flipped bit", 2, "--pp=2", "Wrong values on rank 1: all-gather in the group 'pp'"),
        ("slice in bfloat16", 2, "--cp=2", "Most of it is in model."),
        ("sampler in float32", 2, "--dp=2", "sampled tokens have a relative error of"),
        ("sampler in bfloat16", 2, "--dp=2", "sampled tokens have"),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_is_found(jobs, fault, ranks, layout, named):
    options = {"fault": fault, "words": ["verify", "--model", jobs.model("hybrid"), layout]}
    with Ranks(ranks, options, task=verify_with_fault) as running:
        status, out = running.outcomes()[0]
    assert status == 1
    lines = out.splitlines()
    assert named in next((line for line in lines if "times the norm" in line), lines[-1])


def test_too_few_ranks_for_the_layout_are_refused(large_model, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert cli.main(["verify", "--model", large_model, "--tp=2", "--dp=2"]) == 2
    assert "needs 4 ranks, not 2" in capsys.readouterr().err


def test_a_layout_that_the_large_model_cannot_take_is_refused(large_model, capsys):
    assert cli.main(["verify", "--model", large_model, "--tp=3"]) == 2
    assert "--tp 3 does not divide" in capsys.readouterr().err
