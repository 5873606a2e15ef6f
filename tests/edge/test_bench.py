"""`inphase bench` runs the real loop and sampler, and its figures agree with each other."""

import json
import resource

import pytest
import torch
from edge_support import run_python
from inphase import cli
from safetensors.torch import load_file, save_file


def bench(model_dir, capsys, *words):
    status = cli.main(["bench", *words, f"--model={model_dir}", "--device=cpu", "--batch-size=2"])
    out, err = capsys.readouterr()
    return json.loads(out) if status == 0 else (status, err)


def test_train(model_dir, capsys):
    figures = bench(model_dir, capsys, "train", "--length=30", "--steps=1")
    assert figures["tokens_per_s"] * figures["step_time"] == pytest.approx(60, rel=0.01)


def test_decode(model_dir, capsys):
    figures = bench(model_dir, capsys, "decode", "--length=80")
    assert figures["tokens_per_s"] * figures["step_ms"] == pytest.approx(2000, rel=0.01)


@pytest.mark.parametrize("work", ["decode", "train"])
def test_own_weights_are_read_and_a_quantised_model_says_so(model_dir, tmp_path, capsys, work):
    config = json.loads((model_dir / "config.json").read_text())
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    words = [work, "--length=80", "--steps=1"]
    assert cli.main(["bench", *words, f"--model={tmp_path}", "--device=cpu", "--batch-size=2"]) == 0
    assert "--own-weights times its own" in capsys.readouterr().err

    assert bench(model_dir, capsys, *words, "--own-weights")["tokens_per_s"] > 0
    tensors = load_file(model_dir / "model.safetensors")
    save_file({name: x * torch.nan for name, x in tensors.items()}, tmp_path / "model.safetensors")
    status, message = bench(tmp_path, capsys, *words, "--own-weights")
    assert status == 2
    assert "NaN" in message


def test_a_shape_has_no_weights_of_its_own(capsys):
    assert "is only a shape" in bench("qwen3.5-4b", capsys, "decode", "--own-weights")[1]


def test_rl(model_dir, capsys):
    sizes = ["--length=9", "--shortest=3", "--prompt-length=5", "--steps=1"]
    figures = bench(model_dir, capsys, "rl", *sizes)
    sampled = figures["tokens_per_gpu_per_sec"] * figures["rollout_time"]
    assert sampled == pytest.approx(8 * (3 + 9), rel=0.01)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["train", "--lora-rank=99999999999999999999"], "--lora-rank"),
        (["train", "--lora-rank=5000"], "--lora-rank"),
        (["rl", "--shortest=50", "--length=8"], "--shortest 50 is above --length 8"),
    ],
)
def test_bad_sizes_get_one_line(model_dir, capsys, words, cause):
    status, message = bench(model_dir, capsys, *words)
    assert status == 2
    assert cause in message
    assert message.count("\n") == 1


@pytest.mark.slow
def test_a_model_too_large_for_the_host_gets_one_line():
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))

    words = ["bench", "train", "--device=cpu", "--model=qwen3.5-0.8b", "--lora-rank=8"]
    result = run_python("-m", "inphase", *words, preexec_fn=limit)
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert "the host ran out of memory; lower --microbatch-tokens" in line
