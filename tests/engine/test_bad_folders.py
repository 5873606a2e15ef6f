"""A folder that cannot be used gets one line that names the cause."""

import json
import re
import struct
import time

import pytest
import torch
from engine_models import (
    DEEPSEEK_V4,
    EMBEDDING,
    HEAD,
    INDEX,
    LLAMA,
    LLAMA3_ROPE,
    QWEN2,
    QWEN3_5,
    random_tensors,
    without,
    write_folder,
)
from engine_runs import Job
from inphase._engine import InputError, Model, Row, inspect_model

NORM = "model.norm.weight"


@pytest.fixture
def assert_refused(device):
    def check(folder, cause, config_only=False):
        for attempt in (
            lambda: inspect_model(str(folder), config_only),
            lambda: Model(str(folder), device, "float32", 0 if config_only else None),
        ):
            with pytest.raises(InputError, match=cause) as caught:
                attempt()
            assert str(folder) in str(caught.value)
            assert "\n" not in str(caught.value)

    return check


@pytest.fixture(scope="module")
def tensors():
    return random_tensors(LLAMA)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LLAMA | {"model_type": "gpt2"}, "'gpt2' is not supported.*llama"),
        ({"model_type": "gpt2", "n_embd": 8, "vocab_size": 9}, "'gpt2' is not supported"),
        (without(LLAMA, "model_type"), "lacks 'model_type'"),
        (without(LLAMA, "hidden_size"), "lacks 'hidden_size'"),
        (LLAMA | {"hidden_size": "32"}, "'hidden_size' must be"),
        (LLAMA | {"hidden_size": 32.5}, "'hidden_size' must be"),
        (LLAMA | {"vocab_size": 0}, "'vocab_size' must be"),
        (LLAMA | {"intermediate_size": 2**62}, "'intermediate_size' must be"),
        (LLAMA | {"num_hidden_layers": -1}, "'num_hidden_layers' must be"),
        (LLAMA | {"num_hidden_layers": 10**6}, "'num_hidden_layers' must be"),
        (LLAMA | {"num_key_value_heads": 3}, "'num_key_value_heads' must be a divisor"),
        (LLAMA | {"head_dim": 7}, "even number"),
        (LLAMA | {"rms_norm_eps": -1}, "'rms_norm_eps' must be"),
        (LLAMA | {"rms_norm_eps": 1e300}, "'rms_norm_eps' must be"),
        (DEEPSEEK_V4 | {"hc_sinkhorn_iters": 65536}, "'hc_sinkhorn_iters' must be"),
        (LLAMA | {"tie_word_embeddings": "yes"}, "'tie_word_embeddings' must be"),
        (LLAMA | {"eos_token_id": ["a"]}, "'eos_token_id' must be"),
        (LLAMA | {"hidden_act": "gelu"}, "'hidden_act'.*gelu"),
        (LLAMA | {"rope_scaling": {"rope_type": "longrope"}}, "'longrope' is not supported"),
        (LLAMA | {"rope_scaling": without(LLAMA3_ROPE, "factor")}, "lacks 'factor'"),
        (LLAMA | {"rope_scaling": [1]}, "'rope_scaling' must be"),
        (LLAMA | {"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        (QWEN2 | {"use_sliding_window": True}, "sliding-window"),
        (QWEN3_5 | {"layer_types": ["full_attention"]}, "'layer_types' has 1 entries"),
        (QWEN3_5 | {"layer_types": ["mamba"] * 3}, "mamba"),
        (QWEN3_5 | {"linear_num_value_heads": 3}, "'linear_num_value_heads' must be a multiple"),
        ({"model_type": "qwen3_5", "text_config": 1}, "'text_config' must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config(tmp_path, assert_refused, config, cause):
    assert_refused(write_folder(tmp_path / "model", config), cause, config_only=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"model_type": ', "not valid JSON"),
        (b'{"model_type": "\xff"}', "not valid JSON"),
        ("{}".encode("utf-16"), "save it as UTF-8"),
        (b"[]", "must hold a JSON object"),
        (b"[" * 100_000, "nested"),
    ],
    ids=["empty", "cut", "not UTF-8", "UTF-16", "list", "deep"],
)
def test_a_config_that_is_no_json_object(tmp_path, assert_refused, text, cause):
    (tmp_path / "config.json").write_bytes(text)
    assert_refused(tmp_path, cause)


def test_brackets_in_text_are_no_nesting(tmp_path):
    folder = write_folder(tmp_path / "model", {"note": '"[{' * 100, "path": "\\"} | LLAMA)
    assert inspect_model(folder, True).model_type == "llama"


def test_a_header_of_many_tensors_is_read_quickly(tmp_path, assert_refused):
    folder = write_folder(tmp_path / "model", LLAMA)
    entry = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
    text = json.dumps({f"visual.{n}": entry for n in range(50_000)}).encode()
    (tmp_path / "model/model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    start = time.process_time()
    assert_refused(folder, "lacks the tensor")
    assert time.process_time() - start < 10  # in the square of their number, it takes minutes


def test_missing_files(tmp_path, assert_refused):
    assert_refused(tmp_path / "nowhere", "does not exist")
    assert_refused(tmp_path, r"config\.json")
    assert_refused(write_folder(tmp_path / "model", LLAMA), r"model\.safetensors")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:8] + b"?" + data[9:], "not valid JSON"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
    ids=["empty", "cut in the header", "cut in the data", "corrupt header", "pointer"],
)
def test_a_damaged_weights_file(tmp_path, assert_refused, tensors, damage, cause):
    folder = write_folder(tmp_path / "model", LLAMA, tensors)
    file = tmp_path / "model/model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    assert_refused(folder, cause)


@pytest.mark.parametrize(
    "entry",
    [
        {"shape": [31]},
        {"shape": [-32]},
        {"shape": [2**62, 2**62]},
        {"shape": [2**62, 2**62, 0], "data_offsets": [0, 0]},
        {"shape": [2**62, 2**62], "dtype": "BOOL"},
        {"dtype": 4},
        {"dtype": "BF16"},
        {"data_offsets": [128, 0]},
        {"data_offsets": [0]},
        {"data_offsets": [2**63, 2**63 + 128]},
        {"data_offsets": [0, 128]},  # which are another tensor's bytes
    ],
    ids=str,
)
def test_a_corrupt_header_entry(tmp_path, assert_refused, tensors, entry):
    folder = write_folder(tmp_path / "model", LLAMA, tensors)
    file = tmp_path / "model/model.safetensors"
    data = file.read_bytes()
    end = 8 + struct.unpack("<Q", data[:8])[0]
    header = json.loads(data[8:end])
    text = json.dumps(header | {NORM: header[NORM] | entry}).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + data[end:])
    assert_refused(folder, f"corrupt.*{NORM}")


