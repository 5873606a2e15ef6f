import json

import inphase
import pytest
from edge_support import flags, weights, write_rows
from engine_models import random_tensors, read_tensors, write_folder
from engine_oracle import assert_same_bits
from engine_runs import drop_checksums
from inphase.cli import main

SEQUENCE = [[20, 31, 42, 53, 64]]


def test_an_adapter_is_trained_exported_and_applied(job, tmp_path):
    lora = {"algorithm": "sft", "lora_rank": 2, "lora_targets": "q_proj, in_proj_qkv,down_proj"}
    assert main(["train", *flags(**job | lora | {"lr": 0.05})]) == 0
    alone = tmp_path / "alone"
    assert main(["export", str(job["out"]), "--no-merge", f"--out={alone}"]) == 0
    config = json.loads((alone / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], len(config["target_modules"])) == (2, 2, 4)
    assert config["base_model_name_or_path"] == str(job["model"])

    (merged,) = inphase.load(job["out"] / "model").logprobs(SEQUENCE)
    assert inphase.load(job["model"], adapter=alone).logprobs(SEQUENCE) == [pytest.approx(merged)]
    assert inphase.load(job["model"]).logprobs(SEQUENCE) != [pytest.approx(merged, abs=1e-3)]
    with pytest.raises(inphase.InputError, match="--lora-rank was 2 and is now 4"):
        inphase.train(**job | lora | {"lora_rank": 4, "steps": 3})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lora_alpha": 8}, "need --lora-rank"),
        ({"lora_rank": 2, "adapter": "some"}, "brings its own rank"),
        ({"lora_rank": 2, "lora_targets": ""}, "one or more names"),
        ({"lora_rank": 2, "lora_targets": ["qproj"]}, "cannot target 'qproj'"),
        ({"adapter": "absent"}, "cannot read absent/adapter_config.json"),
    ],
    ids=str,
)
def test_bad_lora_options_write_nothing(job, options, cause):
    with pytest.raises(inphase.InputError, match=cause):
        inphase.train(**job, algorithm="sft", **options)
    assert not job["out"].exists()


def test_a_run_without_an_adapter_has_none_to_export(job, tmp_path, capsys):
    inphase.train(**job, algorithm="sft")
    assert main(["export", str(job["out"]), "--no-merge", f"--out={tmp_path / 'alone'}"]) == 2
    assert "holds no adapter" in capsys.readouterr().err


def test_a_run_from_before_experts_took_adapters_keeps_its_targets(job, tmp_path, capsys):
    config = json.loads((job["model"] / "config.json").read_text())
    config |= {"model_type": "qwen3_5_moe_text", "num_experts": 4, "num_experts_per_tok": 2}
    config |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    model = write_folder(tmp_path / "moe", config, random_tensors(config))
    data = write_rows(tmp_path / "ids.jsonl", [{"input_ids": SEQUENCE[0]}])
    options = {"model": model, "data": data, "algorithm": "sft", "lora_rank": 2, "lr": 0.05}

    def adapter(out, steps, **more):
        inphase.train(**options, out=tmp_path / out, steps=steps, **more)
        return read_tensors(tmp_path / out / "adapter")

    adapter("old", 1, lora_experts=False)
    (checkpoint,) = (tmp_path / "old/checkpoints").iterdir()
    drop_checksums(checkpoint)
    state = json.loads((checkpoint / "state.json").read_text())
    notes = json.loads(state["notes"])
    del notes["options"]["lora_experts"], notes["options"]["widen_weights"]
    (checkpoint / "state.json").write_text(json.dumps(state | {"notes": json.dumps(notes)}))

    trainer = inphase.Trainer(model, lora_rank=2)
    trainer.load(checkpoint)
    trainer.export(tmp_path / "loaded", merge=False)
    assert_same_bits(read_tensors(tmp_path / "loaded"), read_tensors(tmp_path / "old/adapter"))

    adapter("old", 2)
    assert "routed experts take no adapter, as when" in capsys.readouterr().err
    assert_same_bits(adapter("old", 3), adapter("unbroken", 3, lora_experts=False))
    assert any(".experts." in name for name in adapter("new", 1))
    with pytest.raises(inphase.InputError, match="--lora-experts was"):
        adapter("new", 2, lora_experts=False)


@pytest.mark.parametrize(
    ("first", "later"), [("q_proj,down_proj", "down_proj,q_proj"), (None, "all-linear")]
)
def test_a_run_resumes_with_its_targets_spelled_otherwise(sft, tmp_path, first, later):
    sft |= {"lora_rank": 2, "lr_schedule": "constant"}
    begun = sft | ({"lora_targets": first} if first else {})
    inphase.train(**begun | {"steps": 3, "out": tmp_path / "unbroken"})
    inphase.train(**begun)
    with pytest.raises(inphase.InputError, match="--lora-targets was"):
        inphase.train(**sft | {"steps": 3}, lora_targets="q_proj")
    inphase.train(**sft | {"steps": 3}, lora_targets=later)
    assert weights(sft["out"] / "model") == weights(tmp_path / "unbroken" / "model")
