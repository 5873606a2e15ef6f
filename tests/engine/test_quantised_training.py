"""Whole runs in low precision, and of the sparse families."""

import json

import pytest
import torch
from edge_support import flags, run_python, write_rows
from engine_models import (
    CONFIGS,
    SPARSE,
    random_sequences,
    random_tensors,
    read_tensors,
    write_folder,
)
from engine_oracle import (
    assert_all_close,
    assert_same_logprobs,
    joined,
    load_oracle,
    mean_loss_and_gradients,
)
from engine_runs import Job
from engine_spellings import with_experts_apart
from inphase import _testing
from inphase._engine import InputError, Model, Row, SamplingOptions, Tuning, export_checkpoint

SEQUENCES = random_sequences([40, 9, 70])
ROWS = [Row(sequence) for sequence in SEQUENCES]
PACKED_PARTS = ("weight_packed", "weight_scale", "weight_shape")


class RewardsLowTokens(Job):
    def rewards(self, indices, replies):
        return [sum(token < 24 for token in r.tokens) / len(r.tokens) for r in replies]


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        *((name, "none") for name in SPARSE),
        ("qwen3.5-moe", "int4"),
        ("qwen3-moe", "int4-experts"),
        ("qwen3.5-moe", "fp8"),
        ("deepseek-v4", "mxfp8"),
    ],
)
@pytest.mark.mostly_slow(quick=1)
def test_grpo_raises_the_reward(device, name, quantization, tmp_path):
    folder = write_folder(tmp_path / "model", CONFIGS[name])
    prompts = [Row(prompt) for prompt in random_sequences([3, 5, 4, 6])]
    settings = {"algorithm": "grpo", "batch_size": 4, "group_size": 8, "max_new_tokens": 4}
    settings |= {"stop_tokens": [], "microbatch_tokens": 1000, "lr": 1e-2, "steps": 24}
    job = RewardsLowTokens(
        folder,
        device,
        prompts,
        random_weights=True,
        quantization=quantization,
        routing_replay=True,
        **settings,
    )
    rewards = job.finish().metric("rollout/raw_reward")
    assert rewards[0] < 0.4 < 0.6 < sum(rewards[-3:]) / 3
    # The sampler sees the rounded values that the trainer does, after every update. Activations
    # that are rounded to 8 bits can fall on either side of a step.
    gap = max(job.metric("train/train_rollout_logprob_abs_diff"))
    assert gap < (2e-2 if "fp8" in quantization else 1e-5)


def unpacked(folder):
    """The folder's tensors, with those in INT4 as compressed-tensors reads them."""
    compressed_tensors = pytest.importorskip("compressed_tensors")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    config = compressed_tensors.QuantizationConfig.model_validate(settings)
    (scheme,) = config.config_groups.values()
    compressor = compressed_tensors.BaseCompressor.get_value_from_registry(config.format)
    tensors = read_tensors(folder)
    modules = [name.removesuffix(".weight_packed") for name in tensors if "_packed" in name]
    for module in modules:
        parts = {key: tensors.pop(f"{module}.{key}") for key in PACKED_PARTS}
        tensors[f"{module}.weight"] = compressor.decompress(parts, scheme)["weight"]
    matrices = [name for name, x in tensors.items() if x.dim() == 2 and name.endswith(".weight")]
    assert {name.removesuffix(".weight") for name in matrices} <= {*modules, *config.ignore}
    assert not {*modules} & {*config.ignore}
    return tensors, modules


@pytest.mark.parametrize(
    ("name", "quantization", "dtype"),
    [
        ("llama", "int4", "float32"),
        ("qwen3-next", "int4", "bfloat16"),
        ("qwen3.5-moe", "int4-experts", "bfloat16"),
        ("deepseek-v4", "int4", "bfloat16"),
    ],
)
def test_compressed_tensors_reads_the_values_that_were_trained(
    zoo, device, name, quantization, dtype, tmp_path
):
    job = Job(
        zoo.folder(name), device, ROWS, tmp_path / "run", quantization=quantization, dtype=dtype
    )
    trained = job.finish().engine.model.logprobs(SEQUENCES)
    tensors, modules = unpacked(tmp_path / "run/model")
    assert all(".experts." in module for module in modules) == (quantization == "int4-experts")
    for module in modules:
        groups = tensors[f"{module}.weight"].view(-1, 8).double()
        levels = groups / groups.abs().amax(1, keepdim=True) * 7
        assert (levels - levels.round()).abs().max() < 0.06

    plain = write_folder(tmp_path / "plain", CONFIGS[name], tensors)
    for folder in (plain, str(tmp_path / "run/model")):
        assert Job(folder, device, ROWS, dtype=dtype).engine.model.logprobs(SEQUENCES) == trained

    checkpoint = tmp_path / "run/checkpoints/step-000003"
    export_checkpoint(str(checkpoint), zoo.folder(name), str(tmp_path / "again"))
    assert unpacked(tmp_path / "again")[1] == modules


