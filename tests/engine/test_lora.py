"""LoRA against peft: adapters go both ways, and compute and learn the same."""

import json

import peft
import pytest
import torch
from engine_models import random_sequences, read_tensors
from engine_oracle import (
    adapter_gradients,
    assert_all_close,
    assert_same_bits,
    joined,
    linear_layers,
    load_oracle,
    relative_error,
    reply_logprobs,
    sequence_logprobs,
)
from engine_runs import Job
from inphase import _engine, _testing
from inphase._engine import InputError, Row, SamplingOptions
from safetensors.torch import load_file
from test_bfloat16_parity import assert_as_good, assert_gradients_as_good

SEQUENCES = random_sequences([63, 2, 130, 9, 65])
ROWS = [Row(sequence) for sequence in SEQUENCES]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
WITH_EXPERTS = {"target_modules": "dense", "target_parameters": EXPERTS}
GRPO = {"algorithm": "grpo", "lora_rank": 3, "lora_alpha": 7.0, "lr": 0.02, "kl_loss_coef": 0.1}


def make_adapter(folder, destination, **settings):
    """With B away from zero, in values that bfloat16 holds."""
    torch.manual_seed(0)
    settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings
    oracle = load_oracle(folder)
    if settings["target_modules"] == "dense":
        settings["target_modules"] = linear_layers(oracle)
    model = peft.get_peft_model(oracle, peft.LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = (torch.randn_like(parameter) / 8).bfloat16().float()
    model.save_pretrained(destination)
    return model


def peft_results(model):
    """The log-probabilities, and the mean loss's gradient under the engine's names."""
    logprobs = torch.cat(sequence_logprobs(model, SEQUENCES))
    return logprobs.detach(), adapter_gradients(model, -logprobs.mean())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3.5", {}),
        ("qwen3.5", {"target_modules": ["v_proj", "in_proj_z", "in_proj_a"], "use_rslora": True}),
        ("llama-biases", {"r": 8, "lora_alpha": 8}),
        ("qwen3", {"target_modules": ["up_proj"], "layers_to_transform": [1]}),
        ("qwen3.5-moe", WITH_EXPERTS | {"r": 8}),
        ("qwen3-moe", {"target_modules": [], "target_parameters": EXPERTS[:1]}),
        ("gpt-oss", {"target_modules": ["q_proj"], "target_parameters": EXPERTS[1:]}),
        ("llama-untied", {"target_modules": ["lm_head", "q_proj"]}),
        ("llama", {"target_modules": ["lm_head"]}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_from_peft(zoo, device, tmp_path, name, settings):
    oracle = make_adapter(zoo.folder(name), tmp_path, **settings)
    logprobs, gradients = peft_results(oracle)
    model = _engine.Model(zoo.folder(name), device, "float32", adapter=str(tmp_path))
    assert relative_error(joined(zoo.load(name).logprobs(SEQUENCES)), logprobs) > 1e-3
    assert relative_error(joined(model.logprobs(SEQUENCES)), logprobs) < 1e-5
    for recompute in ("none", "all"):
        assert_all_close(_testing.gradients(model, ROWS, 150, recompute), gradients, 1e-4)
    replies = model.generate(ROWS, SamplingOptions(max_new_tokens=6))
    sampled = joined(reply.logprobs for reply in replies)
    assert relative_error(sampled, reply_logprobs(oracle, SEQUENCES, replies)) < 1e-5


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("wide-qwen3.5", {}),
        ("wide-gpt-oss", WITH_EXPERTS),
        ("wide-gpt-oss", WITH_EXPERTS | {"r": 16}),
    ],
    ids=["dense", "experts-3", "experts-16"],
)
def test_an_adapter_in_bfloat16(zoo, device, tmp_path, kernels_only, name, settings):
    folder = zoo.folder(name)
    oracle = make_adapter(folder, tmp_path, **settings)
    exact, rounded = peft_results(oracle), peft_results(oracle.bfloat16())
    model = _engine.Model(folder, device, "bfloat16", adapter=str(tmp_path))
    assert_as_good(joined(model.logprobs(SEQUENCES)), rounded[0], exact[0])
    assert_gradients_as_good(_testing.gradients(model, ROWS), rounded[1], exact[1])


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen3.5", []),
        ("qwen3.5", ["all-linear", "lm_head"]),
        ("qwen3.5-equal-heads", ["lm_head"]),
        ("qwen3-moe", ["gate_proj", "up_proj"]),
    ],
    ids=str,
)
def test_a_run_trains_the_adapter_alone_and_peft_loads_it(zoo, device, tmp_path, name, targets):
    folder, out = zoo.folder(name), tmp_path / "run"
    job = Job(folder, device, ROWS, out, lora_targets=targets, **GRPO).finish()
    assert all("lora_" in key for key in job.saved() | job.saved("optimizer"))
    assert max(job.metric("train/train_rollout_logprob_abs_diff")) < 1e-4
    assert job.metric("train/kl_loss")[0] == pytest.approx(0, abs=1e-9)
    assert job.metric("train/kl_loss")[-1] > 1e-3

    last = job.history[-1]
    base = reply_logprobs(zoo.oracle(name), [row.tokens for row in last.rows], last.replies)
    assert last.metrics["rollout/ref_log_probs"] == pytest.approx(base.mean().item(), rel=1e-5)

    trained = joined(job.engine.model.logprobs(SEQUENCES))
    adapted = peft.PeftModel.from_pretrained(load_oracle(folder), out / "adapter")
    for oracle in (adapted, load_oracle(out / "model")):
        assert relative_error(trained, torch.cat(sequence_logprobs(oracle, SEQUENCES))) < 1e-5

    checkpoint = _engine.latest_checkpoint(str(out)).folder
    _engine.export_checkpoint(checkpoint, folder, str(tmp_path / "merged"))
    _engine.export_adapter(checkpoint, folder, str(tmp_path / "alone"), "")
    assert_same_bits(read_tensors(tmp_path / "merged"), read_tensors(out / "model"))
    assert_same_bits(read_tensors(tmp_path / "alone"), read_tensors(out / "adapter"))


