"""Muon against torch's, and against its formula in float64."""

import inphase
import pytest
import torch
from engine_models import CONFIGS, random_sequences, random_tensors, write_folder
from engine_oracle import (
    assert_all_close,
    assert_same_bits,
    load_oracle,
    mean_loss_and_gradients,
    relative_error,
)
from engine_spellings import with_experts_apart
from safetensors.torch import load_file

SEQUENCES = random_sequences([150, 90, 120, 200])
TARGETS = sum(len(each) - 1 for each in SEQUENCES)
ROWS = [{"input_ids": each, "weights": [1 / TARGETS] * len(each)} for each in SEQUENCES]
LR, DECAY = 2e-3, 0.1
OPTIONS = {"optimizer": "muon", "weight_decay": DECAY, "clip_grad": 0, "adam_eps": 1e-4}


def saved(trainer, folder, stem="weights"):
    trainer.save(folder)
    return load_file(folder / f"{stem}.safetensors")


def step(trainer):
    trainer.forward_backward(ROWS)
    trainer.optim_step(lr=LR)


def is_hidden(name, tensor):
    return tensor.ndim == 2 and not any(
        part in name for part in ("embed_tokens", "lm_head", "bias")
    )


def orthogonalised(matrix):
    """The iteration acts on each singular value by itself."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm().clamp_min(1e-7), False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right * 0.2 * max(matrix.shape) ** 0.5


@pytest.mark.parametrize(
    ("name", "apart"),
    [("qwen3.5", False), ("qwen3-moe", False), ("qwen3-moe", True), ("gpt-oss", False)],
)
def test_each_tensor_and_each_expert_is_orthogonalised_by_itself(name, apart, device, tmp_path):
    tensors = random_tensors(CONFIGS[name])
    oracle = load_oracle(write_folder(tmp_path / "oracle", CONFIGS[name], tensors))
    stored = with_experts_apart(tensors) if apart else tensors
    folder = write_folder(tmp_path / "model", CONFIGS[name], stored)
    trainer = inphase.Trainer(folder, device=device, dtype="float32", **OPTIONS)
    before = saved(trainer, tmp_path / "before")
    step(trainer)
    after = saved(trainer, tmp_path / "after")

    expected = {}
    for key, gradient in mean_loss_and_gradients(oracle, SEQUENCES)[2].items():
        update = gradient.double() / (gradient.abs() + 1e-4)  # AdamW's first step
        if is_hidden(key, gradient):
            matrices = 8 if ".experts." in key else 1
            matrices *= 2 if apart and key.endswith("gate_up_proj") else 1
            update = torch.cat([orthogonalised(x) for x in gradient.double().chunk(matrices)])
        expected[key] = -LR * (
            update + DECAY * before[key] * (gradient.ndim > 1 and "bias" not in key)
        )
    assert_all_close({key: after[key].double() - before[key] for key in after}, expected, 1e-3)


@pytest.mark.parametrize("scale", ["match_rms_adamw", "original"])
def test_bfloat16_takes_torchs_steps_from_the_same_gradients(zoo, tmp_path, scale):
    """With no momentum, the buffer of a twin that never moves is the gradient."""
    options = OPTIONS | {"device": zoo.device, "dtype": "bfloat16", "moment_dtype": "float32"}
    options |= {"muon_scale": scale, "exact": True}
    trainer = inphase.Trainer(zoo.folder("wide-qwen3.5"), **options)
    twin = inphase.Trainer(zoo.folder("wide-qwen3.5"), **options, muon_momentum=0)
    start = saved(trainer, tmp_path / "0")
    theirs = {key: x.to(zoo.device, copy=True) for key, x in start.items() if is_hidden(key, x)}
    muon = torch.optim.Muon(theirs.values(), LR, DECAY, adjust_lr_fn=scale)
    for index in range(3):
        twin.load(tmp_path / str(index))
        twin.forward_backward(ROWS)
        twin.optim_step(lr=0)
        gradients = saved(twin, tmp_path / f"twin {index}", "optimizer")
        for key, weight in theirs.items():
            weight.grad = gradients[f"{key}.momentum_buffer"].to(zoo.device)
        muon.step()
        step(trainer)
        ours = saved(trainer, tmp_path / str(index + 1))

    buffers = load_file(tmp_path / "3/optimizer.safetensors")
    for key, weight in theirs.items():
        momentum = muon.state[weight]["momentum_buffer"]
        assert relative_error(buffers[f"{key}.momentum_buffer"], momentum) < 1e-6
        # Both iterate in bfloat16, where another order of a sum changes the result this much.
        assert relative_error(ours[key] - start[key], weight.cpu() - start[key]) < 0.03, key


@pytest.mark.parametrize("options", [{}, {"lora_rank": 4}, {"optimizer_on_host": True}], ids=str)
def test_it_resumes_with_the_same_bits(zoo, tmp_path, options):
    options = OPTIONS | options | {"device": zoo.device, "dtype": "bfloat16", "exact": True}
    whole, resumed = (inphase.Trainer(zoo.folder("wide-qwen3.5"), **options) for _ in range(2))
    step(whole)
    halfway = saved(whole, tmp_path / "halfway")
    resumed.load(tmp_path / "halfway")
    step(whole)
    step(resumed)
    expected = saved(whole, tmp_path / "whole")
    assert_same_bits(saved(resumed, tmp_path / "resumed"), expected)
    assert not any(expected[key].equal(x) for key, x in halfway.items() if x.ndim == 2)


def test_another_optimizers_checkpoint_is_refused(zoo, tmp_path):
    inphase.Trainer(zoo.folder("llama"), device="cpu").save(tmp_path / "adamw")
    with pytest.raises(inphase.InputError, match="--optimizer was"):
        inphase.Trainer(zoo.folder("llama"), device="cpu", **OPTIONS).load(tmp_path / "adamw")