@pytest.mark.parametrize("name", ["llama", *(name for name in SPARSE if name != "gpt-oss")])
def test_transformers_loads_an_int4_export(zoo, device, name, tmp_path):
    pytest.importorskip("compressed_tensors")
    job = Job(zoo.folder(name), device, ROWS, tmp_path, steps=1, quantization="int4").finish()
    assert_same_logprobs(job.engine.model, load_oracle(tmp_path / "model"), SEQUENCES)


def test_int4_gradients_are_those_at_the_rounded_weights(zoo, device, tmp_path):
    name = "qwen3-moe"
    tensors = with_experts_apart(random_tensors(CONFIGS[name]))
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        groups = tensors[key].unflatten(1, (-1, 16))
        scales = groups.abs().amax(2, keepdim=True) / 7
        tensors[key] = ((groups / scales).round() * scales).flatten(1)
    oracle = load_oracle(write_folder(tmp_path / "rounded", CONFIGS[name], tensors))
    logprobs, _, gradients = mean_loss_and_gradients(oracle, SEQUENCES)

    tuning = Tuning(quantization="int4", int4_group_size=16, widens=True)
    model = Model(zoo.folder(name), device, "float32", tuning=tuning)
    torch.testing.assert_close(joined(model.logprobs(SEQUENCES)), logprobs, rtol=1e-4, atol=0)
    assert_all_close(_testing.gradients(model, ROWS), gradients, 1e-4)


@pytest.mark.usefixtures("kernels_only")
@pytest.mark.parametrize("name", ["wide-qwen3.5", "wide-qwen3.5-moe"])
def test_fp8_samples_and_trains_close_to_bfloat16(device, name, tmp_path):
    config = CONFIGS[name] | {"num_experts_per_tok": 8}  # all, so that rounding changes no route
    config |= {"hidden_size": 128, "moe_intermediate_size": 128} if "moe" in name else {}
    folder = write_folder(tmp_path / "model", config, random_tensors(config))
    plain = Model(folder, device, "bfloat16")
    model = Model(folder, device, "bfloat16", tuning=Tuning(quantization="fp8", widens=True))
    ours, theirs = (
        torch.cat([x.flatten() for x in _testing.gradients(each, ROWS).values()])
        for each in (model, plain)
    )
    assert 0.9 < torch.cosine_similarity(ours, theirs, 0) < 0.9999

    replies = model.generate(ROWS, SamplingOptions(max_new_tokens=20))
    sequences = [row.tokens + reply.tokens for row, reply in zip(ROWS, replies, strict=True)]
    sampled = joined(reply.logprobs for reply in replies)
    own, other = (joined(x[-20:] for x in each.logprobs(sequences)) for each in (model, plain))
    assert (sampled - own).norm() < (sampled - other).norm()


@pytest.mark.slow
def test_a_run_says_what_is_emulated_and_how_it_projects_groups(zoo, device, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"input_ids": SEQUENCES[0]}])
    paths = {"model": zoo.folder("deepseek-v4"), "data": data, "out": tmp_path / "run"}
    words = flags(**paths, algorithm="sft", quantization="mxfp8", device=device)
    result = run_python("-m", "inphase", "train", *words)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("MXFP8 is emulated") == 1
    assert "one strided batched product in emulated MXFP8" in result.stderr


def test_a_group_size_that_does_not_fit_names_the_layer(zoo, device):
    with pytest.raises(
        InputError, match=r"--int4-group-size 32 does not divide the 48 .*down_proj"
    ):
        Job(zoo.folder("llama"), device, ROWS, quantization="int4", int4_group_size=32)
