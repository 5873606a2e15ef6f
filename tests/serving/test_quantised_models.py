"""The commands on a quantised checkpoint, and with `--quantization`, give what its values do."""

import json
import shutil

import inphase
import pytest
from edge_support import CONFIG, flags, write_model_files, write_rows
from engine_spellings import stored_in
from inphase.cli import main
from inphase.config.adapter_base import BASE_FILE
from inphase.config.schema import with_defaults
from inphase.config.serve_options import ServeOptions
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
        json.loads(printed(capsys, "eval", **given, **x))["loss"]
        for x in ({}, {"quantization": "none"})
    )
    assert rounded == pytest.approx(last["eval/rows-loss"], rel=1e-6)
    assert unrounded != pytest.approx(rounded, rel=1e-4)


@pytest.fixture
def sft(models, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    return {"model": models[1], "data": data, "algorithm": "sft", "device": "cpu", "lr": 0.05}


def test_every_export_of_an_adapter_records_its_base(sft, tmp_path):
    inphase.train(**sft, **INT4, lora_rank=2, out=tmp_path / "run")
    assert main(["export", str(tmp_path / "run"), "--no-merge", "--out", str(tmp_path / "a")]) == 0
    trainer = inphase.Trainer(sft["model"], device="cpu", adapter=tmp_path / "a")
    trainer.export(tmp_path / "b", merge=False)
    for folder in ("run/adapter", "a", "b"):
        assert json.loads((tmp_path / folder / BASE_FILE).read_text()) == INT4
    assert not (tmp_path / "run/model" / BASE_FILE).exists()


def test_training_on_an_adapter_rounds_as_before_even_once_it_is_gone(sft, tmp_path):
    inphase.train(**sft, **INT4, lora_rank=2, out=tmp_path / "first")
    options = sft | {"adapter": tmp_path / "first/adapter"}
    told = inphase.train(**options, **INT4, steps=2, out=tmp_path / "told")
    inphase.train(**options, steps=1, out=tmp_path / "untold")
    shutil.rmtree(tmp_path / "first")
    untold = inphase.train(**options, steps=2, out=tmp_path / "untold")
    assert [x["train/loss"] for x in untold] == [x["train/loss"] for x in told]


def test_adapters_of_one_server_must_agree_on_their_base(tmp_path):
    records = {"a": INT4, "b": INT4, "c": {"quantization": "fp8"}, "d": {"quantization": "nf4"}}
    for name, record in records.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / BASE_FILE).write_text(json.dumps(record))

    def chosen(names, **given):
        adapters = {name: str(tmp_path / name) for name in names}
        options = with_defaults(ServeOptions, {"model": "m", "adapters": adapters} | given)
        return options.quantization, options.int4_group_size

    assert chosen("ab") == chosen("ac", quantization="int4") == ("int4", 16)
    assert chosen("e") == ("none", 128)
    for names, values in (("ac", "fp8 and int4"), ("ce", "fp8 and none")):
        with pytest.raises(inphase.InputError, match=f"trained with --quantization {values}"):
            chosen(names)
    with pytest.raises(inphase.InputError, match=f"d/{BASE_FILE}: quantization must be one of"):
        chosen("d")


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
