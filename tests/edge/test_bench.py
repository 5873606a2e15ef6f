"""`inphase bench` runs the real loop and sampler, and its figures agree with each other."""

import json
import resource

import pytest
from edge_support import run_python
from inphase import cli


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
