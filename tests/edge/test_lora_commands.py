import json

import inphase
import pytest
from edge_support import flags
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
        ({"adapter": "absent"}, "cannot open absent/adapter_config.json"),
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
