"""No rank needs memory for the whole model, to load, save, resume or export it."""

import ctypes
import math
import re
from pathlib import Path

import inphase
import pytest
from edge_support import write_rows
from engine_models import LLAMA, SPARSE, write_folder
from inphase._engine import Model, inspect_model
from parallel_ranks import Ranks, parity_reward

MMAP_THRESHOLD = -3
LARGE = LLAMA | {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 32}


def status_bytes(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def report_growth():
    """Makes the rank return how far its resident memory rose, mapped files included."""
    ctypes.CDLL(None).mallopt(MMAP_THRESHOLD, 2**17)  # so that what is freed leaves at once
    train = inphase.train

    def measured(**options):
        before = status_bytes("VmRSS")
        train(**options)
        return status_bytes("VmHWM") - before

    inphase.train = measured


@pytest.mark.slow
def test_each_ranks_peak_is_below_the_models_size(device, tmp_path):
    if device != "cpu":
        pytest.skip("measures the host's memory")
    model = tmp_path / "model"
    Model(write_folder(tmp_path / "config", LARGE), "cpu", "float32", 0).export(str(model))
    size = (model / "model.safetensors").stat().st_size
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3, 4]}] * 4)
    options = {"model": model, "data": rows, "out": tmp_path / "run", "device": "cpu"}
    options |= {"algorithm": "sft", "optimizer": "sgd", "batch_size": 2, "keep_checkpoints": 1}

    # Weights and gradients, over eight ranks, take a quarter of the model's size on each.
    for steps, layout in enumerate([{"pp": 4, "tp": 2}, {"pp": 4, "fsdp": True}], start=1):
        with Ranks(8, options | layout | {"steps": steps}, report_growth) as ranks:
            shares = [growth / size for growth in ranks.outcomes()]
        print(layout, shares)
        assert 0.2 < min(shares) <= max(shares) < 0.75
    assert (tmp_path / "run/model/model.safetensors").stat().st_size == size


@pytest.mark.slow
def test_fsdp_samples_a_model_that_no_rank_could_hold(device, tmp_path):
    if device != "cpu":
        pytest.skip("measures the host's memory")
    model = write_folder(tmp_path / "config", LARGE)
    size = 4 * inspect_model(str(model), random_weights=True).parameter_count
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3, 4]}] * 2)
    options = {"model": model, "random_weights": True, "data": rows, "device": "cpu", "fsdp": True}
    options |= {"algorithm": "grpo", "reward": parity_reward, "steps": 1, "batch_size": 2}
    options |= {"group_size": 2, "max_new_tokens": 2, "lora_rank": 2, "out": tmp_path / "run"}
    with Ranks(8, options | {"sampler_tp": 4}, report_growth) as ranks:
        shares = [growth / size for growth in ranks.outcomes()]
    print(shares)
    # An eighth of the weights for training, and a quarter for sampling.
    assert 3 / 8 < min(shares) <= max(shares) < 0.75


@pytest.mark.slow
def test_no_rank_builds_a_layers_experts_in_float32(device, tmp_path):
    """To draw them or to export them. They are frozen, so that little else takes memory."""
    if device != "cpu":
        pytest.skip("measures the host's memory")
    sizes = {"num_experts": 256, "hidden_size": 256, "moe_intermediate_size": 512}
    config = SPARSE["qwen3-moe"] | sizes | {"num_hidden_layers": 2}
    whole = 4 * 2 * math.prod(sizes.values())  # the gate's and the up projection's
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3, 4]}] * 8)
    options = {"model": write_folder(tmp_path / "config", config), "random_weights": True}
    options |= {"data": rows, "out": tmp_path / "run", "device": "cpu", "dtype": "bfloat16"}
    options |= {"algorithm": "sft", "lora_rank": 2, "steps": 1, "ep": 8}
    with Ranks(8, options, report_growth) as ranks:
        shares = [growth / whole for growth in ranks.outcomes()]
    print(shares)
    assert max(shares) < 1
    assert (tmp_path / "run/model/model.safetensors").stat().st_size > whole / 2