def test_a_step_of_sgd_moves_only_each_factor_by_its_own_gradient(zoo, device, tmp_path):
    folder = zoo.folder("qwen3.5")
    oracle = make_adapter(folder, tmp_path / "start")
    options = {"adapter": str(tmp_path / "start"), "optimizer": "sgd", "lr": 0.5, "batch_size": 5}
    job = Job(folder, device, ROWS, tmp_path / "run", steps=2, **options).finish()
    factors = [parameter for parameter in oracle.parameters() if parameter.requires_grad]
    for norm in job.metric("train/grad_norm"):
        gradients = list(peft_results(oracle)[1].values())
        assert norm == pytest.approx(torch.nn.utils.get_total_norm(gradients).item(), rel=1e-4)
        for factor, gradient in zip(factors, gradients, strict=True):
            factor.data -= 0.5 * gradient
    trained = load_file(tmp_path / "run/adapter/adapter_model.safetensors")
    assert_all_close(trained, peft.get_peft_model_state_dict(oracle), 1e-4)


@pytest.mark.parametrize("random_weights", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(zoo, tmp_path, random_weights):
    def run(out, steps):
        options = GRPO | {"dtype": "bfloat16", "random_weights": random_weights}
        options |= {"lora_targets": ["all-linear", "lm_head"]}
        Job(zoo.folder("qwen3.5-moe"), "cpu", ROWS, tmp_path / out, steps, **options).finish()
        return read_tensors(tmp_path / out / "adapter") | read_tensors(tmp_path / out / "model")

    run("resumed", 2)
    assert_same_bits(run("resumed", 3), run("unbroken", 3))


@pytest.mark.parametrize("name", ["wide-qwen3.5", "wide-qwen3.5-moe"])
def test_exact_mode_holds_with_a_live_adapter(zoo, device, kernels_only, name):
    options = GRPO | {"exact": True, "dtype": "bfloat16", "max_new_tokens": 70, "stop_tokens": []}
    options |= {"lora_targets": ["all-linear", "lm_head"]} if "moe" in name else {}
    job = Job(zoo.folder(name), device, ROWS, microbatch_tokens=500, **options).finish()
    assert job.metric("train/kl_loss")[-1] > 1e-3
    assert job.metric("train/train_rollout_logprob_abs_diff") == [0, 0, 0]


@pytest.mark.parametrize(
    ("options", "modules"),
    [
        ({"lora_targets": ["experts"]}, {"experts.gate_up_proj", "experts.down_proj"}),
        ({"lora_targets": ["down_proj"]}, {"experts.down_proj", "shared_expert.down_proj"}),
        ({"lora_targets": ["down_proj"], "lora_experts": False}, {"shared_expert.down_proj"}),
        ({"lora_targets": ["up_proj"]}, {"shared_expert.up_proj"}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_which_experts_a_target_reaches(zoo, options, modules):
    model = Job(zoo.folder("qwen3.5-moe"), "cpu", ROWS, **GRPO | options).engine.model
    assert {".".join(key.split(".")[4:6]) for key in _testing.gradients(model, ROWS)} == modules


def test_muon_treats_each_experts_factor_as_a_matrix(zoo, tmp_path):
    options = {"lora_rank": 2, "lora_alpha": 2.0, "optimizer": "muon", "muon_scale": "original"}
    job = Job(zoo.folder("qwen3-moe"), "cpu", ROWS, tmp_path, 1, lr=1.0, **options).finish()
    up = job.saved()["model.layers.1.mlp.experts.down_proj.lora_B.weight"].unflatten(0, (8, -1))
    singular = torch.linalg.svdvals(up) / (up.size(1) / 2) ** 0.5
    assert 0.5 < singular.min() <= singular.max() < 1.5


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_saved_with_another_head_is_refused(zoo, tmp_path):
    model = make_adapter(zoo.folder("llama-untied"), tmp_path, target_modules=["lm_head"])
    model.lm_head.base_layer.weight.data[5] += 1
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="is not this model's head"):
        _engine.Model(zoo.folder("llama-untied"), "cpu", "float32", adapter=str(tmp_path))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"target_parameters": EXPERTS[:1]}, "do not match"), ({"r": 5}, "factors of rank 5")],
    ids=str,
)
def test_experts_factors_that_belie_their_config_are_refused(zoo, tmp_path, change, cause):
    make_adapter(zoo.folder("qwen3-moe"), tmp_path, **WITH_EXPERTS)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        _engine.Model(zoo.folder("qwen3-moe"), "cpu", "float32", adapter=str(tmp_path))