@pytest.mark.parametrize(
    ("changes", "alter", "cause"),
    [
        ({}, lambda t: without(t, NORM), f"lacks the tensor {NORM}"),
        ({}, lambda t: t | {NORM: torch.ones(33)}, rf"{NORM} has the shape \[33\].*\[32\]"),
        ({}, lambda t: t | {NORM: torch.ones(32, dtype=torch.int8)}, f"{NORM} has the dtype I8"),
        ({"tie_word_embeddings": False}, dict, f"lacks the tensor {HEAD}"),
        ({"num_hidden_layers": 3}, dict, r"lacks the tensor model\.layers\.2\."),
        ({"num_hidden_layers": 1}, dict, r"model\.layers\.1\..*no place"),
    ],
    ids=["missing", "shape", "dtype", "no head", "too few layers", "too many layers"],
)
def test_tensors_that_do_not_fit(tmp_path, assert_refused, tensors, changes, alter, cause):
    assert_refused(write_folder(tmp_path / "model", LLAMA | changes, alter(tensors)), cause)


def test_a_tied_head_that_differs_from_the_embedding(device, tmp_path, tensors):
    folder = write_folder(tmp_path / "model", LLAMA, tensors | {HEAD: tensors[EMBEDDING] * 2})
    with pytest.raises(InputError, match="tie_word_embeddings"):
        Model(folder, device, "float32")


def test_a_missing_shard(tmp_path, assert_refused, tensors):
    folder = write_folder(tmp_path / "model", LLAMA, tensors, shards=2)
    (tmp_path / "model/model.safetensors-00002-of-00002.safetensors").unlink()
    assert_refused(folder, "00002-of-00002.safetensors is missing")


@pytest.mark.parametrize("place", ["../other/model.safetensors", "absolute", "config.json", 3])
def test_an_index_that_points_elsewhere(tmp_path, assert_refused, tensors, place):
    other = write_folder(tmp_path / "other", LLAMA, tensors)
    place = f"{other}/model.safetensors" if place == "absolute" else place
    folder = write_folder(tmp_path / "model", LLAMA, tensors, shards=1)
    (tmp_path / "model" / INDEX).write_text(json.dumps({"weight_map": {NORM: place}}))
    assert_refused(folder, f"{NORM} in .?{re.escape(str(place))}.*same folder")


def test_an_index_that_disagrees_with_its_shards(tmp_path, assert_refused, tensors):
    folder = write_folder(tmp_path / "model", LLAMA, tensors, shards=2)
    everything_in_one = dict.fromkeys(tensors, "model.safetensors-00001-of-00002.safetensors")
    (tmp_path / "model" / INDEX).write_text(json.dumps({"weight_map": everything_in_one}))
    assert_refused(folder, "does not hold it")
    (tmp_path / "model" / INDEX).write_text("{}")
    assert_refused(folder, "weight_map")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "float16"}, "dtype 'float16'"),
        ({"optimizer": "lion"}, "optimizer 'lion'"),
        ({"recompute": "some"}, "recompute 'some'"),
        ({"batch_size": 0}, "batch_size"),
        ({"microbatch_tokens": 0}, "microbatch_tokens"),
        ({"algorithm": "grpo", "updates_per_step": 0}, "updates_per_step"),
        ({"algorithm": "grpo", "temperature": 0}, "temperature"),
    ],
    ids=str,
)
def test_a_run_that_cannot_work(zoo, device, options, cause):
    with pytest.raises(InputError, match=cause):
        Job(zoo.folder("llama"), device, [Row([1, 2])], **options).run()
