"""The commands on a quantised checkpoint, and with `--quantization`, give what its values do."""

import json

import inphase
import pytest
from edge_support import CONFIG, flags, write_model_files, write_rows
from engine_spellings import stored_in
from inphase.cli import main
from safetensors.torch import save_file
from serving_support import running

SIZES = CONFIG | {"hidden_size": 32, "intermediate_size": 64}
ROWS = [{"input_ids": [20 + n, 31, 42, 53, 64]} for n in range(4)]
INT4 = {"quantization": "int4", "int4_group_size": 16}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """An INT4 checkpoint, and its values."""
    root = tmp_path_factory.mktemp("quantised")
    settings, stored, plain = stored_in("int4", SIZES, (1, 16))
    for name, config, tensors in (("stored", SIZES | settings, stored), ("plain", SIZES, plain)):
        folder = write_model_files(root / name)
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "model.safetensors")
    return str(root / "stored"), str(root / "plain")


def printed(capsys, command, **options):
    capsys.readouterr()
    assert main([command, *flags(device="cpu", **options)]) == 0
    return capsys.readouterr().out


def test_generate_and_eval(models, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    for command, options in (
        ("generate", {"prompt": "Hi", "max_new_tokens": 9}),
        ("eval", {"data": data}),
    ):
        stored, plain = (printed(capsys, command, model=each, **options) for each in models)
        assert stored == plain != ""


def test_eval_rounds_as_the_run_did(models, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    options = {
        "model": models[1],
        "data": data,
        "algorithm": "sft",
        "lora_rank": 2,
        "device": "cpu",
    }
    last = inphase.train(**options, **INT4, eval_data=data, out=tmp_path / "run", lr=0.05)[-1]
    given = {"model": models[1], "data": data, "adapter": tmp_path / "run/adapter"}
    rounded, unrounded = (
        json.loads(printed(capsys, "eval", **given, **x))["loss"] for x in (INT4, {})
    )
    assert rounded == pytest.approx(last["eval/rows-loss"], rel=1e-6)
    assert unrounded != pytest.approx(rounded, rel=1e-4)


@pytest.mark.slow
def test_a_server_with_adapters_on_a_quantised_base(models, tmp_path):
    data, adapter = write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / "run/adapter"
    inphase.train(
        model=models[0],
        data=data,
        algorithm="sft",
        lora_rank=2,
        device="cpu",
        lr=0.1,
        out=tmp_path / "run",
    )
    asked = {"model": "own", "prompt": "Hi", "max_tokens": 9, "temperature": 0, "logprobs": 0}
    with running(models[0], adapters=json.dumps({"own": str(adapter)})) as server:
        status, answer = server.call("/v1/completions", asked)
    with running(models[1], adapter=adapter) as server:
        _, expected = server.call("/v1/completions", asked | {"model": models[1]})
    assert status == 200, answer
    ours, theirs = (x["choices"][0]["logprobs"]["token_logprobs"] for x in (answer, expected))
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.slow
def test_a_runs_engine_takes_its_adapter(models, tmp_path):
    data = write_rows(
        tmp_path / "sums.jsonl", [{"prompt": f"{n}+1=", "label": 0} for n in range(4)]
    )
    steps = inphase.train(
        model=models[0],
        data=data,
        out=tmp_path / "run",
        device="cpu",
        lora_rank=2,
        lr=0.05,
        steps=2,
        batch_size=2,
        max_new_tokens=4,
        engines=1,
        reward=lambda sample: len(sample.response),
    )
    assert steps[-1]["train/grad_norm"] > 0
    assert steps[-1]["train/train_rollout_logprob_abs_diff"] < 1e-4