@pytest.mark.parametrize("target", ["experts", "embed_tokens", "proj", "in_proj_qkv"])
def test_a_target_that_names_no_linear_layer_is_refused(zoo, target):
    with pytest.raises(InputError, match=f"LoRA cannot target '{target}'"):
        Job(zoo.folder("llama"), "cpu", ROWS, lora_targets=["q_proj", target], **GRPO)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"alpha_pattern": {"q_proj": 2}}, "sets alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "changes the base model"),
        ({"peft_type": "IA3"}, "not a LoRA adapter"),
        ({"r": 4}, "the rank of its tensors, 3"),
        ({"lora_alpha": 1e300}, "'lora_alpha' must be"),
    ],
    ids=str,
)
def test_an_adapter_that_would_compute_something_else_is_refused(zoo, tmp_path, change, cause):
    make_adapter(zoo.folder("llama"), tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        _engine.Model(zoo.folder("llama"), "cpu", "float32", adapter=str(tmp_path))


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [("qwen3", {}, "made for another model"), ("llama", {"modules_to_save": ["norm"]}, "holds")],
)
def test_an_adapter_that_does_not_fit_is_refused(zoo, tmp_path, name, settings, cause):
    make_adapter(zoo.folder(name), tmp_path, **settings)
    with pytest.raises(InputError, match=cause):
        _engine.Model(zoo.folder("llama"), "cpu", "float32", adapter=str(tmp_path))
