"""`--freeze` and `--train-only`, and the choice of the KL's reference."""

import json
import re

import inphase
import pytest
import torch
from edge_support import CONFIG, write_model_files
from inphase._engine import InputError
from safetensors.torch import load_file


def tensors(folder):
    return load_file(folder / "model.safetensors")


def parity(sample):
    return sample.tokens[-1] % 2


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({"freeze": "embed_tokens,layers.[0]"}, r"layers\.1\.|^model\.norm"),
        ({"train_only": "mlp", "freeze": "down_proj", "dtype": "bfloat16"}, "gate_proj|up_proj"),
    ],
)
def test_frozen_tensors_are_exported_unchanged(sft, options, trained):
    inphase.train(**sft | options, weight_decay=0.5)
    before, after = tensors(sft["model"]), tensors(sft["out"] / "model")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if re.search(trained, name)}
    with pytest.raises(InputError, match="--freeze was"):
        inphase.train(**sft | options | {"steps": 3, "freeze": "norm"}, weight_decay=0.5)


def test_the_others_get_the_gradient_that_they_would_anyway(sft, tmp_path):
    step = sft | {"steps": 1, "optimizer": "sgd", "clip_grad": 0}
    inphase.train(**step)
    inphase.train(**step | {"out": tmp_path / "part"}, train_only="layers.0")
    whole, part = tensors(sft["out"] / "model"), tensors(tmp_path / "part/model")
    assert all(torch.equal(whole[name], part[name]) for name in whole if ".layers.0." in name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": "layers.2"}, "'layers.2', which names no tensor"),
        ({"train_only": "q_proj"}, "fused into one matrix"),
        ({"freeze": "*"}, "nothing to train"),
        ({"freeze": "mlp", "lora_rank": 2}, "LoRA freezes the whole model"),
    ],
)
def test_refusals(sft, options, message):
    with pytest.raises(InputError, match=message):
        inphase.train(**sft | options)


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}, {"dtype": "bfloat16", "freeze": "mlp"}])
def test_the_reference_follows_the_policy_and_resumes(job, tmp_path, options):
    job |= {"reward": parity, "kl_loss_coef": 0.1, "ref_update_every": 2, "lr": 1e-2, **options}
    straight = inphase.train(**job | {"steps": 5})
    # A step's KL is measured before its update.
    assert [step["train/kl_loss"] > 1e-9 for step in straight] == [False, True, False, True, False]
    job["out"] = tmp_path / "resumed"
    inphase.train(**job | {"steps": 3})
    resumed = inphase.train(**job | {"steps": 5})
    for name in ("train/kl_loss", "train/grad_norm"):
        assert [step[name] for step in resumed] == [step[name] for step in straight]


def test_another_reference_gives_its_own_log_probabilities(job, sft, tmp_path):
    inphase.train(**sft | {"lr": 0.05})
    other = inphase.load(sft["out"] / "model", device="cpu")
    job |= {"reward": parity, "kl_loss_coef": 0.1, "steps": 1, "out": tmp_path / "rl"}
    samples = []
    (step,) = inphase.train(
        **job | {"reward": lambda sample: samples.append(sample) or parity(sample)},
        reference=sft["out"] / "model",
        kl_loss_type="k1",
    )
    gaps = [
        torch.tensor(each.rollout_log_probs)
        - torch.as_tensor(other.logprobs([each.tokens])[0])[-each.response_length :]
        for each in samples
    ]
    expected = torch.stack([gap.mean() for gap in gaps]).mean().item()
    assert abs(expected) > 0.01
    assert step["train/kl_loss"] == pytest.approx(expected, rel=1e-4)

    wider = write_model_files(tmp_path / "wider")
    (wider / "config.json").write_text(json.dumps(CONFIG | {"hidden_size": 64}))
    with pytest.raises(InputError, match="parameters, but the model is"):
        inphase.train(**job, reference=wider, dry_run=True)
